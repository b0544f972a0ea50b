"""OakInk2: long two-handed tasks under motion capture, before 3 fixed cameras and a worn one."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.writing.objects import ObjectWriter
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import (
    MANOPTH_TIPS,
    SIDES,
    Converter,
    Failure,
    Mano,
    Option,
    Unit,
    UsageError,
    archive_stem,
    axis_angle,
    index_matches,
    join_motion,
    obj_mesh,
    ply_mesh,
    provenance,
    quaternion_matrix,
    reading,
    require,
    safe_id,
    say,
    valid_policy,
    write_world_hands,
)
from .toolkit.pickled_tensors import TENSOR_GLOBALS

_KEY = r"(?P<scene>scene_\d\d__\w+)(?:/|\+\+|%2[Bb]%2[Bb])(?P<take>[\w-]+)"
_SEQUENCE_FILE = re.compile(rf"(?:.*/)?{_KEY}\.(?:tar|pkl)")
_VIEW = re.compile(rf"(?:.*/)?{_KEY}/(?:.*/)?(?P<serial>\d+)/")
_UNUSED = re.compile(r"(^|/)((program\w*|object_preview)(\.tar|/)|affordance_part/)")
_VIEW_TYPES = {"egocentric": "ego", "allocentric_top": "exo", "allocentric_left": "exo", "allocentric_right": "exo"}
_DROPPED_SHARE = 0.02  # A view that lacks more of its images is taken for an incomplete download.
_POLICY = valid_policy(
    "the image's frame id has a record and an extrinsic, and both are finite",
    "the source has no QA and documents no placeholder",
)


class _Take(NamedTuple):
    """Names in RAW: the annotation, and each serial's folder."""

    annotation: str
    folders: dict[str, str]
    split: str


class _Labels(NamedTuple):
    """A sequence's annotation on the frames that have images, in the world. Cameras go by their names."""

    frames: list[int]
    names: dict[str, str]
    intrinsics: dict[str, np.ndarray]
    extrinsics: dict[str, np.ndarray]
    poses: dict[str, np.ndarray]
    motion: np.ndarray | None


def _sequence_id(match: re.Match[str]) -> str:
    return f"{match['scene']}++{match['take']}"


def _on_frames(
    records: Mapping[int, Any], frames: list[int], shape: tuple[int, ...], of: Callable[[Any], Any] = np.asarray
) -> np.ndarray:
    """Records go by frame id, never by position. One that is absent is NaN."""
    values = np.full((len(frames), *shape), np.nan)
    for row, frame in enumerate(frames):
        if (record := records.get(frame)) is not None:
            values[row] = np.reshape(of(record), shape)
    return values


def _world_motion(mano: Mano, records: Mapping[int, Any], frames: list[int]) -> np.ndarray:
    def both(key: str, *shape: int) -> np.ndarray:
        hands = [{frame: record.get(f"{side}__{key}") for frame, record in records.items()} for side in ("lh", "rh")]
        return np.stack([_on_frames(hand, frames, shape, lambda tensor: tensor.numpy()) for hand in hands], 1)

    pose = axis_angle(quaternion_matrix(both("pose_coeffs", 16, 4), "wxyz")).reshape(-1, 2, 48)
    motion = join_motion(pose, both("betas", 10), both("tsl", 3))
    motion[..., 58:] -= mano.rest_wrist(motion)
    return motion


class OakInk2(Converter):
    """OakInk2: the tars of data/, the pickles of anno_preview/ and object_raw.tar, or the unpacked tree."""

    dataset_id = "OakInk2"
    mano_sides = SIDES
    meshes = Option("Take meshes from object_raw or object_repair.", default="raw", choices=("raw", "repair"))
    splits = Option("The folder of OakInk2-TaMF's train.txt, val.txt and test.txt.", Path, metavar="DIR")

    notes = """
A recording is the sequence `<scene>__<subject>++seq__<hash>__<date>`, and each camera's serial a view. An image's
number is its frame id in the 120 Hz motion capture, and equal ids are the same instant. The source has no timestamps.
The views are dense, since no image is left out: `source_frame_id` is the image's name, and `annotation_matches` has
the id. The download has no split; with `--splits`, it is that of the authors' OakInk2-TaMF.

| raw | shared |
|---|---|
| `<serial>/*.png` | `rgb`, encoded losslessly; JPEG files would be copied. A dropped image is an invalid frame |
| `cam_intr`, `cam_extr` | pinhole `intrinsic` and `extrinsic`. The world is motion capture's |
| `raw_mano` | `mano`, from quaternions and the wrist's position; the left shapedirs fix is not applied |
| | keypoints, derived from MANO with the toolkit's fingertips; `--without mano` leaves them out too |
| `obj_transf`, `align_ds`, `obj_desc.json` | one object for each tracked rigid part, with its pose, mesh and name |
| `object_part_tree.json`, if RAW has it | `articulation.json`: the whole that the part belongs to, without joints |

PLY meshes become OBJ, with their vertex colours. An OBJ whose material files are absent keeps its geometry only.

Left out: motion capture frames without an image, SMPL-X, task programs and affordance labels (out of scope; the objects
of a task step are not contact), and the `affordance_part` meshes (their frame is not documented).
"""

    def prepare(self) -> None:
        if self.splits and self.splits.suffix == ".txt":
            raise UsageError(f"--splits is {self.splits}; give the folder that holds train.txt, val.txt and test.txt")

    def mount(self, archive: str) -> str:
        """Whether or not a tar has a top folder, its members then lie somewhere below its own name."""
        return archive_stem(archive)

    def skips(self, name: str) -> bool:
        other = "repair" if self.meshes == "raw" else "raw"
        return bool(_UNUSED.search(name)) or name.endswith(f"object_{other}.tar")

    def belongs_to(self, name: str) -> str | None:
        return _sequence_id(match) if (match := _SEQUENCE_FILE.fullmatch(name)) else None

    def _nearest(self, pattern: str) -> str:
        """A tar and its unpacked copy may both be there."""
        return min(self.raw.glob(pattern), key=len, default="")

    def units(self) -> Iterator[Unit | Failure]:
        folders: dict[str, dict[str, str]] = {}
        for name in sorted(self.raw.glob("**/scene_*/**/*/"), key=len):
            if match := _VIEW.fullmatch(name):
                folders.setdefault(_sequence_id(match), {}).setdefault(match["serial"], name)
        if not folders:
            return
        pickles = sorted(self.raw.glob("**/*.pkl"), key=lambda name: "anno_preview/" in name)
        annotations = {self.belongs_to(name): name for name in pickles if not self.skips(name)}
        shared, splits = [] if "objects" in self.without else self._find_objects(), self._read_splits()
        for sequence_id, views in sorted(folders.items()):
            if sequence_id not in annotations:
                yield Failure(sequence_id, f"anno_preview/{sequence_id}.pkl is missing; download it.")
                continue
            take = _Take(annotations[sequence_id], views, splits.get(sequence_id, "unknown"))
            count = len(self.raw.files(min(views.values())))
            yield Unit(sequence_id, sorted(views), [take.annotation, *views.values(), *shared], take, count)

    def _find_objects(self) -> list[str]:
        """Read the small tables about objects, and give their names."""
        self.models = self._nearest(f"**/object_{self.meshes}/**/align_ds/")
        if not self.models:
            raise NotDownloadedError(
                f"{self.given} holds no meshes; put object_{self.meshes}.tar there, or go on with --without objects."
            )
        if self.raw.glob("*/*.ply", self.models):
            require("oakink2", "trimesh")
        described = self.models.removesuffix("align_ds/") + "obj_desc.json"
        self.tree_file, attributes = map(self._nearest, ("**/object_part_tree.json", "**/object_affordance.json"))
        self.descriptions, self.attributes = self._table(described, dict), self._table(attributes, dict)
        self.children = self._table(self.tree_file, list[str])
        return [name for name in (described, attributes, self.tree_file) if name]

    def _table(self, name: str, kind: Any) -> dict[str, Any]:
        """By object id. RAW need not have it."""
        return self.raw.json(name, dict[str, kind]) if self.raw.entry(name) else {}

    def _read_splits(self) -> dict[str, str]:
        splits: dict[str, str] = {}
        if self.splits:
            lists = self.open_other(self.splits)
            for split in ("train", "val", "test"):
                for match in lists.listing(name := lists.find(f"{split}.txt"), _KEY, "a sequence's key"):
                    if splits.setdefault(_sequence_id(match), split) != split:
                        raise WarehouseError(f"{name}: {match[0]} is in another split too; restore the lists.")
        return splits

    def _read_labels(self, name: str) -> _Labels:
        content = self.raw.pickle(name, TENSOR_GLOBALS)
        with reading(name):
            frames, cameras = [int(frame) for frame in content["frame_id_list"]], content["cam_selection"]
            objects = [] if "objects" in self.without else content["obj_list"]
            return _Labels(
                frames,
                {str(serial): camera for serial, camera in content["cam_def"].items() if camera in cameras},
                {camera: _on_frames(content["cam_intr"][camera], frames, (3, 3)) for camera in cameras},
                {camera: _on_frames(content["cam_extr"][camera], frames, (4, 4)) for camera in cameras},
                {part: _on_frames(content["obj_transf"].get(part, {}), frames, (4, 4)) for part in objects},
                _world_motion(self.mano, content["raw_mano"], frames) if self.mano else None,
            )

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        take = unit.data
        labels = self._read_labels(take.annotation)
        if unknown := sorted(take.folders.keys() - labels.names.keys()):
            raise WarehouseError(
                f"{take.annotation} has the cameras {', '.join(labels.names)}, but not {unknown[0]}; remove that "
                "folder, or download both again."
            )
        if absent := sorted(labels.names.keys() - take.folders.keys()):
            say(f"RAW holds no images of {', '.join(f'{labels.names[serial]} ({serial})' for serial in absent)}.")
        meshes = {part: self._read_mesh(part) for part in labels.poses}
        for serial in unit.cameras:
            camera, folder = labels.names[serial], take.folders[serial]
            with release.view(
                unit.sequence_id,
                serial,
                view_type=_VIEW_TYPES.get(camera, "unknown"),  # type: ignore[arg-type]
                split=take.split,
                split_scheme="OakInk2-TaMF" if self.splits else None,
                split_source={"repository": "oakink/OakInk2-TaMF", "file": "asset/split"} if self.splits else None,
                split_reason="the lists of --splits lack it" if self.splits else "the download declares no split",
                source_fps=30,
                selection=f"every image of {camera}; motion capture frames without an image are left out",
                source=self.raw.locator(folder),
            ) as view:
                matched = self._write_labels(view, take.annotation, labels, camera, meshes)
                self._write_frames(view, unit.sequence_id, folder, labels.frames, matched)

    def _write_frames(
        self, view: ViewWriter, sequence_id: str, folder: str, frames: list[int], matched: dict[str, np.ndarray]
    ) -> None:
        names = (name for name in self.raw.files(folder) if re.fullmatch(r"\d+\.(png|jpg)", name))
        images = {int(name[:-4]): folder + name for name in names}  # A PNG comes after a JPEG of its number, and wins.
        if missing := [frame for frame in frames if frame not in images]:
            problem = f"{folder} lacks {len(missing):,} of its {len(frames):,} images, from frame id {missing[0]}"
            if len(missing) > math.ceil(_DROPPED_SHARE * len(frames)):
                raise NotDownloadedError(f"{problem}; the download is incomplete.")
            say(f"{problem}; those frames are invalid.")
            view.report["frame_ids_without_an_image"] = missing
        for row, frame in enumerate(frames):
            view.append(
                rgb=self.raw.read(images[frame]) if frame in images else None,
                source=self.raw.locator(images.get(frame, folder)),
                source_frame_id=f"{frame:06d}",  # Its name: the number counts frames of motion capture.
                sync_id=f"{sequence_id}/{frame}",
                annotation_matches=index_matches((key for key, found in matched.items() if found[row]), frame) or None,
            )
        view.declare("rgb", provenance=provenance("format_conversion", "the images of frame_id_list"))

    def _write_labels(
        self, view: ViewWriter, name: str, labels: _Labels, camera: str, meshes: dict[str, dict[str, Any]]
    ) -> dict[str, np.ndarray]:
        """Gives, by component, the frames that have a record from motion capture."""
        intrinsic, extrinsic, written = labels.intrinsics[camera], labels.extrinsics[camera], {}
        for component, key, values, method in (
            ("intrinsic", "cam_intr", intrinsic, "cam_intr, which the toolkit takes as undistorted"),
            ("extrinsic", "cam_extr", extrinsic, "cam_extr; the world is motion capture's frame"),
        ):
            view.write(component, values)
            self.declare(view, component, self.raw.locator(name, key=f"{key}/{camera}"), method, kind="source")
        if self.mano and labels.motion is not None:
            method = "quaternions to axis-angle, and the rest wrist taken from tsl"
            fields: dict[str, Any] = {"source_locator": self.raw.locator(name, key="raw_mano"), "valid_policy": _POLICY}
            write_world_hands(view, self.mano, labels.motion, extrinsic, (intrinsic,), MANOPTH_TIPS, method, **fields)
            written["mano"] = labels.motion
        for part, pose in labels.poses.items():
            source, title = self.raw.locator(name, key=f"obj_transf/{part}"), self.descriptions.get(part, {})
            thing = view.add_object(safe_id(part), source=source, source_object_id=part, name=title.get("obj_name"))
            moved = provenance("format_conversion", "obj_transf, from the world to the camera")
            thing.write("pose", extrinsic @ pose, provenance=moved, valid_policy=_POLICY)
            self._write_whole(thing, part, thing.add_mesh("model", **meshes[part]))
            written[f"object/{safe_id(part)}/pose"] = pose
        return {key: np.isfinite(values).any((1, 2)) for key, values in written.items()}

    def _read_mesh(self, part: str) -> dict[str, Any]:
        folder = f"{self.models}{part}/"
        found = [folder + name for name in self.raw.files(folder) if name.endswith((".obj", ".ply"))]
        if len(found) != 1:
            raise WarehouseError(
                f"{folder} holds {len(found)} OBJ or PLY files, not one; download object_{self.meshes}.tar again."
            )
        return (ply_mesh if found[0].endswith(".ply") else obj_mesh)(self.raw, found[0])

    def _write_whole(self, thing: ObjectWriter, part: str, mesh_ref: str) -> None:
        """The containment tree that holds `part`. Its other tracked parts are objects of their own."""
        parents = {child: parent for parent, children in self.children.items() for child in children}
        chain = [part]
        while chain[-1] in parents and parents[chain[-1]] not in chain:
            chain.append(parents[chain[-1]])
        nodes: list[tuple[str, str | None]] = [(chain[-1], None)]
        for node, _ in nodes:
            nodes += [(child, node) for child in self.children.get(node, ()) if child not in dict(nodes)]
        if len(nodes) > 1:
            parts = [
                {
                    "part_id": node,
                    "parent_id": parent,
                    "mesh_ref": mesh_ref if node == part else None,
                    "is_instance": self.attributes.get(node, {}).get("is_instance"),
                    "source_has_model": self.attributes.get(node, {}).get("has_model"),
                }
                for node, parent in nodes
            ]
            described = provenance("format_conversion", "the tree of the whole that this object is a part of")
            thing.articulate(parts, provenance=described, source_locator=self.raw.locator(self.tree_file))
