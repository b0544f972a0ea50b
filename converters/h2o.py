"""H2O: two hands and an object, before 4 fixed RGB-D cameras and a worn one."""

import re
from collections.abc import Iterator

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.contract.wavefront import parse_obj
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import (
    MANOPTH_TIPS,
    SIDES,
    Converter,
    Unit,
    check_residual,
    invert,
    join_motion,
    model_profile,
    move_points,
    nan_where,
    pinhole,
    project,
    provenance,
    reading,
    repeat,
    say,
    valid_policy,
)

OBJECTS = ("book", "espresso", "lotion", "spray", "milk", "cocoa", "chips", "cappuccino")  # Classes 1 to 8.

_PLAYER_NAMES = {"lotion_spray": "spray", "ovomaltine": "cocoa", "pringles": "chips", "starbucks": "cappuccino"}
_VIEW = re.compile(
    r"(?:.*/)?(?P<subject>subject[1-4])(?:_\w+)?/(?P<scene>[hko][12])/(?P<take>\d+)/(?P<camera>cam[0-4])/(?P<rest>.*)"
)
_UNUSED = re.compile(r"(^|/)(label_split\.zip$|(rgb256|action_label|verb_label)/)")
_NUMBERS = {"cam_pose": 16, "hand_pose": 128, "hand_pose_mano": 124, "obj_pose_rt": 17, "obj_pose": 64}
_POINTS = ["centre", *(f"corner_{n}" for n in range(1, 9)), *(f"edge_midpoint_{n}" for n in range(9, 21))]
_SPLIT_SOURCE = {"repository": "taeinkwon/h2odataset", "file": "README.md"}


def split_of(subject: str, scene: str) -> str:
    if subject == "subject4":
        return "test"
    return "val" if subject == "subject3" and scene in ("k2", "o1", "o2") else "train"


def _sequence_id(match: re.Match[str]) -> str:
    return f"{match['subject']}_{match['scene']}_{match['take']}"


def _policy(rule: str, scope: str) -> dict[str, str]:
    return valid_policy(f"{rule}, and finite", "the dataset's README; there is no QA", scope)


class _Files:
    """One camera's folders of numbered files. Their names are in lower case here, whatever they are in RAW."""

    def __init__(self, converter: Converter, folder: str) -> None:
        self._raw, self.folder = converter.raw, folder
        self._spelling = {name.lower(): name for name in self._raw.folders(folder)}
        names = (name for kind in ("rgb", "depth", *_NUMBERS) for name in self._raw.files(self.of(kind)))
        self.count = 1 + max((int(name[:6]) for name in names if re.fullmatch(r"\d{6}\.(png|txt)", name)), default=-1)

    def of(self, kind: str) -> str:
        return f"{self.folder}{self._spelling.get(kind, kind)}/"

    def has(self, kind: str) -> bool:
        return kind in self._spelling

    def numbers(self, kind: str, *, gaps: bool = False) -> np.ndarray:
        """A row for each frame. With `gaps`, a missing file is a row of zeros."""
        if not self.has(kind):
            raise NotDownloadedError(f"{self.of(kind)} is missing; the download is incomplete.")
        rows = np.zeros((self.count, _NUMBERS[kind]))
        for frame in range(self.count):
            if self._raw.exists(name := f"{self.of(kind)}{frame:06d}.txt") or not gaps:
                rows[frame] = self._raw.numbers(name, _NUMBERS[kind])
        return rows

    def check_codes(self, kind: str, codes: np.ndarray, meaning: str, largest: int) -> None:
        if len(wrong := np.argwhere(~np.isin(codes, range(largest + 1)))):
            raise WarehouseError(
                f"{self.of(kind)}{wrong[0, 0]:06d}.txt has the {meaning} {codes[tuple(wrong[0])]:g}, where a whole "
                f"number from 0 to {largest} was expected; restore it."
            )

    def hands(self, kind: str) -> np.ndarray:
        """`[T,2,N]` without the flags, and NaN where they are 0."""
        values = self.numbers(kind).reshape(self.count, 2, -1)
        self.check_codes(kind, values[..., 0], "flag", 1)
        return nan_where(values[..., 0] == 0, values[..., 1:])

    def objects(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Each frame's class, which is 0 if it has none, and its numbers."""
        values = self.numbers(kind, gaps=True)
        self.check_codes(kind, values[:, 0], "class", len(OBJECTS))
        return values[:, 0].astype(int), values[:, 1:]


class H2O(Converter):
    """H2O 1.1: the subjects' archives (all views, ego or pose) and object.zip, or the unpacked tree."""

    dataset_id = "H2O"
    mano_sides = SIDES
    mano_required = False

    notes = """
A take is the sequence `<subject>_<scene>_<take>`. `cam4` is worn, and `cam0` to `cam3` are fixed. Equal frame numbers
are the same instant. The source states neither timestamps nor a capture rate. The split is the official one, by subject
and scene, for all cameras and frames; the pose lists select frames for a benchmark and are not QA.

| raw | shared |
|---|---|
| `rgb` | `rgb`, encoded losslessly. The pose archives have no images, and give views of labels alone |
| `depth` | `depth`, millimetres to metres; 0 is no reading |
| `cam_intrinsics.txt`, `cam_pose` | pinhole `intrinsic`; `extrinsic`, inverted. The world's origin is not documented |
| `hand_pose` | `keypoints_xyz`, `mano21/v1`; `keypoints_uv` is its projection |
| `hand_pose_mano` | `mano`, reordered. The left shapedirs fix is not applied, as in the official player |
| `obj_pose_rt`, `object/` | the pose of each class that occurs, and its mesh |
| `obj_pose` | the 21 points of its box, numbered as in the official `obj_point_order.jpg` |

A hand whose flag is 0 is invalid. So is an object on frames that name another class or have no file. With `--mano-dir`,
MANO is compared with `hand_pose`, which also catches the faulty parameters of versions before 1.1.

Left out: `rgb256` (a resized copy), and verb and action labels (out of scope; they are not contact).
"""

    def skips(self, name: str) -> bool:
        return bool(_UNUSED.search(name)) or ("depth" in self.without and bool(re.search(r"/cam\d/depth/", name)))

    def belongs_to(self, name: str) -> str | None:
        match = _VIEW.fullmatch(name)
        return f"{_sequence_id(match)}/{match['camera']}" if match else None

    def units(self) -> Iterator[Unit]:
        views = [match for name in self.raw.glob("**/cam?/") if (match := _VIEW.fullmatch(name))]
        if not views:
            return
        self.meshes = {} if "objects" in self.without else self._find_meshes()
        self._centres: dict[str, np.ndarray] = {}
        if self.mano is None and "mano" not in self.without:
            say("Without --mano-dir, the MANO parameters are not compared with the keypoints.")
        for match in views:
            inputs = [match[0], *(name for names in self.meshes.values() for name in names)]
            data = match[0], split_of(match["subject"], match["scene"])
            yield Unit(_sequence_id(match), [match["camera"]], inputs, data, _Files(self, match[0]).count)

    def _find_meshes(self) -> dict[str, list[str]]:
        meshes: dict[str, list[str]] = {}
        for name in self.raw.glob("**/*/*.obj"):
            folder = name.split("/")[-2]
            if (kind := _PLAYER_NAMES.get(folder, folder)) in OBJECTS:
                meshes.setdefault(kind, []).append(name)
        if not meshes:
            raise NotDownloadedError(
                f"{self.given} holds no object meshes; put object.zip there, or go on with --without objects."
            )
        return meshes

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        (folder, split), (camera,) = unit.data, unit.cameras
        files, calibration = _Files(self, folder), f"{folder}cam_intrinsics.txt"
        if not files.count:
            raise NotDownloadedError(f"{folder} holds no frames; the download is incomplete.")
        *lens, width, height = self.raw.numbers(calibration, 6)
        with release.view(
            unit.sequence_id,
            camera,
            view_type="ego" if camera == "cam4" else "exo",
            split=split,
            split_scheme="subject_and_scene",
            split_source=_SPLIT_SOURCE,
            image_size=(int(width), int(height)),
            source=self.raw.locator(folder),
        ) as view:
            view.write("intrinsic", repeat(pinhole(*lens), files.count))
            self.declare(view, "intrinsic", calibration, "fx fy cx cy, which the official player takes as undistorted")
            view.write("extrinsic", invert(files.numbers("cam_pose").reshape(-1, 4, 4)))
            self.declare(view, "extrinsic", files.of("cam_pose"), "inverted; the world is the take's own")
            self._write_hands(view, files, pinhole(*lens))
            if "objects" not in self.without:
                self._write_objects(view, files)
            self._write_frames(view, files, unit)

    def _write_frames(self, view: ViewWriter, files: _Files, unit: Unit) -> None:
        has_images = files.has("rgb") or files.has("depth")
        has_depth = has_images and "depth" not in self.without
        for frame in range(files.count):
            colour, depth = (f"{files.of(kind)}{frame:06d}.png" for kind in ("rgb", "depth"))
            view.append(
                rgb=self.raw.read(colour) if has_images else None,
                depth=self.raw.depth(depth, per_metre=1000) if has_depth else None,
                source=self.raw.locator(colour if has_images else f"{files.of('hand_pose')}{frame:06d}.txt"),
                source_frame_id=frame,
                sync_id=f"{unit.sequence_id}/{frame}",
            )
        self.declare(view, "rgb", files.of("rgb"), "the PNG files' pixels")
        self.declare(view, "depth", files.of("depth"), "divided by 1000", depth_origin="measured", source_lossy=False)
        if not has_images:
            say(f"{unit.cameras[0]} has no images in RAW, so its view holds labels only.")
            for name in ("rgb", "depth"):
                view.unavailable(name, "RAW holds this view's labels, but no images")

    def _write_hands(self, view: ViewWriter, files: _Files, intrinsic: np.ndarray) -> None:
        xyz, source = files.hands("hand_pose").reshape(-1, 2, 21, 3), files.of("hand_pose")
        policy = _policy("the hand's flag is 1", "each hand on each frame; one flag for all its values")
        view.write("keypoints_xyz", xyz)
        view.write("keypoints_uv", project(xyz, intrinsic))
        self.declare(view, "keypoints_xyz", source, "hand_pose, in its own order", valid_policy=policy)
        self.declare(
            view, "keypoints_uv", source, "hand_pose, projected by the intrinsic", kind="derived", valid_policy=policy
        )
        if "mano" in self.without:
            return
        values, source = files.hands("hand_pose_mano"), files.of("hand_pose_mano")
        motion = join_motion(values[..., 3:51], values[..., 51:], values[..., :3])
        if self.mano:
            with reading(source):
                self.mano.check(view, motion, xyz, MANOPTH_TIPS, limit=0.01)
        view.write("mano", motion)
        method = f"reordered; {'' if self.mano else 'not '}compared with hand_pose"
        profile = model_profile(left_shapedirs_fix=False)
        self.declare(view, "mano", source, method, model_profile=profile, valid_policy=policy)

    def _write_objects(self, view: ViewWriter, files: _Files) -> None:
        (posed, poses), (boxed, boxes) = files.objects("obj_pose_rt"), files.objects("obj_pose")
        policy = _policy("the frame has a file that names this class", "each frame")
        for number in sorted({*posed.tolist(), *boxed.tolist()} - {0}):
            name, source = OBJECTS[number - 1], self.raw.locator(files.of("obj_pose_rt"))
            pose = nan_where(posed != number, poses.reshape(-1, 4, 4))
            points = nan_where(boxed != number, boxes.reshape(-1, 21, 3))
            mesh = self._mesh(name)
            centre = move_points(pose, self._centres[name])
            title = f"{name}: obj_pose's centre against the posed mesh's"
            check_residual(view, title, centre, points[:, :1], limit=0.05, unit="m")
            thing = view.add_object(name, source=source, category_id=name, source_object_id=number)
            thing.add_mesh(name, **self.raw.mesh(mesh))
            thing.write("pose", pose, provenance=provenance("source", "obj_pose_rt"), valid_policy=policy)
            thing.write(
                "keypoints",
                points,
                keypoint_schema="h2o_box21/v1",
                keypoint_names=_POINTS,
                provenance=provenance("source", "obj_pose, numbered as in the dataset's obj_point_order.jpg"),
                source_locator=self.raw.locator(files.of("obj_pose")),
                valid_policy=policy,
            )

    def _mesh(self, name: str) -> str:
        """The class's OBJ file. The centre of its bounds is kept for all of this worker's views."""
        found = self.meshes.get(name, [])
        if len(found) != 1:
            listed = ", ".join(found) or "none"
            raise WarehouseError(f"RAW must hold one OBJ file in a folder {name}, as object.zip does; it has {listed}.")
        if name not in self._centres:
            vertices = parse_obj(self.raw.read(found[0]), found[0]).vertices
            self._centres[name] = np.mean([vertices.min(0), vertices.max(0)], 0, keepdims=True)
        return found[0]
