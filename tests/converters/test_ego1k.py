import cv2
import numpy as np
import pytest

import hwdata
from hwdata.converters import convert
from tests.converters import scene as s

SCENE, ID = s.Scene(), "1001040591928025"
NAMES = [f"200-{number}" for number in range(1, 13)]
HEAD = SCENE.camera(20, moving=True).extrinsic
MOUNTS = {name: s.transform([np.pi - 0.02 * i, 0, 0], [0.02 * i, -0.06, -0.06]) for i, name in enumerate(NAMES)}
CAMERAS = {name: SCENE.camera(i, size=(16, 16)) for i, name in enumerate(NAMES)}
FOLDER = f"shards/test/{ID}"


def metadata(frame, **changes):
    rig = {name: {"K": CAMERAS[name].K, "E": MOUNTS[name]} for name in sorted(NAMES)}
    record = {"scene_id": ID, "frame_id": frame, "timestamp_ns": 5478474503000 + frame * 16666667}
    record |= {"rig_calibration": rig, "source": "OVD_M1", "tags": []}
    return record | ({} if frame == 1 else {"pose": np.linalg.inv(HEAD[frame])}) | changes


def members(frames=range(3)):
    """Frame 1 has no pose, and frame 2 no image of camera 2."""
    files = {f"{ID}/{t:06d}.{name}.png": camera.png(t) for t in frames for name, camera in CAMERAS.items()}
    files.pop(f"{ID}/000002.200-2.png", None)
    return files | {f"{ID}/{t:06d}.metadata.json": metadata(t) for t in frames}


def shards(raw):
    for number, frames in enumerate([(2, 0), (1,)]):
        s.pack(raw / f"{FOLDER}/{ID}-{number:04d}.tar", members(frames))
    return s.write_tree(raw, {f"data/test-{ID}.parquet": f"PAR1\0{FOLDER}/{ID}-0001.tar\x18{FOLDER}/{ID}-0000.tarPAR1"})


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = tmp_path_factory.mktemp("ego1k")
    s.write_tree(root / "raw", {"shards/train/77/77-0000.tar": b"not selected, so never opened"})
    return convert("ego1k", shards(root / "raw"), root / "out", sequences=[ID]).path


@pytest.mark.parametrize("name", ["200-1", "200-10"])
def test_a_view_shows_the_scene(release, name):
    view, camera = hwdata.open_view(release / "data" / ID / name), CAMERAS[name]
    s.assert_camera(view, camera, extrinsic=False)
    s.assert_images(view, map(camera.png, range(3)))
    s.assert_component(view, "extrinsic", np.linalg.inv(MOUNTS[name]) @ HEAD * [[[1]], [[np.nan]], [[1]]])
    assert (view.meta["view_type"], view.meta["split"], view.meta["sampling"]["type"]) == ("ego", "test", "dense")
    row = view.frames[1]
    assert (row["timestamp_ns"], row["clock_domain"], row["sync_id"]) == (5478491169667, f"{ID}/device", f"{ID}/1")
    assert row["source_locator"] == {"file": f"{FOLDER}/{ID}-0001.tar", "member": f"{ID}/000001.{name}.png"}


def test_the_release_validates_and_loads(release):
    s.assert_valid(release)
    assert hwdata.open_view(release / "data" / ID / "200-2").read("rgb")[1].tolist() == [True, True, False]
    dataset = hwdata.HandWarehouseDataset(release, split="test")
    assert (len(dataset), dataset[5]["camera_id"]) == (35, "200-3")
    assert f"{ID}-0001.tar" in (release / "doc/manifest.json").read_text()


def test_an_unpacked_resaved_scene_with_a_gap_and_a_skewed_mount(cli, tmp_path):
    skewed = MOUNTS["200-1"] @ np.diag([1.00005, 1, 1, 1])
    files = members([0, 2])
    files[f"{ID}/000000.metadata.json"]["rig_calibration"]["200-1"]["E"] = skewed
    files = {name: s.resaved(data) if name.endswith("json") else data for name, data in files.items()}
    status, text = cli("convert", "ego1k", s.write_tree(tmp_path / "raw", files), tmp_path, "--without", "mano")
    view = hwdata.open_view(tmp_path / "Ego1K/shared-v1.0/data" / ID / "200-1")
    assert (status, view.meta["split"], view.meta["sampling"]["type"]) == (0, "unknown", "sparse")
    assert "200-2 lacks 1 of 2 images" in text
    s.assert_component(view, "extrinsic", np.linalg.inv([skewed, MOUNTS["200-1"]]) @ HEAD[[0, 2]], atol=1e-6)


@pytest.mark.parametrize(
    ("shard", "length", "message"),
    [(0, 0, "-0000.tar is missing"), (1, 0, "-0001.tar is missing"), (1, 3000, "-0001.tar is damaged or cut short")],
)
def test_an_incomplete_scene_fails(cli, tmp_path, shard, length, message):
    path = shards(tmp_path / "raw") / f"{FOLDER}/{ID}-{shard:04d}.tar"
    path.write_bytes(path.read_bytes()[:length]) if length else path.unlink()
    status, text = cli("convert", "ego1k", tmp_path / "raw", tmp_path / "out")
    assert (status, message in text) == (1, True), text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.json", None, "000000.metadata.json is missing"),
        ("metadata.json", metadata(0, frame_id=4), "describes frame 4"),
        (
            "metadata.json",
            metadata(0, rig_calibration={name: {"K": np.eye(3), "E": 1000 * MOUNTS[name]} for name in NAMES}),
            "cannot be metres",
        ),
        ("200-3.png", s.encode(np.zeros((16, 16, 3), np.uint16)), "16 bits"),
    ],
)
def test_bad_members_are_named(cli, tmp_path, name, content, message):
    files = {key: data for key, data in (members([0]) | {f"{ID}/000000.{name}": content}).items() if data}
    status, text = cli("convert", "ego1k", s.pack(tmp_path / f"{ID}-0000.tar", files), tmp_path / "out")
    assert (status, message in text, name in text) == (1, True, True), text


@pytest.mark.parametrize("axes", [(1, 1, 1, 1), (1, -1, -1, 1)])
def test_the_images_check_the_camera_axes(cli, tmp_path, axes):
    """One camera films a textured wall, at Z = 1 of its first frame, while it turns and moves."""
    K, motion = np.array([[150, 0, 100], [0, 150, 100], [0, 0, 1.0]]), s.transform([0, 0.1, 0.1], [0.03, 0.04, 0])
    wall = np.random.default_rng(0).integers(0, 2, (40, 40, 1), np.uint8).repeat(3, 2).repeat(5, 0).repeat(5, 1) * 255
    homography = K @ (motion[:3, :3] + np.outer(motion[:3, 3], [0, 0, 1])) @ np.linalg.inv(K)
    files, mount = members([0, 1]), MOUNTS["200-12"]
    for t, (image, pose) in enumerate([(wall, np.eye(4)), (cv2.warpPerspective(wall, homography, (200, 200)), motion)]):
        files[f"{ID}/{t:06d}.200-12.png"] = s.encode(image)
        files[f"{ID}/{t:06d}.metadata.json"] = record = metadata(t, pose=np.linalg.inv(mount @ pose))
        record["rig_calibration"]["200-12"] = {"K": K, "E": mount @ np.diag(axes)}
    status, text = cli("convert", "ego1k", s.write_tree(tmp_path / "raw", files), tmp_path)
    if -1 in axes:
        assert (status, "epipolar lines" in text) == (1, True), text
    else:
        (residual,) = s.report_of(hwdata.open_view(tmp_path / f"Ego1K/shared-v1.0/data/{ID}/200-12"))[
            "residuals"
        ].values()
        assert residual["median"] < 1
