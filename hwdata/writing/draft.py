"""A view under construction: its tracks and declarations, and the `components` table that they add up to."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hwdata.contract.errors import WarehouseError, located
from hwdata.contract.registry import INTENSITY, LABELS, POLYGONS, SCHEMAS, Shape
from hwdata.writing.tracks import TensorTrack, Track, Workspace

Locator = str | dict[str, Any]

_PROVENANCE = {"kind": "format_conversion", "method": "given to hwdata.ReleaseWriter in the contract's conventions"}
_VALID_POLICY = {
    "rule": "source_annotation_present AND numerical_checks_pass",
    "source": "no official QA was declared",
    "scope": "each entry, no broadcast",
}
_UNKNOWN_COVERAGE = {"coverage": {"kind": "unknown"}}
# What the writer's input means unless it is declared otherwise.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "depth/z_float32/v1": {"depth_origin": "unknown"},
    "mano/axis_angle61/v1": {"model_profile": {"version": "1.2", "flat_hand_mean": True, "left_shapedirs_fix": False}},
    "keypoints/uv/v1": {"keypoint_schema": "mano21/v1"},
    "keypoints/xyz/v1": {"keypoint_schema": "mano21/v1"},
    "object/dimensions/v1": {"dimensions_semantics": "source_unspecified"},
    LABELS: {"segmentation_type": "instance", **_UNKNOWN_COVERAGE},
    POLYGONS: {"segmentation_type": "instance", **_UNKNOWN_COVERAGE},
    INTENSITY: {"foreground_category": "hand", "entity_id": None, **_UNKNOWN_COVERAGE},
}


def locator(source: Any) -> dict[str, Any]:
    """A `source_locator`: a dict as it is, and anything else as the name of a file."""
    return source if isinstance(source, dict) else {"file": str(source)}


class Draft:
    """What a view's writer and its objects' writers have been given so far.

    Attributes:
        tracks: By key. A key with a schema id is a component; the others belong to one.
        entries: Components whose files are complete already, such as meshes.
        declared: Fields for each key's entry, from the caller.
        failed: Whether a call went wrong half way, which leaves the tracks out of step.
        closed: Whether the view has been published or discarded.
    """

    def __init__(self, workspace: Workspace, name: str, without: Collection[str]) -> None:
        self.workspace, self.name, self.without = workspace, name, without
        self.tracks: dict[str, Track] = {}
        self.schema_ids: dict[str, str] = {}
        self.entries: dict[str, dict[str, Any]] = {}
        self.declared: dict[str, dict[str, Any]] = defaultdict(dict)
        self.failed = self.closed = False

    @contextmanager
    def step(self, component: str | None = None, frame: int | None = None) -> Iterator[None]:
        if self.closed:
            raise ValueError("the view is closed; give it everything inside its `with release.view(...)` block")
        try:
            with located(self.name, component, frame):
                yield
        except BaseException:
            self.failed = True
            raise

    def tensor(self, key: str, ref: str, schema_id: str) -> TensorTrack:
        if key not in self.tracks:
            self.tracks[key], self.schema_ids[key] = TensorTrack.of(self.workspace, ref, schema_id), schema_id
        return self._tensor(key)

    def visibility(self, key: str, ref: str, values: np.ndarray, axes: dict[str, int]) -> TensorTrack:
        """The track of a visibility attribute: boolean if `values` are, and a ratio if they are floats."""
        dtype = {"b": "bool", "f": "float32"}.get(values.dtype.kind)
        if dtype and key not in self.tracks:
            shape: Shape = ("T", *axes.values())
            self.tracks[key] = TensorTrack(self.workspace, ref, dtype, shape, ("T", *axes), len(shape))
        if not dtype or self._tensor(key).dtype != dtype:
            raise WarehouseError(f"visibility must be all bool, or all floats from 0 to 1; found {values.dtype}.")
        return self._tensor(key)

    def _tensor(self, key: str) -> TensorTrack:
        track = self.tracks[key]
        if not isinstance(track, TensorTrack):
            raise ValueError(f"{key} is not an array")
        return track

    def describe(self, key: str, fields: dict[str, Any], source: Locator) -> dict[str, Any]:
        """A metainfo entry: the defaults, then what was declared, then the `fields` that describe the files."""
        schema_id = self.schema_ids.get(key)
        entry: dict[str, Any] = {"available": True, "schema_id": schema_id} if schema_id else {}
        entry |= fields | _DEFAULTS.get(schema_id or "", {}) | {"provenance": _PROVENANCE, "source_locator": source}
        if schema_id and SCHEMAS[schema_id].unit:
            entry["unit"] = SCHEMAS[schema_id].unit
        if fields["data_ref"].startswith("annotation/") and "valid_ref" in fields:
            entry["valid_policy"] = _VALID_POLICY
        declared = dict(self.declared.get(key, {}))
        source_lossy = declared.pop("source_lossy", None)
        entry |= declared | fields
        entry["source_locator"] = locator(entry["source_locator"])
        if source_lossy is not None and "storage" in entry:
            entry["storage"]["source_lossy"] = source_lossy
        return entry

    def attribute(self, key: str, meaning: str, source: Locator) -> dict[str, Any]:
        """Finish a visibility track, and give its entry."""
        track = self._tensor(key)
        kind = "boolean" if track.dtype == "bool" else "ratio"
        fields = track.finish() | {"dtype": track.dtype, "visibility_type": kind}
        return {"meaning": meaning} | self.describe(key, fields, source)
