"""Closing a draft: its `components` table, the checks that it must pass, and its checksums."""

from typing import Any

from hwdata.contract.checksums import CHECKSUMS, Checksum
from hwdata.contract.errors import WarehouseError, located
from hwdata.contract.registry import INTENSITY
from hwdata.contract.text import json_document
from hwdata.reading.view import View
from hwdata.validation.view import require_conformance
from hwdata.writing.draft import Draft, Locator
from hwdata.writing.files import flush_to_disk
from hwdata.writing.rasters import MaskTrack, RasterTrack
from hwdata.writing.tracks import RecordsTrack, TensorTrack

KEYPOINTS = ("keypoints_uv", "keypoints_xyz")


def _align(draft: Draft, count: int) -> None:
    for key, track in list(draft.tracks.items()):
        with located(component=key):
            if track.pads:
                track.pad_to(count)
            if not track.static and track.count != count:
                raise WarehouseError(f"it has {track.count} frames, but the view has {count}; every component needs T.")
            if isinstance(track, RasterTrack) and not track.has_frames:
                del draft.tracks[key], draft.schema_ids[key]


def _attach_hand_attributes(draft: Draft, components: dict[str, dict[str, Any]], source: Locator) -> None:
    keypoints = [components[key] for key in KEYPOINTS if key in components]
    for key in ("keypoints_visibility", "hand_visibility"):
        track = draft.tracks.get(key)
        if not isinstance(track, TensorTrack):
            continue
        hosts, name = keypoints, "visibility"
        if key == "hand_visibility" and "mano" in components:
            hosts = [components["mano"]]
        elif key == "hand_visibility":
            name, track.ref = "whole_hand_visibility", "annotation/keypoints/whole_hand_visibility.pt"
        if hosts:
            entry = draft.attribute(key, "whole_hand" if key == "hand_visibility" else "per_keypoint", source)
            for host in hosts:
                host.setdefault("attributes", {})[name] = entry
        elif not {"mano", "keypoints"} & set(draft.without):
            raise WarehouseError("visibility is an attribute of mano or keypoints; write one of them.", component=key)


def complete_components(draft: Draft, count: int, source: Locator) -> dict[str, dict[str, Any]]:
    """Write each track's files, and give the `components` table."""
    _align(draft, count)
    components = {}
    for key in sorted(draft.schema_ids):
        with located(component=key):
            components[key] = draft.describe(key, draft.entries.get(key) or draft.tracks[key].finish(), source)
    distortion, labels = draft.tracks.get("distortion"), draft.tracks.get("labels")
    if isinstance(distortion, TensorTrack):
        if "intrinsic" not in components:
            raise WarehouseError("distortion belongs to an intrinsic; write that too.", component="distortion")
        distortion.share_validity(draft.tensor("intrinsic", "camera/intrinsic.pt", draft.schema_ids["intrinsic"]))
        components["intrinsic"]["distortion_ref"] = distortion.finish(with_validity=False)["data_ref"]
    if "segment" in components and draft.schema_ids["segment"] != INTENSITY:
        if not isinstance(labels, RecordsTrack):
            raise WarehouseError("masks and polygons need labels that explain their codes.", component="segment")
        components["segment"]["instances_ref"] = labels.finish()["data_ref"]
    elif labels:
        raise WarehouseError("labels explain a mask or polygons; write one of them.", component="labels")
    _attach_hand_attributes(draft, components, source)
    return components


def verify_draft(draft: Draft) -> dict[str, Any]:
    """Check the finished draft by the validator's rules, record its checksums, and give its verification report."""
    folder = draft.workspace.view
    rasters = {key: track for key, track in draft.tracks.items() if isinstance(track, RasterTrack)}
    view = View(folder, None)
    view.videos = {
        (key, bool(i)): stored.video for key, track in rasters.items() for i, stored in enumerate(track.stored)
    }
    masks = {key: track.verified() for key, track in rasters.items() if isinstance(track, MaskTrack)}
    figures = require_conformance(view, masks)
    for frames in masks.values():
        for _ in frames:  # Whatever the rules did not need to see must still be compared.
            pass
    scanned = {video.file.ref: video.table.checksum for video in view.videos.values()}
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    checksums = {ref: scanned.get(ref) or Checksum.of_file(path) for ref, path in files.items()}
    (folder / CHECKSUMS).write_bytes(json_document(checksums))
    for path in (*files.values(), folder / CHECKSUMS):
        flush_to_disk(path)
    videos = {stored.video.file.ref: stored.report for track in rasters.values() for stored in track.stored}
    report = {"num_frames": len(view), "components": list(view.components), "videos": videos, "figures": figures}
    tensors = {key: track for key, track in draft.tracks.items() if isinstance(track, TensorTrack)}
    failed = {key: track.failed_checks for key, track in tensors.items() if track.failed_checks}
    return report | ({"failed_numerical_checks": failed} if failed else {})
