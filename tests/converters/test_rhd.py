import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import hwdata
from hwdata.converters import convert
from tests.converters import scene as s

SCENE = s.Scene()
CENTRED = SCENE.camera(size=(96, 72))
CAMERA = replace(CENTRED, extrinsic=s.transform(np.zeros(3), [0.24, 0.1, 0]) @ CENTRED.extrinsic)
DISTANT = replace(CENTRED, extrinsic=s.transform(np.zeros(3), [0, 0, 2]) @ CENTRED.extrinsic)
XYZ = CAMERA.xyz()
VISIBLE = np.random.default_rng(0).random((3, 2, 21)) < 0.8
CODES = np.uint8([0, 2, 33, 1])  # The left thumb's tip, the right palm, and the box for the person.
TOP = "RHD_published_v2"


def tip_first(hands):
    """`[2,21,n]` as the source's 42 rows."""
    fingers = hands[:, 1:].reshape(2, 5, 4, -1)[:, :, ::-1].reshape(2, 20, -1)
    return np.concatenate([hands[:, :1], fingers], 1).reshape(42, -1)


def z_map(camera, t):
    """Skin 8 mm before each joint, and no surface anywhere else."""
    depth, points = np.full(camera.size[::-1], np.nan), camera.xyz()[t].reshape(-1, 3)
    for point in points[np.argsort(-points[:, 2])]:
        u, v = camera.project(point).round().astype(int)
        depth[v : v + 1, u : u + 1] = point[2] - 0.008
    return depth


def download(camera=CAMERA, stored=lambda z: z):
    files = {f"{TOP}/README": "Text."}
    for subset, frames in {"training": [2, 0, 1], "evaluation": [0]}.items():
        samples = {}
        for t in frames:
            xyz = camera.xyz()[t]
            flagged = np.dstack([camera.project(xyz), VISIBLE[t]])
            arrays = {"K": camera.K, "xyz": tip_first(xyz), "uv_vis": tip_first(flagged)}
            samples[t] = {key: np.float32(array) for key, array in arrays.items()}
            steps = np.nan_to_num(stored(z_map(camera, t)) / 5 * 65535, nan=65535 * (t > 0)).round().astype(int)
            files[f"{TOP}/{subset}/depth/{t:05d}.png"] = s.encode(np.uint8(np.dstack([*divmod(steps, 256), 0 * steps])))
            files[f"{TOP}/{subset}/color/{t:05d}.png"] = camera.png(t)
            files[f"{TOP}/{subset}/mask/{t:05d}.png"] = s.encode(CODES[camera.regions(t)])
        files[f"{TOP}/{subset}/anno_{subset}.pickle"] = pickle.dumps(samples, 2)
    return files


def shard(release, name="training_00000"):
    return hwdata.open_view(release / "data" / name / "images")


@pytest.fixture(scope="module")
def files():
    return download()


@pytest.fixture(scope="module")
def release(files, tmp_path_factory):
    root = tmp_path_factory.mktemp("rhd")
    return convert("rhd", s.pack(root / "RHD_v1-1.zip", files), root / "out").path


@pytest.mark.parametrize(("subset", "split", "count"), [("training", "train", 3), ("evaluation", "test", 1)])
def test_a_shard_shows_the_scene(release, subset, split, count):
    view = shard(release, f"{subset}_00000")
    s.assert_camera(view, CAMERA, extrinsic=False)
    s.assert_images(view, map(CAMERA.png, range(count)))
    s.assert_component(view, "keypoints_xyz", XYZ[:count])
    s.assert_component(view, "keypoints_uv", CAMERA.project(XYZ[:count]), atol=1e-3)
    s.assert_component(view, "depth", [z_map(CAMERA, t) for t in range(count)], atol=5e-5)
    s.assert_component(view, "segment", [np.array([254, *CODES[1:]])[CAMERA.regions(t)] for t in range(count)])
    components = view.meta["components"]
    assert (view.meta["split"], view.frames[0]["sample_id"]) == (split, f"{subset}/00000")
    assert (components["keypoints_uv"]["keypoint_schema"], components["depth"]["depth_origin"]) == (
        "rhd21/v1",
        "rendered",
    )
    assert components["rgb"]["storage"]["source_lossy"] is False
    assert s.report_of(view)["depth_against_keypoints"]["stored_as"] == "Z"


def test_labels_name_the_hand_and_its_part(release):
    rows = (release / "data/training_00000/images/annotation/segment/instances.jsonl").read_text().splitlines()
    labels = [label for row in rows for label in json.loads(row)["labels"]]
    assert {label["mask_value"]: (label["category_id"], label["entity_id"], label["part_id"]) for label in labels} == {
        1: ("person", None, None),
        2: ("hand", "hand_left", "thumb_distal"),
        33: ("hand", "hand_right", "palm"),
        254: ("background", None, None),
    }


def test_the_release_validates_and_hidden_points_stay_valid(release):
    s.assert_valid(release)
    modalities = ("rgb", "depth", "keypoints", "masks")
    everything, visible = (
        hwdata.HandWarehouseDataset(release, split="train", modalities=modalities, visible_only=only)[1]
        for only in (False, True)
    )
    assert everything["keypoints_uv_valid"].all()
    np.testing.assert_array_equal(visible["keypoints_uv_valid"], VISIBLE[1])


def test_depth_that_is_ray_length_becomes_z(tmp_path):
    v, u = np.mgrid[:72, :96]
    rays = np.linalg.norm(np.dstack([u, v, np.ones_like(u)]) @ np.linalg.inv(CAMERA.K).T, axis=-1)
    raw = s.write_tree(tmp_path / "raw", download(stored=lambda z: z * rays))
    view = shard(convert("rhd", raw, tmp_path, sequences="training*", without="mano").path)
    s.assert_component(view, "depth", [z_map(CAMERA, t) for t in range(3)], atol=5e-5)


def test_depth_that_is_neither_stops_the_run(cli, tmp_path):
    status, text = cli("convert", "rhd", s.write_tree(tmp_path / "raw", download(stored=lambda z: 2 * z)), tmp_path)
    assert (status, "neither Z nor ray length" in text, "--without depth" in text) == (1, True, True), text


def test_depth_that_cannot_be_checked_is_left_out(cli, tmp_path):
    status, text = cli("convert", "rhd", s.write_tree(tmp_path / "raw", download(DISTANT)), tmp_path)
    entry = shard(tmp_path / "RHD/shared-v1.0").meta["components"]["depth"]
    assert (status, "Depth is left out" in text, entry["available"]) == (0, True, False), text


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("depth/00001.png", None, "depth/00001.png is missing"),
        ("color/00002.png", lambda data: data[:-50], "color/00002.png: the PNG is damaged or cut short"),
        ("mask/00000.png", lambda _: s.encode(np.full((72, 96), 34, np.uint8)), "holds the code 34"),
        ("anno_training.pickle", None, "there is no anno_training.pickle"),
        ("anno_training.pickle", lambda data: data[:-50], "anno_training.pickle is damaged"),
        ("anno_training.pickle", lambda _: pickle.dumps({0: print}), "loading it could run code"),
    ],
)
def test_a_bad_training_set_fails_alone(files, cli, tmp_path, name, change, message):
    name, files = f"{TOP}/training/{name}", dict(files)
    data = files.pop(name)
    raw = s.write_tree(tmp_path / "raw", files | ({name: change(data)} if change else {}))
    status, text = cli("convert", "rhd", raw, tmp_path)
    assert (status, message in text) == (1, True), text
    assert [path.name for path in tmp_path.glob("RHD/*/data/*")] == ["evaluation_00000"]


def test_real_images_and_joints(samples, tmp_path):
    """The fragment is a re-export with one hand each, in millimetres and in the source's order."""
    index, annotations, files = json.loads((samples / "rhd/test_rhd.json").read_text()), {}, {}
    for image, record in zip(index["images"], index["annotations"], strict=True):
        (fx, fy), (cx, cy) = image["cam_param"]["focal"], image["cam_param"]["princpt"]
        xyz, flagged, first = np.full((42, 3), np.nan), np.full((42, 3), np.nan), 21 * (record["hand_type"] == "right")
        xyz[first : first + 21], flagged[first : first + 21] = np.divide(record["joint_cam"], 1000), record["keypoints"]
        annotations[image["id"]] = {"K": np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), "xyz": xyz, "uv_vis": flagged}
        files[f"training/color/{image['file_name']}"] = (samples / "rhd" / image["file_name"]).read_bytes()
    raw = s.write_tree(tmp_path / "raw", files | {"training/anno_training.pickle": pickle.dumps(annotations)})
    release = convert("rhd", raw, tmp_path, without=["depth", "masks"]).path
    view = shard(release)
    s.assert_images(view, files.values())
    xyz, valid = (tensor.numpy() for tensor in view.read("keypoints_xyz"))
    assert valid.all(-1).tolist() == [[True, False], [True, False], [False, True]]
    hands = xyz[valid.all(-1)]
    to_wrist = np.linalg.norm(hands - hands[:, :1], axis=-1)[:, [5, 9, 13, 17]]
    assert np.ptp(to_wrist, axis=1).max() < 0.03, (
        "the fingers' bases are about as far from the wrist, whatever the pose"
    )
    assert max(figures["max"] for figures in s.report_of(view)["residuals"].values()) < 0.5
    s.assert_valid(release)
