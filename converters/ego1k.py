"""Ego-1K: short clips of hands, filmed by 12 synchronised cameras around a worn headset."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import Converter, Raw, Unit, check_residual, provenance, reading, say, split_name

CAMERAS = tuple(f"200-{number}" for number in range(1, 13))

_SHARD = re.compile(r"(?:.*/)?(?P<scene>\d+)-(?P<number>\d{4})\.tar")
_MEMBER = re.compile(r"(?P<stem>(?:.*/)?(?P<frame>\d{6}))\.(?P<field>metadata\.json|200-\d+\.png)")
_SPLIT = re.compile(r"(?:.*/)?(train|test)/(?:\d+/)*[^/]*")
_RIG_METRES = 0.01, 1.0
_CHECK_FRAMES_APART, _FEWEST_MATCHES = 30, 50

_Row = tuple[float, float, float, float]


class _Lens(msgspec.Struct):
    K: tuple[tuple[float, float, float], tuple[float, float, float], tuple[float, float, float]]
    E: tuple[_Row, _Row, _Row, _Row]


class _Metadata(msgspec.Struct):
    scene_id: str
    frame_id: int
    timestamp_ns: int
    rig_calibration: dict[str, _Lens]
    pose: tuple[_Row, _Row, _Row, _Row] | None = None


class _Shot(NamedTuple):
    """One camera's image of one frame, with `T_camera_from_world`."""

    image: str
    intrinsic: np.ndarray
    extrinsic: np.ndarray


def _matches(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`[N,2,2]`: the pixels at which both images show the same distinctive corner."""
    detector = cv2.ORB.create(2000)
    (first, left), (second, right) = (detector.detectAndCompute(image, None) for image in (one, other))
    pairs = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(left, right, k=2) if first and len(second) > 1 else []
    sure = [best for best, rival in pairs if best.distance < 0.7 * rival.distance]
    return np.reshape([(first[match.queryIdx].pt, second[match.trainIdx].pt) for match in sure], (-1, 2, 2))


def _check_poses(view: ViewWriter, tree: Raw, shots: Sequence[_Shot]) -> None:
    """The source does not document its camera axes. If ours are right, what stands still keeps to its epipolar line."""
    view.report["matches_for_pose_check"] = 0
    if len(shots) < 2:
        return
    one, other = shots[0], shots[min(_CHECK_FRAMES_APART, len(shots) - 1)]
    pixels, after = _matches(tree.image(one.image), tree.image(other.image)), other.extrinsic
    motion = after @ np.linalg.inv(one.extrinsic)
    view.report["matches_for_pose_check"] = len(pixels)
    if len(pixels) < _FEWEST_MATCHES or np.allclose(motion[:3, 3], 0):
        return
    rays = np.insert(pixels[:, 0], 2, 1, axis=1) @ np.linalg.inv(one.intrinsic).T
    lines = np.cross(motion[:3, 3], rays @ motion[:3, :3].T) @ np.linalg.inv(other.intrinsic)
    lines /= np.linalg.norm(lines[:, :2], axis=1, keepdims=True)
    gaps = (lines[:, :2] * pixels[:, 1]).sum(1) + lines[:, 2]
    still = np.argsort(np.abs(gaps))[: len(gaps) // 2]  # The other half may be hands, or false matches.
    found, limit = pixels[still, 1], 0.03 * other.intrinsic[0, 2]
    nearest = found - gaps[still, None] * lines[still, :2]
    check_residual(view, "image features against the poses' epipolar lines", found, nearest, limit=limit, unit="px")


class Ego1K(Converter):
    """Ego-1K: shards/<split>/<scene>/<scene>-0000.tar and so on, or their unpacked members, for any of the scenes."""

    dataset_id = "Ego1K"

    notes = """
A scene is a sequence, and each of its 12 cameras a view. Equal `frame_id`s are the same instant. The clock and the
world frame are taken as private to each scene.

| raw | shared |
|---|---|
| `<frame>.200-<n>.png` | `rgb`, encoded losslessly. A frame that lacks one camera's image is invalid in that view |
| `K` | `intrinsic`, unchanged. The source does not say where its pixel centres lie, so it may be half a pixel off |
| `pose`, `E` | `extrinsic`, the inverse of `pose @ E`; invalid on frames without a `pose` |
| `timestamp_ns` | `timestamp_ns` |
| the folder `train` or `test` | `split` |

The source documents neither its camera axes nor its unit of length. The rig must measure between 1 cm and 1 m, and each
view's report compares the poses with features matched between two of its frames, where at least 50 match.

Left out: `source`, `lux_bins` and `tags` (no field in the contract), `pose` and `E` on their own (only their product
has a component), and the parquet indexes (the same metadata again). The source has no depth, hands, objects or masks.
"""

    def defers(self, archive: str) -> bool:
        return bool(_SHARD.fullmatch(archive))

    def belongs_to(self, name: str) -> str | None:
        return match["scene"] if (match := _SHARD.fullmatch(name)) else None

    def units(self) -> Iterator[Unit]:
        shards = defaultdict(list)
        for name in self.raw.glob("**/*-????.tar"):
            if scene := self.belongs_to(name):
                shards[scene].append(name)
        folders = (folder for folder in self.raw.glob("**/*/") if re.fullmatch(r"(.*/)?\d+/", folder))
        unpacked = {
            folder.split("/")[-2]: [folder] for folder in folders if self.raw.glob("*.metadata.json", under=folder)
        }
        indexes = {name.rpartition("-")[2].removesuffix(".parquet"): name for name in self.raw.glob("**/*-*.parquet")}
        for scene, inputs in sorted((unpacked | shards).items()):
            yield Unit(scene, CAMERAS, inputs, indexes.get(scene))

    def _check_shards(self, unit: Unit) -> None:
        """The parquet index names the last shard in plain text, among its columns' statistics."""
        scene = unit.sequence_id
        found = [int(match["number"]) for name in unit.inputs if (match := _SHARD.fullmatch(name))]
        named = re.findall(rb"%b-(\d{4})\.tar" % scene.encode(), self.raw.read(unit.data)) if unit.data else []
        if missing := sorted({*range(max([*found, *map(int, named)]) + 1)} - {*found}):
            raise NotDownloadedError(f"the shard {scene}-{missing[0]:04d}.tar is missing; download it.")

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        if not self.defers(unit.inputs[0]):
            self._write(unit, release, self.raw, self.raw.glob("*", under=unit.inputs[0]))
            return
        self._check_shards(unit)
        with self.open_deferred(unit.inputs) as members:
            self._write(unit, release, members, members.glob("**/*"))

    def _read_metadata(self, tree: Raw, names: list[str], scene: str) -> dict[str, _Metadata]:
        """By the name that a frame's files begin with, in order."""
        stems = {match["stem"]: int(match["frame"]) for name in names if (match := _MEMBER.fullmatch(name))}
        if not stems:
            raise WarehouseError("its shards hold no <frame>.metadata.json; download them again.")
        frames = {}
        for stem in sorted(stems, key=stems.__getitem__):
            name = f"{stem}.metadata.json"
            meta = frames[stem] = tree.json(name, _Metadata)
            if (meta.scene_id, meta.frame_id) != (scene, stems[stem]):
                raise WarehouseError(f"{name} describes frame {meta.frame_id} of scene {meta.scene_id}; restore it.")
            with reading(name):
                span = np.ptp([np.array(meta.rig_calibration[camera].E)[:3, 3] for camera in CAMERAS], axis=0).max()
            if not _RIG_METRES[0] < span < _RIG_METRES[1]:
                raise WarehouseError(f"{name}: its cameras lie {span:g} apart, which cannot be metres; restore it.")
        return frames

    def _write(self, unit: Unit, release: ReleaseWriter, tree: Raw, names: list[str]) -> None:
        scene, frames = unit.sequence_id, self._read_metadata(tree, names, unit.sequence_id)
        dense = (np.diff([meta.frame_id for meta in frames.values()]) == 1).all()
        split = _SPLIT.fullmatch(f"{self.raw.root.as_posix()}/{unit.inputs[0]}")
        source = {"file": split_name(unit.inputs[0])[0] or "."}
        shots: dict[str, list[_Shot]] = {camera: [] for camera in unit.cameras}
        with ExitStack() as stack:
            views = {
                camera: stack.enter_context(
                    release.view(
                        scene,
                        camera,
                        view_type="ego",
                        split=split[1] if split else "unknown",
                        split_scheme="official",
                        split_source=source,
                        split_reason="the scene is not in a folder named train or test",
                        sampling="dense" if dense else "sparse",
                        source_fps=60,
                        clock_domain=f"{scene}/device",
                        source=source,
                    )
                )
                for camera in unit.cameras
            }
            for stem, meta in frames.items():
                for camera, view in views.items():
                    if shot := self._append(view, tree, stem, meta, camera):
                        shots[camera].append(shot)
            for camera, view in views.items():
                if not shots[camera]:
                    raise NotDownloadedError(f"there is no image of camera {camera}; the download is incomplete.")
                if missing := len(frames) - len(shots[camera]):
                    say(f"camera {camera} lacks {missing} of {len(frames)} images; they are invalid.")
                _check_poses(view, tree, [shot for shot in shots[camera] if np.isfinite(shot.extrinsic).all()])
                view.declare("rgb", provenance=provenance("format_conversion", f"*.{camera}.png, encoded losslessly"))
                view.declare("intrinsic", provenance=provenance("source", "K of rig_calibration in *.metadata.json"))
                method = "inverse(pose @ E) of *.metadata.json; the world is the headset's, for this scene only"
                view.declare("extrinsic", provenance=provenance("format_conversion", method))
        if not dense:
            say("its frame numbers have gaps, so its views are sparse.")

    @staticmethod
    def _append(view: ViewWriter, tree: Raw, stem: str, meta: _Metadata, camera: str) -> _Shot | None:
        image, lens = f"{stem}.{camera}.png", meta.rig_calibration[camera]
        exists = tree.exists(image)
        with reading(f"{stem}.metadata.json"):  # E is not quite a rotation, so its transpose would not do.
            extrinsic = np.linalg.inv(np.matmul(meta.pose, lens.E)) if meta.pose else np.full((4, 4), np.nan)
        with reading(image):
            view.append(
                rgb=tree.read(image) if exists else None,
                intrinsic=lens.K,
                extrinsic=extrinsic,
                timestamp_ns=meta.timestamp_ns,
                source=tree.locator(image if exists else f"{stem}.metadata.json"),
                source_frame_id=meta.frame_id,
                sync_id=f"{meta.scene_id}/{meta.frame_id}",
            )
        return _Shot(image, np.array(lens.K), extrinsic) if exists else None
