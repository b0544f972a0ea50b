"""EPIC-KITCHENS VISOR: sparse egocentric frames with outlines of hands and active objects, and hand contact."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import Converter, Failure, Unit, archive_stem, provenance, reading, say, split_name, valid_policy

# The contact targets that the official VISOR-HOS toolkit corrects: by video and frame, the left hand's and the right's.
CORRECTED_TARGETS = {
    ("P02_03", 3199): (None, "92449332813fe5fae6dd91d273fb41dd"),
    ("P04_109", 17163): ("aa38113d7be5e067fed458534f88b58d", "96e099659e716f11c964b203d8612054"),
    ("P04_109", 32872): ("a19b31956fafdbd7b0034ac2be7cc789", "a19b31956fafdbd7b0034ac2be7cc789"),
    ("P06_05", 22225): (None, "893e0c40fb77dcc957fea41940642f1c"),
    ("P06_05", 41849): ("5df51ad337fb8c3156da2af0d157d922", "5df51ad337fb8c3156da2af0d157d922"),
    ("P12_101", 3059): ("01980e87570945b49151fe69d8a74470", "8c10f70d4c8a80412f526e540c2089cf"),
    ("P22_107", 7963): ("93fe58dc8838b6d93bb243b92c554ff7", "3914db5da22e920f744f6a39ac32b928"),
    ("P22_107", 8318): (None, "405f6c1b6047a7658bdd2ef2bd635f5b"),
    ("P24_05", 83798): (None, "2fd39661a416d97ec33508591d46724e"),
    ("P30_107", 37454): ("e92015df66f4cd1f3b2a5552df8e4857", None),
    ("P32_01", 13628): (None, "066f5aa442517202abed0e1df6d02bda"),
}

_VIDEO = r"(?:.*/)?(?P<video>P\d\d_\d{2,3})"
_FRAME = re.compile(rf"{_VIDEO}_frame_(?P<frame>\d{{10}})\.jpg")
_SPLIT = re.compile(r"(?:.*/)?(train|val|test)/(?:P\d\d[\d_]*/)*[^/]*")
_HANDS = {"left hand": "hand_left", "right hand": "hand_right"}
_STATUS = {
    "hand-not-in-contact": "negative",
    "glove-not-in-contact": "negative",
    "none-of-the-above": "target_unannotated",
    "inconclusive": "unknown",
    None: "unknown",
}

_Ring = list[tuple[int | float, int | float]]


class _Mask(msgspec.Struct):
    id: str
    name: str
    class_id: int
    segments: list[_Ring]
    exhaustive: str | None = None
    in_contact_object: str | None = None
    on_which_hand: list[str] | None = None


class _Image(msgspec.Struct):
    name: str
    subsequence: str | None = None
    interpolation: Any = None


class _Record(msgspec.Struct):
    image: _Image
    annotations: list[_Mask]


class _Document(msgspec.Struct):
    video_annotations: list[_Record]


class _Video(NamedTuple):
    """Names in RAW, empty for a file that is not there."""

    images: list[str]
    annotations: str
    split: str
    nouns: str
    times: str


def _has_nested(rings: list[_Ring]) -> bool:
    outlines = [np.array(ring, np.float32) for ring in rings]
    return any(cv2.pointPolygonTest(outer, inner[0].tolist(), False) > 0 for outer, inner in permutations(outlines, 2))


class _Annotator:
    """Turns one video's records into the inputs of `append`, and registers the objects that they name."""

    def __init__(self, view: ViewWriter, video: str, source: dict[str, Any], nouns: dict[int, str]) -> None:
        self._view, self._video, self._source, self._nouns = view, video, source, nouns
        self._objects: dict[tuple[str, str], str] = {}
        self._slugs: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    def _entity(self, mask: _Mask, subsequence: str, where: dict[str, Any]) -> str:
        key = subsequence, mask.name
        if mask.name not in _HANDS and key not in self._objects:
            slug = re.sub(r"[^a-z0-9]+", "_", f"{subsequence} {mask.name}".lower())[:120].strip("_")
            self._slugs[slug] += 1
            self._objects[key] = slug if self._slugs[slug] == 1 else f"{slug}-{self._slugs[slug]}"
            self._view.add_object(
                self._objects[key],
                identity_scope="subsequence",
                scope_id=subsequence,
                source=where,
                association_basis="official_subsequence_entity_name",
                category_id=mask.class_id,
                category_name=self._nouns.get(mask.class_id),
                source_object_id=mask.name,
            )
        return _HANDS.get(mask.name) or self._objects[key]

    def entities(self) -> list[str]:
        return [*_HANDS.values(), *self._objects.values()]

    def inputs(self, record: _Record, row: int, frame: int) -> dict[str, Any]:
        where, masks = self._source | {"key": "video_annotations", "row": row}, record.annotations
        entities = [self._entity(mask, record.image.subsequence or "", where) for mask in masks]
        targets = {mask.id: entity for mask, entity in zip(masks, entities, strict=True)}
        corrections = dict(zip(_HANDS, CORRECTED_TARGETS.get((self._video, frame), ()), strict=False))
        polygons, labels, relations = [], [], []
        for code, (mask, entity) in enumerate(zip(masks, entities, strict=True), 1):
            rings = [ring for ring in mask.segments if len(ring) > 2]
            self.counts["polygons_of_under_3_points_dropped"] += len(mask.segments) - len(rings)
            self.counts["masks_with_nested_polygons"] += _has_nested(rings)
            polygons.append({"mask_value": code, "polygons": rings})
            attributes: dict[str, Any] = {"name": mask.name, "exhaustive": mask.exhaustive}
            if mask.on_which_hand:
                attributes["on_which_hand"] = [hand.replace("rigth", "right") for hand in mask.on_which_hand]
            label = {"mask_value": code, "category_id": mask.class_id, "entity_id": entity}
            labels.append(label | {"source_instance_id": mask.id, "source_attributes": attributes})
            if mask.in_contact_object or mask.on_which_hand:
                relation = self._relation(mask.in_contact_object or None, corrections.get(mask.name), targets)
                relations.append(relation | {"subject_id": entity, "source_locator": where | {"id": mask.id}})
        return {"polygons": polygons, "labels": labels, "relations": relations or None}

    def _relation(self, given: str | None, corrected: str | None, targets: dict[str, str]) -> dict[str, Any]:
        value, origin = corrected or given, provenance("source", "in_contact_object")
        if corrected:
            self.counts["contacts_corrected"] += 1
            origin = provenance("source", "the target in correct.json of the official VISOR-HOS toolkit")
        target = targets.get(value or "")
        self.counts["contact_targets_not_found"] += not target and value not in _STATUS
        status = "positive" if target else _STATUS.get(value, "unknown")
        return {"object_id": target, "status": status, "source_value": given, "provenance": origin}


class Visor(Converter):
    """EPIC-KITCHENS VISOR: GroundTruth-SparseAnnotations, with its frames zipped or unpacked."""

    dataset_id = "VISOR"

    notes = """
A video is a sequence with one sparse view, `ego`. `source_frame_id` is VISOR's own frame number, from 1, which can
differ from EPIC-KITCHENS'. The source has no calibration, and its test videos have no annotations.

| raw | shared |
|---|---|
| `<video>_frame_*.jpg` | `rgb`, copied |
| `segments` | polygons, unchanged. Fill all of a mask's together, even-odd: one inside another is a hole |
| `class_id`; `id` | each label's `category_id`; its `source_instance_id` |
| `name`, `exhaustive`, `on_which_hand` | each label's `source_attributes` |
| `subsequence` with `name` | an object. It is not known to be the same thing in another subsequence |
| `in_contact_object` | a `contact` relation, which keeps it as `source_value`. An id of no mask is `unknown` |
| `EPIC_100_noun_classes_v2.csv`, if in RAW | each object's `category_name` |
| `frames_to_timestamps.json`, if in RAW | `timestamp_ns`, a nominal position in the video |
| the folder `train`, `val` or `test` | `split` |

A glove is an object: the hand touches it, and it has its own relation, `unknown` if it is worn and has none. The
official VISOR-HOS toolkit's corrections are applied: the contact targets of 11 frames, and the misspelt `rigth hand`.

Left out: polygons of fewer than three points (each view's report counts them), the dense interpolations (machine-made,
at 854x480, without images), `frame_mapping.json` (it only leads to another dataset) and the benchmarks' files.
"""

    def mount(self, archive: str) -> str:
        return archive_stem(archive) if self.belongs_to(archive) else super().mount(archive)

    def skips(self, name: str) -> bool:
        return "_interpolations" in split_name(name)[1]

    def belongs_to(self, name: str) -> str | None:
        return match["video"] if (match := re.fullmatch(rf"{_VIDEO}\.zip", name)) else None

    def units(self) -> Iterator[Unit | Failure]:
        images, documents = defaultdict(list), defaultdict(list)
        for name in self.raw.glob("**/P*_frame_*.jpg"):
            if match := _FRAME.fullmatch(name):
                images[match["video"]].append(name)
        for name in self.raw.glob("**/P*.json"):
            if match := re.fullmatch(rf"{_VIDEO}\.json", name):
                documents[match["video"]].append(name)
        nouns = self.raw.find("EPIC_100_noun_classes_v2.csv", required=False)
        times = self.raw.find("frames_to_timestamps.json", required=False)
        for video in sorted(images.keys() | documents.keys()):
            frames, found = images[video], documents[video]
            split = _SPLIT.fullmatch(f"{self.raw.root.as_posix()}/{(found or frames)[0]}")
            if not frames:
                yield Failure(video, f"{found[0]} has no frames; download {video}.zip of rgb_frames.")
            elif found[1:] or len({split_name(name)[0] for name in frames}) > 1:
                twice = found if found[1:] else frames
                yield Failure(video, f"RAW holds it twice, as in {twice[0]} and {twice[-1]}; keep one.")
            elif not found and not (split and split[1] == "test"):
                yield Failure(video, f"{video}.json is missing, and only test videos have none; download it.")
            else:
                data = _Video(frames, "".join(found), split[1] if split else "unknown", nouns, times)
                yield Unit(video, ["ego"], [*frames, *found, *filter(None, (nouns, times))], data, len(frames))

    def _records(self, video: _Video) -> dict[str, tuple[_Record, int]]:
        """By its image's name, each record and its row. The file's order means nothing."""
        name, present = video.annotations, {split_name(image)[1] for image in video.images}
        records: dict[str, tuple[_Record, int]] = {}
        for row, record in enumerate(self.raw.json(name, _Document).video_annotations if name else ()):
            image = record.image
            if image.interpolation is not None:
                raise WarehouseError(f"{name} holds dense interpolations; use GroundTruth-SparseAnnotations instead.")
            if not image.subsequence or image.name in records:
                raise WarehouseError(f"{name} lists {image.name} twice, or without its subsequence; restore it.")
            if image.name not in present:
                raise NotDownloadedError(f"{image.name}, which {name} annotates, is missing; download it again.")
            records[image.name] = record, row
        return records

    def _times(self, video: _Video) -> dict[str, int]:
        if not video.times:
            return {}
        with reading(video.times):
            seconds = self.raw.json(video.times)["timestamps"]
            names = (split_name(image)[1] for image in video.images)
            return {name: round(float(seconds[name]) * 1e9) for name in names if name in seconds}

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        raw, video = self.raw, unit.data
        records, times, folder = self._records(video), self._times(video), split_name(video.images[0])[0]
        nouns = raw.csv(video.nouns, {"id": int, "key": str}) if video.nouns else []
        source = raw.locator(video.annotations or folder)
        with release.view(
            unit.sequence_id,
            "ego",
            view_type="ego",
            split=video.split,
            split_scheme="official",
            split_source=source,
            split_reason="its annotations are not in a folder named train or val",
            sampling="sparse",
            selection="the frames that VISOR chose, about two for each action",
            camera_model="unknown",
            clock_domain=f"{unit.sequence_id}/nominal_video_time",
            source=source,
        ) as view:
            annotator = _Annotator(view, unit.sequence_id, source, {row["id"]: row["key"] for row in nouns})
            for image in video.images:
                name, frame = split_name(image)[1], int(image[-14:-4])
                labels = annotator.inputs(*records[name], frame) if name in records else {}
                row: dict[str, Any] = {"source": raw.locator(image), "timestamp_ns": times.get(name)}
                with reading(image):
                    view.append(rgb=raw.read(image), source_frame_id=frame, **row, **labels)
            self.declare(view, "rgb", folder, "copied")
            self._declare_annotations(view, annotator, bool(records))
        if lost := annotator.counts["contact_targets_not_found"]:
            say(f"{lost} of its contacts name a mask that is not in their frame; their status is unknown.")

    def _declare_annotations(self, view: ViewWriter, annotator: _Annotator, annotated: bool) -> None:
        view.report["annotations"] = dict(annotator.counts)
        qa = "the source has no QA; VISOR-HOS's filter is for evaluation only"
        view.declare(
            "segment",
            provenance=provenance("source", "segments, without polygons of fewer than three points"),
            valid_policy=valid_policy("the frame has a record", qa),
            coverage={"kind": "selected_entities", "entities": annotator.entities()},
            fill_rule="even-odd over all polygons of one mask_value",
        )
        view.declare(
            "contact",
            provenance=provenance("format_conversion", "in_contact_object, resolved to the entity of that mask"),
            valid_policy=valid_policy("a hand or a glove in the frame has a record", qa),
        )
        for name, modality in () if annotated else (("segment", "masks"), ("contact", "contact")):
            if modality not in self.without:
                view.unavailable(name, "the source withholds the annotations of its test videos")
