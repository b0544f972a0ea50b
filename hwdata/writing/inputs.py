"""What `ViewWriter.append` and `write` take, and the track that each input goes to."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat, zip_longest
from typing import Any

import numpy as np

from hwdata.contract.errors import WarehouseError, located
from hwdata.contract.registry import CAMERAS, INTENSITY, LABELS, POLYGONS
from hwdata.writing.draft import Draft
from hwdata.writing.rasters import DepthTrack, ImageSize, MaskTrack, RasterTrack, RgbTrack
from hwdata.writing.tracks import RecordsTrack, TensorTrack, Track, as_array

# Each input's modality, and the key of the component that it goes to.
INPUTS = {
    "rgb": ("rgb", "rgb"),
    "depth": ("depth", "depth"),
    "intrinsic": ("camera", "intrinsic"),
    "distortion": ("camera", "distortion"),
    "extrinsic": ("camera", "extrinsic"),
    "mano": ("mano", "mano"),
    "keypoints_uv": ("keypoints", "keypoints_uv"),
    "keypoints_xyz": ("keypoints", "keypoints_xyz"),
    "keypoints_visibility": ("keypoints", "keypoints_visibility"),
    "hand_visibility": ("", "hand_visibility"),
    "mask": ("masks", "segment"),
    "foreground": ("masks", "segment"),
    "polygons": ("masks", "segment"),
    "labels": ("masks", "labels"),
    "relations": ("contact", "contact"),
}
_ARRAYS = {
    "extrinsic": ("camera/extrinsic.pt", "transform/se3/v1"),
    "mano": ("annotation/mano/motion.pt", "mano/axis_angle61/v1"),
    "keypoints_uv": ("annotation/keypoints/uv.pt", "keypoints/uv/v1"),
    "keypoints_xyz": ("annotation/keypoints/xyz.pt", "keypoints/xyz/v1"),
}
_SEGMENTS = {"mask": LABELS, "foreground": INTENSITY, "polygons": POLYGONS}
_ABSENT: Any = object()
_EMPTY_LABEL = {"mask_value": None, "category_id": None, "entity_id": None, "part_id": None}
_RELATION = {"relation_type": "contact", "object_id": None, "provenance": {"kind": "source", "method": "as labelled"}}


class Inputs:
    """Opens each input's track when it is first given, and feeds it."""

    def __init__(self, draft: Draft, camera_model: str, size: ImageSize, rgb_candidates: Sequence[str]) -> None:
        self._draft, self._camera_model, self._size, self._rgb_candidates = draft, camera_model, size, rgb_candidates

    def put(self, name: str, frame: int, value: Any, valid: Any, source: dict[str, Any]) -> None:
        """Give one frame. Earlier frames that were not given become invalid."""
        is_array = name not in ("rgb", "depth", "labels", "relations", *_SEGMENTS)
        values = as_array(value)[None] if is_array else [value]
        track = self.track(name, values)
        if track.count > frame:
            raise WarehouseError(f"{name} has been given for this frame already.")
        track.pads = True
        track.pad_to(frame)
        self.extend(name, values, None if valid is None else as_array(valid)[None], lambda _: source)

    def extend(self, name: str, values: Iterable[Any], valid: Any, source: Callable[[int], dict[str, Any]]) -> None:
        """Give further frames. `source` locates a frame, for the relations that do not say where they came from."""
        track = self.track(name, values)
        if isinstance(track, TensorTrack):
            track.extend(as_array(values), valid)
            return
        pairs = zip(values, repeat(None)) if valid is None else zip_longest(values, valid, fillvalue=_ABSENT)
        for value, usable in pairs:
            with located(frame=track.count):
                if value is _ABSENT or usable is _ABSENT:
                    raise WarehouseError("values and valid differ in length; give one validity for each frame.")
                if name != "depth" and usable is not None and np.ndim(usable):
                    raise WarehouseError(f"validity must be one bool a frame, found shape {list(np.shape(usable))}.")
                if value is None:
                    track.skip()
                elif isinstance(track, RasterTrack):
                    track.add(value, usable)
                elif isinstance(track, RecordsTrack):
                    defaults: dict[str, Any] = _EMPTY_LABEL if name == "labels" else {}
                    if name == "relations":
                        defaults = _RELATION | {"source_locator": source(track.count)}
                    track.add([defaults | item for item in value] if usable is None or usable else None)

    def track(self, name: str, values: Any) -> Track:
        draft, key = self._draft, INPUTS[name][1]
        if name in _SEGMENTS and draft.schema_ids.setdefault(key, _SEGMENTS[name]) != _SEGMENTS[name]:
            raise WarehouseError("a view has one segmentation: give mask, foreground or polygons, not several.")
        if name == "keypoints_visibility":
            ref = "annotation/keypoints/visibility.pt"
            return draft.visibility(key, ref, as_array(values), {"hand": 2, "keypoint": 21})
        if name == "hand_visibility":
            return draft.visibility(key, "annotation/mano/visibility.pt", as_array(values), {"hand": 2})
        if name in _ARRAYS:
            return draft.tensor(key, *_ARRAYS[name])
        if key not in draft.tracks:
            track = draft.tracks[key] = self._new_track(name)
            if isinstance(track, RasterTrack):
                draft.schema_ids[key] = track.schema_id
        return draft.tracks[key]

    def _new_track(self, name: str) -> Track:
        workspace, model_name = self._draft.workspace, self._camera_model
        model = CAMERAS[model_name]
        if name == "intrinsic" and model.schema_id:
            return self._draft.tensor(name, "camera/intrinsic.pt", model.schema_id)
        if name == "distortion" and model.distortion:
            shape = ("T", len(model.distortion))
            return TensorTrack(workspace, "camera/distortion.pt", "float32", shape, ("T", "coefficient"), 1)
        if name in ("intrinsic", "distortion"):
            raise WarehouseError(
                f"camera_model={model_name!r} takes no {name}; pass the right model to release.view()."
            )
        if name == "relations":
            self._draft.schema_ids["contact"] = "contact/relations/v1"
        makers: dict[str, Callable[[], Track]] = {
            "rgb": lambda: RgbTrack(workspace, self._size, self._rgb_candidates),
            "depth": lambda: DepthTrack(workspace, self._size),
            "mask": lambda: MaskTrack(workspace, self._size, LABELS),
            "foreground": lambda: MaskTrack(workspace, self._size, INTENSITY),
            "polygons": lambda: RecordsTrack(workspace, "annotation/segment/polygons.jsonl", "instances"),
            "labels": lambda: RecordsTrack(
                workspace, "annotation/segment/instances.jsonl", "labels", with_validity=False
            ),
            "relations": lambda: RecordsTrack(workspace, "annotation/contact/relations.jsonl", "relations"),
        }
        return makers[name]()
