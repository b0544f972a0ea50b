"""Rotations and rigid transforms on column vectors: `p_target = T_target_from_source @ p_source`.

Leading dimensions broadcast. NaN, the contract's invalid value, passes through and stays in its own batch element.
"""

from typing import Literal

import torch
from torch import Tensor

from hwdata.geometry.tensors import floats, leading_shape, safe_sqrt


def make_transform(rotation: Tensor, translation: Tensor) -> Tensor:
    """Build [...,4,4] from a rotation [...,3,3] and a translation [...,3] in metres."""
    rotation = floats(rotation, "rotation", 3, 3)
    translation = floats(translation, "translation", 3, like=rotation)
    transform = rotation.new_zeros(
        *leading_shape(rotation=rotation.shape[:-2], translation=translation.shape[:-1]), 4, 4
    )
    transform[..., :3, :3] = rotation
    transform[..., :3, 3] = translation
    transform[..., 3, 3] = 1
    return transform


def invert_transform(transform: Tensor) -> Tensor:
    """Turn `T_a_from_b` [...,4,4] into `T_b_from_a`.

    Calibrated rotations are often not quite orthogonal, so the 3x3 block is inverted, not transposed. A singular
    block, such as a zero-filled invalid pose, gives finite values.
    """
    transform = floats(transform, "transform", 4, 4)
    rows = transform[..., :3, :3]
    cofactors = torch.linalg.cross(rows.roll(-1, -2), rows.roll(-2, -2))
    determinant = (rows[..., :1, :] * cofactors[..., :1, :]).sum(-1, keepdim=True)
    inverse = cofactors.mT / determinant.masked_fill(determinant == 0, 1)
    return make_transform(inverse, -(inverse * transform[..., None, :3, 3]).sum(-1))


def transform_points(transform: Tensor, points: Tensor) -> Tensor:
    """Move points [...,N,3] by `T_target_from_source` [...,4,4]; the result has the dtype of `points`."""
    points = floats(points, "points", "N", 3)
    transform = floats(transform, "transform", 4, 4, like=points)
    leading_shape(transform=transform.shape[:-2], points=points.shape[:-2])
    with torch.autocast(points.device.type, enabled=False):  # bfloat16 would cost millimetres.
        return points @ transform[..., :3, :3].mT + transform[..., None, :3, 3]


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """Turn rotation vectors [...,3], in radians, into matrices [...,3,3]."""
    axis_angle = floats(axis_angle, "axis_angle", 3)
    angle = safe_sqrt(axis_angle.square().sum(-1, keepdim=True))
    half = angle / 2
    return _unit_quaternion_to_matrix(half.cos(), axis_angle * (half.sin() / angle))


def matrix_to_axis_angle(matrix: Tensor) -> Tensor:
    """Turn matrices [...,3,3] into rotation vectors [...,3] with angles in [0, pi].

    A matrix that is slightly off gives the rotation nearest to it.
    """
    matrix = floats(matrix, "matrix", 3, 3)
    trace = matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    skew = (matrix - matrix.mT).flatten(-2)[..., None, [7, 2, 3]]
    symmetric = matrix + matrix.mT + (1 - trace) * torch.eye(3, dtype=matrix.dtype, device=matrix.device)
    # This is 4 q q^T for the quaternion q, so each row is a multiple of q and the largest is well conditioned.
    outer = torch.cat([torch.cat([1 + trace, skew], -1), torch.cat([skew.mT, symmetric], -1)], -2)
    largest = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    quaternion = (outer * outer.take_along_dim(largest, -2)).sum(-1)  # One power iteration averages the error out.
    quaternion = torch.where(quaternion[..., :1] < 0, -quaternion, quaternion)
    length = safe_sqrt(quaternion[..., 1:].square().sum(-1, keepdim=True))
    return quaternion[..., 1:] * (2 * torch.atan2(length, quaternion[..., :1]) / length)


def quaternion_to_matrix(quaternion: Tensor, *, order: Literal["wxyz", "xyzw"]) -> Tensor:
    """Turn Hamilton quaternions [...,4], of any length, into matrices [...,3,3]. All zeros give all zeros."""
    if order not in ("wxyz", "xyzw"):
        raise ValueError(f"order must be 'wxyz' or 'xyzw', got {order!r}.")
    quaternion = floats(quaternion, "quaternion", 4)
    unit = quaternion / safe_sqrt(quaternion.square().sum(-1, keepdim=True))
    if order == "wxyz":
        return _unit_quaternion_to_matrix(unit[..., :1], unit[..., 1:])
    return _unit_quaternion_to_matrix(unit[..., 3:], unit[..., :3])


def _unit_quaternion_to_matrix(scalar: Tensor, vector: Tensor) -> Tensor:
    scalar, row = scalar[..., None], vector[..., None, :]
    eye = torch.eye(3, dtype=row.dtype, device=row.device).expand(*vector.shape, 3)
    diagonal = scalar.square() - row.square().sum(-1, keepdim=True)
    return diagonal * eye + 2 * (row.mT * row + scalar * torch.linalg.cross(eye, row))
