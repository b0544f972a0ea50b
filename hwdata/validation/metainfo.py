"""The top level of `metainfo.json`, and the folders around it (§1, §2.1 to §2.4)."""

import os
from pathlib import Path
from typing import Any

from hwdata.contract.metainfo import METAINFO, aliased_model
from hwdata.contract.registry import CAMERAS, VOCABULARY
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import OBJECT, POSITIVE, STATEMENT, TEXT, WORDS, Kind, mentioned, nullable
from hwdata.validation.log import Log, shown
from hwdata.validation.opening import FRAME_COUNT, IMAGE_SIZE, VERSION, fields_of

_HAND_SLOTS = Kind('["left", "right"]', lambda value: value == list(VOCABULARY["hand_slots"]))
_TOP_LEVEL = {
    "schema_version": VERSION,
    **dict.fromkeys(("dataset_id", "release_id", "sequence_id", "camera_id"), TEXT),
    "num_frames": FRAME_COUNT,
    "hand_slots": _HAND_SLOTS,
    "sample_type": WORDS["sample_type"],
    "view_type": WORDS["view_type"],
    **dict.fromkeys(("sampling", "camera", "components"), OBJECT),
}
_FORBIDDEN_FIELDS = {"annotation_set_id": "5.3", "entities_ref": "5.4.1"}
_FORBIDDEN_PATHS = {
    **dict.fromkeys(("quality", "annotation/quality"), "5.1.2"),
    **dict.fromkeys(("entities.json", "annotation/entities.json", "annotation/segment/entities.json"), "5.4.1"),
    "annotation/hand_mesh": "5.2",
}


def check_forbidden_fields(log: Log, holder: dict[str, Any]) -> None:
    for name in filter(holder.__contains__, _FORBIDDEN_FIELDS):
        log.flag("forbidden", f"the contract has no {name}; remove it.", section=_FORBIDDEN_FIELDS[name])


def check_metainfo(inspection: Inspection) -> None:
    log, meta = inspection.log, inspection.meta
    for name, kind in _TOP_LEVEL.items():
        log.need("metainfo", meta, name, kind)
    check_forbidden_fields(log, meta)
    for ref in filter(inspection.has, _FORBIDDEN_PATHS):
        log.flag("forbidden", f"the contract has no {ref}; remove it.", section=_FORBIDDEN_PATHS[ref])
    if isinstance(meta.get("sampling"), dict):
        _check_sampling(log, meta, len(inspection.view))
    split = log.need("split", meta, "split", WORDS["split"])
    if split == "unknown" and not mentioned("split.*(reason|note|why)|^reason", meta):
        log.flag("undeclared", "the split is unknown, and no field such as split_reason says why.", section="2.4")
    elif split and split != "unknown":
        log.need("split", meta, "split_scheme", TEXT)
        log.need("split", meta, "split_source_locator", STATEMENT)


def _check_sampling(log: Log, meta: dict[str, Any], count: int) -> None:
    sampling = meta["sampling"]
    kind = log.need("sampling", sampling, "type", WORDS["sampling_type"], "sampling.")
    log.need("sampling", sampling, "frames_ref", TEXT, "sampling.")
    check = log.allow if kind == "single" else log.need
    fps = check("sampling", sampling, "source_fps", nullable(POSITIVE), "sampling.")
    images = kind in ("single", "independent")
    if kind and meta.get("sample_type") == ("video" if images else "image"):
        log.flag("sampling", f"sampling.type {kind} needs sample_type {'image' if images else 'video'}.")
    if kind == "single" and count > 1:
        log.flag("sampling", f"sampling.type single means one frame; {count:,} images are independent.")
    if kind == "independent" and fps:
        log.flag("sampling", "independent images have no frame rate, so sampling.source_fps must be null.")
    if kind == "sparse" and not sampling.keys() - {"type", "frames_ref", "source_fps"}:
        log.flag("undeclared", "sampling does not say which frames were chosen, or why.", section="2.2")


def check_camera(inspection: Inspection) -> None:
    log, camera = inspection.log, fields_of(inspection.meta, "camera")
    if not isinstance(inspection.meta.get("camera"), dict):
        return
    log.need("camera", camera, "image_size", IMAGE_SIZE, "camera.")
    if model := aliased_model(camera.get("model"), camera.get("schema_id")):
        message = f"camera.model {shown(camera['model'])} is read as {model}, since schema_id says so."
        log.flag("unusual", message, section="4.3")
    elif model := inspection.registered(log, "camera", camera, "model", list(CAMERAS), "camera."):
        schema_id = CAMERAS[model].schema_id
        fitting = Kind(f"{shown(schema_id)} for the model {model}", lambda value: value == schema_id)
        log.need("camera", camera, "schema_id", fitting, "camera.")
    intrinsic = inspection.find("intrinsic")
    if intrinsic and intrinsic.schema_id != camera.get("schema_id"):
        message = f"camera.schema_id must be that of the intrinsic, {intrinsic.schema_id}"
        log.about(intrinsic.key).flag("camera", message, found=shown(camera.get("schema_id")))


def check_folders(log: Log, meta: dict[str, Any]) -> None:
    """The ids against the folders that the view lies in."""
    view = Path(log.view)
    if view.parent.parent.name != "data":
        log.flag("layout", "the view is not in <dataset>/<release>/data/<sequence>/<camera>, so its ids are unchecked.")
        return
    release = view.parents[2]
    folders = {"dataset_id": release.parent, "release_id": release, "sequence_id": view.parent, "camera_id": view}
    for name, folder in folders.items():
        if TEXT.test(meta.get(name)) and meta[name] != folder.name:
            message = f"{name} is {shown(meta[name])}, but its folder is named {shown(folder.name)}."
            log.flag("layout" if name == "dataset_id" else "folder-id", message)
    assets = view.parent / "assets"
    if os.path.isdir(assets) and not os.path.exists(assets / METAINFO):
        log.flag("forbidden", "the sequence has shared assets/; each object keeps its own.", section="5.4.2")
