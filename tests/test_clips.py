"""The time and camera axes. A frame's red value is its number, so pixels prove which frame came."""

import numpy as np
import pytest
import torch

from hwdata import Augment, Clip, HandCrop, HandWarehouseDataset, WarehouseError, to_source
from hwdata.contract.registry import MODALITIES
from tests.scenes import EVERYTHING, everything, numbered, spanning, write_frames, write_numbered, write_scene

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def shown(root, **options):
    """The number on each frame of each sample; -1 for one that is absent."""
    batch = everything(HandWarehouseDataset(root, **options))
    present = batch["frame_valid" if "clip" in options else "camera_valid"]
    assert torch.equal(present, batch["rgb_valid"]) and torch.equal(present, batch["frame_index"] >= 0)
    height, width = batch["rgb"].shape[-2:]
    return batch["rgb"][..., 0, height // 2, width // 2].long().where(present, -1).tolist()


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    warehouse = tmp_path_factory.mktemp("videos")
    write_frames(warehouse, *(numbered(i, timestamp_ns=10**18 + i) for i in range(6)), sequence="a")
    write_frames(warehouse, numbered(10), numbered(11), sequence="b")
    write_frames(warehouse, *map(numbered, range(20, 26)), sequence="c", sampling="independent")
    return warehouse


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (Clip(1), [[0], [1], [2], [3], [4], [5], [10], [11]]),
        (Clip(4), [[0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5], [10, 11, -1, -1]]),
        (Clip(3, 2), [[0, 2, 4], [1, 3, 5], [10, -1, -1]]),
        (Clip(2, step=3), [[0, 1], [3, 4], [10, 11]]),
        (Clip(3, step=3, complete=True), [[0, 1, 2], [3, 4, 5]]),
        (Clip(4, 2), [[0, 2, 4, -1], [10, -1, -1, -1]]),
    ],
    ids=repr,
)
def test_clips_stay_in_one_video(videos, clip, expected):
    assert shown(videos, clip=clip) == shown(videos, clip=clip, crop=HandCrop(8)) == expected


def test_a_clip_holds_its_frames_samples(videos):
    frames, dataset = everything(HandWarehouseDataset(videos)), HandWarehouseDataset(videos, clip=Clip(2, 3))
    clip = dataset[1]
    assert clip["sample_id"] == "Scene/a/c/1" and clip["timestamp_ns"].tolist() == [10**18 + 1, 10**18 + 4]
    assert all(torch.equal(clip[key], value[[1, 4]]) for key, value in frames.items() if torch.is_tensor(value))
    assert "6 frames that are independent images" in repr(dataset)
    with pytest.raises(WarehouseError, match=r"no sample is left .* independent images"):
        HandWarehouseDataset(videos / "Scene/shared-v1.0/data/c", clip=Clip(2))


def test_other_splits_placeholders_and_missing_hands_are_absent(tmp_path):
    frames = [numbered(i, split="val" if i in (3, 8) else "train") for i in range(9)]
    frames[5]["rgb"], frames[1]["keypoints_uv"] = None, spanning()
    root = write_frames(tmp_path, *frames, split="train")
    assert shown(root, split="train", clip=Clip(3)) == [[0, 1, 2], [1, 2, -1], [2, -1, 4], [4, -1, 6], [6, 7, -1]]
    assert shown(root, split="val", clip=Clip(2)) == [[3, -1]]
    assert shown(root, split="train", clip=Clip(2, complete=True)) == [[0, 1], [1, 2], [6, 7]]
    assert shown(root, split="train", clip=Clip(2, complete=True), require="keypoints") == [[6, 7]]
    assert shown(root, split="train", clip=Clip(2), require="keypoints")[:2] == [[0, 1], [2, -1]]
    assert shown(root, split="train", clip=Clip(3), crop=HandCrop(8))[:2] == [[0, -1, 2], [2, -1, 4]]


@pytest.mark.parametrize(
    ("sampling", "ids", "stride", "gaps"),
    [
        ("dense", [None] * 5, 1, [0, 0, 0, 0, 0]),
        ("sparse", [None] * 5, 1, [0, 1, 1, 1, 1]),
        ("sparse", [3, 4, 9, "000010", "last"], 1, [0, 0, 1, 0, 1]),
        ("sparse", [0, 1, 2, 3, 7], 2, [0, 0, 1]),
    ],
)
def test_gaps_are_exposed(tmp_path, sampling, ids, stride, gaps):
    ids = [f"name{i}" if name is None else name for i, name in enumerate(ids)]
    root = write_frames(tmp_path, *(numbered(0, source_frame_id=name) for name in ids), sampling=sampling)
    assert HandWarehouseDataset(root, clip=Clip(len(gaps), stride))[0]["frame_gap"].tolist() == gaps


def test_a_clip_has_one_draw_and_each_frame_its_own_box(videos):
    torch.manual_seed(0)
    stored = everything(HandWarehouseDataset(videos, clip=Clip(2)))["keypoints_uv"][:, :, 1]
    batch = everything(HandWarehouseDataset(videos, clip=Clip(2), crop=HandCrop(16), augment=Augment(flip=0.5)))
    uv = batch["keypoints_uv"]
    torch.testing.assert_close(uv[:, 0], uv[:, 1])
    torch.testing.assert_close(to_source(batch, uv), stored, atol=1e-4, rtol=0)
    assert len(uv.unique(dim=0)) == 6 and batch["flipped"].shape == batch["is_right"].shape == (6,)


def rig(warehouse, sequence="s", **cameras):
    """Each camera shows the instants given, numbered 100 times its position plus the instant."""
    for position, (camera, instants) in enumerate(cameras.items()):
        frames = [numbered(100 * position + i, sync_id=f"t{i}") for i in instants]
        write_frames(warehouse, *frames, sequence=sequence, camera=camera)
    return warehouse


def test_cameras_are_grouped_by_sync_id_within_a_sequence(tmp_path):
    rig(tmp_path, cam2=[1, 2, 3], cam10=[0, 1, 3])
    write_frames(tmp_path, numbered(50, sync_id="t1"), numbered(51), sequence="u", camera="x")
    write_frames(tmp_path, numbered(60), numbered(61), sequence="u", camera="y")
    expected = [[1, 101], [2, -1], [3, 103], [-1, 100], [50, -1], [51, -1], [-1, 60], [-1, 61]]
    assert shown(tmp_path, multiview=True) == shown(tmp_path, multiview=True, crop=HandCrop(8)) == expected
    dataset = HandWarehouseDataset(tmp_path, multiview=True)
    assert [dataset[i]["camera_id"] for i in (0, 3, 4)] == [["cam2", "cam10"], ["", "cam10"], ["x", ""]]
    assert shown(tmp_path, multiview=True, cameras="cam10") == [[100], [101], [103]]


def test_equal_frame_numbers_are_not_synchronisation(tmp_path):
    for camera in "ab":
        write_numbered(tmp_path, 2, camera=camera)
    with pytest.raises(WarehouseError, match="no frame has one"):
        HandWarehouseDataset(tmp_path, multiview=True)


def test_a_camera_of_another_split_or_without_the_hand_is_absent(tmp_path):
    both = spanning((2, 2, 8, 8), (10, 10, 18, 18))
    write_frames(tmp_path, numbered(1, sync_id=0), camera="a", split="train")
    write_frames(tmp_path, numbered(2, sync_id=0, split="test"), numbered(4, sync_id=1), camera="b", split="train")
    write_frames(tmp_path, numbered(3, (40, 30), sync_id=0, keypoints_uv=both), camera="c", split="train")
    assert shown(tmp_path, split="train", multiview=True, size=(8, 8)) == [[1, -1, 3], [-1, 4, -1]]
    assert shown(tmp_path, split="train", multiview=True, crop=HandCrop(8)) == [[-1, -1, 3], [1, -1, 3], [-1, 4, -1]]
    with pytest.raises(ValueError, match="these cameras differ in size"):
        HandWarehouseDataset(tmp_path, split="train", multiview=True)


@pytest.mark.parametrize(
    ("a", "b"), [(range(5), range(3, 9)), (range(3, 9), range(5)), (range(2), range(7)), (range(0, 8, 2), range(8))]
)
def test_multiview_clips_give_each_window_once(tmp_path, a, b):
    root, last = rig(tmp_path, a=a, b=b), max(*a, *b)
    windows = [range(start, start + 3) for start in range(last - 1)]
    expected = sorted([[t if t in a else -1 for t in w], [100 + t if t in b else -1 for t in w]] for w in windows)
    options = {"multiview": True, "clip": Clip(3)}
    assert sorted(shown(root, **options)) == sorted(shown(root, crop=HandCrop(8), **options)) == expected
    batch = everything(HandWarehouseDataset(root, **options))
    assert torch.equal(batch["camera_valid"], batch["frame_valid"].any(2))
    assert not (batch["frame_gap"] & ~batch["frame_valid"]).any()


def test_complete_multiview_clips_have_a_camera_at_every_instant(tmp_path):
    for camera, missing in (("a", (1, 3)), ("b", (3,))):
        frames = [numbered(i, sync_id=i) | ({"rgb": None} if i in missing else {}) for i in range(5)]
        write_frames(tmp_path, *frames, camera=camera)
    assert shown(tmp_path, multiview=True, clip=Clip(2, complete=True)) == [[[0, -1], [0, 1]], [[-1, 2], [1, 2]]]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    warehouse = tmp_path_factory.mktemp("mixed")
    write_scene(warehouse, "fisheye624")
    return rig(warehouse, a=range(2), b=range(1, 4))


@pytest.mark.parametrize(
    "move",
    [
        {"size": (20, 20)},
        {"size": (20, 20), "augment": Augment()},
        {"crop": HandCrop(16), "augment": Augment(flip=0.5), "modalities": (*EVERYTHING, "contact")},
        {"crop": HandCrop(16, boxes={"Scene/s/b/0": [[np.nan] * 4, [0, 0, 9, 9]]})},
    ],
)
@pytest.mark.parametrize("axes", [{"clip": Clip(4)}, {"multiview": True}, {"clip": Clip(4), "multiview": True}])
def test_absent_frames_are_invalid_and_finite(mixed, mano_dir, axes, move):
    options = {"modalities": MODALITIES, "split": "all", "mano_dir": mano_dir} | axes | move
    batch = everything(HandWarehouseDataset(mixed, **options))
    absent = batch["frame_index"] < 0
    assert absent.any() and not batch["rgb"][absent].any()
    for key, value in batch.items():
        if torch.is_tensor(value):
            assert value.isfinite().all(), key
            if key.endswith("_valid") and key != "camera_valid":
                assert not value[absent].any(), key
