"""Cameras, rigid transforms and MANO: batched over leading dimensions and differentiable.

Frames are the contract's: X right, Y down, Z forward, in metres; the centre of the top-left pixel is (0, 0).
"""

from hwdata.geometry.cameras import (
    CAMERA_MODELS,
    DISTORTION_WIDTH,
    depth_to_points,
    mirror_distortion,
    project,
    reorient_distortion,
    unpack_intrinsic,
    unproject,
)
from hwdata.geometry.mano import ManoLayer, ManoOutput, change_mano_frame, mirror_mano
from hwdata.geometry.rigid import (
    axis_angle_to_matrix,
    invert_transform,
    make_transform,
    matrix_to_axis_angle,
    quaternion_to_matrix,
    transform_points,
)

__all__ = [
    "CAMERA_MODELS",
    "DISTORTION_WIDTH",
    "ManoLayer",
    "ManoOutput",
    "axis_angle_to_matrix",
    "change_mano_frame",
    "depth_to_points",
    "invert_transform",
    "make_transform",
    "matrix_to_axis_angle",
    "mirror_distortion",
    "mirror_mano",
    "project",
    "quaternion_to_matrix",
    "reorient_distortion",
    "transform_points",
    "unpack_intrinsic",
    "unproject",
]
