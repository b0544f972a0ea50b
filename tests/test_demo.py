import functools
import importlib
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.utils.data import DataLoader

import hwdata
from hwdata.contract.registry import MJPEG_COPY, MODALITIES
from hwdata.demo import render_frames, write_demo
from hwdata.geometry import depth_to_points, transform_points

SMALL = {"size": (120, 160), "num_frames": 16}
TINY = {"size": (24, 32), "num_frames": 1}


@functools.cache
def _demo(folder):
    write_demo(folder, **SMALL)
    return folder


def small_demo(tmp_path_factory):
    """A warehouse that holds the demo, written once for all tests, which must not change it."""
    return _demo(tmp_path_factory.getbasetemp() / "small-demo")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return small_demo(tmp_path_factory)


@pytest.fixture(scope="module")
def pairs(root):
    """Every frame, with the axes time, camera."""
    dataset = hwdata.HandWarehouseDataset(root, split="all", modalities=MODALITIES, multiview=True)
    return next(iter(DataLoader(dataset, len(dataset))))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_release_validates_without_a_remark(root):
    report = hwdata.validate(root)
    assert report.ok and "0 breaches, 0 remarks" in str(report)


def test_splits_cameras_and_storage(root):
    views = [hwdata.open_view(path) for path in sorted(root.glob("Demo/*/data/*/*"))]
    assert [view.meta["split"] for view in views] == ["train"] * 4 + ["val"] * 2
    cameras = {(view.meta["view_type"], view.meta["camera"]["model"]) for view in views}
    assert cameras == {("ego", "opencv_fisheye4"), ("exo", "pinhole")}
    assert {view.component("rgb").entry["storage"]["profile"] for view in views} == {MJPEG_COPY}
    assert "not fitted with MANO" in views[0].component("mano").entry["provenance"]["method"]


def test_has_labels_of_every_kind(pairs):
    for key in ("mano", "keypoints_uv", "depth", "hand_mask", "contact_status"):
        assert 0.8 < pairs[f"{key}_valid"].float().mean() < 1, key
    assert 0.4 < pairs["keypoints_visibility"][pairs["keypoints_uv_valid"]].mean() < 0.9
    assert pairs["contact_status"].unique().tolist() == [0, 1, 2]
    assert (pairs["hand_mask_valid"] & ~pairs["hand_mask"]).float().mean() > 0.5


def test_both_cameras_see_one_world(pairs):
    world = transform_points(pairs["extrinsic"].inverse(), pairs["keypoints_xyz"].flatten(2, 3))
    valid = pairs["keypoints_xyz_valid"].flatten(2).all(1)
    assert (world[:, 0] - world[:, 1])[valid].abs().max() < 1e-5


def test_depth_and_masks_lie_on_the_labels(pairs):
    for frame in range(0, len(pairs["depth"]), 7):
        for camera in range(2):
            one = {key: value[frame, camera] for key, value in pairs.items() if getattr(value, "ndim", 0) > 1}
            points, _ = depth_to_points(one["depth"], one["intrinsic"], one["distortion"], one["camera_model"])
            table = one["depth_valid"] & one["hand_mask_valid"][0] & ~one["hand_mask"].any(0) & ~one["object_mask"][0]
            assert transform_points(one["extrinsic"].inverse(), points[table])[:, 2].abs().max() < 0.001

            box = points[one["object_mask"][0]]
            local = transform_points(one["part_pose"][0].inverse(), box)
            assert (
                ((local - torch.tensor([0, 0, 0.0315])).abs() < torch.tensor([0.054, 0.046, 0.033]))
                .all(-1)
                .any(0)
                .all()
            )

            seen = one["keypoints_uv_valid"] & (one["keypoints_visibility"] > 0)
            for hand in range(2):
                x, y = one["keypoints_uv"][hand][seen[hand]].round().long().T
                assert one["hand_mask"][hand, y, x].all()
                assert ((points[y, x] - one["keypoints_xyz"][hand][seen[hand]]).norm(dim=-1) < 0.047).all()


def test_mano_rotations_are_those_that_pose_the_keypoints(pairs):
    """Turned back by its chain of rotations, each bone is one vector in all frames, and mirrored between the hands."""
    rests = []
    for hand in range(2):
        valid = pairs["keypoints_xyz_valid"][:, :, hand].all(-1)
        motion, xyz = pairs["mano"][:, :, hand][valid].numpy(), pairs["keypoints_xyz"][:, :, hand][valid].numpy()
        bones = [xyz[:, 0] - motion[:, 58:]]
        for finger, first in enumerate([13, 1, 4, 10, 7]):
            turn, chain = Rotation.from_rotvec(motion[:, :3]), xyz[:, [0, *range(1 + 4 * finger, 5 + 4 * finger)]]
            for link in range(4):
                if link:
                    turn = turn * Rotation.from_rotvec(motion[:, 3 * (first + link - 1) :][:, :3])
                bones.append(turn.inv().apply(chain[:, link + 1] - chain[:, link]))
        assert np.ptp(bones, axis=1).max() < 2e-5
        rests.append(np.mean(bones, axis=1))
    np.testing.assert_allclose(rests[0] * [-1, 1, 1], rests[1], atol=1e-5)
    assert (rests[1][1:, 0] < 0).all() and rests[1][1, 2] > 0  # MANO's axes: fingers along -X, thumb towards +Z.


@pytest.mark.parametrize("camera", ["ego", "exo"])
@pytest.mark.parametrize("size", [(17, 64), (91, 33)])
def test_frames_of_any_size_repeat_and_project_as_opencv_does(camera, size):
    (first, second), (again,) = (
        render_frames(size, 2, camera=camera, take=5),
        render_frames(size, 1, camera=camera, take=5),
    )
    assert (first.rgb.shape, first.rgb.dtype, first.depth.shape, first.depth.dtype) == ((*size, 3), "u1", size, "f4")
    assert np.array_equal(first.rgb, again.rgb) and not np.array_equal(first.rgb, second.rgb)
    project = cv2.fisheye.projectPoints if camera == "ego" else cv2.projectPoints
    uv = project(first.keypoints_xyz.reshape(1, -1, 3), np.zeros(3), np.zeros(3), first.intrinsic, first.distortion)[0]
    np.testing.assert_allclose(uv.reshape(2, 21, 2), first.keypoints_uv, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"), [({"size": (4, 100)}, "each of size is 4"), ({"num_frames": 0}, "num_frames is 0")]
)
def test_wrong_calls_leave_nothing(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write_demo(tmp_path, **options)
    assert not files(tmp_path)


@pytest.fixture
def tiny_command(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hwdata.demo.write_demo", functools.partial(write_demo, **TINY))
    monkeypatch.setattr(importlib.import_module("hwdata.cli.demo"), "_SECONDS", 0.01)
    return functools.partial(cli, "demo")


def test_command_runs_twice_and_replaces_nothing(tiny_command, tmp_path):
    folder = tmp_path / "hwdata-demo"
    with hwdata.ReleaseWriter(folder, "Mine") as release, release.view("a", "b", split="train") as view:
        view.append(rgb=np.zeros((8, 8, 3), np.uint8))
    (folder / "demo.png").write_text("mine")
    before = files(folder)
    status, printed = tiny_command()
    assert status == 0 and re.search(r"Rate: [\d,]+ frames/s", printed) and "Loaded 4 training samples" in printed
    assert f"Contact sheet: {folder / 'demo-2.png'}" in printed and cv2.imread(folder / "demo-2.png") is not None
    after = files(folder)
    assert before.items() <= after.items()
    assert tiny_command()[0] == 0 and files(folder) == after


def test_command_refuses_another_release_of_that_name(tiny_command, tmp_path):
    with hwdata.ReleaseWriter(tmp_path / "w", "Demo") as release, release.view("a", "b") as view:
        view.append(rgb=np.zeros((8, 8, 3), np.uint8))
    before = files(tmp_path)
    status, printed = tiny_command("w")
    assert status == 1 and "other options" in printed and "pass another folder" in printed
    assert files(tmp_path) == before


def test_registering_the_commands_imports_nothing_heavy():
    code = "import sys, hwdata.cli; assert not {'torch', 'cv2', 'av'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
