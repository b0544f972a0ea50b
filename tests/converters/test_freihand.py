import json

import numpy as np
import pytest

import hwdata
from hwdata.converters import convert
from hwdata.converters.toolkit import shards
from tests.converters import scene as s

SCENE = s.Scene()
CAMERAS = [SCENE.camera(row) for row in range(3)]  # Sample i is frame i, as camera i sees it.
TIPS = dict.fromkeys(s.SIDES, (744, 320, 443, 555, 672))
XYZ = np.array([camera.xyz(TIPS, regress=True)[row] for row, camera in enumerate(CAMERAS)])
UV = np.array([camera.project(XYZ[row]) for row, camera in enumerate(CAMERAS)])
MOTION = np.array([camera.motion[row] for row, camera in enumerate(CAMERAS)])
RIGHT = {"sides": ["right"]}


def photo(number):
    return s.encode(CAMERAS[number % 3].rgb(number % 3) // (1 + number // 3), ".jpg")


def hand_pixels(row):
    return (CAMERAS[row].regions(row) == s.RIGHT).astype(np.uint8)


def labels(subset):
    hand, mano = SCENE.hands["right"], []
    for row, camera in enumerate(CAMERAS):
        scale = (camera.K[0, 0] + camera.K[1, 1]) / 2 / XYZ[row, 1, 9, 2]
        anchor = XYZ[row, 1, 9, :2] * scale + camera.K[:2, 2]
        mano.append([np.hstack([MOTION[row, 1, :3], hand.offsets[row], hand.betas, anchor, scale])])
    arrays = {"K": [camera.K for camera in CAMERAS], "xyz": XYZ[:, 1], "mano": mano, "verts": b"never read"}
    return {f"{subset}_{key}.json": value for key, value in arrays.items()}


MAIN = labels("training") | {f"training/rgb/{number:08d}.jpg": photo(number) for number in range(12)}
MAIN |= {f"training/mask/{row:08d}.jpg": s.encode(np.dstack([hand_pixels(row) * 255] * 3), ".jpg") for row in range(3)}
SHARED = {f"evaluation/rgb/{row:08d}.jpg": photo(row) for row in range(3)}
MAIN |= SHARED | {"evaluation_K.json": MAIN["training_K.json"]}
EVALUATION = SHARED | labels("evaluation")
EVALUATION |= {f"evaluation/segmap/{row:08d}.png": s.encode(hand_pixels(row) * (row + 7)) for row in range(3)}


@pytest.fixture(scope="module")
def release(mano_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("freihand")
    s.pack(root / "raw/FreiHAND_pub_v2.zip", MAIN)
    s.pack(
        root / "raw/FreiHAND_pub_v2_eval.zip", EVALUATION | {"evaluation_K.json": s.resaved(MAIN["training_K.json"])}
    )
    return convert("freihand", root / "raw", root / "out", mano_dir=mano_dir, shard_size=7).path


@pytest.mark.parametrize(
    ("shard", "numbers"),
    [("training_00000", range(7)), ("training_00001", range(7, 12)), ("evaluation_00000", range(3))],
)
def test_a_shard_shows_the_scene(release, shard, numbers):
    view, rows = hwdata.open_view(release / "data" / shard / "images"), [number % 3 for number in numbers]
    s.assert_images(view, map(photo, numbers))
    s.assert_component(view, "intrinsic", [CAMERAS[row].K for row in rows])
    s.assert_component(view, "keypoints_xyz", s.only(XYZ[rows], **RIGHT))
    s.assert_component(view, "keypoints_uv", s.only(UV[rows], **RIGHT), atol=1e-3)
    s.assert_component(view, "mano", s.only(MOTION[rows], **RIGHT))
    assert [frame["sample_id"] for frame in view.frames] == [f"{shard[:-6]}/{number:08d}" for number in numbers]
    assert (view.meta["sampling"]["type"], view.meta["split"]) == (
        "independent",
        "test" if "eval" in shard else "train",
    )
    assert s.report_of(view)["residuals"]["keypoints against MANO, right"]["max"] < 1e-5


def test_variants_share_a_mask_whose_grays_are_kept(release):
    view = hwdata.open_view(release / "data/training_00001/images")
    masks = [s.decode(MAIN[f"training/mask/{number % 3:08d}.jpg"])[..., 0] for number in range(7, 12)]
    assert len(np.unique(masks)) > 2
    s.assert_component(view, "segment", masks)
    entry = view.meta["components"]["segment"]
    assert (entry["schema_id"], entry["entity_id"]) == ("segment/foreground_intensity/v1", "hand_right")
    assert entry["storage"]["source_lossy"] is True
    assert [frame["image_variant"] for frame in view.frames] == ["sample"] * 2 + ["auto"] * 3
    assert view.frames[0]["source_locator"] == {"file": "FreiHAND_pub_v2.zip", "member": "training/rgb/00000007.jpg"}


def test_evaluation_masks_keep_their_codes(release):
    view = hwdata.open_view(release / "data/evaluation_00000/images")
    s.assert_component(view, "segment", [np.where(hand_pixels(row), row + 7, 254) for row in range(3)])


def test_the_release_validates_and_loads(release):
    s.assert_valid(release)
    dataset = hwdata.HandWarehouseDataset(release, split="train", modalities=("rgb", "mano", "keypoints", "masks"))
    assert (len(dataset), dataset[10]["sample_id"]) == (12, "training/00000010")
    np.testing.assert_allclose(dataset[10]["keypoints_xyz"][1], XYZ[1, 1], atol=1e-6)


def test_the_main_archive_alone_resaved_and_without_mano(cli, tmp_path):
    files = {name: s.resaved(data) if name.endswith(".json") else data for name, data in MAIN.items()}
    status, text = cli("convert", "freihand", s.write_tree(tmp_path / "raw", files), tmp_path, "--without", "mano")
    assert (status, "FreiHAND_pub_v2_eval.zip" in text) == (0, True), text
    training, evaluation = (
        hwdata.open_view(tmp_path / f"FreiHAND/shared-v1.0/data/{name}_00000/images")
        for name in ("training", "evaluation")
    )
    s.assert_component(training, "keypoints_xyz", s.only(np.tile(XYZ, (4, 1, 1, 1)), **RIGHT))
    assert ("mano" in training.components, set(evaluation.components)) == (False, {"rgb", "intrinsic"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training/rgb/00000011.jpg": None}, "training/rgb/00000011.jpg is missing"),
        ({"training/mask/00000001.jpg": photo(0)}, "00000001.jpg: the image has colour"),
        ({"training_xyz.json": s.as_bytes(XYZ[:, 1])[:-99]}, "training_xyz.json is not valid UTF-8 JSON"),
        ({"training_xyz.json": XYZ[:2, 1]}, "training_xyz.json has 2 rows, but training_K.json has 3"),
        (
            {name: rows[:2] for name, rows in labels("training").items()},
            "has 2 rows, too few for training/rgb/00000011",
        ),
        ({"training_mano.json": MOTION[:, 1:]}, "keypoints against MANO, right"),
    ],
)
def test_a_bad_training_set_fails_alone(cli, mano_dir, tmp_path, changes, message):
    files = {name: data for name, data in (MAIN | changes).items() if data is not None}
    status, text = cli("convert", "freihand", s.write_tree(tmp_path / "raw", files), tmp_path, "--mano-dir", mano_dir)
    assert (status, message in text) == (1, True), text
    assert [path.name for path in tmp_path.glob("FreiHAND/*/data/*")] == ["evaluation_00000"]


def test_shards_hold_every_image_once():
    for count, size in np.random.default_rng(0).integers(1, 50, (100, 2)).tolist():
        parts = dict(shards("set", count, size)).values()
        assert [number for part in parts for number in part] == list(range(count))
        assert (len(parts), max(map(len, parts))) == (-(-count // size), min(count, size))
    with pytest.raises(ValueError, match="--shard-size is 0"):
        next(shards("set", 3, 0))


def test_real_photos_are_copied_as_variants_of_two_samples(samples, tmp_path):
    """The fragment has no native labels, so its 2D keypoints stand in for xyz at a Z of 1."""
    photos = sorted((samples / "freihand").glob("*.jpg"))
    records = json.loads((samples / "freihand/test_freihand.json").read_text())["annotations"]
    points = {record["image_id"]: np.reshape(record["keypoints"], (21, 3)) for record in records}
    uv = np.array([points[int(path.stem)][:, :2] for path in photos])
    files = {f"training/rgb/{number:08d}.jpg": path.read_bytes() for number, path in enumerate(photos)}
    files["training_K.json"] = [np.diag([500, 500, 1])] * 2
    files["training_xyz.json"] = np.dstack([uv[:2] / 500, np.ones((2, 21))])
    release = convert("freihand", s.write_tree(tmp_path / "raw", files), tmp_path, without=["mano", "masks"]).path
    view = hwdata.open_view(release / "data/training_00000/images")
    s.assert_images(view, [path.read_bytes() for path in photos])
    s.assert_component(view, "keypoints_uv", s.only(np.stack([uv, uv], 1), **RIGHT), atol=1e-3)
    assert view.meta["components"]["rgb"]["storage"]["profile"] == "mkv/mjpeg_copy/v1"
    s.assert_valid(release)
