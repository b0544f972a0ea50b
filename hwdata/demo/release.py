"""The demo's scene as a release. It also serves as an example of `ReleaseWriter`."""

import os
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from hwdata.contract.registry import HANDS
from hwdata.demo.renderer import CAMERAS, MASK_CODES, Frame, render_frames
from hwdata.demo.scene import FPS, HINGE_AXIS, HINGE_ORIGIN, PARTS, PERIOD, TOUCHING, mano_motion, slab_mesh
from hwdata.writing.objects import ObjectWriter
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

SEQUENCES = {"take-1": "train", "take-2": "train", "take-3": "val"}

_LOST_HAND, _LOST_TIPS = (9, 10), (4, 5, 13)
_MANO = (
    "the joint rotations that pose the demo's capsule hands, whose skeleton has MANO's 16 joints and axes but its own "
    "bone lengths; not fitted with MANO, so a MANO mesh follows the picture only roughly; betas are zero"
)
_METHODS = {
    "rgb": "ray cast, then JPEG",
    "depth": "ray cast, rounded to millimetres",
    "mano": _MANO,
    "keypoints": "the joints and fingertips of the demo's skeleton",
    "keypoints_visibility": "whether the joint's pixel shows the skin over it",
    "hand_visibility": "the share of the hand's keypoints that are visible",
    "segment": "ray cast",
    "contact": f"whether the hand is within {TOUCHING} m of the box",
}
_NOTES = f"""Everything here is synthetic: `hwdata demo` rendered it, and there is no raw data.

- `mano` holds {_MANO}.
- Labels are withheld on purpose, as real data loses some. In every {PERIOD} frames, the left hand's are
  invalid on frames {_LOST_HAND}, and the tips of the right ring and little fingers on {_LOST_TIPS}.
- Sleeves are unassigned in the masks.
"""
_LABELS = [
    {"mask_value": code, "category_id": name.partition("_")[0], "entity_id": None if name == "background" else name}
    for name, code in MASK_CODES.items()
]


def _provenance(method: str) -> dict[str, str]:
    return {"kind": "derived", "method": f"synthetic: {method}"}


def _declare(view: ViewWriter) -> ObjectWriter:
    for name, method in _METHODS.items():
        view.declare(name, provenance=_provenance(method))
    view.declare("depth", depth_origin="rendered")
    view.declare("mano", model_profile={"version": "1.2", "flat_hand_mean": True, "left_shapedirs_fix": True})
    view.declare("keypoints_xyz", wrist_is_mano_root=True)
    view.declare("segment", coverage={"kind": "selected_entities", "entities": [*HANDS, "box"]})

    box, parts = view.add_object("box", category_id="box"), []
    for name, slabs in {"box": np.vstack(list(PARTS.values())), **PARTS}.items():
        vertices, faces = slab_mesh(slabs)
        ref = box.add_mesh(name, vertices=vertices, faces=faces, main=name == "box")
        if name in PARTS:
            parts.append({"part_id": name, "parent_id": "base" if name == "lid" else None, "mesh_ref": ref})
    hinge = {"joint_id": "hinge", "type": "revolute", "parent_part": "base", "child_part": "lid"}
    place = {"axis": HINGE_AXIS.tolist(), "origin": HINGE_ORIGIN.tolist(), "zero_transform": np.eye(4).tolist()}
    box.articulate(parts, [hinge | place])
    return box


def _append(view: ViewWriter, box: ObjectWriter, frame: Frame) -> None:
    index, scene = len(view), frame.scene
    valid = np.ones((2, 21), bool)
    valid[0], valid[1, [16, 20]] = index % PERIOD not in _LOST_HAND, index % PERIOD not in _LOST_TIPS
    relations: list[dict[str, Any]] = [
        {"subject_id": hand, "object_id": "box", "status": "positive" if gap < TOUCHING else "negative"}
        | {"provenance": _provenance(_METHODS["contact"])}
        for hand, gap, known in zip(HANDS, scene.gaps, valid[:, 0], strict=True)
        if known
    ]
    view.append(
        timestamp_ns=index * 10**9 // FPS,
        source_frame_id=index,
        sync_id=index,
        rgb=cv2.imencode(".jpg", frame.rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes(),
        depth=frame.depth,
        mask=frame.mask,
        labels=_LABELS,
        intrinsic=frame.intrinsic,
        distortion=frame.distortion,
        extrinsic=frame.extrinsic,
        mano=np.array([mano_motion(hand, side, frame.extrinsic) for side, hand in enumerate(scene.hands)]),
        mano_valid=valid[:, 0],
        keypoints_uv=frame.keypoints_uv,
        keypoints_uv_valid=valid,
        keypoints_xyz=frame.keypoints_xyz,
        keypoints_xyz_valid=valid,
        keypoints_visibility=frame.keypoints_visibility,
        hand_visibility=frame.keypoints_visibility.mean(1),
        relations=relations,
    )
    box.write("pose", [frame.extrinsic @ scene.parts["base"]])
    box.write("joint_state", [[scene.lid_angle]], joint_order=["hinge"])
    for part, pose in scene.parts.items():
        box.write("pose", [frame.extrinsic @ pose], part=part)


def write_demo(
    warehouse: str | os.PathLike[str],
    *,
    size: tuple[int, int] = (240, 320),
    num_frames: int = PERIOD,
    progress: Callable[[int], None] | None = None,
) -> Path:
    """Write the dataset `Demo`, and return its release's folder.

    It has two `train` sequences and a `val` one, each seen by the synchronised cameras `ego` and `exo`. Views that an
    earlier call wrote are kept. A release of that name with any other content is refused, never replaced.

    Args:
        warehouse: The folder that holds datasets.
        size: `(H, W)` of every view.
        num_frames: In each view.
        progress: Called with 1 after each frame.
    """
    options = {"demo": {"size": list(size), "num_frames": num_frames}}
    with ReleaseWriter(warehouse, "Demo", options=options, notes=_NOTES) as release:
        for (take, (sequence, split)), (camera, model) in product(enumerate(SEQUENCES.items()), CAMERAS.items()):
            if release.has_view(sequence, camera):
                continue
            frames = render_frames(size, num_frames, camera=camera, take=take)
            with release.view(
                sequence,
                camera,
                view_type="ego" if camera == "ego" else "exo",
                split=split,
                source_fps=FPS,
                camera_model=model,
                clock_domain=sequence,
            ) as view:
                box = _declare(view)
                for frame in frames:
                    _append(view, box, frame)
                    if progress:
                        progress(1)
    return release.path
