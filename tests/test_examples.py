import inspect
import re

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hwdata
from examples import hamer_batch, train_keypoints
from hwdata.geometry import ManoLayer, axis_angle_to_matrix
from tests.synthetic_mano import PROFILE
from tests.test_demo import small_demo

T, W, H = 4, 200, 160
K = np.array([[170.0, 0, 99.5], [0, 170, 79.5], [0, 0, 1]])
LENS = np.array([-0.05, 0.01, 0, 0])
DOT = 9  # The keypoint that is painted into the pictures.
SETS = ("Fisheye", "Flat", "Full")
PARTS = {"global_orient": 3, "hand_pose": 45, "betas": 10}


@pytest.fixture(scope="module")
def mix(tmp_path_factory, mano_dir):
    """Right hands with every label, left hands with uv alone, and left hands through a fisheye; and their uv."""
    root, rng, sources = tmp_path_factory.mktemp("mix"), np.random.default_rng(0), []
    for name in SETS:
        hand, fisheye = int(name == "Full"), name == "Fisheye"
        layer = ManoLayer(mano_dir, "right" if hand else "left", left_shapedirs_fix=True)
        motion = torch.from_numpy(rng.normal(0, 0.3, (T, 61)))
        motion[1, 50] = 4 * hand
        motion[:, 58:] += torch.tensor([0.1 * fisheye, 0, 0.5]) - layer.keypoints(motion).mean(1)
        xyz, project = layer.keypoints(motion).numpy(), cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
        uv = project(xyz.reshape(1, -1, 3), np.zeros(3), np.zeros(3), K, LENS * fisheye)[0].reshape(T, 21, 2)
        away = np.linalg.norm(np.dstack(np.meshgrid(range(W), range(H))) - uv[:, DOT, None, None], axis=-1)
        labels = {"keypoints_uv": uv.copy()} | ({} if name == "Flat" else {"keypoints_xyz": xyz, "mano": motion})
        if name == "Full":
            xyz[2, 0] = labels["keypoints_uv"][2, 4] = np.nan
        model = "opencv_fisheye4" if fisheye else "pinhole"
        with hwdata.ReleaseWriter(root, name) as release:
            for split in ("train", "val"):
                with release.view(split, "camera", split=split, camera_model=model) as view:
                    view.write("rgb", (200 * np.exp(-((away / 3) ** 2))).astype(np.uint8))
                    for key, values in labels.items():
                        both = np.full((T, 2, *values.shape[1:]), np.nan)
                        both[:, hand] = np.asarray(values)
                        view.write(key, both)
                    if name != "Flat":
                        view.write("intrinsic", [K] * T)
                        view.declare("mano", model_profile=PROFILE)
                    if fisheye:
                        view.write("distortion", [LENS] * T)
        sources.append(uv)
    return root, torch.from_numpy(np.concatenate(sources)).float()


@pytest.fixture(scope="module", params=[None, hwdata.Augment()], ids=["plain", "augmented"])
def batch(mix, request):
    torch.manual_seed(0)
    dataset = hwdata.HandWarehouseDataset(mix[0], split="train", crop=hamer_batch.CROP, augment=request.param)
    return next(iter(DataLoader(dataset, 3 * T, collate_fn=hamer_batch.hamer_batch)))


def layout(batch):
    if isinstance(batch, dict):
        return {key: layout(value) for key, value in batch.items()}
    assert batch.isfinite().all() and batch.is_contiguous()  # HaMeR calls view() on them.
    return batch.dtype, *batch.shape


def right_hand(mano_dir, parameters):
    motion = torch.cat([*(parameters[name] for name in PARTS), torch.zeros(len(parameters["betas"]), 3)], 1)
    return ManoLayer(mano_dir, "right", left_shapedirs_fix=True).keypoints(motion)


def hamer_style_losses(batch, parameters, joints, points):
    """For each sample: L1 on 2D and on wrist-relative 3D, and L2 on rotation matrices and betas, masked by products."""
    flat, solid = batch["keypoints_2d"], batch["keypoints_3d"]
    offsets = joints - solid[..., :3]
    losses = {
        "2d": (flat[..., 2:] * (points - flat[..., :2]).abs()).sum((1, 2)),
        "3d": (solid[..., 3:] * (offsets - offsets[:, :1]).abs()).sum((1, 2)),
    }
    for name, guess in parameters.items():
        pair = torch.stack([guess, batch["mano_params"][name]])
        if batch["mano_params_is_axis_angle"][name].all():
            pair = axis_angle_to_matrix(pair.unflatten(-1, (-1, 3)))
        losses[name] = batch["has_mano_params"][name] * (pair[0] - pair[1]).square().flatten(1).sum(1)
    return losses


def test_hamer_s_keys_shapes_and_dtypes(mix):
    from lightning.pytorch.utilities import CombinedLoader

    loaders = hamer_batch.train_loaders([mix[0]], 6, weights=dict.fromkeys(SETS, 1.0), epoch_length=14)
    steps, real = [step for step, *_ in CombinedLoader(loaders, "max_size_cycle")], torch.float32
    images = {
        "img": (real, 6, 3, 256, 256),
        "keypoints_2d": (real, 6, 21, 3),
        "keypoints_3d": (real, 6, 21, 4),
        "mano_params": {name: (real, 6, width) for name, width in PARTS.items()},
        "has_mano_params": dict.fromkeys(PARTS, (real, 6)),
        "mano_params_is_axis_angle": dict.fromkeys(PARTS, (torch.bool, 6)),
    }
    mocap = {"hand_pose": (real, 12, 45), "betas": (real, 12, 10)}
    assert [layout(step) for step in steps] == [{"img": images, "mocap": mocap}] * 2
    assert steps[0]["mocap"]["hand_pose"].any(1).all()


def test_what_is_missing_has_zero_confidence(batch):
    for name in PARTS:
        assert batch["has_mano_params"][name].tolist() == [1] * T + [0] * T + [1, 0, 1, 1]  # One has a beta of 4.
        assert batch["mano_params_is_axis_angle"][name].tolist() == [name != "betas"] * 3 * T
    assert batch["keypoints_3d"].flatten(1).any(1).tolist() == [1] * T + [0] * T + [1, 1, 0, 1]  # One lacks its wrist.
    assert (batch["keypoints_2d"] == 0).all(-1).nonzero().tolist() == [[2 * T + 2, 4]]


def test_2d_keypoints_lie_on_the_normalised_picture(batch):
    red = batch["img"][:, 0] * 0.229 + 0.485
    assert red.min().abs() < 1e-6 and 0.5 < red.max() < 1
    centres = torch.stack([red.sum(axis) @ torch.arange(256.0) for axis in (1, 2)], 1) / red.sum((1, 2))[:, None]
    assert ((batch["keypoints_2d"][:, DOT, :2] + 0.5) * 256 - centres).abs().max() < 0.3
    assert batch["keypoints_2d"][..., 0].abs().max() < 96 / 256 + 0.02  # The backbone sees 192 columns.


def test_the_right_hand_model_explains_every_label(batch, mano_dir):
    joints = right_hand(mano_dir, batch["mano_params"])
    losses = hamer_style_losses(batch, batch["mano_params"], joints, batch["keypoints_2d"][..., :2])
    assert sum(losses.values()).max() < 1e-4
    for row in (*range(T), 2 * T):  # A camera that only shifts and scales, as HaMeR's does, must explain the 2D.
        flat = batch["keypoints_2d"][row, :, :2]
        pair = torch.stack([(points - points.mean(0)).flatten() for points in (flat, joints[row, :, :2])])
        assert torch.cosine_similarity(*pair, dim=0) > 0.98


def test_a_hamer_style_step_is_finite(batch, mano_dir):
    torch.manual_seed(0)
    head = torch.nn.Linear(3 * 8 * 6, 61)
    *parts, camera = head(torch.nn.functional.avg_pool2d(batch["img"][..., 32:-32], 32).flatten(1)).split(
        [3, 45, 10, 3], 1
    )
    parameters = dict(zip(PARTS, parts, strict=True))
    joints = right_hand(mano_dir, parameters)
    losses = hamer_style_losses(batch, parameters, joints, camera[:, None, :1] * joints[..., :2] + camera[:, None, 1:])
    sum(losses.values()).sum().backward()
    assert head.weight.grad.isfinite().all() and head.weight.grad.any(1).all()
    assert all(loss[T : 2 * T].any() == (name == "2d") for name, loss in losses.items())


def test_the_evaluator_s_keys_lead_back_to_the_source(mix):
    (batch,), source = hamer_batch.validation_loader([mix[0]], 3 * T), mix[1]
    assert batch["right"].tolist() == [0] * 2 * T + [1] * T and layout(batch)["box_center"] == (torch.float32, 3 * T, 2)
    points, known = batch["keypoints_2d"][..., :2].clone(), batch["keypoints_2d"][..., 2] > 0
    points[batch["right"] == 0, :, 0] *= -1
    points = points * batch["box_size"][:, None, None] + batch["box_center"][:, None]
    assert (points - batch["orig_keypoints_2d"][..., :2])[known].abs().max() < 1e-3
    assert (points - source)[T:][known[T:]].abs().max() < 1e-2 and (points - source)[:T].abs().max() < 4
    sides = (source.amax(1) - source.amin(1)).amax(1)
    assert torch.allclose((batch["box_size"] / batch["bbox_expand_factor"])[T : 2 * T], sides[T : 2 * T], atol=1e-2)


def test_the_glue_is_under_20_lines():
    assert len("".join(map(inspect.getsource, [hamer_batch.hamer_batch, hamer_batch.mocap_batch])).splitlines()) < 20


def test_training_lowers_the_loss_and_leaves_nothing(tmp_path_factory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_keypoints.main([str(small_demo(tmp_path_factory)), "--steps", "80", "--batch-size", "8"])
    losses = {name: float(value) for name, value in re.findall(r"(\w+) loss: ([\d.]+)", capsys.readouterr().out)}
    assert max(losses["last"], losses["validation"]) < 0.8 * losses["first"], losses
    assert not list(tmp_path.iterdir())
