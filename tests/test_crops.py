"""Where crops are cut, and what their pixels hold."""

import copy
import pickle

import numpy as np
import pytest
import torch

from hwdata import Augment, HandCrop, HandWarehouseDataset, WarehouseError, to_source
from hwdata.geometry import project
from hwdata.training import resampling
from tests.scenes import (
    EVERYTHING,
    LENSES,
    centroid,
    dot,
    everything,
    numbered,
    release,
    spanning,
    write_frames,
    write_numbered,
    write_scene,
)
from tests.videos import jpeg, texture

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NONE = [np.nan] * 4
ROLLED = Augment(0, 0.1, 60, 0, roll_probability=1)
FISHEYE = {"intrinsic": [[260, 0, 255.5], [0, 260, 255.5], [0, 0, 1]], "distortion": [0.02, 0, 0, 0]}


def crops(root, box, size, modalities="rgb", **options):
    """A dataset of this box, unpadded, in every frame."""
    names = everything(HandWarehouseDataset(root, modalities=()))["sample_id"]
    crop = HandCrop(size, 1, boxes={name: [NONE, box] for name in names})
    return HandWarehouseDataset(root, modalities=modalities, crop=crop, **options)


def squares(dataset):
    """The source's `(x0, y0, x1, y1)` that each crop shows."""
    batch, far = everything(dataset), dataset.options.crop.size - 0.5
    return to_source(batch, torch.tensor([[-0.5, -0.5], [far, far]]).expand(len(dataset), 2, 2)).flatten(1).numpy()


@pytest.fixture(scope="module", params=["pinhole", "fisheye"])
def patterns(request, tmp_path_factory):
    """Frames of 512 px: the finest checkerboard and stripes; stripes of period 3; a dot with a keypoint on it."""
    y, x = np.indices((512, 512))
    fine = np.dstack([(x + y) % 2, x % 2, y % 2]) * 255
    third = np.rint(127.5 + 127.5 * np.cos(2 * np.pi / 3 * np.dstack([x + y, x, y])))
    spot = np.dstack([dot((270.3, 241.8), 3, (512, 512))] * 3)
    labels = {"keypoints_uv": spanning(right=(270.3, 241.8, 280, 250))}
    if request.param == "fisheye":
        labels |= FISHEYE
    frames = [{"rgb": picture.astype(np.uint8), **labels} for picture in (fine, third, spot)]
    model = {"fisheye": "opencv_fisheye4"}.get(request.param, "pinhole")
    return write_frames(tmp_path_factory.mktemp("patterns"), *frames, camera_model=model)


@pytest.mark.parametrize("shrink", [2, 2.3, 2.6, 3, 4, 5.7, 8])
def test_shrinking_neither_aliases_nor_moves_a_dot(patterns, shrink):
    box, modalities = np.tile([260.2, 250], 2) + 12 * shrink * np.array([-1, -1, 1, 1]), ("rgb", "keypoints")
    whole = {"modalities": modalities, "size": (round(512 / shrink),) * 2}
    torch.manual_seed(0)
    for dataset in (
        crops(patterns, box, 24, modalities),
        crops(patterns, box, 24, modalities, augment=ROLLED),
        HandWarehouseDataset(patterns, augment=ROLLED, **whole),
        HandWarehouseDataset(patterns, **whole),
    ):
        batch = everything(dataset)
        middle = batch["rgb"].shape[-1] // 2
        residue = (batch["rgb"][:2, :, middle - 8 : middle + 8, middle - 8 : middle + 8] - 127.5).abs().amax((1, 2, 3))
        # Without a filter, both would be near 127. OpenCV's area filter is a box, which lets more through.
        assert residue[0] <= (12 if dataset.options.turns else 43)
        assert shrink < 3 or residue[1] <= (20 if dataset.options.turns else 35)
        uv = batch["keypoints_uv"][2].reshape(-1, 21, 2)[-1, 0].numpy()
        assert np.linalg.norm(centroid(batch["rgb"][2, 0]) - uv) < 0.3


@pytest.fixture(scope="module", params=["jpeg", "ffv1"])
def textured(request, tmp_path_factory):
    picture, rng = texture(400, 300), np.random.default_rng(0)
    frame = {
        "rgb": jpeg(picture) if request.param == "jpeg" else picture,
        "depth": rng.uniform(0.3, 2, (300, 400)),
        "foreground": picture[..., 0],
        "keypoints_uv": spanning((20, 30, 70, 60), (220, 120, 290, 200)),
    }
    lens = FISHEYE if request.param == "jpeg" else {}
    model = "opencv_fisheye4" if lens else "pinhole"
    return write_frames(tmp_path_factory.mktemp("textured"), frame | lens, frame, camera_model=model)


@pytest.mark.parametrize("size", [12, 30, 56, 160])
def test_decoding_only_the_region_changes_nothing(textured, size, monkeypatch):
    def read():
        torch.manual_seed(size)
        return everything(dataset)

    def whole_frame(self, frame, bounds, shrink):
        narrow(self, frame, bounds, shrink)
        regions.append(self.region)
        self.region, self._corner, self._shape = None, (0, 0), frame[::-1]

    options = {"crop": HandCrop(size, 1.5), "augment": Augment(color=0, flip=0.5)}
    dataset = HandWarehouseDataset(textured, modalities=("rgb", "depth", "masks"), **options)
    found, narrow, regions = read(), resampling._Warp.__init__, []
    monkeypatch.setattr(resampling._Warp, "__init__", whole_frame)
    expected = read()
    assert all(regions)
    assert (found["rgb"].int() - expected["rgb"]).abs().max() <= 1
    torch.testing.assert_close(found["foreground"], expected["foreground"], atol=1e-4, rtol=0)
    assert (found["depth"] != expected["depth"]).float().mean() < 1e-3  # Rounding may break a tie the other way.


def test_an_enlarged_crop_equals_torchs_interpolation_of_the_frame(textured):
    frames = everything(HandWarehouseDataset(textured, modalities="rgb"))["rgb"].float()
    torch.manual_seed(0)
    batch = everything(HandWarehouseDataset(textured, modalities="rgb", crop=HandCrop(256), augment=ROLLED))
    pixels = torch.stack(torch.meshgrid(torch.arange(256), torch.arange(256), indexing="xy"), -1)
    places = (to_source(batch, pixels.expand(4, -1, -1, -1)) + 0.5) / torch.tensor([200, 150]) - 1
    expected = torch.nn.functional.grid_sample(frames[[0, 0, 1, 1]], places, "bilinear", "border", align_corners=False)
    edge = places.abs().amax(-1)
    assert (edge > 1).any() and (batch["pixel_valid"] == (edge < 1))[(edge - 1).abs() > 1e-3].all()
    assert ((batch["rgb"] - expected) * batch["pixel_valid"][:, None]).abs().max() <= 3


def test_padding_is_marked_and_the_rest_is_the_frame_itself(textured):
    modalities = ("rgb", "depth", "masks")
    whole = HandWarehouseDataset(textured, modalities=modalities)[1]
    crop = crops(textured, [-10.5, 279.5, 21.5, 311.5], 32, modalities, fill=-1)[1]
    inside = torch.zeros(32, 32, dtype=torch.bool)
    inside[:20, 10:] = True
    for key, outside in {"rgb": 0, "depth": -1, "foreground": -1}.items():
        assert torch.equal(crop[key][..., :20, 10:], whole[key][..., 280:, :22])
        assert (crop[key][..., ~inside] == outside).all()
    assert all(torch.equal(crop[key], inside) for key in ("pixel_valid", "depth_valid", "foreground_valid"))
    assert crop["source_size"].tolist() == [400, 300] and crop["image_size"].tolist() == [32, 32]
    boxed = HandWarehouseDataset(textured, modalities=modalities, size=(40, 40))[1]
    assert boxed["pixel_valid"].sum(1).tolist() == boxed["depth_valid"].sum(1).tolist() == [0] * 5 + [40] * 30 + [0] * 5
    assert any(torch.equal(boxed["depth"][5:35], whole["depth"][tie::10, tie::10]) for tie in (4, 5))


def test_boxes_come_from_uv_then_xyz_then_the_mask(tmp_path):
    mask = np.zeros((48, 64), np.uint16)
    mask[10:20, 40:46] = 7
    labels = [{"mask_value": 7, "entity_id": "hand_right"}]
    xyz = np.concatenate([spanning(right=(0.2, 0.1, 0.3, 0.3)), np.ones((2, 21, 1))], -1)
    last = {"mask": mask, "labels": labels, "intrinsic": np.diag([100.0, 100, 1])}
    uv = spanning(right=(4, 6, 12, 10))
    point = spanning(right=(5, 5, 5, 5))
    frames = [last | {"keypoints_xyz": xyz, "keypoints_uv": uv}, last | {"keypoints_xyz": xyz}, last]
    frames += [last | {"keypoints_xyz": -xyz, "keypoints_uv": point}, {"mask": 0 * mask, "labels": []}]
    dataset = HandWarehouseDataset(write_frames(tmp_path, *frames), modalities=(), crop=HandCrop(16, 1))
    expected = [[4, 4, 12, 12], [15, 10, 35, 30], *[[37.5, 9.5, 47.5, 19.5]] * 2]
    np.testing.assert_allclose(squares(dataset), expected, atol=1e-4)
    assert "6 hands without a box" in repr(dataset)


def test_polygons_give_boxes_and_follow_a_mirror(tmp_path):
    outlines = [{"mask_value": 3, "polygons": [[[10, 10], [30, 10], [10, 20]], [[26, 28], [30, 28], [30, 30]]]}]
    frame = {"polygons": outlines, "labels": [{"mask_value": 3, "entity_id": "hand_left"}]}
    root = write_frames(tmp_path, frame, image_size=(64, 48))
    np.testing.assert_allclose(squares(HandWarehouseDataset(root, crop=HandCrop(16, 1))), [[10, 10, 30, 30]])
    whole = HandWarehouseDataset(root, modalities="masks")[0]["hand_mask"]
    crop = HandWarehouseDataset(root, modalities="masks", crop=HandCrop(25, 1.25, mirror_left=True))[0]
    assert crop["flipped"] and not crop["is_right"] and torch.equal(crop["hand_mask"], whole[0, 8:33, 8:33].flip(1))
    flipped = HandWarehouseDataset(root, modalities="masks", augment=Augment(0, 0, 0, 0, 1))[0]
    assert torch.equal(flipped["hand_mask"], whole.flip(0, 2))


@pytest.mark.parametrize("entity", ["hand_left", None])
def test_a_foreground_gives_a_box_only_if_it_is_one_hands(tmp_path, entity):
    foreground = np.full((48, 64), 60, np.uint8)
    foreground[8:24, 20:28] = 200
    with release(tmp_path) as writer, writer.view("s", "c") as view:
        view.append(foreground=foreground)
        view.declare("segment", entity_id=entity)
    if entity:
        dataset = HandWarehouseDataset(tmp_path, crop=HandCrop(16, 1))
        np.testing.assert_allclose(squares(dataset), [[15.5, 7.5, 31.5, 23.5]])
    else:
        with pytest.raises(WarehouseError, match="2 hands without a box"):
            HandWarehouseDataset(tmp_path, crop=HandCrop())


def test_filters_and_framing(tmp_path):
    boxes = [((2, 2, 10, 6), (10, 10, 12, 12)), ((-10, 4, 10, 8), (40, 0, 50, 9)), ((3, 3, 3, 9), None)]
    root = write_frames(tmp_path, *({"keypoints_uv": spanning(*pair)} for pair in boxes), image_size=(32, 24))

    def kept(**options):
        batch = everything(HandWarehouseDataset(root, crop=HandCrop(8, **options)))
        return list(zip(batch["frame_index"].tolist(), batch["is_right"].tolist(), strict=True))

    assert kept() == [(0, False), (0, True), (1, False), (2, False)]
    assert kept(side="right") == [(0, True)]
    assert kept(min_box=7) == [(0, False), (1, False)]
    assert kept(min_keypoints=11) == kept() and (1, False) not in kept(min_keypoints=12)
    framed = squares(HandWarehouseDataset(root, crop=HandCrop(8, 3, aspect=0.75)))
    np.testing.assert_allclose(framed[[0, 3]], [[-10, -12, 22, 20], [-6, -3, 12, 15]], atol=1e-5)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """2D-only data: two datasets with the same sample ids."""
    warehouse = tmp_path_factory.mktemp("flat")
    for name in "AB":
        write_frames(warehouse, *(numbered(i, sample_id=f"n{i}") for i in range(3)), dataset=name)
    return warehouse


def test_the_users_boxes(flat):
    boxes = {
        ("B", "n2"): torch.tensor([[1.0, 2, 5, 6], [8, 8, 8, 8]]),
        ("A", "n1"): np.array([[100, 0, 120, 20], [0, 0, 10, 10]], np.float32),
        ("A", "n0"): np.array([NONE, [-1e6, -1e6, 1e6, 1e6]], np.float32),
        "of another split": [NONE, NONE],
    }
    before = copy.deepcopy(boxes)
    dataset = HandWarehouseDataset(flat, crop=HandCrop(8, 1, boxes=boxes))
    np.testing.assert_allclose(squares(dataset), [[-1e6, -1e6, 1e6, 1e6], [0, 0, 10, 10], [1, 2, 5, 6]], rtol=1e-5)
    assert everything(dataset)["dataset_id"] == ["A", "A", "B"]
    for key, value in before.items():
        np.testing.assert_array_equal(boxes[key], value)


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ({"n0": [NONE, NONE]}, r"key boxes by \(dataset_id, sample_id\)"),
        ({0: [NONE, NONE]}, "those look like 'n0'"),
        ({("A", "n0"): [0, 0, 9, 9]}, r"must be \[2,4\]"),
        ({("A", "n0"): [None, [0, 0, 9, 9]]}, "with NaN for none"),
        ({("A", "n0"): [NONE, [20, 10, 5, 5]]}, r"corners \(x0, y0, x1, y1\)"),
        ({("A", "n0"): [NONE, [np.inf] * 4]}, "must be finite"),
    ],
)
def test_wrong_boxes(flat, boxes, message):
    with pytest.raises(ValueError, match=message):
        HandWarehouseDataset(flat, crop=HandCrop(boxes=boxes))


def test_data_without_a_camera_crops_and_its_camera_stays_unknown(flat):
    stored = everything(HandWarehouseDataset(flat))
    dataset = HandWarehouseDataset(flat, modalities=EVERYTHING, crop=HandCrop(32), augment=Augment(flip=0.5))
    batch = everything(dataset)
    assert batch["keypoints_uv_valid"].all() and batch["rgb_valid"].all()
    for key in ("intrinsic", "extrinsic", "mano", "keypoints_xyz", "depth", "hand_mask"):
        assert not batch[key].any() and not batch[f"{key}_valid"].any()
    assert not batch["camera_model"].any()
    torch.testing.assert_close(to_source(batch, batch["keypoints_uv"]), stored["keypoints_uv"][:, 1], atol=1e-4, rtol=0)


def test_to_source(flat):
    batch, uv = everything(HandWarehouseDataset(flat, crop=HandCrop(32))), torch.ones(6, 2, requires_grad=True)
    with torch.autocast("cpu"):
        to_source(batch, uv).sum().backward()
    assert (uv.grad == 0.5).all()
    assert torch.equal(to_source(HandWarehouseDataset(flat)[0], uv), uv)
    with pytest.raises(ValueError, match=r"for this batch, found \[21, 2\]"):
        to_source(batch, torch.zeros(21, 2))


@pytest.mark.parametrize("model", list(LENSES)[1:])
def test_any_box_through_any_lens_is_right_or_invalid(tmp_path, model):
    root, rng = write_scene(tmp_path, model), np.random.default_rng(1)
    names, kinds = everything(HandWarehouseDataset(root, modalities=()))["sample_id"], set()
    stored = everything(HandWarehouseDataset(root, modalities="keypoints"))["keypoints_uv"]
    torch.manual_seed(0)
    for _ in range(8):
        centres, halves = rng.uniform(0, (320, 240), (3, 2, 2)), np.exp(rng.uniform(-3, 6, (3, 2, 2)))
        crop = HandCrop(24, boxes=dict(zip(names, np.dstack([centres - halves, centres + halves]), strict=True)))
        batch = everything(HandWarehouseDataset(root, modalities=EVERYTHING, crop=crop, augment=Augment(shift=0.3)))
        assert all(value.isfinite().all() for value in batch.values() if isinstance(value, torch.Tensor))
        uv, valid = batch["keypoints_uv"], batch["keypoints_uv_valid"] & (batch["keypoints_uv"].abs() < 500).all(-1)
        assert ((to_source(batch, uv) - stored.flatten(0, 1))[valid].abs() < 0.05).all()
        projected = project(batch["keypoints_xyz"], batch["intrinsic"])[0]
        assert ((projected - uv)[valid & batch["intrinsic_valid"][:, None]].abs() < 0.05).all()
        kinds |= set(batch["intrinsic_valid"].tolist())
    assert kinds == ({True} if model == "rational8" else {True, False})  # The corners are outside a fisheye's field.


def test_reading_changes_neither_files_nor_later_samples(tmp_path):
    root = write_scene(tmp_path, "fisheye624")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    dataset = HandWarehouseDataset(root, modalities=EVERYTHING, crop=HandCrop(32, mirror_left=True))
    first = everything(dataset)
    expected = copy.deepcopy(first)
    for value in first.values():
        if isinstance(value, torch.Tensor):
            value.zero_()
    for batch in (everything(dataset), everything(pickle.loads(pickle.dumps(dataset)))):
        assert all(np.array_equal(batch[key], value) for key, value in expected.items())
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_outputs_of_one_pixel(tmp_path):
    root = write_numbered(tmp_path, 1)
    assert HandWarehouseDataset(root, size=(1, 1), augment=ROLLED)[0]["rgb"].shape == (3, 1, 1)
    assert HandWarehouseDataset(root, crop=HandCrop(1))[0]["pixel_valid"].all()
