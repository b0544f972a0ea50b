"""Segmentations: their declarations, labels and polygons (§5.5)."""

from collections.abc import Iterator
from typing import Any

from hwdata.contract.errors import WarehouseError
from hwdata.contract.limits import MAX_ENTITIES
from hwdata.contract.metainfo import Component
from hwdata.contract.registry import BACKGROUND, IGNORE, INTENSITY, LABELS, UNASSIGNED
from hwdata.contract.rows import Outline
from hwdata.contract.text import convert
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import NAME, OBJECT, TEXT, WORDS, Kind, list_of, mentioned, nullable
from hwdata.validation.log import Log, shown
from hwdata.validation.objects import has_part

_CODE = Kind(
    f"from 1 to {IGNORE - 1}, as {UNASSIGNED} is unassigned and {IGNORE} is ignore",
    lambda value: type(value) is int and UNASSIGNED < value < IGNORE,
)
_OBJECTS = list_of(OBJECT)
_RECORDS = Kind(
    f"a list of up to {MAX_ENTITIES:,} objects", lambda value: _OBJECTS.test(value) and not value[MAX_ENTITIES:]
)
_OPTIONAL_NAME = nullable(NAME)

Records = list[dict[str, Any]]


def entity_kind(inspection: Inspection) -> Kind:
    description = "hand_left, hand_right or a registered object"
    return Kind(description, lambda value: isinstance(value, str) and inspection.is_entity(value))


def frame_records(
    inspection: Inspection, log: Log, rule: str, ref: object, what: str, field: str
) -> Iterator[tuple[int, Records]]:
    """The list that each row of a JSONL file holds under `field`; an empty one where it holds none."""
    for frame, row in enumerate(inspection.rows(log, ref, what)):
        yield frame, log.need(rule, row, field, _RECORDS, frame=frame) or []


def check_segment(inspection: Inspection, component: Component, log: Log) -> None:
    entry = component.entry
    coverage = log.need("segmentation", entry, "coverage", OBJECT)
    if coverage is not None:
        kind = log.need("segmentation", coverage, "kind", WORDS["coverage_kind"], "coverage.")
        if kind == "selected_entities" and not mentioned("^(?!kind$)", coverage):
            log.flag("segmentation", "coverage must list the selected entities, in a field such as entities.")
    if component.schema_id == INTENSITY:
        log.need("segmentation", entry, "foreground_category", TEXT)
        log.need("segmentation", entry, "entity_id", nullable(entity_kind(inspection)))
        return
    check = log.need if component.schema_id == LABELS else log.allow
    segmentation_type = check("segmentation", entry, "segmentation_type", WORDS["segmentation_type"])
    if component.schema_id != LABELS and entry.get("segmentation_type") is None:
        segmentation_type = "instance"
    rows = frame_records(inspection, log, "label", entry["instances_ref"], "instances_ref", "labels")
    entity = entity_kind(inspection)
    kinds = {True: entity._replace(description=f"{entity.description} in an instance label"), False: nullable(entity)}
    codes = [_check_labels(inspection, log, frame, labels, segmentation_type, kinds) for frame, labels in rows]
    if component.schema_id == LABELS:
        inspection.codes[component.key] = codes
    else:
        _check_polygons(inspection, component, log, codes)


def _check_labels(
    inspection: Inspection,
    log: Log,
    frame: int,
    labels: Records,
    segmentation_type: str | None,
    kinds: dict[bool, Kind],
) -> set[int]:
    codes = []
    for label in labels:
        if code := log.need("label", label, "mask_value", _CODE, frame=frame):
            codes.append(code)
        category = log.need("label", label, "category_id", _OPTIONAL_NAME, frame=frame)
        needs_entity = segmentation_type == "instance" and category != BACKGROUND
        entity = log.need("label", label, "entity_id", kinds[needs_entity], frame=frame)
        part = log.need("label", label, "part_id", _OPTIONAL_NAME, frame=frame)
        if part is not None and entity in inspection.objects and not has_part(inspection, entity, part):
            log.flag("label", "part_id must be a part that its object registers", frame, found=shown(part))
    log.flag_repeats("label", "mask_value of a frame", codes, frame)
    return set(codes)


def _check_polygons(inspection: Inspection, component: Component, log: Log, codes: list[set[int]]) -> None:
    ref = component.entry.get("data_ref")
    for frame, instances in frame_records(inspection, log, "polygon", ref, "data_ref", "instances"):
        for instance in instances:
            try:
                code = convert(instance, "one that is not", Outline).mask_value
            except WarehouseError as error:
                message = "each instance must be a mask_value with polygons of [x, y] points"
                log.flag("polygon", message, frame, found=error.problem.rstrip("."))
                continue
            if frame < len(codes) and code not in codes[frame] and code != IGNORE:
                log.flag("mask-code", "each instance needs a label", frame, found=f"{code} without one")


def check_no_stray_segment(inspection: Inspection) -> None:
    if inspection.has("annotation/segment") and not any(
        component.role == "segment" for component in inspection.view.components.values()
    ):
        inspection.log.flag("forbidden", "annotation/segment exists, but no segmentation is registered.", section="5.5")
