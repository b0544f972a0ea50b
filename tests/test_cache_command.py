import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from hwdata import HandCrop, ReleaseWriter
from hwdata.reading import preparation, table, video
from tests.full_view import FULL, IMAGES, LOSSLESS, VIDEO, T, write_full_release
from tests.test_dataset import EVERYTHING, LFS_POINTER, assert_same, snapshot, whole
from tests.videos import FFV1, edit_meta, encode, foreign_view, stamped, stamps

ALL = ("--modalities", "rgb,depth,masks")


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Lossless and long-GOP RGB with depth and masks: six videos, each several tiles wide and high."""
    folder, count, width, height = tmp_path_factory.mktemp("slow"), 8, 280, 150
    rng, pictures = np.random.default_rng(0), stamped(count, width, height)
    clip = encode(folder / "clip.mp4", pictures, "libx264", "yuv420p", {"g": "250", "bf": "2"})
    with ReleaseWriter(folder, "Slow", rgb_candidates=[FFV1]) as release:
        for camera in ("copied", "lossless"):
            with release.view("a", camera) as view:
                view.copy_video(clip) if camera == "copied" else view.write("rgb", pictures)
                depth = rng.integers(0, 9, (count, height // 5, width // 5)).repeat(5, 1).repeat(5, 2)
                view.write("depth", np.where(depth, depth / 7, np.nan))
                view.write("mask", (depth % 3).astype(np.uint16))
                labels = [{"mask_value": 1, "entity_id": "hand_left"}, {"mask_value": 2, "entity_id": "hand_right"}]
                view.write("labels", [labels] * count)
                centres = rng.uniform(0, (width, height), (count, 2, 1, 2))
                view.write("keypoints_uv", centres + rng.uniform(-25, 25, (count, 2, 21, 2)))
    return release.path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HWDATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def copies(cache):
    return {path.name: path.stat().st_ino for path in cache.glob("v*/tiles/*")}


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def test_info(cli, full, cache):
    status, text = cli("info", full.path.parents[1])
    assert status == 0 and f"Full / shared-v1.0  ({full.path})" in text and "4 sequences, 5 views, 30 frames" in text
    assert "splits (frames): train (18), val (6), test (6)" in text and "48x32 (5)" in text
    (summary,) = json.loads(cli("info", full.path, "--json")[1])["releases"]
    assert summary["components"]["rgb/uint8/v1"] == 5 and summary["components"]["object/rigid/v1"] == 1
    assert summary["view_types"] == {"ego": 1, "exo": 2, "unknown": 2} and len(summary["storage_profiles"]) == 6
    assert summary["not_downloaded"] == summary["unreadable"] == [] and not cache.exists()


def test_info_keeps_missing_unsupported_and_broken_apart(cli, full, tmp_path):
    release = full.copy(tmp_path)
    missing = [release.view(VIDEO) / "camera/frames.jsonl", release.view(FULL) / "observation/depth.mkv"]
    missing[0].unlink()
    missing[1].write_text(LFS_POINTER)
    unknown = {"available": True, "schema_id": "tactile/grid/v1", "data_ref": ["a", "b"]}
    edit_meta(release.view(IMAGES), lambda meta: meta["components"].update(touch=unknown))
    status, text = cli("info", release.path, "--json")
    (summary,) = json.loads(text)["releases"]
    assert status == 0 and summary["not_downloaded"] == list(map(str, missing))
    assert summary["unsupported"] == {"tactile/grid/v1": 1}
    (release.view(LOSSLESS) / "metainfo.json").write_text("{")
    status, text = cli("info", release.path)
    assert status == 1 and "4 views" in text and re.search(r"unreadable \(1\):\n.*room/wall.*metainfo\.json", text)


def test_after_index_a_dataset_builds_nothing(cli, full, cache, monkeypatch):
    before = snapshot(full.path)
    status, text = cli("index", full.path)
    assert status == 0 and f"Indexed 5 views, {5 * T} frames, in {cache}" in text
    assert snapshot(full.path) == before and list(cache.glob("v*/checkpoints/*"))
    forbid(monkeypatch, table, "write_cache_file")
    forbid(monkeypatch, video, "scan_video")
    whole(full.path, split="all", modalities=EVERYTHING)
    whole(full.path, split="train", crop=HandCrop(16))


@pytest.mark.parametrize(("command", "done"), [("index", "Indexed 5 views"), ("cache", "Cached 2 videos")])
def test_one_bad_view_is_reported_and_the_rest_is_done(cli, full, tmp_path, command, done):
    release = full.copy(tmp_path)
    (release.view() / "observation/depth.mkv").unlink()
    status, text = cli(command, release.path)
    assert status == 1 and done in text and text.count("error:") == 1
    assert re.search(r"error: view .*desk/full, component depth: .*not downloaded", text)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["info", "absent"], 1, "cannot be listed"),
        (["index", "."], 1, "no view under"),
        (["cache", "file"], 1, "cannot be listed"),
        (["index", "ROOT", "--cache-dir", "file/cache"], 1, "cannot be written; pass --cache-dir"),
        (["cache", "ROOT", "--cache-dir", "file/cache"], 1, "cannot be written; pass --cache-dir"),
        (["info"], 2, "Missing argument"),
        (["index", "ROOT", "--jobs", "0"], 2, "--jobs"),
        (["cache"], 2, "pass ROOT, --list or --clear"),
        (["cache", "ROOT", "--modalities", "mano"], 2, "the choices are rgb, depth, masks"),
    ],
)
@pytest.mark.filterwarnings("error:the cache folder")
def test_failures(cli, full, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    found, text = cli(*(full.path if word == "ROOT" else word for word in arguments))
    assert found == status and message in text and "Traceback" not in text


def test_the_size_is_told_first_and_is_close(cli, slow, cache, monkeypatch):
    status, text = cli("cache", slow, *ALL, "--dry-run")
    assert status == 0 and "0 of 6 videos" in text and not copies(cache)
    told = float(re.search(r"48 frames will take about ([\d.]+) MB", text)[1]) * 1e6
    with monkeypatch.context() as small:
        small.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        status, text = cli("cache", slow, *ALL)
    assert status == 1 and "not enough room" in text and not copies(cache)
    status, text = cli("cache", slow, *ALL)
    assert status == 0 and text.index("will take about") < text.index("Cached 6 videos")
    assert sum(path.stat().st_size for path in cache.glob("v*/tiles/*")) == pytest.approx(told, rel=0.15)


def test_cached_samples_are_bit_equal_and_skip_the_codec(cli, slow, monkeypatch):
    ways = [{"fill": np.nan}, {"size": (64, 64)}, {"crop": HandCrop(48)}, {"crop": HandCrop(32, padding=5)}]
    expected = [whole(slow, modalities=("rgb", "depth", "masks"), **options) for options in ways]
    before = snapshot(slow)
    assert cli("cache", slow, *ALL)[0] == 0 and snapshot(slow) == before
    forbid(monkeypatch, video, "decode_frames")
    for options, batch in zip(ways, expected, strict=True):
        assert_same(whole(slow, modalities=("rgb", "depth", "masks"), **options), batch)


def test_jpeg_is_never_copied(cli, full, cache):
    status, text = cli("cache", full.view(), "--modalities", " RGB")
    assert status == 0 and "0 of 0 videos" in text and not copies(cache)


def test_an_interrupted_run_is_resumed(cli, slow, cache, monkeypatch):
    build = preparation.build_tiles

    def interrupted(videos, jobs, _):
        frames = iter(range(100))

        def advance(_):
            if next(frames) >= 20:
                raise KeyboardInterrupt

        return build(videos, jobs, advance)

    with monkeypatch.context() as patch:
        patch.setattr(preparation, "build_tiles", interrupted)
        status, text = cli("cache", slow, *ALL, "--jobs", 1)
    finished = copies(cache)
    assert status != 0 and "Traceback" not in text and len(finished) == 2
    status, text = cli("cache", slow, *ALL)
    assert status == 0 and "2 of 6 videos" in text and "Cached 4 videos" in text
    assert finished.items() < copies(cache).items() and len(copies(cache)) == 6
    assert "will take" not in cli("cache", slow, *ALL)[1]


def test_list_and_clear(cli, slow, cache):
    assert "tiles: 0 files" in cli("cache", "--list")[1]
    cli("cache", slow, "--modalities", "depth")
    one, other = slow / "data/a/copied", slow / "data/a/lossless"
    text = cli("cache", "--list")[1]
    assert "tiles: 2 files" in text and f"{one}/observation/depth.mkv" in text and "packets: 2 files" in text
    assert str(other) not in cli("cache", one, "--list")[1]
    assert cli("cache", "--clear", "--dry-run")[0] == 0 and len(copies(cache)) == 2
    assert cli("cache", one, "--clear")[0] == 0 and len(copies(cache)) == 1
    assert str(other) in cli("cache", "--list")[1]
    (cache / "notes.txt").write_text("mine")
    assert cli("cache", "--clear")[0] == 0 and not list(cache.rglob("*.h5")) and (cache / "notes.txt").exists()


def test_a_copy_of_a_replaced_video_is_not_used(cli, tmp_path):
    frames = stamped(6)
    view = foreign_view(
        tmp_path / "a/b", 3, (64, 48), rgb=(encode(tmp_path / "v.mkv", frames[:3], "ffv1", "bgr0"), FFV1)
    )
    assert "Cached 1 videos" in cli("cache", view, *ALL)[1]
    encode(view / "rgb.mkv", frames[3:], "ffv1", "bgr0")
    assert stamps(whole(view)["rgb"].transpose(0, 2, 3, 1)) == [3, 4, 5]
    assert "0 of 1 videos" in cli("cache", view, *ALL)[1]
    assert stamps(whole(view)["rgb"].transpose(0, 2, 3, 1)) == [3, 4, 5]
