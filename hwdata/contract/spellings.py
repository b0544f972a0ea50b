"""Other writers' words for what the contract requires without naming it, turned into ours.

Readers and the validator both see entries only through `respelled`, so what validates is what loads.
"""

import posixpath
import re
from typing import Any

from hwdata.contract.registry import LABELS, POLYGONS, SCHEMAS

_ARTICULATED, _RIGID = "object/articulated/v1", "object/rigid/v1"
# The contract fixes these files' paths and contents, but gives them no schema id.
_WITHOUT_AN_ID = {
    re.compile(r"annotation/object/[^/]+/parts/[^/]+/pose\.pt"): _RIGID,
    re.compile(r"annotation/object/.+/vertex_part_ids\.pt"): "object/vertex_part_ids/v1",
}
_UNITS = dict.fromkeys(("meter", "meters", "metre", "metres"), "m") | dict.fromkeys(("pixels", "px"), "pixel")
_UNITS |= dict.fromkeys(("radian", "radians"), "rad")
# Each word of such a name must be one of these, so that `shapedirs_needs_fix` is not taken for its opposite.
_FIX_WORDS = {"left", "hand", "mano", "shapedirs", "x", "sign", "bug", "is", "applied"}
_FIXED_WORDS = {"fix", "fixed", "corrected", "correction"}


def unit_of(written: object) -> object:
    return _UNITS.get(written, written) if isinstance(written, str) else written


def schema_id_of(entry: dict[str, Any]) -> str:
    """The declared id, unless the file is one for which each writer has had to choose its own."""
    declared, ref = str(entry.get("schema_id")), str(entry.get("data_ref"))
    if declared.endswith("/v1") and (declared not in SCHEMAS or declared in (_ARTICULATED, "transform/se3/v1")):
        for path, schema_id in _WITHOUT_AN_ID.items():
            if path.fullmatch(ref):
                return schema_id
    return _RIGID if declared == _ARTICULATED and ref.endswith(".pt") else declared


def is_whole_hand(attribute: dict[str, Any]) -> bool:
    return attribute.get("meaning") == "whole_hand"


def _sole(name: str, holder: dict[str, Any], candidates: list[Any]) -> dict[str, Any]:
    """`holder`, with `name` added if it lacks that and there is just one thing that it can mean."""
    return holder | {name: candidates[0]} if name not in holder and len(candidates) == 1 else holder


def _profile(profile: dict[str, Any]) -> dict[str, Any]:
    words = {name: set(re.split(r"[\W_]+", name.lower())) for name in profile}
    fixes = [
        profile[name]
        for name, used in words.items()
        if "shapedirs" in used and used & _FIXED_WORDS and used <= _FIX_WORDS | _FIXED_WORDS
    ]
    profile = _sole("version", profile, [profile[name] for name in ("mano_version", "model_version") if name in words])
    return _sole("left_shapedirs_fix", profile, [fix for fix in fixes if isinstance(fix, bool)])


def _attributes(attributes: dict[str, Any], on_keypoints: bool) -> dict[str, Any]:
    found = [entry for entry in attributes.values() if isinstance(entry, dict) and "visibility_type" in entry]
    whole = [entry for entry in found if on_keypoints and is_whole_hand(entry)]
    attributes = _sole("whole_hand_visibility", attributes, whole)
    return _sole("visibility", attributes, [entry for entry in found if not (on_keypoints and is_whole_hand(entry))])


def respelled(written: dict[str, Any]) -> dict[str, Any]:
    """A copy of an entry of `components` that also has our names. It takes anything, and judges nothing."""
    entry, schema_id = dict(written), schema_id_of(written)
    if isinstance(entry.get("schema_id"), str):
        entry["schema_id"] = schema_id
    if "unit" in entry:
        entry["unit"] = unit_of(entry["unit"])
    if isinstance(entry.get("model_profile"), dict):
        entry["model_profile"] = _profile(entry["model_profile"])
    if isinstance(entry.get("attributes"), dict):
        entry["attributes"] = _attributes(entry["attributes"], schema_id.startswith("keypoints/"))
    if schema_id in (LABELS, POLYGONS):
        refs = [ref for name, ref in entry.items() if re.fullmatch(r"(instance|label)\w*_ref", name)]
        entry = _sole("instances_ref", entry, [ref for ref in refs if str(ref).endswith(".jsonl")])
        beside = posixpath.join(posixpath.dirname(str(entry.get("data_ref"))), "instances.jsonl")
        entry.setdefault("instances_ref", beside)
    return entry
