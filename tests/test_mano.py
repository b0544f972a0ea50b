import math
import pickle

import numpy as np
import pytest
import torch

from hwdata.contract.errors import UnsupportedError
from hwdata.geometry import (
    ManoLayer,
    axis_angle_to_matrix,
    change_mano_frame,
    make_transform,
    mirror_mano,
    transform_points,
)
from tests.synthetic_mano import PROFILE, model_arrays, smplx_layer, write_mano_dir


@pytest.fixture(scope="module")
def mano_dir(tmp_path_factory):
    return write_mano_dir(tmp_path_factory.mktemp("mano"))


@pytest.fixture(scope="module")
def right(mano_dir):
    return ManoLayer(mano_dir, "right", left_shapedirs_fix=True)


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(0, 0.6, shape))


def close(actual, expected, tolerance=1e-12):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def run(oracle, motion, hand_pose):
    return oracle(global_orient=motion[:, :3], hand_pose=hand_pose, betas=motion[:, 48:58], transl=motion[:, 58:])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("fix", [False, True])
def test_equals_smplx(mano_dir, side, fix):
    motion = noise(6, 61).float()
    expected = run(smplx_layer(side, left_shapedirs_fix=fix), motion, motion[:, 3:48])
    layer = ManoLayer.from_profile(mano_dir, side, PROFILE | {"left_shapedirs_fix": fix})
    vertices, joints = layer(motion.view(3, 2, 61))
    close(vertices, expected.vertices.view(3, 2, 778, 3), 1e-6)
    close(joints, expected.joints.view(3, 2, 16, 3), 1e-6)
    assert layer.faces.dtype == torch.int64 and (layer.faces.numpy() == model_arrays(side)["f"]).all()


@pytest.mark.parametrize("add_mean", [False, True])
def test_pca_equals_smplx(right, add_mean):
    motion, coefficients = noise(4, 61).float(), noise(4, 15).float()
    oracle = smplx_layer("right", left_shapedirs_fix=False, use_pca=True, num_pca_comps=15, flat_hand_mean=not add_mean)
    motion[:, 3:48] = right.expand_pca(coefficients, add_mean=add_mean)
    close(right(motion).vertices, run(oracle, motion, coefficients).vertices, 1e-6)


def test_keypoints_are_in_mano21_order(right):
    motion, rows = noise(3, 61), [0, 5, 6, 7, 9, 10, 11, 17, 18, 19, 13, 14, 15, 1, 2, 3]
    vertices, joints = right(motion)
    chain, regressed = right.keypoints(motion), right.keypoints(motion, tips=(744, 320, 443, 555, 672), regress=True)
    close(chain[:, rows], joints)
    close(chain[:, 4::4], vertices[:, [744, 320, 443, 554, 671]])
    close(regressed[:, rows], torch.from_numpy(model_arrays("right")["J_regressor"]) @ vertices)
    close(regressed[:, 4::4], vertices[:, [744, 320, 443, 555, 672]])
    close(chain[:, 0], right.rest_wrist(motion[:, 48:58]) + motion[:, 58:])


def test_change_of_frame_moves_every_vertex(right):
    motion, transform = noise(5, 61), make_transform(axis_angle_to_matrix(3 * noise(2, 1, 3)), noise(3))
    moved = change_mano_frame(motion, transform, right.rest_wrist(motion[:, 48:58]))
    close(right(moved).vertices, transform_points(transform, right(motion).vertices))


def test_change_of_frame_turns_about_the_rest_wrist():
    motion = torch.zeros(61)
    motion[60] = 0.5
    transform = make_transform(axis_angle_to_matrix(torch.tensor([0, 0, math.pi / 2])), torch.zeros(3))
    close(change_mano_frame(motion, transform, torch.tensor([0.1, 0, 0]))[58:], torch.tensor([-0.1, 0.1, 0.5]), 1e-6)
    assert change_mano_frame(motion, transform, torch.full((3,), math.nan))[:58].isfinite().all()


@pytest.mark.parametrize("fix", [False, True])
def test_mirroring_is_exact_only_with_the_fix(mano_dir, right, fix):
    motion = noise(4, 61)
    left = ManoLayer(mano_dir, "left", left_shapedirs_fix=fix)(motion).vertices
    error = (right(mirror_mano(motion)).vertices - left * torch.tensor([-1, 1, 1])).abs().max()
    assert error < 1e-12 if fix else error > 1e-3
    assert torch.equal(mirror_mano(mirror_mano(motion)), motion)


def test_gradients_also_at_zero(right):
    motion = torch.cat([noise(1, 61), torch.zeros(1, 61)]).requires_grad_()
    for function in (right.keypoints, lambda m: change_mano_frame(m, torch.eye(4), right.rest_wrist(m[:, 48:58]))):
        assert torch.autograd.gradcheck(function, [motion], fast_mode=True)


def test_missing_hands_and_empty_batches(right):
    motion = noise(2, 61)
    motion[0] = math.nan
    assert right.keypoints(motion)[0].isnan().all()
    close(right.keypoints(motion)[1], right.keypoints(motion[1]))
    assert right(torch.zeros(0, 2, 61)).vertices.shape == (0, 2, 778, 3)


def test_autocast_costs_no_precision(right):
    motion = noise(2, 61).float()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        keypoints = right.keypoints(motion, regress=True)
    assert torch.equal(keypoints, right.keypoints(motion, regress=True))


def test_reaches_workers_but_not_checkpoints(right):
    assert not right.state_dict()
    close(pickle.loads(pickle.dumps(right)).keypoints(noise(61)), right.keypoints(noise(61)))


@pytest.mark.parametrize(
    "change", [{"version": "1.0"}, {"flat_hand_mean": False}, {"left_shapedirs_fix": "unknown"}, {"use_pca": True}]
)
def test_profiles_that_cannot_be_honoured(mano_dir, change):
    with pytest.raises(UnsupportedError, match=f"must have (no )?{next(iter(change))}"):
        ManoLayer.from_profile(mano_dir, "left", PROFILE | change)


def test_wrong_calls(mano_dir, right):
    for call, message in [
        (lambda: ManoLayer(mano_dir, "both", left_shapedirs_fix=True), "'left' or 'right'"),
        (lambda: ManoLayer(mano_dir, "left", left_shapedirs_fix="false"), "True or False"),
        (lambda: right(torch.zeros(2, 48)), r"\[..., 61\], got \[2, 48\]"),
        (lambda: right.keypoints(torch.zeros(61), tips=(1, 2, 3, 4, 778)), "five vertex indices"),
        (lambda: right.expand_pca(torch.zeros(48), add_mean=True), "45 pose components"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
