import json

import av
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import hwdata
from hwdata.converters import convert
from hwdata.converters.toolkit import Nearest
from tests.converters import scene as s

FRAMES = 6
SCENE = s.Scene(FRAMES)
HEAD = SCENE.camera(model="eucm", moving=True)
BODY_FROM_CAMERA = s.transform([0.1, -0.3, 1.5], [0.02, -0.01, 0.03])
TIMES = [2_500_990_000_000 + 16_666_667 * t for t in range(FRAMES)]
WRIST_TIMES = [1_765_000_000_123_456_789 + 16_666_667 * t for t in range(4)]
EGO, LEFT, RIGHT = "episode_01/ego/", "episode_01/umi/left_hand_250801DR/", "episode_01/umi/right_hand_250802DR/"
INTRINSIC = f"{EGO}calibration/rgb_intrinsic.json"
LENS = dict(zip(("fx", "fy", "u0", "v0", "alpha", "beta"), HEAD.intrinsic.tolist(), strict=True))
LENS |= {"eu": LENS["u0"] + 0.8, "ev": LENS["v0"] - 0.3}


def slam(shift=0.0):
    """No pose is near frame 1, and the track is frozen over frames 3 and 4."""
    poses, lines = np.linalg.inv(BODY_FROM_CAMERA @ HEAD.extrinsic), ["# timestamp tx ty tz qx qy qz qw"]
    for frame, pose in ((0, 0), (2, 2), (3, 3), (4, 3), (5, 5)):
        values = [*poses[pose, :3, 3], *Rotation.from_matrix(poses[pose, :3, :3]).as_quat()]
        lines.append(" ".join([f"{TIMES[frame] / 1e9 + 0.0007 + shift:.6f}", *map(str, values), "1.0"]))
    return "\n".join(lines)


@pytest.fixture(scope="module")
def files():
    stamps = [f"{time // 10**9}.{time % 10**9:09d}" for time in WRIST_TIMES]
    rows = [f"{time % 10**9},{1765000000000 + 17 * t},{time // 10**9}" for t, time in enumerate(TIMES)]
    return {
        f"{EGO}video.mp4": s.video([HEAD.rgb(t) for t in range(FRAMES)], fps=60),
        f"{EGO}timestamps.csv": "\n".join(["ros_stamp_nsecs,record_unix_time_ms,ros_stamp_secs", *rows]),
        f"{EGO}slam_poses.txt": slam(),
        f"{EGO}imu.txt": "0 0 0 0 0 0 9.8",
        f"{EGO}transform/left_hand/00_wrist.csv": "record_unix_time_ms,pos_x_m,pos_y_m,pos_z_m\n1765000000000,0,0,1",
        INTRINSIC: json.dumps({"width": 64, "height": 48, "seucm": LENS}, indent=1),
        f"{LEFT}RGB_Images/video.mp4": s.video([SCENE.camera(1).rgb(t) for t in range(4)], fps=60),
        f"{LEFT}RGB_Images/timestamps.csv": "frame_index,seq,header_stamp,aligned_stamp\n"
        + "".join(f"{t},{t + 9},{stamp},7.5\n" for t, stamp in enumerate(stamps)),
        f"{LEFT}Clamp_Data/clamp_data_tum.txt": "0.0 85.0",
        f"{RIGHT}RGB_Images/video.mp4": s.video([SCENE.camera(2).rgb(t) for t in range(4)], fps=60),
        f"{RIGHT}RGB_Images/timestamps.csv": "\n".join(["timestamp", *stamps]),
    }


@pytest.fixture(scope="module")
def pose_file(tmp_path_factory):
    return s.write_tree(tmp_path_factory.mktemp("pose"), {"T.txt": s.saved(np.savetxt, BODY_FROM_CAMERA)}) / "T.txt"


@pytest.fixture(scope="module")
def release(files, pose_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("grasp")
    s.write_tree(root / "raw/aligned_dataset", files)
    return convert("grasp-both", root / "raw", root / "out", camera_pose=pose_file).path


def test_the_head_view_shows_the_scene(release):
    view = hwdata.open_view(release / "data/episode_01/ego")
    s.assert_camera(view, HEAD, extrinsic=False)
    s.assert_component(view, "extrinsic", np.where(np.isin(range(6), [1, 3, 4])[:, None, None], np.nan, HEAD.extrinsic))
    with av.open(release.parents[2] / "raw/aligned_dataset" / EGO / "video.mp4") as video:
        pixels = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    assert np.abs(view.read("rgb")[0].numpy() - np.array(pixels, int)).mean() < 2
    components = view.meta["components"]
    assert (components["rgb"]["storage"]["profile"], components["rgb"]["storage"]["source_lossy"]) == (
        "mkv/source_copy/v1",
        True,
    )
    assert components["extrinsic"]["valid_policy"]["local_excluded_frame_indices"] == [3, 4]
    assert components["intrinsic"]["provenance"]["unused_distortion_centre"] == [LENS["eu"], LENS["ev"]]
    assert set(view.components) == {"rgb", "intrinsic", "extrinsic"}
    assert [row["timestamp_ns"] for row in view.frames] == TIMES
    assert view.frames[0]["annotation_matches"]["extrinsic"]["delta_ns"] == 700_000
    assert (view.meta["view_type"], view.meta["split"]) == ("ego", "unknown")


@pytest.mark.parametrize("side", s.SIDES)
def test_a_wrist_view_has_exact_times_on_its_own_clock_and_no_calibration(release, side):
    view = hwdata.open_view(release / f"data/episode_01/wrist_{side}")
    assert [row["timestamp_ns"] for row in view.frames] == WRIST_TIMES
    assert (view.frames[0]["clock_domain"], "sync_id" in view.frames[0]) == ("episode_01/umi", False)
    assert (set(view.components), view.meta["camera"]["model"]) == ({"rgb"}, "unknown")


def test_the_release_validates_and_loads(release):
    s.assert_valid(release)
    dataset = hwdata.HandWarehouseDataset(release)
    assert len(dataset) == FRAMES + 8
    np.testing.assert_allclose(dataset[0]["intrinsic"], HEAD.K, rtol=1e-6)
    assert hwdata.geometry.CAMERA_MODELS[dataset[0]["camera_model"]] == "eucm"


def test_a_zip_of_resaved_text_gives_the_same_arrays(files, release, tmp_path):
    raw = s.pack(
        tmp_path / "all.zip", {n: data if n.endswith(".mp4") else s.resaved(data) for n, data in files.items()}
    )
    pose = s.write_tree(tmp_path, {"T.txt": s.resaved(s.saved(np.savetxt, BODY_FROM_CAMERA))}) / "T.txt"
    again = convert("grasp-both", raw, tmp_path / "out", camera_pose=pose).path
    ours, theirs = ({n: d for n, d in s.contents(p / "data").items() if n.endswith(".pt")} for p in (again, release))
    assert ours == theirs
    assert hwdata.open_view(again / "data/episode_01/wrist_left").frames[3]["timestamp_ns"] == WRIST_TIMES[3]


def test_a_dangling_link_leaves_the_head_and_no_pose_is_guessed(files, cli, tmp_path):
    raw = s.write_tree(tmp_path, {name: data for name, data in files.items() if name.startswith(EGO)}) / "episode_01"
    (raw / "umi").symlink_to(tmp_path / "elsewhere")
    status, text = cli("convert", "grasp-both", raw, tmp_path / "out", "--without", "mano")
    assert (status, "no wrist_left view" in text, "--camera-pose" in text) == (0, True, True), text
    (view,) = tmp_path.glob("out/*/*/data/episode_01/*")
    assert set(hwdata.open_view(view).components) == {"rgb", "intrinsic"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EGO}video.mp4", lambda data: data[: len(data) // 2], "video.mp4"),
        (f"{EGO}timestamps.csv", lambda text: text.rpartition("\n")[0], "has 6 frames, but"),
        (f"{EGO}timestamps.csv", lambda text: text.replace("ros_", ""), "needs the columns ros_stamp_secs"),
        (f"{EGO}slam_poses.txt", lambda _: slam(shift=1.7e9), "not on one clock"),
        (f"{EGO}slam_poses.txt", lambda text: text[:-70], "on every line"),
        (INTRINSIC, lambda _: {"width": 64, "height": 48, "K": [], "D": []}, "has width, height, k, d"),
        (INTRINSIC, lambda _: {"width": 64, "height": 48, **LENS, "eu": 50}, "against the distortion centre"),
        (INTRINSIC, lambda _: {"width": 1280, "height": 1280, **LENS}, "1280x1280"),
    ],
)
def test_a_bad_head_view_fails_alone(files, cli, pose_file, tmp_path, name, change, message):
    raw = s.write_tree(tmp_path / "raw", files | {name: change(files[name])})
    status, text = cli("convert", "grasp-both", raw, tmp_path, "--camera-pose", pose_file)
    assert (status, message in " ".join(text.split())) == (1, True), text
    assert sorted(path.name for path in tmp_path.glob("Grasp_both/*/data/*/*")) == ["wrist_left", "wrist_right"]


def test_a_camera_pose_must_be_rigid(files, cli, tmp_path):
    s.write_tree(tmp_path, {"T.txt": s.saved(np.savetxt, 2 * np.eye(4))})
    raw = s.write_tree(tmp_path / "raw", files)
    status, text = cli("convert", "grasp-both", raw, tmp_path / "out", "--camera-pose", tmp_path / "T.txt")
    assert (status, "is not a rotation" in " ".join(text.split())) == (2, True), text


@pytest.mark.parametrize("seed", range(20))
def test_nearest_agrees_with_a_search(seed):
    rng = np.random.default_rng(seed)
    frames, records = (2**62 + rng.integers(0, 100, count) for count in (30, seed))
    match = Nearest(frames, records, 4)
    for time, row, value in zip(frames, match.rows, match.take(np.arange(seed)), strict=True):
        gap = min((abs(record - time) for record in records), default=99)
        assert (row == -1 and np.isnan(value)) if gap > 4 else (abs(records[row] - time), value) == (gap, row)
