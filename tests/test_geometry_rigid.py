import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from hwdata.geometry import (
    axis_angle_to_matrix,
    invert_transform,
    make_transform,
    matrix_to_axis_angle,
    quaternion_to_matrix,
    transform_points,
)


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


@pytest.mark.parametrize("angle", [0, 1e-12, 1e-6, 1e-3, 1, 3, math.pi - 1e-4, math.pi])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_axis_angle_equals_scipy(angle, dtype, tolerance):
    axes = torch.cat([noise(100, 3), torch.eye(3), -torch.eye(3)])
    vectors = angle * axes / axes.norm(dim=-1, keepdim=True)
    expected = Rotation.from_rotvec(vectors.numpy()).as_matrix()
    given = vectors.to(dtype).clone().requires_grad_()
    matrices = axis_angle_to_matrix(given)
    back = matrix_to_axis_angle(matrices)
    assert back.dtype == dtype and torch.autograd.grad(back.sum(), given)[0].isfinite().all()
    np.testing.assert_allclose(matrices.detach(), expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(axis_angle_to_matrix(back).detach(), expected, rtol=0, atol=tolerance)
    if angle < math.pi:
        np.testing.assert_allclose(back.detach(), vectors, rtol=0, atol=tolerance)


def test_a_rough_matrix_gives_the_nearest_rotation():
    rough = axis_angle_to_matrix(noise(50, 3)) + 1e-3 * noise(50, 3, 3)
    u, _, v = torch.linalg.svd(rough)
    torch.testing.assert_close(axis_angle_to_matrix(matrix_to_axis_angle(rough)), u @ v, rtol=0, atol=2e-5)


def test_quaternion_orders():
    xyzw = noise(20, 4)
    expected = torch.from_numpy(Rotation.from_quat(xyzw.numpy()).as_matrix())
    torch.testing.assert_close(quaternion_to_matrix(xyzw, order="xyzw"), expected)
    torch.testing.assert_close(quaternion_to_matrix(xyzw.roll(1, -1), order="wxyz"), expected)
    with pytest.raises(ValueError, match="'wxyz' or 'xyzw'"):
        quaternion_to_matrix(xyzw, order="zyxw")


def test_inverse_of_a_rough_rotation_is_exact():
    transform = make_transform(axis_angle_to_matrix(noise(4, 5, 3)) + 1e-3 * noise(4, 5, 3, 3), noise(5, 3))
    torch.testing.assert_close(invert_transform(transform), transform.inverse(), rtol=0, atol=1e-13)


def test_invalid_transforms_leave_the_others_alone():
    inverse = invert_transform(torch.stack([torch.eye(4), torch.zeros(4, 4), torch.full((4, 4), math.nan)]))
    assert torch.equal(inverse[0], torch.eye(4)) and inverse[1].isfinite().all() and inverse[2, :3].isnan().all()
    assert matrix_to_axis_angle(inverse[:, :3, :3]).isnan().any(-1).tolist() == [False, False, True]


def test_points_are_column_vectors():
    transform = make_transform(axis_angle_to_matrix(torch.tensor([0, 0, math.pi / 2])), torch.tensor([0, 0, 5]))
    torch.testing.assert_close(transform_points(transform, torch.tensor([[1.0, 0, 0]])), torch.tensor([[0.0, 1, 5]]))


def test_gradients():
    vectors = torch.cat([noise(3, 3), torch.zeros(1, 3)])
    for function, inputs in [
        (axis_angle_to_matrix, [vectors]),
        (matrix_to_axis_angle, [axis_angle_to_matrix(vectors)]),
        (lambda q: quaternion_to_matrix(q, order="wxyz"), [noise(2, 4)]),
        (lambda r, t: invert_transform(make_transform(r, t)), [axis_angle_to_matrix(vectors), vectors]),
    ]:
        assert torch.autograd.gradcheck(function, [x.clone().requires_grad_() for x in inputs])
