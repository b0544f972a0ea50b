"""For sources whose labels come from motion capture: kept in a world frame, and on a time axis of their own."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hwdata.writing.view import ViewWriter

from .declarations import provenance
from .geometry import project
from .hands import Mano, Tips


def index_matches(components: Iterable[str], record: int) -> dict[str, Any]:
    """A frame's `annotation_matches`, where a rule of the source gives its record and neither has a time."""
    match = {"source_frame_id": record, "source_timestamp_ns": None, "clock_domain": None, "delta_ns": None}
    return dict.fromkeys(components, match | {"match_method": "index_map"})


def write_world_hands(
    view: ViewWriter,
    mano: Mano,
    motion: np.ndarray,
    extrinsic: np.ndarray,
    lens: tuple[Any, ...],
    tips: Tips,
    method: str,
    *,
    regress: bool = False,
    **fields: Any,
) -> np.ndarray:
    """Write world-frame `motion` as camera-frame `mano`, with the keypoints that follow from it. Returns their uv.

    Args:
        lens: The arguments of `project` that follow the points.
        method: How `motion` was made from the source.
        regress: As for `Mano.keypoints`.
        fields: Declared on all three components, such as `source_locator` and `valid_policy`.
    """
    motion = mano.to_camera(motion, extrinsic)
    view.write("mano", motion)
    described = provenance("format_conversion", f"{method}; moved from the world to the camera, about the wrist")
    view.declare("mano", provenance=described, model_profile=mano.profile, **fields)
    uv = project(mano.write_keypoints(view, motion, tips, regress=regress), *lens)
    view.write("keypoints_uv", uv)
    view.declare("keypoints_uv", provenance=provenance("derived", "keypoints_xyz, projected by the view's camera"))
    view.declare("keypoints", **fields)
    return uv
