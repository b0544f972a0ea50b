"""The catalog's groups for frames, videos, cameras and hands. Invalid values are stored as zeros."""

import re

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from hwdata.contract.errors import UnsupportedError, WarehouseError, located
from hwdata.contract.files import open_registered
from hwdata.contract.metainfo import Component, check_word
from hwdata.contract.registry import CAMERAS, KEYPOINT_SCHEMAS, VOCABULARY
from hwdata.contract.rows import FrameRow
from hwdata.reading.arrays import is_whole_hand
from hwdata.reading.table import Columns, Group, Spec
from hwdata.reading.video import VideoFile
from hwdata.reading.view import View

SPLITS = VOCABULARY["split"]

_FRAME_NUMBER = re.compile(r"[0-9]{1,18}")


class ViewEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    dataset_id: str
    release_id: str
    sequence_id: str
    camera_id: str
    num_frames: int
    width: int
    height: int
    view_type: str
    sampling: str

    @property
    def ids(self) -> tuple[str, str, str, str]:
        return self.dataset_id, self.release_id, self.sequence_id, self.camera_id


def with_validity(name: str, shape: tuple[int, ...], valid_ndim: int = 0, dtype: str = "<f4") -> Spec:
    return {name: (dtype, shape), f"{name}_valid": ("?", shape[:valid_ndim])}


def masked(view: View, key: str, name: str) -> dict[str, np.ndarray]:
    """A component or attribute of the view as the columns `name` and `<name>_valid`."""
    values, valid = view.array(key)
    values = values.astype(np.float32)
    values[~valid] = 0
    return {name: values, f"{name}_valid": valid}


def present_video(view: View, component: Component) -> VideoFile:
    """The component's video, which must have been downloaded."""
    file = view.video_file(component)
    view.touch(file.ref)
    with located(view.folder, component.key), open_registered(f"{view.folder}/{file.ref}", file.ref):
        return file


def _views(view: View) -> Columns:
    info = view.info
    ids = info.dataset_id, info.release_id, info.sequence_id, info.camera_id
    return Columns({}, ViewEntry(*ids, info.num_frames, *info.camera.image_size, info.view_type, info.sampling.type))


def _frame_rows(view: View) -> list[FrameRow]:
    with located(view.folder, "frames"):
        return view.rows(view.info.sampling.frames_ref, FrameRow)


def _frame_number(source_id: object) -> int | None:
    if type(source_id) is int:
        return source_id if abs(source_id) < 2**62 else None
    return int(source_id) if isinstance(source_id, str) and _FRAME_NUMBER.fullmatch(source_id) else None


def _optional_integers(name: str, values: list[int | None]) -> dict[str, np.ndarray]:
    if values.count(None) == len(values):
        return {}
    valid = np.array([value is not None for value in values])
    return {name: np.array([value or 0 for value in values], np.int64), f"{name}_valid": valid}


def _frames(view: View) -> Columns:
    rows = _frame_rows(view)
    with located(view.folder, "frames"):
        check_word(view.info.view_type, "view_type")
        check_word(view.info.sampling.type, "sampling_type")
        splits = [row.split or view.info.split for row in rows]
        codes = {split: SPLITS.index(check_word(split, "split")) for split in set(splits)}
    arrays = {"split": np.array([codes[split] for split in splits], np.uint8)}
    arrays |= _optional_integers("timestamp_ns", [row.timestamp_ns for row in rows])
    arrays |= _optional_integers("source_frame_id", [_frame_number(row.source_frame_id) for row in rows])
    if any(row.sample_id is not None for row in rows):
        arrays["sample_id"] = np.array([b"" if row.sample_id is None else str(row.sample_id).encode() for row in rows])
    return Columns(arrays)


def _sync(view: View) -> Columns:
    names = [row.sync_id for row in _frame_rows(view)]
    hashes = [0 if name is None else xxh3_64_intdigest(str(name).encode()) | 1 for name in names]
    if len(set(hashes) - {0}) != len(hashes) - hashes.count(0):
        raise WarehouseError("two frames have the same sync_id, so its cameras cannot be paired.", component="frames")
    return Columns({"sync": np.array(hashes, np.uint64)})


def _rgb(view: View) -> Columns:
    rgb = view.find("rgb")
    if rgb is None:
        return Columns({})
    file = present_video(view, rgb)
    return Columns({"placeholder": ~view.array(f"{rgb.key}.valid")[1]}, file)


def _depth(view: View) -> Columns:
    depth = view.find("depth")
    if depth and (depth.entry.get("depth_type", "z"), depth.entry.get("unit", "m")) != ("z", "m"):
        raise WarehouseError("depth must be declared as Z in metres; convert it again.", component=depth.key)
    return Columns({}, depth and present_video(view, depth))


def _depth_presence(view: View) -> Columns:
    depth = view.find("depth")
    if depth is None:
        return Columns({})
    video = view.video(depth.key, validity=True)
    view.touch(video.file.ref)
    return Columns({"has": np.array([frame.any() for frame in video.frames()])})


def camera_columns(view: View) -> dict[str, np.ndarray]:
    """The view's intrinsics in the one form that `hwdata.geometry` takes for every model."""
    import torch

    from hwdata.geometry import CAMERA_MODELS, unpack_intrinsic

    component = view.find("intrinsic")
    if component is None:
        return {}
    stored, valid = masked(view, component.key, "stored").values()
    model = next(name for name, camera in CAMERAS.items() if camera.schema_id == component.schema_id)
    if model != view.info.camera.model:
        raise WarehouseError(
            f"it is {component.schema_id}, but camera.model is {view.info.camera.model!r}; correct the metainfo.",
            component=component.key,
        )
    coefficients = None
    if CAMERAS[model].distortion:
        coefficients = torch.from_numpy(masked(view, f"{component.key}.distortion", "stored")["stored"])
    matrix, distortion = unpack_intrinsic(model, torch.from_numpy(stored), coefficients)
    return {
        "intrinsic": matrix.numpy() * valid[:, None, None],
        "intrinsic_valid": valid,
        "distortion": distortion.numpy(),
        "camera_model": valid * CAMERA_MODELS.index(model),
    }


def _camera(view: View) -> Columns:
    extrinsic = view.find("extrinsic")
    arrays = camera_columns(view) | (masked(view, extrinsic.key, "extrinsic") if extrinsic else {})
    none = np.zeros(len(view), bool)
    return Columns(arrays | {"has": arrays.get("intrinsic_valid", none) | arrays.get("extrinsic_valid", none)})


def _mano(view: View) -> Columns:
    mano = view.find("mano")
    if mano is None:
        return Columns({})
    arrays = masked(view, mano.key, "mano")
    profile = mano.entry.get("model_profile")
    profile = profile if isinstance(profile, dict) else {}
    if profile.get("flat_hand_mean", True) is not True:
        raise WarehouseError("model_profile must have flat_hand_mean true; convert it again.", component=mano.key)
    if isinstance(fixed := profile.get("left_shapedirs_fix"), bool):
        arrays |= {"mano_left_fixed": np.full(len(view), fixed), "mano_left_fixed_valid": np.ones(len(view), bool)}
    return Columns(arrays | {"has": arrays["mano_valid"], "has_visible": arrays["mano_valid"]})


def _visibility(view: View, roles: tuple[str, ...], whole_hand: bool, name: str) -> dict[str, np.ndarray]:
    for component in filter(None, map(view.find, roles)):
        for attribute, entry in component.attributes.items() if component.supported else ():
            is_visibility = attribute == "visibility" or "visibility_type" in entry
            if is_visibility and (component.role == "mano" or is_whole_hand(entry)) == whole_hand:
                return masked(view, f"{component.key}.{attribute}", name)
    return {}


def _hand_visibility(view: View) -> Columns:
    arrays = _visibility(view, ("mano", "keypoints_xyz", "keypoints_uv"), True, "hand_visibility")
    return Columns(arrays | ({"hidden": is_hidden(arrays, "hand_visibility")} if arrays else {}))


def is_hidden(columns: dict[str, np.ndarray], visibility: str) -> np.ndarray:
    """Where a visibility is known to be false or exactly 0."""
    return columns[f"{visibility}_valid"] & (columns[visibility] == 0)


def _keypoints(view: View) -> Columns:
    roles = ("keypoints_uv", "keypoints_xyz")
    components = {role: component for role in roles if (component := view.find(role))}
    if not components:
        return Columns({})
    schemas = sorted({str(component.entry.get("keypoint_schema")) for component in components.values()})
    if len(schemas) > 1 or schemas[0] not in KEYPOINT_SCHEMAS:
        raise UnsupportedError(
            f"keypoint_schema is {' and '.join(schemas)}; it must be one of {', '.join(KEYPOINT_SCHEMAS)}.",
            component=next(iter(components.values())).key,
        )
    arrays = {name: array for role, part in components.items() for name, array in masked(view, part.key, role).items()}
    labelled = np.logical_or.reduce([arrays[f"{role}_valid"] for role in components])
    visibility = _visibility(view, roles, False, "keypoints_visibility")
    visible = labelled & ~is_hidden(visibility, "keypoints_visibility") if visibility else labelled
    schema = np.full(len(view), list(KEYPOINT_SCHEMAS).index(schemas[0]))
    arrays |= {"keypoint_schema": schema, "keypoint_schema_valid": np.ones(len(view), bool)}
    return Columns(arrays | visibility | {"has": labelled.any(-1), "has_visible": visible.any(-1)})


def _wrist(view: View) -> Columns:
    xyz = view.find("keypoints_xyz")
    if xyz is None or not xyz.supported or xyz.entry.get("wrist_is_mano_root") is not True:
        return Columns({})
    return Columns({name: array[:, :, 0] for name, array in masked(view, xyz.key, "wrist").items()})


# `has` marks what `require` keeps, for the frame or for each hand; `has_visible` does so under `visible_only`.
_HAS: Spec = {"has": ("?", ())}
_HANDS_HAVE: Spec = {"has": ("?", (2,)), "has_visible": ("?", (2,))}

VIEWS = Group("views", _views, {}, {}, ViewEntry)
FRAMES = Group(
    "frames",
    _frames,
    {"sample_id": ("S1", ())}
    | with_validity("timestamp_ns", (), dtype="<i8")
    | with_validity("source_frame_id", (), dtype="<i8"),
    {"split": ("u1", ())},
)
SYNC = Group("sync", _sync, {}, {"sync": ("<u8", ())})
RGB = Group("rgb", _rgb, {}, {"placeholder": ("?", ())}, VideoFile)
DEPTH = Group("depth", _depth, {}, {}, VideoFile)
DEPTH_PRESENCE = Group("depth presence", _depth_presence, {}, _HAS)
CAMERA = Group(
    "camera",
    _camera,
    with_validity("intrinsic", (3, 3))
    | {"distortion": ("<f4", (12,)), "camera_model": ("<i8", ())}
    | with_validity("extrinsic", (4, 4)),
    _HAS,
)
MANO = Group(
    "mano", _mano, with_validity("mano", (2, 61), 1) | with_validity("mano_left_fixed", (), dtype="?"), _HANDS_HAVE
)
HAND_VISIBILITY = Group(
    "hand visibility", _hand_visibility, with_validity("hand_visibility", (2,), 1), {"hidden": ("?", (2,))}
)
KEYPOINTS = Group(
    "keypoints",
    _keypoints,
    with_validity("keypoints_uv", (2, 21, 2), 2)
    | with_validity("keypoints_xyz", (2, 21, 3), 2)
    | with_validity("keypoints_visibility", (2, 21), 2)
    | with_validity("keypoint_schema", (), dtype="<i8"),
    _HANDS_HAVE,
)
WRIST = Group("wrist", _wrist, with_validity("wrist", (2, 3), 1), {})
LABEL_GROUPS = (RGB, DEPTH, CAMERA, MANO, HAND_VISIBILITY, KEYPOINTS, WRIST, SYNC)
