"""OakInk2: long two-handed tasks under motion capture, before 3 fixed cameras and a worn one."""

import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.contract.wavefront import dependencies, format_obj, parse_obj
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
    join_motion,
    provenance,
    quaternion_matrix,
    reading,
    safe_id,
    say,
    split_name,
)
from .toolkit.mocap import index_matches, write_world_hands
from .toolkit.pickled_tensors import TENSOR_GLOBALS

_KEY = r"(?P<scene>scene_\d\d__\w+)(?:/|\+\+|%2[Bb]%2[Bb])(?P<take>[\w-]+)"
_SEQUENCE_FILE = re.compile(rf"(?:.*/)?{_KEY}\.(?:tar|pkl)")
_VIEW = re.compile(rf"(?:.*/)?{_KEY}/(?:.*/)?(?P<serial>\d+)/")
_UNUSED = re.compile(r"(^|/)((program\w*|object_preview)(\.tar|/)|affordance_part/)")
_VIEW_TYPES = {"egocentric": "ego", "allocentric_top": "exo", "allocentric_left": "exo", "allocentric_right": "exo"}
_DROPPED_SHARE = 0.02  # A view that lacks more of its images is taken for an incomplete download.
_POLICY = {
    "rule": "the image's frame id has a record and an extrinsic, and both are finite",
    "source": "the source has no QA and documents no placeholder",
    "scope": "each frame",
}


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


def _ply_as_obj(data: bytes) -> bytes:
    try:
        import trimesh
    except ImportError as error:
        raise WarehouseError(
            "reading PLY needs trimesh: pip install 'hwdata[oakink2]', or go on with --without objects."
        ) from error
    mesh: Any = trimesh.load(io.BytesIO(data), "ply", process=False, fix_texture=False, skip_materials=True)
    if not len(getattr(mesh, "faces", ())):
        raise ValueError("it has no faces")
    return mesh.export(file_type="obj", include_normals=False, include_texture=False, header=None).encode()


class OakInk2(Converter):
    """OakInk2: the tars of data/, the pickles of anno_preview/ and object_raw.tar, or the unpacked tree."""

    dataset_id = "OakInk2"
    mano_sides = SIDES
    meshes = Option("Take meshes from object_raw or object_repair.", default="raw", choices=("raw", "repair"))
    splits = Option("The folder of OakInk2-TaMF's train.txt, val.txt and test.txt.", Path, metavar="DIR")

    notes = """
A recording is the sequence `<scene>__<subject>++seq__<hash>__<date>`, and each camera's serial a view. An image's
number is its frame id in the 120 Hz motion capture, and equal ids are the same instant. The source has no timestamps.
The download has no split; with `--splits`, it is that of the authors' OakInk2-TaMF.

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
                for line in lists.lines(name := lists.find(f"{split}.txt")):
                    if not (match := re.fullmatch(_KEY, line)):
                        raise WarehouseError(f"{name}: {line[:100]!r} is not a sequence's key; keep one on each line.")
                    if splits.setdefault(_sequence_id(match), split) != split:
                        raise WarehouseError(f"{name}: {line} is in another split too; restore the lists.")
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
                source_frame_id=frame,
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
            source = self.raw.locator(name, key=f"{key}/{camera}")
            view.declare(component, provenance=provenance("source", method), source_locator=source)
        if self.mano and labels.motion is not None:
            method = "quaternions to axis-angle, and the rest wrist taken from tsl"
            fields = {"source_locator": self.raw.locator(name, key="raw_mano"), "valid_policy": _POLICY}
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
        name, mesh = found[0], self.raw.mesh(found[0])
        with reading(name):
            if name.endswith(".ply"):
                mesh["obj"] = _ply_as_obj(mesh["obj"])
                return mesh | {"provenance": provenance("format_conversion", "PLY to OBJ")}
            try:
                for path in dependencies(split_name(name)[1], mesh["read"]):
                    mesh["read"](path)
            except NotDownloadedError:  # The toolkit never opens materials, so nothing says that they are shipped.
                say(f"{name} names a material or texture that RAW lacks, so only its geometry is kept.")
                mesh["obj"] = format_obj(*parse_obj(mesh["obj"], name))
                return mesh | {"provenance": provenance("format_conversion", "vertices and faces only")}
        return mesh | {"provenance": provenance("source", "copied")}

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
