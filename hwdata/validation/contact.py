"""Contact relations, and per-vertex regions and distances (§5.6)."""

import posixpath
import re
from typing import Any

from hwdata.contract.metainfo import Component
from hwdata.contract.registry import HANDS
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import STATEMENT, TEXT, WORDS, nullable
from hwdata.validation.log import Log, shown
from hwdata.validation.objects import check_topology
from hwdata.validation.opening import fields_of
from hwdata.validation.segments import entity_kind, frame_records

_MANO_VERTICES = 778
_MANO = re.compile(r"mano(?![a-z])", re.IGNORECASE)
_RULE = "vertex-contact"


def check_relations(inspection: Inspection, component: Component, log: Log) -> None:
    valid, entity = inspection.validity(component), entity_kind(inspection)
    target = entity._replace(description=f"{entity.description} in a positive relation")
    optional = nullable(entity)
    rows = frame_records(inspection, log, "relation", component.entry.get("data_ref"), "data_ref", "relations")
    for frame, relations in rows:
        if valid is not None and relations and not valid[frame]:
            log.flag("relation", "an invalid frame must have no relations.", frame)
        elif valid is not None and not relations and valid[frame]:
            log.flag(
                "unusual", "the frame is valid but has no relation, which is not a negative.", frame, section="5.6.1"
            )
        claims: dict[tuple[Any, ...], str] = {}
        for relation in relations:
            kind = log.need("relation", relation, "relation_type", WORDS["relation_type"], frame=frame)
            status = log.need("relation", relation, "status", WORDS["relation_status"], frame=frame)
            subject = log.need("relation", relation, "subject_id", entity, frame=frame)
            other = log.need("relation", relation, "object_id", target if status == "positive" else optional, "", frame)
            for name in ("source_locator", "provenance"):
                log.need("relation", relation, name, STATEMENT, frame=frame)
            decided = kind and subject and other and status in ("positive", "negative")
            if decided and claims.setdefault((kind, subject, other), status) != status:
                log.flag(
                    "relation", "a pair cannot be both positive and negative", frame, found=shown((subject, other))
                )


def check_vertex_contact(inspection: Inspection, component: Component, log: Log) -> None:
    entry, stored = component.entry, inspection.array(component)
    _check_pair(inspection, component, log)
    source = _geometry(entry, "source") or entry.get("geometry_ref")
    count = _vertex_count(inspection, log, source, "geometry_ref or source_geometry_ref")
    check_topology(inspection, log, _RULE, fields_of(entry, "source") | entry, source)
    if stored and count and stored[0].shape[1] != count:
        log.flag(_RULE, f"there are {stored[0].shape[1]:,} values a frame, but {shown(source)} has {count:,} vertices.")
    if component.role == "vertex_distance":
        _vertex_count(inspection, log, _geometry(entry, "target"), "target_geometry_ref")
        definition = str(log.need(_RULE, entry, "distance_definition", STATEMENT))
        if stored and "unsigned" in definition:
            log.flag_where(_RULE, "an unsigned distance is negative.", stored[0] < 0)


def _check_pair(inspection: Inspection, component: Component, log: Log) -> None:
    entry = component.entry
    if "subject_id" in entry or "object_id" in entry:
        for name in ("subject_id", "object_id"):
            log.need(_RULE, entry, name, entity_kind(inspection))
        return
    pair = posixpath.basename(posixpath.dirname(str(entry.get("data_ref"))))[:1024]
    cuts = (match.start() for match in re.finditer("(?=__)", pair))
    if not any(inspection.is_entity(pair[:cut]) and inspection.is_entity(pair[cut + 2 :]) for cut in cuts):
        log.flag(_RULE, "its folder must be <subject_id>__<object_id>, of registered entities", found=shown(pair))


def _geometry(entry: dict[str, Any], end: str) -> Any:
    return entry.get(f"{end}_geometry_ref") or fields_of(entry, end).get("geometry_ref")


def _vertex_count(inspection: Inspection, log: Log, geometry: Any, what: str) -> int | None:
    if TEXT.test(geometry):
        mesh = inspection.view.components.get(geometry)
        path = posixpath.normpath(str(mesh.entry.get("data_ref")) if mesh and mesh.role == "mesh" else geometry)
        if path in inspection.vertex_counts:
            return inspection.vertex_counts[path]
        names_mano = (mesh and mesh.role == "mano") or (geometry in HANDS and inspection.find("mano"))
        if names_mano or (_MANO.search(geometry) and not geometry.endswith(".obj")):
            return _MANO_VERTICES
    elif isinstance(geometry, dict) and _MANO.search(shown(geometry)):
        return _MANO_VERTICES
    log.flag(_RULE, f"{what} must be a registered mesh, mano/left or mano/right", found=shown(geometry))
    return None
