"""A region equals the same part of the whole frame, bit for bit, and costs less to decode."""

import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import hwdata
from hwdata import ReleaseWriter, open_view
from hwdata.reading import checkpoints
from hwdata.video import ffv1, jpeg_region
from tests import videos
from tests.videos import DEPTH, FFV1, MJPEG, UINT16, encode, jpeg, same_bits, texture, view_of


def opencv(sampling, *options):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    return lambda pixels: cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor, *options])[
        1
    ].tobytes()


def with_exif(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return jpeg(pixels, exif=exif, comment=b"\xff\xda\xff\xd9")


def by_ffmpeg(pixel_format):
    def make(pixels):
        context = videos.av.CodecContext.create("mjpeg", "w")
        (context.height, context.width), context.pix_fmt, context.time_base = pixels.shape[:2], pixel_format, 1
        context.thread_count = 1
        frame = videos.av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format=pixel_format)
        return bytes((context.encode(frame) + context.encode(None))[0])

    return make


def ramp(pixels):
    """Its optimised DC tables hold only small differences, while a cut needs large ones."""
    height, width, _ = pixels.shape
    across = np.linspace(0, 255, width)[None, :, None] * np.ones((height, 1, 3))
    return jpeg(np.ascontiguousarray(across.astype(np.uint8)), optimize=True, quality=100)


CUT = {
    **{name: opencv(name) for name in ("420", "422", "440", "444")},
    **{f"restart_{n}": opencv("420", cv2.IMWRITE_JPEG_RST_INTERVAL, n) for n in (1, 2, 3, 7)},
    "restart_rows": lambda pixels: jpeg(pixels, restart_marker_rows=1, subsampling="4:2:2", optimize=True),
    "gray": lambda pixels: jpeg(np.ascontiguousarray(pixels[..., 0])),
    "optimised": lambda pixels: jpeg(pixels, optimize=True),
    "optimised_ramp": ramp,
    "noise": lambda pixels: jpeg(np.random.default_rng(0).choice(np.uint8([0, 255]), pixels.shape), quality=100),
    "coarse": lambda pixels: jpeg(pixels, quality=2),
    "rgb": lambda pixels: jpeg(pixels, keep_rgb=True),
    "exif": with_exif,
    "trailer": lambda pixels: jpeg(pixels) + jpeg(pixels[:8, :8]),
    **{f"ffmpeg_{name}": by_ffmpeg(f"yuvj{name}p") for name in ("420", "422", "444")},
}
WHOLE = {"411": opencv("411"), "progressive": lambda pixels: jpeg(pixels, progressive=True)}


def regions(width, height, count, seed=0):
    """Small boxes, many of them on an edge of the picture or of a block."""
    rng = random.Random(seed)

    def span(length):
        start = rng.choice(
            [0, length - 1, rng.randrange(length), 16 * rng.randrange(length // 16 + 1) - rng.randrange(4)]
        )
        start = min(max(start, 0), length - 1)
        return start, min(start + rng.choice([1, 2, 14, 16, rng.randint(1, 50)]), length)

    return [(x0, y0, x1, y1) for (x0, x1), (y0, y1) in ((span(width), span(height)) for _ in range(count))]


def check_regions(view, name, whole, count=40):
    rng = random.Random(1)
    for x0, y0, x1, y1 in regions(whole.shape[2], whole.shape[1], count):
        frames = rng.choices(range(len(whole)), k=2)
        found = view.read(name, frames, region=(x0, y0, x1, y1))[0]
        assert same_bits(found, whole[frames, y0:y1, x0:x1]), (frames, x0, y0, x1, y1)


def jpeg_view(tmp_path, files):
    whole = np.stack([videos.pillow(data) for data in files])
    return open_view(view_of(videos.mux_jpegs(tmp_path / "v.mkv", files), whole, MJPEG)), whole


class TestJpeg:
    @pytest.mark.parametrize("size", [(192, 160), (161, 147)])
    @pytest.mark.parametrize("kind", [*CUT, *WHOLE])
    def test_each_kind(self, tmp_path, monkeypatch, kind, size):
        view, whole = jpeg_view(tmp_path, [(CUT | WHOLE)[kind](texture(*size, seed)) for seed in range(2)])
        decoded, decode = [], checkpoints.decode_jpeg
        monkeypatch.setattr(checkpoints, "decode_jpeg", lambda data, *size: decoded.append(size) or decode(data, *size))
        assert same_bits(view.read("rgb")[0], whole)
        check_regions(view, "rgb", whole)
        assert {found == size for found in decoded} == {kind in WHOLE}

    @pytest.mark.parametrize("size", [(1, 1), (2, 90), (3, 70), (33, 17), (35, 34), (98, 1), (130, 3), (67, 65)])
    def test_mixed_kinds_at_awkward_sizes(self, tmp_path, size):
        view, whole = jpeg_view(tmp_path, [make(texture(*size)) for make in (CUT | WHOLE).values()])
        for x0, y0, x1, y1 in regions(*size, 20):
            assert same_bits(view.read("rgb", region=(x0, y0, x1, y1))[0], whole[:, y0:y1, x0:x1]), (x0, y0, x1, y1)

    def test_checkpoints_are_kept_and_made_again_when_damaged(self, tmp_path, monkeypatch):
        view, whole = jpeg_view(tmp_path, [jpeg(texture(96, 80, seed)) for seed in range(3)])
        walks, index = [], jpeg_region.index_jpeg
        monkeypatch.setattr(jpeg_region, "index_jpeg", lambda *call: walks.append(1) or index(*call))
        rng = random.Random(0)
        for attempt in range(25):
            again = open_view(view.path, cache_dir=tmp_path / "cache")
            assert same_bits(again.read("rgb", region=(40, 30, 60, 50))[0], whole[:, 30:50, 40:60])
            assert attempt > 1 or len(walks) == 3
            (file,) = again.cache.files("checkpoints")
            if attempt:
                file.write_bytes(videos.damaged(file.read_bytes(), rng))

    def test_real_photos(self, samples, tmp_path):
        for number, path in enumerate(
            [*sorted(samples.glob("photos/*.jp*g"))[:2], *samples.glob("kitchen_jpeg/*00.color*")]
        ):
            (tmp_path / str(number)).mkdir()
            view, whole = jpeg_view(tmp_path / str(number), [path.read_bytes()])
            check_regions(view, "rgb", whole, 10)


def fuzz_the_loops(rounds):
    """Run with numba's bounds checks on, so that any stray index raises."""
    rng, size, cuts = random.Random(0), (70, 41), 0
    files = [make(texture(*size)) for make in CUT.values()]
    for _ in range(rounds):
        clean = data = rng.choice(files)
        points = np.zeros(jpeg_region.checkpoint_shape(*size, jpeg_region.mcu_height(np.frombuffer(clean, "u1"))), "i2")
        assert jpeg_region.index_jpeg(np.frombuffer(clean, "u1"), *size, points)
        for _ in range(rng.randrange(3)):
            split = rng.choice([clean.rindex(b"\xff\xc4") + 60, len(data)])  # Half of the damage goes to the header.
            data = videos.damaged(data[:split] or b"\0", rng) + data[split:]
        for _ in range(rng.choice([0, 0, 1, 8])):
            points.flat[rng.randrange(points.size)] = rng.choice([0, -1, 32767, -32768, rng.randrange(32768)])
        array, fresh = np.frombuffer(data, "u1"), np.zeros_like(points)
        jpeg_region.mcu_height(array)
        jpeg_region.index_jpeg(array, *size, fresh)
        for given in (points, fresh):
            cuts += bool(len(jpeg_region.cut_jpeg(array, *size, given, *regions(*size, 1, rng.random())[0])[0]))
    assert rounds / 4 < cuts < 7 * rounds / 4


class TestCompiledCode:
    def test_damage_never_leads_out_of_bounds(self, tmp_path):
        settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
        script = "from tests.test_regions import fuzz_the_loops; fuzz_the_loops(4000)"
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | settings, cwd=Path(__file__).parents[1], check=True
        )

    def test_it_is_cached_and_needs_no_writable_package(self, tmp_path):
        (tmp_path / "package").mkdir()
        shutil.copy(Path(hwdata.__file__).parent / "video/jpeg_region.py", tmp_path / "package")
        blocked = tmp_path / "package/__pycache__"
        blocked.touch()  # Not even root can write under a regular file.
        script = (
            "import numpy, jpeg_region as j; j._long_entry(numpy.zeros(16, 'u1'), 0, 0, 0);"
            "print(len(j._long_entry.stats.cache_hits))"
        )

        def cache_hits(home):
            settings = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
            return int(
                subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings, cwd=blocked.parent)
            )

        assert [cache_hits(home) for home in (tmp_path / "home", tmp_path / "home", blocked / "home")] == [0, 1, 0]


def depth_frames(count, width, height):
    depth = np.random.default_rng(0).uniform(0.2, 5, (count, height, width)).astype(np.float32)
    depth[depth > 4] = np.nan
    return depth


@pytest.fixture
def slices_decoded(monkeypatch):
    """For each packet that was thinned, the share of its bytes that went to the decoder."""
    shares, keep = [], ffv1.keep_slices

    def spy(packet, *rest):
        kept = keep(packet, *rest)
        shares.append(len(kept) / len(packet))
        return kept

    monkeypatch.setattr(ffv1, "keep_slices", spy)
    return shares


class TestFfv1:
    @pytest.mark.parametrize("kind", ["depth", "gray", "gray16le", "bgr0", "bgra"])
    @pytest.mark.parametrize(
        ("size", "options"),
        [
            ((128, 96), {"level": "3", "slices": "16", "g": "1", "coder": "rice"}),
            ((131, 97), {"level": "3", "slices": "30", "g": "3", "coder": "range_tab", "context": "1"}),
            ((101, 75), {"level": "3", "slices": "144", "g": "12", "coder": "range_def", "slicecrc": "0"}),
            ((77, 139), {"level": "3", "slices": "6", "g": "4"}),
            ((65, 49), {"level": "1", "g": "3"}),
        ],
    )
    def test_grids_coders_versions_and_gops(self, tmp_path, slices_decoded, kind, size, options):
        whole = stored = np.stack([texture(*size, seed) for seed in range(7)])
        name, profile = "rgb", FFV1
        if kind == "depth":
            name, profile, kind, whole = "depth", DEPTH, "gray16le", depth_frames(7, *size)
            stored = videos.split_bits(whole)
        elif "gray" in kind:
            stored = whole[..., 0] if kind == "gray" else whole[..., 0].astype(np.uint16) * 200
            name, profile, whole = "segment", UINT16, stored.astype(np.uint16)
        view = open_view(view_of(encode(tmp_path / "v.mkv", stored, "ffv1", kind, options), whole, profile))
        check_regions(view, name, whole, 20)
        assert same_bits(view.read(name)[0], whole)
        assert np.mean(slices_decoded) < 0.7 if options["level"] == "3" else not slices_decoded

    @pytest.mark.parametrize("pixel_format", ["gray", "gray16le", "bgr0"])
    def test_the_layout_is_what_the_encoder_was_asked_for(self, pixel_format):
        for slices, coder, crc in itertools.product((4, 9, 30, 144), ("rice", "range_def", "range_tab"), (0, 1)):
            context = videos.av.CodecContext.create("ffv1", "w")
            context.width, context.height, context.pix_fmt, context.time_base = 128, 128, pixel_format, 1
            context.options = {"level": "3", "slices": str(slices), "coder": coder, "slicecrc": str(crc)}
            context.open()
            layout = ffv1.parse_layout(context.extradata)
            assert (layout.columns * layout.rows, layout.has_crc) == (slices, crc)

    @videos.needs_ffmpeg
    def test_another_ffmpegs_slices_and_initial_states(self, tmp_path, slices_decoded):
        whole = np.stack([texture(203, 151, seed) for seed in range(4)])
        source, file = encode(tmp_path / "source.mkv", whole, "ffv1", "bgr0"), tmp_path / "v.mkv"
        for number in (1, 2):
            settings = f"-y -c:v ffv1 -level 3 -coder 1 -slices 24 -g 3 -pass {number}".split()
            videos.ffmpeg("-i", source, *settings, "-passlogfile", tmp_path / "log", file)
        check_regions(open_view(view_of(file, whole, FFV1)), "rgb", whole, 20)
        assert np.mean(slices_decoded) < 0.5

    def test_our_own_files(self, tmp_path, slices_decoded):
        depth, rgb = depth_frames(2, 333, 251), np.stack([texture(333, 251, seed) for seed in range(2)])
        with ReleaseWriter(tmp_path, "d", rgb_candidates=[FFV1]) as release, release.view("s", "c") as writer:
            writer.write("depth", depth)
            writer.write("rgb", rgb)
        for name, whole in [("depth", depth), ("rgb", rgb)]:
            check_regions(open_view(release.path / "data/s/c"), name, whole, 15)
        assert np.mean(slices_decoded) < 0.2


@pytest.mark.parametrize(
    "settings", [("libx264", "yuv420p"), ("libx264rgb", "rgb24"), ("ffv1", "yuv420p", {"level": "3"})]
)
def test_other_streams_are_cut_from_the_whole_frame(tmp_path, settings):
    file = encode(tmp_path / "v.mkv", videos.stamped(4), *settings)
    whole = videos.sequential(file)
    check_regions(open_view(view_of(file, whole)), "rgb", whole, 15)
