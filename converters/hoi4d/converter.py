"""Finding HOI4D's sequences in RAW, and writing their videos, cameras, hands and masks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.registry import IGNORE
from hwdata.video.images import as_rgb
from hwdata.video.source import SourceVideo
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from ..toolkit import (
    MANOPTH_TIPS,
    SIDES,
    Converter,
    Failure,
    Option,
    Unit,
    check_residual,
    depth_to_metres,
    invert,
    model_profile,
    project,
    provenance,
    reading,
    repeat,
    say,
    valid_policy,
)
from .objects import CATEGORIES, Objects

_SEQUENCE = r"ZY\d+/H\d+/C\d+/N\d+/S\d+/s\d+/T\d+"
_NAME = re.compile(rf"(?P<tree>(?:.*/)?)(?P<sequence>{_SEQUENCE})/.*")
_HANDS = re.compile(r"handpose_(left|right)(?:_hand)?/$")
_PLACES = {
    "align_rgb/image.mp4": "rgb",
    "align_depth/depth_video.avi": "depth",
    "3Dseg/output.log": "extrinsic",
    "objpose": "object poses",
    "2Dseg/mask": "masks",
    "2Dseg/shift_mask": "masks",
}
_MODALITIES = {
    "depth": "depth",
    "intrinsic": "camera",
    "extrinsic": "camera",
    "object poses": "objects",
    "CAD model": "objects",
    "masks": "masks",
}
_FPS, _CHECK_EVERY = 15, 10
_SPLIT_SOURCE = {"repository": "leolyliu/HOI4D-Instructions", "files": ["release.txt", "testset.txt"]}


class _Take(NamedTuple):
    """`files`: by what they hold, those files and folders of RAW that the sequence has."""

    category: int
    instance: int
    split: str
    files: dict[str, str]


def _codes(rgb: np.ndarray, count: int) -> np.ndarray:
    """The PASCAL VOC indices up to `count`, whose colours have 0 or 128 in each channel. Any other is ignored."""
    shares = np.full(256, 8, np.uint8)
    shares[[0, 128]] = 0, 1
    red, green, blue = cv2.split(cv2.LUT(rgb, shares))
    codes = red + 2 * green + 4 * blue
    return np.where(codes > count, np.uint16(IGNORE), codes)


def _nearest(region: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """For each point inside the image, the nearest pixel of `region`."""
    pixels, inside = np.argwhere(region)[:, ::-1], ((uv >= 0) & (uv < region.shape[::-1])).all(1)
    nearest = np.full(uv.shape, np.nan)
    for point in np.flatnonzero(inside) if len(pixels) else ():
        nearest[point] = pixels[np.square(pixels - uv[point]).sum(1).argmin()]
    return nearest


class HOI4D(Converter):
    """HOI4D: HOI4D_release.zip with any of the depth, annotation, hand, camera and CAD downloads, or their tree."""

    dataset_id = "HOI4D"
    mano_sides = SIDES
    mano_required = False
    split_lists = Option("The folder of the official release.txt and testset.txt.", Path, metavar="DIR")

    notes = """
`ZY*/H*/C*/N*/S*/s*/T*` is a sequence, with `_` for `/`, and has the one view `ego`. The source has no timestamps.

| raw | shared |
|---|---|
| `image.mp4` | `rgb`, its stream copied |
| `depth_video.avi` | `depth`, millimetres to metres; 0 is no reading |
| `intrin.npy`, `output.log` | `intrinsic`; `extrinsic`, inverted. The world is that of the sequence's reconstruction |
| `poseCoeff`, `beta`, `trans` | `mano`, without the left shapedirs fix. Arrays of the wrong size are invalid |
| `kps2D` | `keypoints_uv`. With `--mano-dir`, `keypoints_xyz` is derived as the README does, and must project onto it |
| `objpose` | poses and dimensions of objects or their parts; the frame is the file's name, not `frameId` |
| `2Dseg` | `segment`, by the official `label.csv`; a colour that it does not list is 65535 |
| CAD models | meshes, unscaled |
| `release.txt`, `testset.txt` | with `--split-lists`, `train` and `test`; a sequence in both or neither is `unknown` |

Nothing official links a pose's label to a mesh or a mask. A pose gets a mesh only if that alone fits its box and name.
A pose that may be of a second object is an object of its own, named after its label, and is not linked to the masks'
`second_*`. The parts of scissors and lamps likewise keep their labels. What tells `shift_mask` from `mask` is not
documented; each view's report gives the distance from `kps2D` to the hand's mask. A left hand is labelled only
where `label.csv` has one: with buckets, lamps and chairs.

Left out: action segments, scene point clouds with their labels, and 2D boxes (no component), and `mobility_v2.json`
(how its joints relate to the parts' frames is not documented, and there are no joint values).
"""

    def skips(self, name: str) -> bool:
        unwanted = "depth" in self.without and "depth_video" in name
        return unwanted or name.endswith((".pcd", "/action/color.json"))

    def belongs_to(self, name: str) -> str | None:
        return f"{match['sequence'].replace('/', '_')}/ego" if (match := _NAME.fullmatch(name)) else None

    def _splits(self) -> dict[str, str]:
        if self.split_lists is None:
            say("Every split is unknown; for the official ones, pass --split-lists.")
            return {}
        lists, splits = self.open_other(self.split_lists), {}
        for split, name in (("train", "release.txt"), ("test", "testset.txt")):
            for line in dict.fromkeys(match[0] for match in lists.listing(name, _SEQUENCE, "one sequence")):
                splits[line] = "unknown" if line in splits else split
        return splits

    def _find(self) -> dict[str, dict[str, list[str]]]:
        """By sequence and kind, all that RAW has. Each download has a tree of its own, unless they were merged."""
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for match in filter(None, map(_NAME.fullmatch, self.raw.glob("**/ZY*/H*/C*/N*/S*/s*/T*/"))):
            hand = _HANDS.search(match["tree"])
            for place, kind in ({"": hand[1]} if hand else _PLACES).items():
                if self.raw.exists(match[0] + place):
                    found[match["sequence"]][kind].append(match[0] + place)
        return found

    def units(self) -> Iterator[Unit | Failure]:
        raw, found, splits = self.raw, self._find(), self._splits()
        shared = defaultdict(list)
        for name in raw.glob("**/ZY*/intrin.npy"):
            shared[name.split("/")[-2]].append(name)
        for name in raw.glob("**/rigid/*/*.obj") + raw.glob("**/articulated/*/*/result.json"):
            cad = name.removesuffix("result.json")
            shared["/".join(cad.removesuffix(".obj").strip("/").split("/")[-2:])].append(cad)
        lacking: Counter[str] = Counter()
        usual = [kind for kind, modality in _MODALITIES.items() if modality not in self.without]
        for sequence, kinds in found.items():
            camera, _, category, instance = sequence.split("/")[:4]
            numbers, sequence_id = (int(category[1:]), int(instance[1:])), sequence.replace("/", "_")
            kinds["intrinsic"] = shared[camera]
            if numbers[0] in CATEGORIES:
                kinds["CAD model"] = shared[f"{CATEGORIES[numbers[0]].name}/{numbers[1]:03d}"][:1]
            wanted = {kind: names for kind, names in kinds.items() if _MODALITIES.get(kind) not in self.without}
            files = {kind: names[0] for kind, names in wanted.items() if names}
            if "rgb" not in files:
                lacking["image.mp4, and are left out"] += 1
            elif twice := next((names for names in wanted.values() if names[1:]), None):
                yield Failure(sequence_id, f"RAW holds both {twice[0]} and {twice[1]}, which may differ; keep one.")
            else:
                lacking.update(kind for kind in usual if kind not in files)
                lacking.update([] if files.keys() & SIDES else ["hand poses"])
                take = _Take(*numbers, splits.get(sequence, "unknown"), files)
                yield Unit(sequence_id, ["ego"], list(files.values()), take)
        for kind, count in lacking.items():
            say(f"{count:,} of {len(found):,} sequences have no {kind}.")
        if self.mano is None and not {"mano", "keypoints"} & self.without:
            say("Hands get MANO and 2D keypoints; for 3D keypoints too, pass --mano-dir.")

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        take = unit.data
        with release.view(
            unit.sequence_id,
            "ego",
            view_type="ego",
            split=take.split,
            split_scheme="official",
            split_source=_SPLIT_SOURCE,
            split_reason="it is in both official lists or in neither" if self.split_lists else "no --split-lists given",
            source_fps=_FPS,
            source=self.raw.locator(take.files["rgb"]),
        ) as view:
            with self.raw.path(take.files["rgb"]) as path:
                video, reason = view.copy_video(path)
            if video.fps and abs(video.fps - _FPS) > 0.1:
                raise WarehouseError(f"{take.files['rgb']} has {video.fps:g} fps, but the labels count frames at 15.")
            self.declare(view, "rgb", take.files["rgb"], "encoded losslessly" if reason else "its stream, copied")
            count, objects = len(video.times_ns), Objects(view, self.raw, take.category, take.instance)
            uv = self._write_hands(view, take, count, self._write_camera(view, take, count))
            for frame in range(count):
                view.append(source_frame_id=frame)
            if name := take.files.get("depth"):
                self._write_depth(view, name, count)
            if (folder := take.files.get("masks")) and (masks := self._by_frame(folder, "png", count)):
                self._write_masks(view, folder, masks, objects, uv)
            if folder := take.files.get("object poses"):
                objects.write_poses(self._by_frame(folder, "json", count), folder, take.files.get("CAD model", ""))
            objects.write_parts()

    def _by_frame(self, folder: str, suffix: str, count: int) -> dict[int, str]:
        """Some sequences pad the numbers in their files' names, and some do not."""
        names: dict[int, str] = {}
        for name in self.raw.glob(f"*.{suffix}", under=folder):
            if match := re.search(r"/([0-9]+)\.\w+$", name):
                if int(match[1]) >= count:
                    raise WarehouseError(f"{name} lies beyond the video's {count} frames; download the video again.")
                names[int(match[1])] = name
        return names

    def _write_camera(self, view: ViewWriter, take: _Take, count: int) -> np.ndarray:
        intrinsic = np.full((3, 3), np.nan)
        if name := take.files.get("intrinsic"):
            with reading(name):
                intrinsic = self.raw.npy(name).reshape(3, 3)
            view.write("intrinsic", repeat(intrinsic, count))
            self.declare(view, "intrinsic", name, "intrin.npy, unchanged")
        if name := take.files.get("extrinsic"):
            poses = np.full((count, 4, 4), np.nan)
            with reading(name):
                records = self.raw.numbers(name).reshape(-1, 3 + 16)
                # The official reader goes by position, which cannot hold if frames are missing.
                frames = np.arange(count) if len(records) == count else records[:, 0].astype(int)
                if (np.diff(frames, prepend=-1) <= 0).any():
                    raise WarehouseError(f"it has {len(records)} poses for {count} frames, and does not number them.")
                poses[frames] = records[:, 3:].reshape(-1, 4, 4)
            view.write("extrinsic", invert(poses))
            self.declare(view, "extrinsic", name, "inverted; the world is that of this sequence's reconstruction")
        return intrinsic

    def _write_hands(self, view: ViewWriter, take: _Take, count: int, intrinsic: np.ndarray) -> np.ndarray:
        motion, uv = np.full((count, 2, 61), np.nan), np.full((count, 2, 21, 2), np.nan)
        folders = {slot: take.files[side] for slot, side in enumerate(SIDES) if side in take.files}
        if not folders:
            return uv
        for slot, folder in folders.items():
            for frame, name in self._by_frame(folder, "pickle", count).items():
                with reading(name):
                    fit = self.raw.pickle(name)
                    *parts, points = (np.ravel(fit[key]) for key in ("poseCoeff", "beta", "trans", "kps2D"))
                    if [part.size for part in (*parts, points)] == [48, 10, 3, 42]:
                        motion[frame, slot], uv[frame, slot] = np.concatenate(parts), points.reshape(21, 2)
                    else:
                        view.report.setdefault("corrupt_hand_files", []).append(name)
                        say(f"{name} has arrays of the wrong size, so that hand is invalid.")
        view.write("mano", motion)
        view.write("keypoints_uv", uv)
        profile = model_profile(left_shapedirs_fix=False)
        view.declare("mano", provenance=provenance("source", "poseCoeff, beta and trans"), model_profile=profile)
        view.declare("keypoints_uv", provenance=provenance("source", "kps2D, the source's projection of its MANO fit"))
        if self.mano:
            xyz = self.mano.write_keypoints(view, motion, MANOPTH_TIPS)
            check_residual(view, "kps2D against projected MANO", uv, project(xyz, intrinsic), limit=10, unit="px")
        source = {SIDES[slot]: self.raw.locator(folder) for slot, folder in folders.items()}
        policy = valid_policy("the file exists, and its arrays are whole and finite", scope="each frame and hand")
        for name in ("mano", "keypoints"):
            view.declare(name, source_locator=source, valid_policy=policy)
        return uv

    def _write_depth(self, view: ViewWriter, name: str, count: int) -> None:
        with self.raw.path(name) as path:
            video = SourceVideo(path)
            view.write("depth", (depth_to_metres(frame, 1000) for frame in video.gray16_frames()))
        if len(video.times_ns) != count:
            raise WarehouseError(
                f"{name} has {len(video.times_ns)} frames, and image.mp4 {count}; download them again."
            )
        lossy = False if video.codec == "ffv1" else "unknown"
        self.declare(view, "depth", name, "millimetres / 1000", depth_origin="measured", source_lossy=lossy)

    def _write_masks(
        self, view: ViewWriter, folder: str, names: dict[int, str], objects: Objects, uv: np.ndarray
    ) -> None:
        labels, nearest, seen = objects.labels, np.full(uv.shape, np.nan), Counter[int]()
        hands = {code: label["entity_id"] for code, label in labels.items() if label["category_id"] == "hand"}
        for frame in range(len(uv)):
            codes, shown = None, []
            if name := names.get(frame):
                with reading(name):
                    codes = _codes(as_rgb(self.raw.image(name)), len(labels))
                shown = [code for code in (*labels, IGNORE) if (codes == code).any()]
                for code in hands.keys() & shown if frame % _CHECK_EVERY == 0 else ():
                    slot = SIDES.index(hands[code].removeprefix("hand_"))
                    nearest[frame, slot] = _nearest(codes == code, uv[frame, slot])
                limit = codes.shape[1] / 10
            seen.update(shown)
            view.write("mask", [codes])
            view.write("labels", [[labels[code] for code in shown if code != IGNORE]])
        check_residual(view, "kps2D against the hand's mask", uv, nearest, limit=limit, unit="px")
        view.report["masks"] = {"missing": len(uv) - len(names), "with_unlisted_colours": seen.pop(IGNORE, 0)}
        objects.register(seen, self.raw.locator(folder))
        self.declare(
            view,
            "segment",
            folder,
            "PASCAL VOC colours to their indices; one that label.csv does not list to 65535",
            segmentation_type="part",
            source_lossy=False,
            coverage={"kind": "selected_entities", "entities": sorted({labels[code]["entity_id"] for code in seen})},
            valid_policy=valid_policy("the frame has a mask"),
        )
