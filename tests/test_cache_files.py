"""The cache only ever makes reads faster."""

import random
import shutil
import warnings

import h5py
import numpy as np
import pytest

from hwdata import open_view
from hwdata.reading import video as video_module
from hwdata.reading.video import Request
from tests import videos
from tests.test_regions import check_regions, depth_frames
from tests.videos import COPY, DEPTH, FFV1, MJPEG, UINT16, damaged, encode, same_bits, stamped, view_of


def forbid(monkeypatch, name):
    monkeypatch.setattr(video_module, name, lambda *_: pytest.fail(f"{name} was called"))


def sample(tmp_path, kind, size=(261, 131)):
    """A view's folder, the name of its one video, and that video's frames."""
    file, rgb = tmp_path / "v.mkv", np.stack([videos.texture(*size, seed) for seed in range(3)])
    if kind == "depth":
        whole = depth_frames(3, *size)
        whole[:, : size[1] // 2] = np.uint32(0x7FC00123).view(np.float32)
        return view_of(encode(file, videos.split_bits(whole), "ffv1", "gray16le"), whole, DEPTH), "depth", whole
    if kind == "mask":
        whole = rgb[..., 0] // 100
        return view_of(encode(file, whole, "ffv1", "gray"), whole, UINT16), "segment", whole.astype(np.uint16)
    encode(file, rgb, *(("ffv1", "bgr0") if kind == "ffv1" else ("libx264", "yuv444p")))
    return view_of(file, rgb, FFV1 if kind == "ffv1" else COPY), "rgb", videos.sequential(file)


@pytest.mark.parametrize("size", [(261, 131), (128, 64), (1, 1)])
@pytest.mark.parametrize("kind", ["depth", "mask", "ffv1", "h264"])
def test_tiles_equal_the_codec(tmp_path, monkeypatch, kind, size):
    folder, name, whole = sample(tmp_path, kind, size)
    open_view(folder, cache_dir=tmp_path / "cache").video(name).build_tiles()
    forbid(monkeypatch, "decode_frames")
    forbid(monkeypatch, "scan_video")
    view = open_view(folder, cache_dir=tmp_path / "cache")
    assert same_bits(view.read(name)[0], whole)
    check_regions(view, name, whole)


def test_one_file_under_two_profiles_has_two_copies(tmp_path):
    folder, _, depth = sample(tmp_path, "depth", (8, 4))
    words = videos.split_bits(depth)
    other = videos.foreign_view(tmp_path / "other", 3, (16, 4), mask=(folder / "depth.mkv", UINT16))
    open_view(folder).video("depth").build_tiles()
    assert same_bits(open_view(other).read("segment")[0], words)


def test_tiles_of_a_replaced_video_are_not_served(tmp_path):
    folder, name, whole = sample(tmp_path, "ffv1", (20, 20))
    open_view(folder).video(name).build_tiles()
    encode(folder / "rgb.mkv", whole[::-1], "ffv1", "bgr0")
    assert same_bits(open_view(folder).read(name)[0], whole[::-1])


@pytest.mark.filterwarnings("ignore:the cached copy")
@pytest.mark.parametrize("kind", ["packets", "tiles"])
def test_damaged_files_are_rebuilt(tmp_path, monkeypatch, kind):
    folder, name, whole = sample(tmp_path, "mask", (140, 70))
    view, rng = open_view(folder, cache_dir=tmp_path / "cache"), random.Random(0)
    view.video(name).build_tiles()
    (file,) = view.cache.files(kind)
    with h5py.File(file) as contents:
        assert kind in contents
        spans = [(0, 120), *((item.id.get_offset(), item.nbytes) for item in contents.values())]
    intact = file.read_bytes()
    for _ in range(80):
        start, length = rng.choice(spans)
        file.write_bytes(intact[:start] + damaged(intact[start : start + length], rng) + intact[start + length :])
        assert same_bits(open_view(folder, cache_dir=tmp_path / "cache").read(name)[0], whole)
        with monkeypatch.context() as patch:
            forbid(patch, "decode_frames")
            forbid(patch, "scan_video")
            assert same_bits(open_view(folder, cache_dir=tmp_path / "cache").read(name)[0], whole)
    assert view.cache.files(kind) == [file]


def test_swapped_files_are_not_trusted(tmp_path):
    views = []
    for frames in (stamped(3), stamped(6)[3:]):
        file = encode(tmp_path / f"{len(views)}.mkv", frames, "ffv1", "bgr0")
        views.append((open_view(view_of(file, frames, FFV1), cache_dir=tmp_path / "cache"), frames))
        views[-1][0].video("rgb").build_tiles()
    for kind in ("packets", "tiles"):
        shutil.copy(*views[0][0].cache.files(kind))
    with pytest.warns(UserWarning, match="damaged, and is being rebuilt"):
        for view, frames in views:
            assert same_bits(open_view(view.path, cache_dir=tmp_path / "cache").read("rgb")[0], frames)


def test_the_cache_may_be_deleted_at_any_time(tmp_path):
    folder, name, whole = sample(tmp_path, "depth", (20, 20))
    video = open_view(folder, cache_dir=tmp_path / "cache").video(name)
    video.build_tiles()
    pending = video.read([Request(1)])
    shutil.rmtree(tmp_path / "cache")
    assert same_bits(next(pending)[1], whole[1])


def test_an_unwritable_folder_gives_one_warning(tmp_path):
    files = [videos.jpeg(frame) for frame in stamped(2)]
    whole = np.stack([videos.pillow(data) for data in files])
    folder = view_of(videos.mux_jpegs(tmp_path / "v.mkv", files), whole, MJPEG)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check_regions(open_view(folder, cache_dir=tmp_path / "v.mkv/cache"), "rgb", whole, 3)
    assert len(caught) == 1 and "Set HWDATA_CACHE" in str(caught[0].message)
