"""Objects: identity, meshes, dimensions, keypoints and vertex labels (§5.4)."""

import posixpath
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_128_intdigest

from hwdata.contract.metainfo import METAINFO, OBJECTS, Component
from hwdata.contract.names import natural_key
from hwdata.contract.registry import HANDS, KEYPOINT_SCHEMAS
from hwdata.contract.wavefront import dependencies, parse_obj
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import BOOLEAN, NAME, STATEMENT, TEXT, WORDS, Kind, list_of, mentioned
from hwdata.validation.log import Log, shown
from hwdata.validation.metainfo import check_forbidden_fields

_LARGEST_OBJECT_M = 20.0
_OWN_SCHEMA = Kind("text that names no hand's schema", lambda value: TEXT.test(value) and value not in KEYPOINT_SCHEMAS)

# Each view carries its own copy of a mesh, so vertex counts and extents are remembered by content.
_measured: dict[int, tuple[int, float]] = {}
_measuring = threading.Lock()


def check_objects(inspection: Inspection) -> None:
    """Register every object that has a folder or a component."""
    owners = {component.owner[0] for component in inspection.components}
    with suppress(OSError):
        owners |= {folder.name for folder in (inspection.view.path / OBJECTS).glob("[!.]*/")}
    with_mesh = {component.owner[0] for component in inspection.components if component.role == "mesh"}
    for name in sorted(filter(None, owners), key=natural_key):
        log = inspection.log.about(f"{OBJECTS}/{name}")
        meta = inspection.document(log, f"{OBJECTS}/{name}/{METAINFO}")
        inspection.objects[name] = meta or {}
        listed = meta.get("parts") if meta else None
        ids = (
            [part.get("part_id") if isinstance(part, dict) else part for part in listed] if type(listed) is list else []
        )
        inspection.parts[name] = {str(part_id) for part_id in ids if NAME.test(part_id)}
        if meta is None:
            continue
        log.need("object", meta, "object_id", Kind(f"its folder's name, {shown(name)}", [name].__contains__))
        if name in HANDS:
            log.flag("object", f"{name} names a hand, so no object can have that id.")
        log.need("object", meta, "identity_scope", WORDS["identity_scope"])
        log.need("object", meta, "scope_id", NAME)
        log.need("object", meta, "source_locator", STATEMENT)
        check_forbidden_fields(log, meta)
        has_model = log.allow("object", meta, "has_model", BOOLEAN)
        if meta.get("mesh_ref") is not None or name not in with_mesh:
            check_model(inspection, log, name, has_model, meta.get("mesh_ref"), "")
        if meta.get("articulation_ref") is not None:
            inspection.present(log, meta["articulation_ref"], "articulation_ref")


def check_model(inspection: Inspection, log: Log, owner: str, has_model: bool | None, ref: object, within: str) -> None:
    if has_model is not None and has_model != (ref is not None):
        log.flag("mesh", f"{within}has_model must be true exactly when there is a mesh_ref.")
    if ref is not None:
        count_vertices(inspection, log, owner, ref, f"{within}mesh_ref")


def count_vertices(inspection: Inspection, log: Log, owner: str | None, ref: object, what: str) -> int | None:
    """Check one of an object's meshes, with its materials and textures."""
    if not (path := inspection.present(log, ref, what)):
        return None
    path, folder = posixpath.normpath(path), f"{OBJECTS}/{owner}/"
    if owner and not path.startswith(folder):
        log.flag("mesh", f"{what} must lie in {folder}", found=shown(path))
    if path not in inspection.vertex_counts:
        inspection.vertex_counts[path] = None
        with log.attempt("mesh"):
            inspection.vertex_counts[path], extent = _measure(inspection.view.content(path), path)
            if extent > _LARGEST_OBJECT_M:
                log.flag("unusual", f"{path} is {extent:,.0f} m across; is it in millimetres?", section="5.4.2")
        with log.attempt("mesh"):
            for needed in dependencies(path, inspection.view.content):
                if (
                    inspection.present(log, needed, f"a file that {path} needs")
                    and owner
                    and not needed.startswith(folder)
                ):
                    log.flag("mesh", f"the files that {path} needs must lie in {folder}", found=shown(needed))
    return inspection.vertex_counts[path]


def _measure(data: bytes, name: str) -> tuple[int, float]:
    key = xxh3_128_intdigest(data)
    with _measuring:
        if key not in _measured:
            vertices = parse_obj(data, name).vertices
            _measured[key] = len(vertices), float(np.ptp(vertices, axis=0).max())
        return _measured[key]


def check_owner(inspection: Inspection, component: Component, log: Log) -> None:
    owner, part = component.owner
    if owner is None:
        log.flag("object", f"data_ref must lie in {OBJECTS}/<object_id>/, as that says whose it is.")
    elif part is not None and not has_part(inspection, owner, part):
        log.flag("articulation", f"it lies in parts/{part}, but {owner} registers no such part.")


def has_part(inspection: Inspection, owner: str, part: object) -> bool:
    parts = inspection.parts[owner]
    return parts is None or str(part) in parts


def check_mesh(inspection: Inspection, component: Component, log: Log) -> None:
    count_vertices(inspection, log, component.owner[0], component.entry.get("data_ref"), "data_ref")


def check_dimensions(inspection: Inspection, component: Component, log: Log) -> None:
    log.need("dimensions", component.entry, "dimensions_semantics", STATEMENT)
    if stored := inspection.array(component):
        log.flag_where("dimensions", "a length is negative.", stored[0] < 0)


def check_object_keypoints(inspection: Inspection, component: Component, log: Log) -> None:
    stored = inspection.array(component)
    log.need("object-keypoints", component.entry, "keypoint_schema", _OWN_SCHEMA)
    log.need(
        "object-keypoints", component.entry, "keypoint_names", list_of(NAME, stored[0].shape[-2] if stored else None)
    )
    log.need("object-keypoints", component.entry, "unit", TEXT)


def check_topology(inspection: Inspection, log: Log, rule: str, entry: dict[str, Any], mesh_ref: object) -> None:
    """The entry must name a topology, and it must be its mesh's if that names one."""
    topology = log.need(rule, entry, "source_topology_id" if "source_topology_id" in entry else "topology_id", NAME)
    for mesh in inspection.components:
        if topology is not None and mesh.role == "mesh" and mesh_ref in (mesh.key, mesh.entry.get("data_ref")):
            declared = mesh.entry.get("topology_id")
            if declared not in (None, topology):
                log.flag(rule, f"topology_id must be that of {mesh.key}, {shown(declared)}", found=shown(topology))


def check_vertex_part_ids(inspection: Inspection, component: Component, log: Log) -> None:
    rule, entry, owner, stored = "vertex-part-ids", component.entry, component.owner[0], inspection.array(component)
    ref = log.need(rule, entry, "mesh_ref", TEXT)
    check_topology(inspection, log, rule, entry, ref)
    count = ref and count_vertices(inspection, log, owner, ref, "mesh_ref")
    if stored and count and len(stored[0]) != count:
        log.flag(rule, f"there are {len(stored[0]):,} labels, but {ref} has {count:,} vertices.")
    mapping = next((table for table in map(_part_table, mentioned("part|map|label", entry)) if table), None)
    if mapping is None:
        log.flag(rule, 'a field such as part_ids, {"0": "lid", ...}, must say which part each number stands for.')
        return
    for number, part in mapping.items():
        if owner and number >= 0 and not has_part(inspection, owner, part):
            log.flag(rule, f"each number must stand for a part that {owner} registers", found=shown(part))
    if stored and (unmapped := set(np.unique(stored[0]).tolist()) - mapping.keys() - {-1}):
        log.flag(rule, "each label must be -1 or stand for a part", found=str(min(unmapped)))


def _part_table(value: Any) -> dict[int, Any] | None:
    """Numbers to part ids, from a list of ids, an object keyed by number, or an object of numbers."""
    if list_of(NAME).test(value):
        return dict(enumerate(value))
    for pairs in (value.items(), zip(value.values(), value, strict=True)) if isinstance(value, dict) else ():
        with suppress(ValueError, TypeError, OverflowError):
            return {int(number): part for number, part in pairs}
    return None
