"""The catalog's group for masks, objects and contact, which share one set of object slots in each frame."""

import codecs
from collections.abc import Collection
from functools import partial
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from hwdata.contract.errors import WarehouseError, located
from hwdata.contract.limits import MAX_ENTITIES, check_limit
from hwdata.contract.metainfo import Component, check_word
from hwdata.contract.registry import BACKGROUND, HANDS, IGNORE, INTENSITY, POLYGONS, UNASSIGNED, VOCABULARY
from hwdata.contract.rows import LabelsRow, PolygonsRow, Relation, RelationsRow
from hwdata.contract.text import convert
from hwdata.reading.columns import is_hidden, masked, present_video, with_validity
from hwdata.reading.table import Columns, Group, Spec
from hwdata.reading.video import VideoFile
from hwdata.reading.view import View

ENTITY_MODALITIES = ("masks", "objects", "contact")
STATUSES = ("no_record", *VOCABULARY["relation_status"])
RELATIONS = VOCABULARY["relation_type"]

# A label's owner is a hand (0, 1), an object (2 + its slot), one of these, or ANONYMOUS minus its category's number.
IS_BACKGROUND, IS_UNUSABLE, ANONYMOUS = -1, -2, -3

_POSITIVE, _NEGATIVE, _UNKNOWN, _UNANNOTATED = range(1, 5)
_HAND_PRIORITY = [0, _NEGATIVE, _UNKNOWN, _UNANNOTATED, _POSITIVE]


class ObjectEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """`part_ids` and `joint_ids` name the part and joint axes of this object's slot."""

    object_id: str
    part_ids: tuple[str, ...]
    joint_ids: tuple[str, ...]


class EntityNote(msgspec.Struct, array_like=True, gc=False):
    objects: list[ObjectEntry]
    slots: int = 0
    segment: tuple[str, str, str] | None = None  # Key, schema id and data_ref.
    video: VideoFile | None = None


class Entities:
    """One view's hands and objects, numbered: 0 and 1 are the hands, and the objects follow."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.numbers = {name: number for number, name in enumerate([*HANDS, *view.objects])}
        self.seen: list[tuple[np.ndarray | int, int]] = []  # Frames, and an entity that is annotated in them.

    def number(self, name: str, component: Component, frame: int | None) -> int:
        if name not in self.numbers:
            raise WarehouseError(
                f"it names {name!r}, which is neither a hand nor an object of this view; download or register it.",
                component=component.key,
                frame=frame,
            )
        return self.numbers[name]

    def slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys `frame * entities + entity` of the objects that frames show, and each one's slot.

        An object keeps one slot through the view if some frame shows all; else each frame packs its own to the front.
        """
        count = len(self.numbers)
        pairs = [np.atleast_1d(frames) * count + entity for frames, entity in self.seen if entity >= 2]
        keys = np.unique(np.concatenate([np.zeros(0, np.int64), *pairs]))
        frames, entities = np.divmod(keys, count)
        packed = np.arange(len(keys)) - np.searchsorted(frames, frames)
        shown, fixed = np.unique(entities, return_inverse=True)
        check_limit("the number of objects in one frame", int(packed.max(initial=0)), MAX_ENTITIES)
        return keys, fixed if packed.max(initial=-1) + 1 == len(shown) else packed


def read_labels(entities: Entities, segment: Component) -> list[tuple[int, int, int, int]]:
    """`(frame, code, owner, category)` for each label of the valid frames. Category 0 is unknown."""
    view, labels, categories = entities.view, [], dict[Any, int]()
    valid = view.array(f"{segment.key}.valid")[1]
    for frame, row in enumerate(view.rows(segment.instances_ref, LabelsRow)):
        if len({label.mask_value for label in row.labels}) != len(row.labels):
            raise WarehouseError("one code has two labels; correct them.", component=segment.key, frame=frame)
        for label in row.labels if valid[frame] else ():
            known = label.category_id is not None
            category = categories.setdefault(label.category_id, len(categories) + 1) if known else 0
            if label.entity_id is not None:
                owner = entities.number(label.entity_id, segment, frame)
                entities.seen.append((frame, owner))
            else:
                owner = (
                    IS_BACKGROUND if label.category_id == BACKGROUND else ANONYMOUS - category if known else IS_UNUSABLE
                )
            if label.mask_value not in (UNASSIGNED, IGNORE):
                labels.append((frame, label.mask_value, owner, category))
    return labels


def _polygon_lines(view: View, segment: Component) -> np.ndarray:
    """Each frame's line of the polygon file: offset, length and checksum."""
    view.rows(segment.ref(), PolygonsRow)
    data, lines = view.content(segment.ref()), []
    at = len(data) - len(data.removeprefix(codecs.BOM_UTF8))
    for line in data[at:].splitlines(keepends=True):
        if line.strip():
            lines.append((at, len(line), xxh3_64_intdigest(line)))
        at += len(line)
    if len(lines) != len(view):
        raise WarehouseError(f"{segment.ref()} must hold one row on each line; write it again.", component=segment.key)
    return np.array(lines, np.uint64)


def _covered(entities: Entities, segment: Component) -> np.ndarray:
    """For each entity, whether the segmentation would have marked it even in a frame where it has no label."""
    coverage = convert(segment.entry.get("coverage") or {}, f"coverage of {segment.key}", dict)
    listed = [name for names in coverage.values() if isinstance(names, list) for name in names]
    if coverage.get("kind") == "selected_entities":
        return np.array([name in listed for name in entities.numbers])
    return np.full(len(entities.numbers), coverage.get("kind") == "full")


def _read_object(view: View, name: str) -> tuple[ObjectEntry, list[tuple[str, tuple[Any, ...], np.ndarray]]]:
    """An object's columns, as (column, place behind the slot axis, values)."""
    columns: dict[str, np.ndarray] = {}
    pose, articulation = view.find("pose", (name, None)), view.find("articulation", (name, None))
    if pose:
        columns |= masked(view, pose.key, "object_pose")
    for host in filter(None, (pose, articulation)):
        if "visibility" in host.attributes:
            columns |= masked(view, f"{host.key}.visibility", "object_visibility")
    placed: list[tuple[str, tuple[Any, ...], np.ndarray]] = [(key, (), values) for key, values in columns.items()]
    owners = [component.owner for component in view.components.values() if component.role == "pose"]
    parts = sorted({part for owner, part in owners if owner == name and part})
    for position, part in enumerate(parts):
        if component := view.find("pose", (name, part)):
            placed += [(key, (position,), values) for key, values in masked(view, component.key, "part_pose").items()]
    joints: tuple[str, ...] = ()
    if state := view.find("joint_state", (name, None)):
        columns = masked(view, state.key, "joint_state")
        order = state.entry.get("joint_order") or (
            articulation and view.document(articulation.ref()).get("joint_order")
        )
        joints = tuple(map(str, convert(order, f"joint_order of {state.key}", list)))
        if len(joints) != columns["joint_state"].shape[1]:
            raise WarehouseError("joint_order does not name each column; correct it.", component=state.key)
        placed += [(key, (slice(len(joints)),), values) for key, values in columns.items()]
    check_limit(f"the number of parts or joints of {name}", max(len(parts), len(joints)), MAX_ENTITIES)
    return ObjectEntry(name, tuple(parts), joints), placed


def _read_relations(entities: Entities, contact: Component) -> list[tuple[int, int, int | None, Relation]]:
    """`(frame, hand, target, relation)` for each relation whose subject is a hand."""
    view, found = entities.view, []
    valid = view.array(f"{contact.key}.valid")[1]
    for frame, row in enumerate(view.rows(contact.ref(), RelationsRow)):
        for relation in row.relations if valid[frame] else ():
            with located(component=contact.key, frame=frame):
                check_word(relation.relation_type, "relation_type")
                check_word(relation.status, "relation_status")
                if relation.status == "positive" and relation.object_id is None:
                    raise WarehouseError("a positive relation names no object; name one, or use target_unannotated.")
            subject = entities.number(relation.subject_id, contact, frame)
            target = None if relation.object_id is None else entities.number(relation.object_id, contact, frame)
            if subject < 2:
                entities.seen.append((frame, target or 0))
                found.append((frame, subject, target, relation))
    return found


class _Builder:
    def __init__(self, view: View, modalities: Collection[str]) -> None:
        self.view, self.entities = view, Entities(view)
        self.arrays: dict[str, np.ndarray] = {}
        self.note = EntityNote([ObjectEntry(name, (), ()) for name in view.objects])
        segment = view.find("segment") if "masks" in modalities else None
        contact = view.find("contact") if "contact" in modalities else None
        # First find which objects each frame shows; only then can values be put in their slots.
        with located(component=segment.key if segment else None):
            labelled = segment and segment.schema and segment.schema_id != INTENSITY
            labels = read_labels(self.entities, segment) if segment and labelled else []
        with located(component=contact.key if contact else None):
            relations = _read_relations(self.entities, contact) if contact and contact.schema else []
        objects = self._read_objects() if "objects" in modalities else []
        self._keys, self._slots = self.entities.slots()
        frames, numbers = np.divmod(self._keys, len(self.entities.numbers))
        self.note.slots = int(self._slots.max(initial=-1)) + 1
        self.arrays["object_index"] = np.zeros((len(view), self.note.slots), np.int64)
        self.arrays["object_index"][frames, self._slots] = numbers - 1  # Counted from 1, so that 0 pads.
        self._place_objects(objects, frames, numbers)
        if segment:
            self._place_labels(segment, np.array(labels, np.int64).reshape(-1, 4))
        if contact:
            self._place_relations(relations)

    def _slot(self, frames: Any, entities: Any) -> Any:
        return self._slots[np.searchsorted(self._keys, frames * len(self.entities.numbers) + entities)]

    def _read_objects(self) -> list[Any]:
        owners = {component.owner[0] for component in self.view.components.values()}
        objects = []
        for position, name in enumerate(self.view.objects):
            if name in owners:
                self.note.objects[position], placed = _read_object(self.view, name)
                objects.append((position + 2, placed))
                for column, _, values in placed:
                    if column.endswith("_valid"):
                        shown = np.flatnonzero(values.reshape(len(values), -1).any(1))
                        self.entities.seen.append((shown, position + 2))
        return objects

    def _place_objects(self, objects: list[Any], frames: np.ndarray, numbers: np.ndarray) -> None:
        if not objects:
            return
        parts = max(len(entry.part_ids) for entry in self.note.objects)
        joints = max(len(entry.joint_ids) for entry in self.note.objects)
        slots = self.arrays["object_index"].shape
        for name, (dtype, shape) in _objects_spec(slots[1], parts, joints).items():
            self.arrays[name] = np.zeros((slots[0], *shape), dtype)
        for number, placed in objects:
            shown = numbers == number
            for column, place, values in placed:
                self.arrays[column][frames[shown], self._slots[shown], *place] = values[frames[shown]]
        posed = self.arrays["object_pose_valid"] | self.arrays["part_pose_valid"].any(-1)
        posed |= self.arrays["joint_state_valid"].any(-1)
        self.arrays["has_objects"] = posed.any(1)
        self.arrays["has_visible_objects"] = (posed & ~is_hidden(self.arrays, "object_visibility")).any(1)

    def _place_labels(self, segment: Component, labels: np.ndarray) -> None:
        view, (frames, codes, owners, categories) = self.view, labels.T
        self.note.segment = segment.key, segment.schema_id, segment.ref()
        if segment.schema_id == POLYGONS:
            with located(component=segment.key):
                self.arrays["polygon_line"] = _polygon_lines(view, segment)
        else:
            self.note.video = present_video(view, segment)
        valid = self.arrays["mask_valid"] = view.array(f"{segment.key}.valid")[1]
        owners[owners >= 2] = 2 + self._slot(frames[owners >= 2], owners[owners >= 2])
        position = np.arange(len(frames)) - np.searchsorted(frames, frames)
        table = self.arrays["labels"] = np.zeros((len(view), position.max(initial=-1) + 1, 3), np.int32)
        table[frames, position] = np.stack([codes, owners, categories], 1)
        shown = self.arrays["object_index"]
        covered = _covered(self.entities, segment)
        self.arrays["covered"] = np.hstack([np.tile(covered[:2], (len(view), 1)), covered[shown + 1] & (shown > 0)])
        self.arrays["has_masks"] = valid
        hands = self.arrays["has_hand_masks"] = np.zeros((len(view), 2), bool)
        is_hand = (owners == 0) | (owners == 1)
        hands[frames[is_hand], owners[is_hand]] = True
        if segment.schema_id == INTENSITY:
            hands |= valid[:, None] & [segment.entry.get("entity_id") in (None, name) for name in HANDS]

    def _place_relations(self, relations: list[tuple[int, int, int | None, Relation]]) -> None:
        shown = self.arrays["object_index"] > 0
        pairs = np.zeros((len(RELATIONS), len(shown), 2, shown.shape[1]), np.int8)
        untargeted, overall = np.zeros((2, *pairs.shape[:3]), np.int8)
        for frame, hand, target, relation in relations:
            at, status = (RELATIONS.index(relation.relation_type), frame, hand), STATUSES.index(relation.status)
            if target is None:
                untargeted[at] = status if untargeted[at] in (0, status) else _UNKNOWN
            elif target >= 2:
                pair = (*at, self._slot(frame, target))
                pairs[pair] = status if pairs[pair] in (0, status) else _UNKNOWN
            if target is None or status != _NEGATIVE:  # Not touching one thing says nothing about the others.
                overall[at] = max(overall[at], status, key=_HAND_PRIORITY.index)
        # A record without a target speaks of the hand as a whole, and so of each object that has none of its own.
        pairs = np.where((pairs == 0) & shown[:, None], untargeted[..., None], pairs)
        for number, kind in enumerate(RELATIONS):
            self.arrays |= {f"{kind}_status": pairs[number], f"hand_{kind}_status": overall[number]}
        self.arrays["has_contact"] = (pairs.max(-1, initial=0) | overall).max(0) > 0


def _objects_spec(slots: int, parts: int, joints: int) -> Spec:
    return (
        with_validity("object_pose", (slots, 4, 4), 1)
        | with_validity("object_visibility", (slots,), 1)
        | with_validity("part_pose", (slots, parts, 4, 4), 2)
        | with_validity("joint_state", (slots, joints), 2)
    )


def _build(modalities: Collection[str], view: View) -> Columns:
    builder = _Builder(view, modalities)
    return Columns(builder.arrays, builder.note)


def entity_group(modalities: Collection[str]) -> Group:
    """The group for some of `ENTITY_MODALITIES`. Files of the others are not read, and need not be there."""
    chosen = [name for name in ENTITY_MODALITIES if name in modalities]
    specs: dict[str, Spec] = {
        "masks": {
            "mask_valid": ("?", ()),
            "labels": ("<i4", (0, 3)),
            "covered": ("?", (2,)),
            "polygon_line": ("<u8", (3,)),
        },
        "objects": _objects_spec(0, 0, 0),
        "contact": {f"{kind}_status": ("i1", (2, 0)) for kind in RELATIONS}
        | {f"hand_{kind}_status": ("i1", (2,)) for kind in RELATIONS},
    }
    records: Spec = {"object_index": ("<i8", (0,))} | {k: v for name in chosen for k, v in specs[name].items()}
    index: Spec = dict.fromkeys(("has_masks", "has_objects", "has_visible_objects"), ("?", ()))
    index |= dict.fromkeys(("has_hand_masks", "has_contact"), ("?", (2,)))
    return Group(" ".join(chosen), partial(_build, chosen), records, index, EntityNote)


def slot_axes(columns: dict[str, np.ndarray], slots: int, parts: int, joints: int) -> None:
    """Cut or pad gathered columns to a dataset's own numbers of slots, parts and joints, in place."""
    shapes = {name: shape for name, (_, shape) in _objects_spec(slots, parts, joints).items()}
    shapes |= {f"{kind}_status": (2, slots) for kind in RELATIONS} | {"object_index": (slots,), "covered": (2 + slots,)}
    for name in shapes.keys() & columns.keys():
        if columns[name].shape[1:] != shapes[name]:
            shared = (slice(None), *map(slice, map(min, shapes[name], columns[name].shape[1:])))
            resized = np.zeros((len(columns[name]), *shapes[name]), columns[name].dtype)
            resized[shared] = columns[name][shared]
            columns[name] = resized
