"""What every component must declare and hold, whatever it is (§2.5, §5.1)."""

from typing import Any

import numpy as np

from hwdata.contract.metainfo import Component
from hwdata.contract.registry import CAMERAS, SCHEMAS
from hwdata.contract.spellings import is_whole_hand
from hwdata.reading.arrays import OTHER_VALID_SHAPES
from hwdata.validation.inspection import Inspection, Stored
from hwdata.validation.kinds import BOOLEAN, INTEGER, OBJECT, STATEMENT, TEXT, WORDS, Kind, list_of, mentioned, one_of
from hwdata.validation.log import Log, shown
from hwdata.validation.metainfo import check_forbidden_fields
from hwdata.validation.opening import fields_of

_REPEATABLE = {"mesh", "vertex_part_ids", "vertex_region", "vertex_distance"}
_NOT_ANNOTATIONS = {"rgb", "depth", "intrinsic", "extrinsic"}
_DISTORTED = {model.schema_id for model in CAMERAS.values() if model.distortion}
_EXCLUDED = "local_excluded_frame_indices"


def admit_components(inspection: Inspection) -> None:
    """Sort out the entries of `components`, and keep those that are available and known."""
    entries = fields_of(inspection.meta, "components")
    for key, entry in entries.items():
        log = inspection.log.about(key)
        if log.need("component", entries, key, OBJECT, "components.") is None:
            continue
        if "available" in entry:
            log.need("component", entry, "available", BOOLEAN)
        if not entry.get("available"):
            if not entry.get("reason"):
                log.flag("undeclared", 'it is not provided, and gives no reason; is "available": true missing?')
            continue
        with log.attempt("component"):
            component = inspection.view.components[key]
            if not inspection.registered(log, "schema-id", component.entry, "schema_id", list(SCHEMAS)):
                inspection.present(log, entry.get("data_ref"), "data_ref")
            elif (rivals := inspection.admit(component))[1:] and component.role not in _REPEATABLE:
                message = f"{rivals[0].key} is the {component.role} already; keep one of the two."
                log.flag("duplicate", message, section=component.schema.section)


def check_component(inspection: Inspection, component: Component, log: Log) -> None:
    entry, schema = component.entry, component.schema
    check_forbidden_fields(log, entry)
    _check_origin(inspection, log, entry)
    inspection.present(log, entry.get("data_ref"), "data_ref")
    if schema.shape:
        log.need("component", entry, "axes", list_of(TEXT, len(schema.shape)))
    if schema.unit in ("m", "pixel"):
        log.allow("component", entry, "unit", one_of([schema.unit]))
    per_frame = "T" in (schema.valid_shape or ())
    if per_frame or entry.get("valid_ref") is not None:
        inspection.present(log, entry.get("valid_ref"), "valid_ref")
    if per_frame:
        check = log.allow if schema.form == "records" else log.need
        count = None if component.role in OTHER_VALID_SHAPES else len(schema.valid_shape or ())
        check("component", entry, "valid_axes", list_of(TEXT, count))
    if schema.form == "tensor":
        _check_floats(log, "", inspection.array(component), per_frame)
    if component.schema_id in _DISTORTED:
        _check_floats(log, "distortion_ref: ", inspection.array(component, "distortion"), per_frame)
    valid = None if schema.valid_profile or schema.valid_shape is None else inspection.validity(component)
    if per_frame and component.role not in _NOT_ANNOTATIONS:
        _check_policy(log, entry, valid, len(inspection.view))
    attributes = log.allow("visibility", component.written, "attributes", OBJECT) or {}
    if all([log.need("visibility", attributes, name, OBJECT, "attributes.") is not None for name in attributes]):  # noqa: C419
        for name in attributes:
            _check_visibility(inspection, component, log, name)


def _check_origin(inspection: Inspection, log: Log, entry: dict[str, Any], within: str = "") -> None:
    provenance = log.need("provenance", entry, "provenance", OBJECT, within)
    if provenance is not None:
        log.need("provenance", provenance, "kind", WORDS["provenance_kind"], f"{within}provenance.")
        log.need("provenance", provenance, "method", STATEMENT, f"{within}provenance.")
    locator, dataset = (
        log.need("provenance", entry, "source_locator", STATEMENT, within),
        inspection.meta.get("dataset_id"),
    )
    if locator and locator in (dataset, {"dataset": dataset}, {"dataset_id": dataset}):
        log.flag("provenance", f"{within}source_locator must lead to a file or record, not just name the dataset.")


def _check_floats(log: Log, within: str, stored: Stored | None, per_frame: bool) -> None:
    if stored is None or stored[0].dtype.kind != "f":
        return
    values, valid = stored
    if values.dtype != np.float32:
        log.flag("tensor", f"{within}the values are {values.dtype}, expected float32; save them again as that.")
    valid = valid.reshape(valid.shape + (1,) * (values.ndim - valid.ndim))
    faults = {
        "a value marked valid is not finite; correct it or mark it invalid.": valid & ~np.isfinite(values),
        "a value marked invalid is not NaN; fill it with NaN.": ~valid & ~np.isnan(values),
    }
    for message, wrong in faults.items():
        if per_frame:
            log.flag_where("nan", within + message, wrong)
        elif wrong.any():
            log.flag("nan", within + message)


def _check_policy(log: Log, entry: dict[str, Any], valid: np.ndarray | None, count: int) -> None:
    policy = log.need("valid-policy", entry, "valid_policy", STATEMENT)
    if not isinstance(policy, dict):
        return
    in_range = Kind("a frame's index", lambda value: INTEGER.test(value) and 0 <= value < count)
    excluded = log.allow("valid-policy", policy, _EXCLUDED, list_of(in_range), "valid_policy.")
    if excluded and not mentioned("reason", policy):
        log.flag("undeclared", "valid_policy excludes frames, and no field gives the reason.", section="5.1.1")
    if excluded and valid is not None:
        # An exclusion may concern only one hand, so just a frame that is valid throughout contradicts it.
        for frame in sorted(frame for frame in set(excluded) if valid[frame].all()):
            log.flag("valid-policy", f"valid_policy.{_EXCLUDED} lists a frame that is still valid.", frame)


def _check_visibility(inspection: Inspection, component: Component, log: Log, name: str) -> None:
    entry, within = component.entry["attributes"][name], f"attributes.{name}."
    kind = inspection.registered(log, "visibility", entry, "visibility_type", ["boolean", "ratio"], within)
    if kind is None:
        return
    dtype = "float32" if kind == "ratio" else "bool"
    log.need("visibility", entry, "dtype", one_of((dtype, f"torch.{dtype}")), within)
    log.need("visibility", entry, "meaning", TEXT, within)
    _check_origin(inspection, log, entry, within)
    if entry.get("valid_ref") is None and not BOOLEAN.test(entry.get("valid")):
        log.flag("visibility", f"{within}valid_ref is needed, or else valid: true if every value is known.")
        return
    if entry.get("valid_ref") is not None and entry["valid_ref"] == component.entry.get("valid_ref"):
        log.flag("visibility", f"{within}valid_ref must be a file of its own, not the component's.")
    stored = None if name in ("valid", "distortion") else inspection.array(component, name)
    log.need("visibility", entry, "axes", list_of(TEXT, stored[0].ndim if stored else None), within)
    _check_floats(log, f"{within[:-1]}: ", stored, per_frame="T" in (component.schema.valid_shape or "T"))
    if stored and kind == "ratio":
        values, valid = stored
        log.flag_where(
            "visibility", f"{within[:-1]}: a ratio is outside 0 to 1.", valid & ((values < 0) | (values > 1))
        )


def check_single_visibility(inspection: Inspection) -> None:
    """The hands have at most one file of whole-hand visibility, and one of per-keypoint visibility."""
    files: dict[bool, str] = {}
    for component in filter(None, map(inspection.find, ("mano", "keypoints_uv", "keypoints_xyz"))):
        for entry in fields_of(component.entry, "attributes").values():
            if isinstance(entry, dict) and "visibility_type" in entry and TEXT.test(ref := entry.get("data_ref")):
                whole = component.role == "mano" or is_whole_hand(entry)
                if files.setdefault(whole, str(ref)) != ref:
                    message = f"this visibility is in {shown(files[whole])} already; refer to that one file."
                    inspection.log.about(component.key).flag("visibility", message)
