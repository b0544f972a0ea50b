"""Parts, joints, and joint states against part poses (§5.4.4)."""

from typing import Any

import numpy as np

from hwdata.contract.limits import MAX_ENTITIES, check_limit
from hwdata.contract.metainfo import Component
from hwdata.contract.registry import JOINT_UNITS
from hwdata.contract.spellings import unit_of
from hwdata.validation.calibration import usable
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import ANYTHING, BOOLEAN, NAME, NUMBER, OBJECT, WORDS, Kind, list_of, mentioned, nullable
from hwdata.validation.log import Log, shown
from hwdata.validation.objects import check_model

_VECTOR, _MATRIX = list_of(NUMBER, 3), list_of(list_of(NUMBER, 4), 4)
_LIMITS = nullable(Kind("[lower, upper]", lambda value: list_of(NUMBER, 2).test(value) and value[0] <= value[1]))
_KINEMATICS = {"axis": "axis", "zero_transform": "zero|rest", "positive_direction": "direction|sign|positive"}
# Room for rotations that are off by 1e-3 in each element, in the parent, the child and the zero transform.
_ROTATION_TOLERANCE, _TRANSLATION_TOLERANCE_M = 1e-2, 2e-3

Joints = dict[str, dict[str, Any]]


def check_articulation(inspection: Inspection, component: Component, log: Log) -> None:
    """Register the object's parts, and check its joint states against its joints."""
    owner, ref = component.owner[0], inspection.present(log, component.entry.get("data_ref"), "data_ref")
    if owner is None:
        return
    inspection.parts[owner] = None
    document = inspection.document(log, ref) if ref else None
    if document is None:
        return
    parts, joints = (_by_id(log, document, name) for name in ("part", "joint"))
    if parts is not None:
        inspection.parts[owner] = set(parts)
        _check_parts(inspection, log, owner, parts)
    if not mentioned("semantic|hierarchy", document, component.entry):
        log.flag("undeclared", "no field such as hierarchy_semantics says what the part tree means.", section="5.4.4")
    for name, joint in (joints or {}).items():
        _check_joint(log, f"joint {shown(name)}: ", joint, parts)
    if joints is not None and (state := inspection.find("joint_state", owner)):
        _check_states(inspection, state, document, joints)


def check_joint_state(inspection: Inspection, component: Component, log: Log) -> None:
    if component.owner[0] and not inspection.find("articulation", component.owner[0]):
        log.flag("joint-state", "joint states need their object's articulation, which defines the joints.")


def _by_id(log: Log, document: dict[str, Any], name: str) -> Joints | None:
    items = log.need("articulation", document, f"{name}s", list_of(OBJECT))
    with log.attempt("articulation"):
        check_limit(f"the number of {name}s", len(items or ()), MAX_ENTITIES)
        named = [item for item in items or () if log.need("articulation", item, f"{name}_id", NAME) is not None]
        log.flag_repeats("articulation", f"{name}_id", (str(item[f"{name}_id"]) for item in named))
        return None if items is None else {str(item[f"{name}_id"]): item for item in named}
    return None


def _part_kind(parts: Joints | None) -> Kind:
    return Kind("a registered part", lambda value: NAME.test(value) and (parts is None or str(value) in parts))


def _check_parts(inspection: Inspection, log: Log, owner: str, parts: Joints) -> None:
    parents = {}
    for name, part in parts.items():
        within = f"part {shown(name)}: "
        if (parent := log.need("articulation", part, "parent_id", nullable(_part_kind(parts)), within)) is not None:
            parents[name] = str(parent)
        has_model = log.need("articulation", part, "has_model", BOOLEAN, within)
        check_model(
            inspection, log, owner, has_model, log.need("articulation", part, "mesh_ref", ANYTHING, within), within
        )
    while parents:
        (name, parent), chain = parents.popitem(), set()
        while parent in parents:
            chain.add(parent)
            parent = parents.pop(parent)
        if parent == name or parent in chain:
            log.flag("articulation", "no part may be its own ancestor", found=f"a cycle through {shown(parent)}")


def _check_joint(log: Log, within: str, joint: dict[str, Any], parts: Joints | None) -> None:
    parent, child = (
        log.need("articulation", joint, f"{end}_part", _part_kind(parts), within) for end in ("parent", "child")
    )
    if parent is not None and parent == child:
        log.flag("articulation", f"{within}it joins a part to itself.")
    log.need("articulation", joint, "limits", _LIMITS, within)
    kind = log.need("articulation", joint, "type", WORDS["joint_type"], within)
    if kind and "unit" in joint:
        unit = JOINT_UNITS.get(kind)
        log.need("articulation", joint, "unit", Kind(shown(unit), lambda value: unit_of(value) == unit), within)


def _check_states(inspection: Inspection, state: Component, document: dict[str, Any], joints: Joints) -> None:
    log, stored = inspection.log.about(state.key), inspection.array(state)
    known = Kind("a joint_id of the articulation", lambda value: NAME.test(value) and str(value) in joints)
    holder = document if "joint_order" in document and "joint_order" not in state.entry else state.entry
    order = log.need("joint-state", holder, "joint_order", list_of(known, stored[0].shape[1] if stored else None)) or []
    log.flag_repeats("joint-state", "joint of joint_order", map(str, order))
    for name, column in {str(name): column for column, name in enumerate(order)}.items():
        joint, within = joints[name], f"joint {shown(name)}: "
        if joint.get("type") not in ("revolute", "prismatic"):
            continue
        missing = [
            field for field, pattern in _KINEMATICS.items() if not mentioned(pattern, joint, state.entry, document)
        ]
        if missing:
            log.flag("joint-state", f"{within}a joint with states needs {' and '.join(missing)}, or the like.")
        if not stored:
            continue
        values = np.where(stored[1][:, column], stored[0][:, column], np.nan).astype(np.float64)
        if joint.get("limits") and _LIMITS.test(joint["limits"]):
            beyond = (values < joint["limits"][0] - 1e-4) | (values > joint["limits"][1] + 1e-4)
            log.flag_where("unusual", f"{within}the state is beyond its limits.", beyond, section="5.4.4")
        if not missing:
            _check_against_poses(inspection, log, within, state.owner[0], joint, values)


def _check_against_poses(
    inspection: Inspection, log: Log, within: str, owner: str | None, joint: dict[str, Any], values: np.ndarray
) -> None:
    parent, child = (
        inspection.array(inspection.find("pose", owner, str(joint.get(f"{end}_part")))) for end in ("parent", "child")
    )
    if not (parent and child):
        return
    origin = joint.get("origin", [0, 0, 0] if joint["type"] == "prismatic" else None)
    if not (_VECTOR.test(joint.get("axis")) and _VECTOR.test(origin) and _MATRIX.test(joint.get("zero_transform"))):
        message = "its state is compared with the part poses only given axis [3], origin [3] and zero_transform [4,4]."
        log.flag("undeclared", within + message, section="5.4.4")
        return
    axis = np.array(joint["axis"], np.float64) * (-1 if joint.get("positive_direction") == -1 else 1)
    if not 0 < np.linalg.norm(axis) < np.inf:
        log.flag("joint-state", f"{within}its axis has no direction.")
        return
    motion = _motion(joint["type"], axis / np.linalg.norm(axis), np.array(origin, np.float64), values)
    error = np.abs(parent[0] @ motion @ np.array(joint["zero_transform"], np.float64) - child[0])[:, :3]
    agrees = (error <= [_ROTATION_TOLERANCE] * 3 + [_TRANSLATION_TOLERANCE_M]).all((1, 2))
    message = f"{within}the child's pose is not the parent's times the joint's motion times zero_transform."
    log.flag_where("joint-pose", message, usable(parent) & usable(child) & np.isfinite(values) & ~agrees)


def _motion(kind: str, axis: np.ndarray, origin: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`[T,4,4]`, in the parent's frame: along the unit `axis`, or right-handed about it through `origin`."""
    motion = np.tile(np.eye(4), (len(values), 1, 1))
    if kind == "prismatic":
        motion[:, :3, 3] = values[:, None] * axis
    else:
        cross, angles = np.cross(np.eye(3), axis), values[:, None, None]
        motion[:, :3, :3] += np.sin(angles) * cross + (1 - np.cos(angles)) * (cross @ cross)
        motion[:, :3, 3] = origin - motion[:, :3, :3] @ origin
    return motion
