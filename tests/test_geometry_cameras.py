import math

import cv2
import numpy as np
import pytest
import torch

from hwdata.geometry import (
    CAMERA_MODELS,
    depth_to_points,
    mirror_distortion,
    project,
    unpack_intrinsic,
    unproject,
)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


K = double([[610, 0, 320.5], [0, 605, 240.25], [0, 0, 1]])
SKEWED = K + double([[0, 7, 0], [0, 0, 0], [0, 0, 0]])
COEFFICIENTS = {
    "pinhole": [],
    "rational8": [0.5, -2.7, 0.002, -0.001, 1.6, 0.38, -2.5, 1.5],
    "opencv_fisheye4": [0.1, -0.02, 0.005, -0.0004],
    "fisheye624": [
        *(0.3842, -0.3806, -0.1221, 1.5555, -1.9892, 0.7252),
        *(-0.000996, 0.000204, 0.002203, -0.000409, -0.001457, 0.00025),
    ],
    "eucm": [0.6799842119, 0.7471178174],
}
ALL = double([[*c, *[0] * (12 - len(c))] for c in ([], *COEFFICIENTS.values())])
every_model = pytest.mark.parametrize("model", COEFFICIENTS)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def scatter(*shape, degrees=55):
    """Points up to `degrees` from the optical axis."""
    angle, around, distance = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    angle, around = angle * math.radians(degrees), around * 2 * math.pi
    rays = torch.stack([angle.sin() * around.cos(), angle.sin() * around.sin(), angle.cos()], -1)
    return rays * (0.2 + distance[..., None])


def unit(points):
    return points / points.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("model", ["pinhole", "rational8"])
def test_projection_equals_opencv(model):
    points, coefficients = scatter(500), ALL[CAMERA_MODELS.index(model), :8]
    expected = cv2.projectPoints(points.numpy(), np.zeros(3), np.zeros(3), K.numpy(), coefficients.numpy())[0]
    uv, valid = project(points, K, coefficients, model)
    assert valid.all()
    np.testing.assert_allclose(uv, expected.reshape(-1, 2), atol=1e-8)


def test_fisheye_with_skew_equals_opencv():
    points, coefficients = scatter(500, degrees=88), double(COEFFICIENTS["opencv_fisheye4"])
    expected = cv2.fisheye.projectPoints(
        points[None].numpy(), np.zeros(3), np.zeros(3), K.numpy(), coefficients.numpy(), alpha=7 / 610
    )[0]
    uv, valid = project(points, SKEWED, coefficients, "opencv_fisheye4")
    assert valid.all()
    np.testing.assert_allclose(uv, expected.reshape(-1, 2), atol=1e-8)


def test_fisheye624_equals_project_aria():
    camera = unpack_intrinsic("fisheye624", double([609.36, 706.27, 704.18, *COEFFICIENTS["fisheye624"]]))
    uv, _ = project(double([[0.1, -0.2, 0.4], [-0.3, 0.25, 0.35]]), *camera, "fisheye624")
    np.testing.assert_allclose(uv, [[855.9660779, 404.9696132], [247.4633574, 1086.3234701]], rtol=0, atol=1e-6)


def test_eucm_sees_behind_itself_and_has_an_image_circle():
    stored = double([392.5984802, 392.4404297, 637.3952637, 641.7739868, *COEFFICIENTS["eucm"]])
    camera = (*unpack_intrinsic("eucm", stored), "eucm")
    points = double([[0.1, -0.2, 0.5], [1, 0, -0.3], [1, 0, -0.6], [0, 0, -1], [0, 0, 0]])
    uv, valid = project(points, *camera)
    np.testing.assert_allclose(uv[0], [712.2447, 492.1353], rtol=0, atol=1e-4)
    assert valid.tolist() == [True, True, False, False, False]
    torch.testing.assert_close(unproject(uv[:2], *camera)[0], unit(points[:2]))
    assert unproject(stored[2:4] + double([[756, 0], [758, 0]]), *camera)[1].tolist() == [True, False]


@every_model
@both_dtypes
def test_round_trip(model, dtype):
    points, camera = scatter(3, 2, 200).to(dtype), (SKEWED, double(COEFFICIENTS[model]), model)
    points[0, 0, 0, :2] = 0
    uv, valid = project(points, *camera)
    rays, found = unproject(uv, *camera)
    assert valid.all() and found.all() and uv.dtype == dtype
    torch.testing.assert_close(rays, unit(points), rtol=0, atol=1e-12 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize("model", list(COEFFICIENTS)[1:])
@both_dtypes
def test_random_lenses_are_one_to_one_where_valid(model, dtype):
    noise = torch.randn(200, 12, generator=torch.Generator().manual_seed(1), dtype=dtype)
    scales = {
        "rational8": [0.2, 0.05, 1e-3, 1e-3, 0.01, 0.2, 0.05, 0.01],
        "opencv_fisheye4": [0.1, 0.05, 0.02, 0.01],
        "fisheye624": [0.1, 0.05, 0.02, 0.01, 0.003, 0.001, *[1e-3] * 6],
    }
    coefficients = noise[:, :2].sigmoid() if model == "eucm" else noise[:, : len(scales[model])] * double(scales[model])
    points, camera = scatter(200, 200, degrees=120).to(dtype), (K, coefficients, model)
    uv, valid = project(points, *camera)
    rays, found = unproject(uv, *camera)
    valid &= uv.abs().amax(-1) < 3000
    assert valid.float().mean() > 0.4
    assert found[valid].float().mean() > 0.995  # Right at a fold the inverse is ill conditioned.
    assert (rays - unit(points))[valid & found].abs().max() < 2e-3

    pixels = scatter(200, 200, degrees=90)[..., :2].to(dtype) * 1500
    rays, found = unproject(pixels, *camera)
    uv, valid = project(rays, *camera)
    assert valid[found].float().mean() > 0.9999
    assert (uv - pixels)[valid & found].abs().max() < 0.05


@pytest.mark.parametrize(("model", "x"), [("rational8", lambda r: r), ("opencv_fisheye4", math.tan)])
def test_points_past_the_fold_are_invalid(model, x):
    # r (1 - r^2 + 0.4 r^4) peaks at r^2 = 0.5, at 0.4243, and rises again past r = 1.
    radii = [0.5, 0.706, 0.708, 0.9, 1.05, 1.4]
    camera = (K, double([-1, 0.4]), model)
    assert project(double([[x(r), 0, 1] for r in radii]), *camera)[1].tolist() == [True, True] + [False] * 4
    pixels = K[:2, 2] + 610 * double([[0.42, 0], [0.43, 0], [0.8, 0]])
    assert unproject(pixels, *camera)[1].tolist() == [True, False, False]


def test_tangential_fold_is_invalid():
    # x + 0.03 x^2 is back at the principal point when x = -33.3.
    points = double([[-5, 0, 1], [-33.3, 0, 1], [-70, 0, 1]])
    assert project(points, K, double([0, 0, 0, 0.01]), "rational8")[1].tolist() == [True, False, False]


@pytest.mark.parametrize("function", [project, unproject])
def test_mixed_batch_equals_each_model_alone(function):
    values = scatter(2, 6, 9) if function is project else scatter(2, 6, 9)[..., :2] * 400
    result, valid = function(values, K, ALL, torch.arange(6))
    assert not valid[:, 0].any() and valid[:, 1:].all()
    for index, name in enumerate(CAMERA_MODELS):
        for model in (index, name, np.int64(index)):
            torch.testing.assert_close(result[:, index], function(values[:, index], K, ALL[index], model)[0])


@every_model
@pytest.mark.parametrize("function", [project, unproject])
def test_gradients_are_right_also_on_the_axis(model, function):
    values, coefficients = torch.cat([scatter(3), double([[0, 0, 1]])]), double(COEFFICIENTS[model])
    if function is unproject:
        values = project(values, SKEWED, coefficients, model)[0]
    inputs = [x.clone().requires_grad_() for x in (values, SKEWED, coefficients)]
    assert torch.autograd.gradcheck(lambda *x: function(*x, model)[0], inputs, atol=1e-6, rtol=1e-4)


@both_dtypes
@pytest.mark.parametrize("function", [project, unproject])
def test_bad_input_gives_finite_values_and_gradients(function, dtype):
    bad = [[math.nan, 0, 1], [math.inf, 0, 1], [0, 0, math.inf], [0, 0, 0], [0, 0, -1]]
    extreme = [[1, 1, 0], [1, 1, 1e-30], [1, 1, 1e-8], [1e30, 1e30, 1], [0, 0, 1]]
    values = double(bad + extreme)[:, : 3 if function is project else 2]
    cameras = torch.stack([K, K * math.nan, K * 0, K])[:, None]
    coefficients = torch.stack([ALL, ALL, ALL, ALL * math.nan])
    inputs = [x.to(dtype).clone().requires_grad_() for x in (values, cameras, coefficients)]
    result, valid = function(*inputs, torch.arange(6))
    assert not valid[..., : len(bad) if function is project else 2].any() and not valid[1:3].any()
    assert valid[0, 1:, -1].all() or function is unproject
    assert valid[3, :, -1].tolist() == [False, True, False, False, False, False]
    assert result.isfinite().all() and not result[~valid].any()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(result.sum(), inputs))


def test_unknown_cameras_can_be_differentiated():
    points = scatter(4).requires_grad_()
    project(points, K, model="unknown")[0].sum().backward()
    assert not points.grad.any()


@pytest.mark.parametrize("shape", [(0, 3), (0, 5, 3), (2, 0, 3)])
@every_model
def test_empty_input(shape, model):
    camera = (K.expand(*shape[:-2], 3, 3), double(COEFFICIENTS[model]), model)
    uv, valid = project(torch.zeros(shape), *camera)
    assert valid.shape == shape[:-1] and unproject(uv, *camera)[0].shape == shape


@every_model
def test_depth_is_z_and_points_land_on_their_pixels(model):
    camera = (double([[9, 0.1, 3], [0, 8, 2], [0, 0, 1]]), double(COEFFICIENTS[model]), model)
    depth = scatter(2, 5, 7)[..., 2].clone()
    depth[0, 0, :4] = double([math.nan, 0, -1, math.inf])
    points, valid = depth_to_points(depth.requires_grad_(), *camera)
    assert valid.sum() == 66 and not points[~valid].any()
    assert torch.equal(points[valid][:, 2], depth[valid])
    torch.testing.assert_close(project(points[valid], *camera)[0], valid.nonzero()[:, [2, 1]].double())
    assert torch.autograd.grad(points.sum(), depth)[0].isfinite().all()


def test_mirrored_camera_sees_the_mirrored_image():
    points, models = scatter(5, 50), torch.arange(1, 6)
    flipped = SKEWED.clone()
    flipped[0, 1], flipped[0, 2] = -7, 639 - SKEWED[0, 2]
    uv = project(points, SKEWED, ALL[1:], models)[0]
    mirrored = project(points * double([-1, 1, 1]), flipped, mirror_distortion(ALL[1:], models), models)[0]
    torch.testing.assert_close(mirrored, double([639, 0]) + uv * double([-1, 1]))
    assert mirror_distortion(torch.ones(4), "rational8").tolist() == [1, 1, 1, -1]


def test_unpack_pads_and_keeps_the_time_axis():
    for model, stored in [("pinhole", None), ("rational8", torch.ones(3, 8)), ("opencv_fisheye4", torch.ones(3, 4))]:
        matrix, coefficients = unpack_intrinsic(model, K.expand(3, 3, 3), stored)
        assert matrix.shape == (3, 3, 3) and coefficients.shape == (3, 12)
        assert coefficients[0].sum() == len(COEFFICIENTS[model])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: project(scatter(2), K, model="fisheye"), "must be one of unknown, pinhole"),
        (lambda: project(scatter(2), K, model=torch.tensor(-1)), "got -1"),
        (lambda: project(scatter(2), K, model=torch.tensor(1.0)), "integers"),
        (lambda: project(scatter(2), K, ALL[2]), "pass the model too"),
        (lambda: project(scatter(2), K, torch.zeros(14), "rational8"), "at most 12"),
        (lambda: project(scatter(2), torch.zeros(15)), r"intrinsic must have shape \[..., 3, 3\], got \[15\]"),
        (lambda: project(scatter(2, 4), K.expand(3, 3, 3)), r"coordinates \[2\], intrinsic \[3\]"),
        (lambda: unproject(scatter(2), K), "uv must have shape"),
        (lambda: unpack_intrinsic("unknown", K), "no intrinsic"),
        (lambda: unpack_intrinsic("rational8", K), "needs its distortion"),
        (lambda: unpack_intrinsic("opencv_fisheye4", K, torch.zeros(8)), r"\[..., 4\], got \[8\]"),
        (lambda: unpack_intrinsic("fisheye624", torch.zeros(1, 16)), r"\[..., 15\]"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()
