"""All rules for one view."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.metainfo import Component
from hwdata.reading.video import Video
from hwdata.reading.view import View
from hwdata.validation import calibration, components, contact, hands, joints, objects, segments, videos
from hwdata.validation.frames import check_frames
from hwdata.validation.inspection import Inspection
from hwdata.validation.log import Log
from hwdata.validation.metainfo import check_camera, check_metainfo
from hwdata.validation.pixels import Fault, pixel_rule

# By role. Meshes and articulations come first, as the others refer to what those register.
_CHECKS: dict[str, Callable[[Inspection, Component, Log], None]] = {
    "mesh": objects.check_mesh,
    "articulation": joints.check_articulation,
    "depth": videos.check_depth,
    "intrinsic": calibration.check_intrinsic,
    "extrinsic": calibration.check_rigid,
    "mano": hands.check_mano,
    "keypoints_uv": hands.check_keypoints,
    "keypoints_xyz": hands.check_keypoints,
    "pose": calibration.check_rigid,
    "joint_state": joints.check_joint_state,
    "dimensions": objects.check_dimensions,
    "keypoints": objects.check_object_keypoints,
    "template_keypoints": objects.check_object_keypoints,
    "vertex_part_ids": objects.check_vertex_part_ids,
    "segment": segments.check_segment,
    "contact": contact.check_relations,
    "vertex_region": contact.check_vertex_contact,
    "vertex_distance": contact.check_vertex_contact,
}
_MOST_LISTED = 20


class Checked(NamedTuple):
    """What is left once a view has been checked in all but its pixels."""

    rows: list[dict[str, Any]]
    videos: list[tuple[Component, Video | None, Video | None]]
    figures: dict[str, Any]


def check_view(inspection: Inspection) -> Checked:
    log, scanned = inspection.log, []
    with np.errstate(all="ignore"):
        check_metainfo(inspection)
        components.admit_components(inspection)
        check_camera(inspection)
        rows = check_frames(inspection)
        objects.check_objects(inspection)
        for role, check in _CHECKS.items():
            for component in inspection.components:
                if component.role == role:
                    with log.about(component.key).attempt("component"):
                        check(inspection, component, log.about(component.key))
        for component in inspection.components:
            about = log.about(component.key)
            with about.attempt("component"):
                components.check_component(inspection, component, about)
                if component.schema.section.startswith("5.4"):
                    objects.check_owner(inspection, component, about)
                if component.schema.form == "video":
                    scanned.append((component, *videos.check_videos(inspection, component)))
        with log.attempt("component"):
            components.check_single_visibility(inspection)
            segments.check_no_stray_segment(inspection)
        return Checked(rows, scanned, _figures(inspection))


def _figures(inspection: Inspection) -> dict[str, Any]:
    fractions = {}
    for component in inspection.components:
        if "T" in (component.schema.valid_shape or ()) and not component.schema.valid_profile:
            valid = inspection.validity(component)
            if valid is not None and valid.size:
                fractions[component.key] = float(valid.mean())
    return {"num_frames": len(inspection.view), "valid_fraction": fractions, "uv_error_px": hands.uv_error(inspection)}


def flag_fault(log: Log, component: Component, fault: Fault) -> None:
    log.about(component.key).flag(fault.rule, fault.message, fault.frame, found=fault.found)


def require_conformance(view: View, pixels: Mapping[str, Iterable[np.ndarray]]) -> dict[str, object]:
    """Raise a `WarehouseError` that lists the view's breaches, if any; else return its figures.

    No video is decoded, and the folders around the view are not looked at.

    Args:
        view: The view.
        pixels: By component key, all its frames in order, for the rules about pixels.
    """
    inspection = Inspection(view, view.meta, Log(view.folder))
    figures = check_view(inspection).figures
    for component in inspection.components:
        if component.key in pixels:
            rule = pixel_rule(inspection, component)
            for frame, values in enumerate(pixels[component.key]):
                if fault := rule(frame, values, None):
                    flag_fault(inspection.log, component, fault)
    breaches = [finding for finding in inspection.log.findings if finding.severity == "breach"]
    if breaches:
        lines = [f"\n  {breach}" for breach in breaches[:_MOST_LISTED]]
        more = f"\n  and {len(breaches) - _MOST_LISTED:,} more" if breaches[_MOST_LISTED:] else ""
        raise WarehouseError(f"it breaks the contract:{''.join(lines)}{more}", view=view.folder)
    return figures
