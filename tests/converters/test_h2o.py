import numpy as np
import pytest

import hwdata
from hwdata.converters import convert
from hwdata.converters.h2o import split_of
from tests.converters import scene as s

SCENE = s.Scene(frames=4)
CAMERAS = {"cam0": SCENE.camera(0), "cam4": SCENE.camera(4, moving=True)}
CLASSES = [4, 0, 8, None]  # Spray, no object, cappuccino, and no file.
CORNERS = SCENE.box_vertices[[7, 3, 2, 6, 5, 1, 0, 4]]
EDGES = [(1, 2), (5, 6), (7, 8), (3, 4), (1, 5), (2, 6), (3, 7), (4, 8), (1, 4), (2, 3), (6, 7), (5, 8)]
POINTS = np.vstack([[0, 0, 0], CORNERS, CORNERS[np.array(EDGES) - 1].mean(1)])
TAKE, OTHER = "subject3/k2/0", "subject4/h1/7"
EGO = f"{TAKE}/cam4"


def line(*values):
    return " ".join(map(repr, np.hstack([np.ravel(value) for value in values]).astype(float).tolist())) + " "


def camera_files(folder, camera, shift=0.0):
    """The left hand has no keypoints on frame 0, and no MANO on frame 1."""
    files = {f"{folder}/cam_intrinsics.txt": line(camera.K[[0, 1, 0, 1], [0, 1, 2, 2]], camera.size)}
    xyz, motion, points = camera.xyz(s.MANOPTH_TIPS), camera.motion, s.apply(camera.box_pose, [POINTS] * 4)
    for t, kind in enumerate(CLASSES):
        left, right = (np.hstack([hand[58:] + shift, hand[:58]]) for hand in motion[t])
        texts = {
            "cam_pose": line(np.linalg.inv(camera.extrinsic[t])),
            "hand_pose": line(t != 0, xyz[t, 0], 1, xyz[t, 1]),
            "hand_pose_mano": line(t != 1, left, 1, right),
            "verb_label": "1",
        }
        if kind is not None:
            texts |= {"obj_pose_rt": line(kind, camera.box_pose[t]), "obj_pose": line(kind, points[t])}
        files |= {f"{folder}/{name}/{t:06d}.txt": text for name, text in texts.items()}
        files[f"{folder}/rgb/{t:06d}.png"] = camera.png(t)
        files[f"{folder}/depth/{t:06d}.png"] = s.encode(camera.depth_mm(t))
    return files


@pytest.fixture(scope="module")
def files():
    files = {
        "object/spray/lotion_spray.obj": SCENE.box_obj(material="lotion_spray.mtl"),
        "object/spray/lotion_spray.mtl": "newmtl a\nmap_Kd lotion_spray.png\n",
        "object/spray/lotion_spray.png": CAMERAS["cam0"].png(0),
        "object/starbucks/starbucks.obj": SCENE.box_obj(),
    }
    for folder in (f"{TAKE}/cam0", EGO, f"{OTHER}/cam4"):
        files |= camera_files(folder, CAMERAS[folder[-4:]])
    return files


def below(files, top, renamed=None):
    return {name.replace(top, renamed or top): data for name, data in files.items() if name.startswith(top)}


@pytest.fixture(scope="module")
def release(files, mano_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("h2o")
    s.pack(root / "raw/object.zip", below(files, "object"))
    s.pack(root / "raw/subject3_v1_1.tar.gz", below(files, "subject3"), [".partaa", ".partab"])
    s.pack(root / "raw/subject4_ego_v1_1.tar.gz", below(files, "subject4", "subject4_ego"))
    s.write_tree(root / "raw", {"label_split.zip": b"never opened"})
    return convert("h2o", root / "raw", root / "out", mano_dir=mano_dir).path


def on_frame(frame, values):
    return [value if t == frame else value * np.nan for t, value in enumerate(values)]


@pytest.mark.parametrize("name", CAMERAS)
def test_a_view_shows_the_scene(release, name):
    view, camera = hwdata.open_view(release / "data/subject3_k2_0" / name), CAMERAS[name]
    s.assert_camera(view, camera)
    s.assert_images(view, map(camera.png, range(4)))
    s.assert_component(view, "depth", [camera.depth(t) for t in range(4)], atol=0)
    xyz, motion = camera.xyz(s.MANOPTH_TIPS), camera.motion
    uv = camera.project(xyz)
    xyz[0, 0] = uv[0, 0] = motion[1, 0] = np.nan
    s.assert_component(view, "keypoints_xyz", xyz)
    s.assert_component(view, "keypoints_uv", uv, atol=1e-3)
    s.assert_component(view, "mano", motion)
    for thing, frame in (("spray", 0), ("cappuccino", 2)):
        s.assert_component(view, f"object/{thing}/pose", on_frame(frame, camera.box_pose))
        s.assert_component(view, f"object/{thing}/keypoints", on_frame(frame, s.apply(camera.box_pose, [POINTS] * 4)))
    assert (view.path / "annotation/object/spray/assets/lotion_spray.png").exists()
    assert (view.meta["view_type"], view.meta["split"]) == ("ego" if name == "cam4" else "exo", "val")
    components = view.meta["components"]
    assert components["keypoints_xyz"]["wrist_is_mano_root"] and not components["rgb"]["storage"]["source_lossy"]
    assert view.frames[2]["sync_id"] == "subject3_k2_0/2"
    assert view.frames[2]["source_locator"]["member"] == f"{TAKE}/{name}/rgb/000002.png"
    assert max(residual["max"] for residual in s.report_of(view)["residuals"].values()) < 1e-5


def test_the_release_validates_and_loads(release):
    s.assert_valid(release)
    dataset = hwdata.HandWarehouseDataset(release, split="test", modalities=("rgb", "depth", "mano", "objects"))
    assert (len(dataset), dataset[0]["sequence_id"]) == (4, "subject4_h1_7")
    np.testing.assert_allclose(dataset[3]["mano"], CAMERAS["cam4"].motion[3], atol=1e-5)


def test_splits_are_those_of_the_readme():
    scenes = ("h1", "h2", "k1", "k2", "o1", "o2")
    splits = [split_of(f"subject{number}", scene) for number in range(1, 5) for scene in scenes]
    assert splits == ["train"] * 15 + ["val"] * 3 + ["test"] * 6


def test_a_resaved_tree_in_the_readmes_spelling_needs_no_model(files, release, cli, tmp_path):
    files = {
        name.replace("_mano/", "_MANO/").replace("_rt/", "_RT/"): s.resaved(data) if name.endswith(".txt") else data
        for name, data in files.items()
    }
    status, text = cli("convert", "h2o", s.write_tree(tmp_path / "raw", files), tmp_path)
    assert (status, "not compared with the keypoints" in text) == (0, True)
    ours, theirs = (
        {name: data for name, data in s.contents(path / "data").items() if name.endswith((".pt", ".mkv", ".obj"))}
        for path in (tmp_path / "H2O/shared-v1.0", release)
    )
    assert ours == theirs
    view = hwdata.open_view(tmp_path / "H2O/shared-v1.0/data/subject3_k2_0/cam4")
    assert not view.meta["components"]["keypoints_xyz"].get("wrist_is_mano_root")


def test_a_pose_archive_without_mano_and_objects(files, cli, tmp_path):
    texts = {name: data for name, data in below(files, "subject4", "subject4_pose").items() if name.endswith(".txt")}
    arguments = "convert", "h2o", s.pack(tmp_path / "subject4_pose_v1_1.tar.gz", texts), tmp_path
    status, text = cli(*arguments)
    assert (status, "put object.zip there" in text) == (1, True)
    status, text = cli(*arguments, "--without", "mano,objects")
    assert (status, "labels only" in text) == (0, True)
    view = hwdata.open_view(tmp_path / "H2O/shared-v1.0/data/subject4_h1_7/cam4")
    assert set(view.components) == {"intrinsic", "extrinsic", "keypoints_xyz", "keypoints_uv"}
    s.assert_valid(tmp_path / "H2O/shared-v1.0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EGO}/rgb/000003.png": None}, "rgb/000003.png is missing"),
        ({f"{EGO}/hand_pose/000001.txt": None}, "hand_pose/000001.txt is missing"),
        ({f"{EGO}/hand_pose_mano/000001.txt": line(np.ones(118))}, "holds 118 numbers, not 124"),
        ({f"{EGO}/hand_pose/000002.txt": line(np.full(128, 0.5))}, "000002.txt has the flag 0.5"),
        ({f"{EGO}/obj_pose_rt/000001.txt": line(9, np.eye(4))}, "000001.txt has the class 9"),
        ({f"{EGO}/obj_pose_rt/000000.txt": line(4, np.eye(4))}, "spray: obj_pose's centre against the posed mesh's"),
        (camera_files(EGO, CAMERAS["cam4"], shift=0.05), "keypoints against MANO, left"),
    ],
)
def test_a_bad_view_fails_alone(files, cli, mano_dir, tmp_path, changes, message):
    files = {name: data for name, data in (files | changes).items() if data and "cam0" not in name}
    status, text = cli("convert", "h2o", s.write_tree(tmp_path / "raw", files), tmp_path, "--mano-dir", mano_dir)
    assert (status, message in text, "1 sequence failed: subject3_k2_0" in text) == (1, True, True), text
    assert (tmp_path / "H2O/shared-v1.0/data/subject4_h1_7/cam4").exists()


def test_a_missing_last_part_is_named(files, cli, tmp_path):
    s.pack(tmp_path / "raw/subject3_v1_1.tar.gz", below(files, "subject3"), [".partaa", ".partab"])
    (tmp_path / "raw/subject3_v1_1.tar.gz.partab").unlink()
    status, text = cli("convert", "h2o", tmp_path / "raw", tmp_path)
    assert (status, "subject3_v1_1.tar.gz is damaged or cut short" in text) == (1, True)
