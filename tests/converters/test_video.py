import shutil
import subprocess

import numpy as np
import pytest

import hwdata
from tests.converters import scene as s

FRAMES = [s.Scene(6).camera().rgb(t) for t in range(6)]


def ffmpeg_frames(path, size):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg command")
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-noautorotate",
        "-i",
        path,
        "-vsync",
        "0",
        "-pix_fmt",
        "rgb24",
        "-f",
        "rawvideo",
    ]
    with subprocess.Popen([*command, "-"], stdout=subprocess.PIPE) as process:
        while data := process.stdout.read(size[0] * size[1] * 3):
            yield np.frombuffer(data, np.uint8).reshape(size[1], size[0], 3)


def assert_shows(view, path):
    """FFmpeg versions round YUV differently, so the frames are compared closely and not exactly."""
    for index, expected in zip(range(len(view)), ffmpeg_frames(path, view.meta["camera"]["image_size"]), strict=True):
        found = view.read("rgb", [index])[0][0].numpy()
        assert np.abs(found[::5, ::5].astype(int) - expected[::5, ::5]).max() <= 3, index


def test_a_folder_of_videos(cli, tmp_path):
    lossless = s.video(FRAMES, container="matroska", codec="ffv1", pixel_format="bgr0")
    files = {"a.MP4": s.video(FRAMES), "a.mkv": lossless, "day/b.mp4": s.video([f[:16] for f in FRAMES], FRAMES)}
    files |= {"cut.mp4": s.video(FRAMES)[:999], "deep.mp4": s.video(FRAMES, pixel_format="yuv420p10le"), "a.txt": ""}
    status, text = cli("convert", "video", s.write_tree(tmp_path / "clips", files), tmp_path, "--view-type", "ego")
    assert status == 1
    for message in ("2 sequences failed", "cut.mp4 is not a whole video", "10 bits", "day_b: of its 2 video streams"):
        assert message in text
    data = tmp_path / "clips/shared-v1.0/data"
    assert sorted(path.name for path in data.iterdir()) == ["a.MP4", "a.mkv", "day_b"]
    assert np.array_equal(hwdata.open_view(data / "a.mkv/camera").read("rgb")[0].numpy(), FRAMES)
    view = hwdata.open_view(data / "a.MP4/camera")
    assert [row["timestamp_ns"] for row in view.frames] == [round(t * 1e9 / 30) for t in range(6)]
    assert (view.meta["view_type"], view.meta["components"]["rgb"]["storage"]["profile"]) == (
        "ego",
        "mkv/source_copy/v1",
    )
    s.assert_valid(data.parent)
    assert_shows(view, tmp_path / "clips/a.MP4")


def test_a_video_in_an_archive(cli, tmp_path):
    raw = s.pack(tmp_path / "trip.tar.gz", {"a.mp4": s.video(FRAMES)})
    status, text = cli("convert", "video", raw, tmp_path, "--sequence-id", "walk", "--fps", 240)
    assert (status, "Dataset trip; sequence walk; camera camera." in text) == (0, True)
    view = hwdata.open_view(tmp_path / "trip/shared-v1.0/data/walk/camera")
    assert view.frames[1]["source_locator"] == {"file": "trip.tar.gz", "member": "a.mp4", "frame": 1}
    assert view.meta["sampling"]["source_fps"] == 240


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "") for name in ("hand_720p", "hevc_open_gop", "bt709_full_range", "late_start", "variable_rate")),
        ("edit_list", "re-encoded losslessly, because its edit list"),
        ("phone_1080p_rotated", "rotation of -180 degrees"),
        ("h264_10bit", "10 bits"),
    ],
)
def test_real_videos(samples, cli, tmp_path, name, message):
    path = samples / f"videos/{name}.mp4"
    status, text = cli("convert", "video", path, tmp_path)
    assert (status, message in text) == (int(name == "h264_10bit"), True), text
    if not status:
        assert_shows(hwdata.open_view(tmp_path / f"{name}/shared-v1.0/data/{name}/camera"), path)
