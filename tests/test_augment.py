"""Whatever moves the camera must move pixels and every label alike."""

import functools

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, default_collate

from hwdata import Augment, HandCrop, HandWarehouseDataset, WarehouseSampler, to_source
from hwdata.geometry import CAMERA_MODELS, depth_to_points, project, reorient_distortion
from hwdata.training.draws import Draws, mix
from tests.scenes import (
    BLUE,
    CHAIN,
    EVERYTHING,
    LENSES,
    PLANE,
    centroid,
    dot,
    everything,
    posed,
    release,
    spanning,
    write_frames,
    write_numbered,
    write_scene,
)
from tests.synthetic_mano import PROFILE

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WILD = Augment(shift=0.05, roll_degrees=90, flip=0.5, roll_probability=0.9)
FLIP = Augment(0, 0, 0, 0, flip=1)
MOVES = {
    "crop": {"crop": HandCrop(64, 3)},
    "mirrored crop": {"crop": HandCrop(96, 3, mirror_left=True), "augment": Augment()},
    "augmented crop": {"crop": HandCrop(48, 4), "augment": WILD},
    "smaller": {"size": (101, 90)},
    "larger": {"size": (300, 450)},
    "augmented frame": {"augment": WILD},
    "augmented size": {"size": (130, 111), "augment": WILD},
}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return functools.cache(lambda model, **options: write_scene(tmp_path_factory.mktemp("scene"), model, **options))


def drawn(dataset, rounds=3):
    torch.manual_seed(0)
    return default_collate(dataset.__getitems__([*range(len(dataset))] * rounds))


def arrays(batch, row):
    return {key: value[row].numpy() for key, value in batch.items() if isinstance(value, torch.Tensor)}


def hands_of(sample):
    """For each hand of a sample: its index on the hand axis, its side in the source, and the side that it looks."""
    flipped = bool(sample.get("flipped", False))
    if "is_right" in sample:
        return [(..., int(sample["is_right"]), sample["is_right"] != flipped)]
    return [(slot, slot ^ flipped, slot) for slot in (0, 1)]


def camera_of(sample):
    return [torch.as_tensor(sample[key]) for key in ("intrinsic", "distortion", "camera_model")]


def to_world(sample, points):
    """In the source's world, which a flip mirrors."""
    inverse = np.linalg.inv(sample["extrinsic"].astype(float))
    return (points @ inverse[:3, :3].T + inverse[:3, 3]) * [-1 if sample.get("flipped") else 1, 1, 1]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("model", LENSES)
def test_everything_follows_the_camera(scene, mano_dir, model, move):
    stored = everything(HandWarehouseDataset(scene(model), modalities=EVERYTHING[2:5]))
    dataset = HandWarehouseDataset(scene(model), modalities=EVERYTHING, mano_dir=mano_dir, **MOVES[move])
    batch = drawn(dataset, 3 if dataset.options.augment else 1)
    assert all(value.isfinite().all() for value in batch.values() if isinstance(value, torch.Tensor))
    errors = {name: [] for name in ("projection", "dot", "mask", "to_source", "world", "mano", "depth")}
    returned = to_source(batch, batch["keypoints_uv"]).numpy()
    for row, frame in enumerate(batch["frame_index"].tolist()):
        sample, source = arrays(batch, row), arrays(stored, frame)
        inside, (width, height) = sample["pixel_valid"], sample["image_size"]
        assert sample["intrinsic_valid"]
        assert CAMERA_MODELS[sample["camera_model"]] == ("pinhole" if "crop" in move else model)
        assert np.linalg.det(sample["extrinsic"]) == pytest.approx(1, abs=1e-5)
        assert not sample["rgb"][:, ~inside].any()
        assert np.ptp(sample["rgb"][2, inside]) == 0  # The frame's edge is not darkened.
        assert abs(int(sample["rgb"][2].max()) - BLUE) <= 0.2 * BLUE
        assert (sample["hand_mask_valid"] == inside).all()
        assert not (sample["depth_valid"] & ~inside).any()
        for slot, hand, looks_right in hands_of(sample):
            uv, xyz, valid = (sample[key][slot] for key in ("keypoints_uv", "keypoints_xyz", "keypoints_uv_valid"))
            assert (valid == source["keypoints_uv_valid"][hand]).all()
            projected = project(torch.from_numpy(xyz), *camera_of(sample))[0].numpy()
            errors["projection"].append(np.abs(projected - uv)[valid].max())
            errors["to_source"].append(np.abs(returned[row][slot] - source["keypoints_uv"][hand])[valid].max())
            errors["world"].append(
                np.abs(to_world(sample, xyz) - to_world(source, source["keypoints_xyz"][hand])).max()
            )
            assert sample["mano_translation_valid"][slot] and sample["mano_betas_valid"][slot]
            errors["mano"].append(np.abs(posed(sample["mano"][slot], looks_right)[1] - xyz[CHAIN]).max())
            mask, spot = sample["hand_mask"][slot], sample["rgb"][hand]
            assert not (mask & sample["depth_valid"]).any()  # The scene's depth has holes where its hands are.
            around = np.s_[round(uv[0, 1]) - 6 : round(uv[0, 1]) + 7, round(uv[0, 0]) - 6 : round(uv[0, 0]) + 7]
            if (uv[0] > 7).all() and (uv[0] < (width - 8, height - 8)).all() and inside[around].all():
                errors["dot"].append(np.linalg.norm(centroid(spot) - uv[0]))
                assert mask[round(uv[0, 1]), round(uv[0, 0])]
                errors["mask"].append(np.linalg.norm(centroid(mask) - uv[0]) / np.sqrt(mask.sum() / np.pi))
        if row < 6:
            points, found = depth_to_points(torch.from_numpy(sample["depth"]), *camera_of(sample))
            world = to_world(sample, points.numpy()[found])
            in_source = world @ source["extrinsic"][:3, :3].T + source["extrinsic"][:3, 3]
            errors["depth"].extend(np.abs(in_source @ PLANE - 1) * 0.6)
    assert len(errors["dot"]) >= len(errors["world"]) / 2 and len(errors["depth"]) > 1000
    worst = {name: float(np.max(values)) for name, values in errors.items()}
    # In pixels, but the mask in its own radii, and world, mano and depth in metres.
    limits = {
        "projection": 0.05,
        "dot": 0.3,
        "mask": 0.5,
        "to_source": 0.01,
        "world": 1e-5,
        "mano": 1e-5,
        "depth": 2e-3,
    }
    assert not {name: error for name, error in worst.items() if not error < limits[name]}


@pytest.mark.parametrize("options", [{"crop": HandCrop(32)}, {"size": (40, 40)}], ids=["crop", "frame"])
@pytest.mark.parametrize("model", ["pinhole", "eucm"])
def test_objects_keep_their_place_in_the_world(scene, model, options):
    def in_world(batch):
        return torch.linalg.inv(batch["extrinsic"]) @ batch["object_pose"][:, 0]

    open_ = functools.partial(HandWarehouseDataset, scene(model), modalities=("camera", "objects"))
    stored, batch = everything(open_()), drawn(open_(augment=Augment(roll_probability=1), **options))
    assert batch["object_pose_valid"].all()
    assert not torch.allclose(batch["object_pose"], stored["object_pose"][batch["frame_index"]], atol=0.01)
    torch.testing.assert_close(in_world(batch), in_world(stored)[batch["frame_index"]])


@pytest.mark.parametrize("model", ["pinhole", "fisheye624"])
def test_pixels_do_not_depend_on_the_other_modalities(scene, model):
    for options in MOVES.values():
        alone, together = (
            drawn(HandWarehouseDataset(scene(model), modalities=modalities, **options), 1)
            for modalities in ("rgb", EVERYTHING[:1] + EVERYTHING[2:5])
        )
        assert "intrinsic" not in alone
        assert (alone["rgb"].int() - together["rgb"]).abs().max() <= 1


@pytest.mark.parametrize("model", LENSES)
def test_reoriented_lens_sees_the_turned_picture(model):
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(6, 50, 3, generator=generator, dtype=torch.float64) + torch.tensor([-0.5, -0.5, 1])
    turns = torch.linalg.qr(torch.randn(6, 2, 2, generator=generator, dtype=torch.float64))[0]
    turns[::2, 0] *= -1
    assert set(torch.linalg.det(turns).round().tolist()) == {-1, 1}
    coefficients = torch.tensor(LENSES[model][1], dtype=torch.float64)
    turned = reorient_distortion(coefficients, model, turns)
    assert turned.shape == (6, len(coefficients))
    moved = torch.cat([points[..., :2] @ turns.mT, points[..., 2:]], -1)
    expected = project(points, torch.eye(3), coefficients, model)[0] @ turns.mT
    torch.testing.assert_close(project(moved, torch.eye(3), turned, model)[0], expected)


def test_reorienting_a_mixed_batch_equals_each_model_alone():
    coefficients, turn = torch.arange(12.0), torch.tensor([[0.6, -0.8], [0.8, 0.6]])
    alone = torch.stack([reorient_distortion(coefficients, model, turn) for model in CAMERA_MODELS])
    assert torch.equal(reorient_distortion(coefficients, torch.arange(len(CAMERA_MODELS)), turn), alone)
    assert (alone != coefficients).sum(1).tolist() == [0, 0, 2, 0, 6, 0]


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("wrist_from", ["mano_dir", "keypoints", "nowhere"])
def test_mano_is_right_or_invalid(scene, mano_dir, wrist_from, fixed):
    root = scene("pinhole", fixed=fixed, wrist_is_mano_root=wrist_from == "keypoints")
    dataset = HandWarehouseDataset(
        root,
        modalities=("mano", "keypoints"),
        crop=HandCrop(),
        augment=Augment(flip=0.5, roll_probability=0.5),
        mano_dir=mano_dir if wrist_from == "mano_dir" else None,
    )
    batch, kinds = drawn(dataset, 6), set()
    for row in range(len(batch["mano"])):
        sample = arrays(batch, row)
        rolled, flipped = abs(sample["output_from_source"][1, 0]) > 1e-6, bool(sample["flipped"])
        kinds.add((rolled, flipped))
        assert sample["mano_valid"] and sample["mano_left_fixed"] == fixed
        assert sample["mano_betas_valid"] == (fixed or not flipped)
        assert sample["mano_translation_valid"] == ((fixed or not flipped) and (wrist_from != "nowhere" or not rolled))
        joints, expected = posed(sample["mano"], hands_of(sample)[0][2], fixed)[1], sample["keypoints_xyz"][CHAIN]
        if sample["mano_translation_valid"]:
            np.testing.assert_allclose(joints, expected, atol=1e-5)
        else:  # The pose still holds; without its betas, the hand has a slightly different shape.
            assert not sample["mano"][58:].any()
            tolerance = 1e-5 if sample["mano_betas_valid"] else 0.025
            np.testing.assert_allclose(joints - joints[0], expected - expected[0], atol=tolerance)
    assert len(kinds) == 4


def write_hands(warehouse, sample, fixed=True, **declared):
    with release(warehouse) as writer, writer.view("s", "c", image_size=(640, 480)) as view:
        view.append(**sample)
        view.declare("mano", model_profile=PROFILE | {"left_shapedirs_fix": fixed})
        view.declare("keypoints_xyz", **declared)
    return writer.path


def test_a_flipped_left_hand_is_a_right_hand(tmp_path):
    mano = np.full((2, 61), np.nan, np.float32)
    mano[0] = [*[0] * 6, 0.1, 0.2, 0.3, *[0] * 39, *np.linspace(-1, 1, 10), 0.05, 0.02, 0.5]
    left = {
        "mano": mano,
        "keypoints_uv": spanning(left=(100, 50, 140, 90)),
        "intrinsic": [[500, 0, 300], [0, 500, 240], [0, 0, 1]],
        "hand_visibility": np.array([0.25, np.nan]),
    }

    def flip(name, frame, **options):
        root = write_hands(tmp_path / name, frame, **options)
        return HandWarehouseDataset(root, modalities=("camera", "mano", "keypoints"), augment=FLIP, fill=np.nan)[0]

    right = flip("once", left)
    assert right["flipped"] and right["mano_valid"].tolist() == right["mano_betas_valid"].tolist() == [False, True]
    assert right["keypoints_uv"][1, 0].tolist() == [539, 50] and right["intrinsic"][0, 2] == 339
    assert right["hand_visibility"][1] == 0.25 and right["keypoints_uv_valid"].sum(1).tolist() == [0, 21]
    np.testing.assert_allclose(right["mano"][1, 6:9], [0.1, -0.2, -0.3])
    np.testing.assert_allclose(posed(right["mano"][1], True)[0], posed(mano[0], False)[0] * [-1, 1, 1], atol=1e-6)
    again = flip("twice", {key: right[key] for key in left})
    for key, value in left.items():
        np.testing.assert_allclose(again[key], value, atol=1e-6)
    unfixed = flip("unfixed", left, fixed=False)
    assert unfixed["mano_valid"][1] and not unfixed["mano_left_fixed"]
    assert not unfixed["mano_betas_valid"].any() and not unfixed["mano_translation_valid"].any()


def test_a_quarter_turn_moves_the_translation_about_the_rest_wrist(tmp_path):
    mano, xyz = np.zeros((2, 61)), np.tile([0.1, 0, 0.5], (2, 21, 1))
    mano[:, 60] = 0.5
    root = write_hands(tmp_path, {"mano": mano, "keypoints_xyz": xyz}, wrist_is_mano_root=True)
    # Rolls are clipped to twice their deviation, so some are exactly 90 degrees.
    dataset = HandWarehouseDataset(root, modalities="mano", augment=Augment(0, 0, 45, 0, roll_probability=1))
    motion = drawn(dataset, 300)["mano"][:, 1]
    quarter = motion[motion[:, 2].argmax()]
    np.testing.assert_allclose(quarter[:3], [0, 0, np.pi / 2], atol=1e-6)
    np.testing.assert_allclose(quarter[58:], [-0.1, 0.1, 0.5], atol=1e-6)


def test_a_dot_thirty_degrees_into_a_fisheye(tmp_path):
    ray = np.array([0.5, 0, np.sqrt(0.75)])
    xyz = np.full((2, 21, 3), np.nan)
    xyz[1] = 0.5 * ray + np.linspace([0, 0, 0], [0.04, 0.06, 0], 21)
    frame = {
        "rgb": np.dstack([dot((481.886, 240), size=(640, 480))] * 3),
        "intrinsic": [[300, 0, 320.5], [0, 300, 240], [0, 0, 1]],
        "distortion": [0.1, 0, 0, 0],
        "keypoints_xyz": xyz,
    }
    sample = HandWarehouseDataset(write_frames(tmp_path, frame, camera_model="opencv_fisheye4"), crop=HandCrop())[0]
    point = sample["intrinsic"] @ sample["keypoints_xyz"][0]
    uv = point[:2] / point[2]
    assert np.linalg.norm(centroid(sample["rgb"][0]) - uv.numpy()) < 0.3
    np.testing.assert_allclose(to_source(sample, uv), [481.886, 240], atol=2e-3)


def test_draws_have_the_documented_distributions():
    draws = Draws.of(Augment(flip=0.25), mix(np.arange(40_000)))
    rolled = draws.roll[draws.roll != 0]
    for values, clip in (
        ((draws.scale - 1) / 0.3, 1),
        *((s, 1) for s in draws.shift.T / 0.02),
        (rolled / np.pi * 6, 2),
    ):
        clipped = np.isclose(np.abs(values), clip)
        assert np.abs(values).max() == pytest.approx(clip)
        assert clipped.mean() == pytest.approx(2 * stats.norm.sf(clip), abs=0.01)
        assert stats.kstest(values[~clipped], stats.truncnorm(-clip, clip).cdf).pvalue > 1e-3
    assert all(stats.kstest(gain, stats.uniform(0.8, 0.4).cdf).pvalue > 1e-3 for gain in draws.gain.T)
    assert (len(rolled) / 40_000, draws.flip.mean()) == pytest.approx((0.6, 0.25), abs=0.01)
    assert np.abs(np.corrcoef(np.column_stack(draws).T) - np.eye(8)).max() < 0.02


@pytest.fixture(scope="module")
def augmented(tmp_path_factory):
    root = write_numbered(tmp_path_factory.mktemp("numbered"), 8)
    return functools.partial(HandWarehouseDataset, root, crop=HandCrop(16), augment=Augment())


def test_draws_mean_what_the_docs_say(augmented):
    # The box is 8 px, so a plain crop has one output pixel for each source pixel.
    scaled = drawn(augmented(augment=Augment(0.3, 0, 0, 0)), 10)["source_from_output"][:, 0, 0]
    assert (scaled.min(), scaled.max()) == pytest.approx((0.7, 1.3))
    shifted = drawn(augmented(augment=Augment(0, 0.25, 0, 0)), 10)["keypoints_uv"][:, 10]
    assert (shifted.min(), shifted.max()) == pytest.approx((7.5 - 4, 7.5 + 4))
    plain, tinted = (drawn(augmented(augment=Augment(0, 0, 0, color)), 10)["rgb"][:, 1, 8, 12] for color in (0, 0.5))
    assert 0.49 < (tinted / plain).min() < 0.6 and 1.4 < (tinted / plain).max() < 1.51


def epoch(loader):
    return torch.cat([torch.cat([batch["rgb"].flatten(1), batch["keypoints_uv"].flatten(1)], 1) for batch in loader])


@pytest.mark.parametrize("loading", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_plain_loader_draws_anew_each_epoch_and_repeats_under_a_seed(augmented, loading):
    def two_epochs():
        torch.manual_seed(3)
        loader = DataLoader(augmented(), batch_size=2, **loading)
        return torch.cat([epoch(loader), epoch(loader)])

    first = two_epochs()
    assert len(first.unique(dim=0)) == 16
    assert torch.equal(first, two_epochs())


def test_the_samplers_draws_depend_on_seed_and_epoch_alone(augmented):
    def run(number=0, seed=0, **loading):
        dataset = augmented(seed=seed)
        sampler = WarehouseSampler(dataset)
        sampler.set_epoch(number)
        return epoch(DataLoader(dataset, sampler=sampler, **loading))

    first = run(batch_size=8)
    assert torch.equal(first, run(batch_size=1)) and torch.equal(first, run(batch_size=3, num_workers=2))
    assert len(torch.cat([first, run(1), run(seed=1)]).unique(dim=0)) == 24


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"augment": Augment(scale=1)}, "Augment.scale is 1; it must be a number from 0 to 0.95"),
        (lambda: {"augment": Augment(flip=np.nan)}, "Augment.flip is nan"),
        (lambda: {"augment": True}, "augment must be a hwdata.Augment or None"),
        (lambda: {"crop": HandCrop(size=25.5)}, "HandCrop.size is 25.5; it must be an integer"),
        (lambda: {"crop": HandCrop(side=("left",))}, "the choices are left, right"),
        (lambda: {"crop": HandCrop(), "size": np.array([8, 8])}, "drop size"),
        (lambda: {"size": 224}, r"it must be \(height, width\)"),
        (lambda: {"crop": HandCrop(mirror_left=True), "augment": FLIP}, "would undo"),
        (lambda: {"augment": FLIP, "modalities": "objects"}, "a mirrored object is another shape"),
    ],
)
def test_wrong_options_are_refused_before_any_file_is_opened(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        HandWarehouseDataset("nowhere", **make())
