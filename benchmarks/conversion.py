"""Time `hwdata convert` and `hwdata validate` against their codecs alone.

    python benchmarks/conversion.py [--footage FOLDER_OR_VIDEO ...]

Times are of the Python functions behind the commands, after their imports, and are medians of alternating rounds.
"""

import argparse
import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import simplejpeg
import torch
from footage import choose_reel
from timing import isolated, machine

import hwdata
from hwdata.contract.registry import BOOL_FFV1, DEPTH_BITS, FFV1_RGB
from hwdata.converters import convert
from hwdata.video.encoder import Encoder
from hwdata.writing.rasters import LOSSLESS_RGB

SIZE, ROUNDS = (640, 480), 3


def write_raw(folder: Path, footage: list[Path], suffix: str, sequences: int, length: int, depth: bool) -> None:
    reel = choose_reel(footage, SIZE, lossless=suffix == "png", depth=depth)
    for sequence in range(sequences):
        (folder / f"s{sequence}").mkdir(parents=True)
        for step in range(length):
            frame, stem = reel.at(sequence + step), f"{folder}/s{sequence}/{step}"
            if suffix == "png":
                cv2.imwrite(f"{stem}.color.png", reel.rgb[frame][..., ::-1])
            else:
                Path(f"{stem}.color.jpg").write_bytes(reel.jpegs[frame])
            if depth:
                cv2.imwrite(f"{stem}.depth.png", reel.depth[frame])


def decode(path: Path) -> None:
    """All frames of a video, and nothing else."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        for packet in container.demux(stream):
            if stream.codec.name != "mjpeg":
                packet.decode()
            elif packet.size:
                simplejpeg.decode_jpeg(packet)


def codecs_alone(raw: Path, scratch: Path) -> None:
    """The codec work that the contract calls for: decode each PNG, encode every candidate, decode what is kept."""
    scratch.mkdir(exist_ok=True)
    for sequence in sorted(raw.iterdir()):
        for pattern, formats in (
            ("*.color.png", LOSSLESS_RGB),
            ("*.depth.png", {DEPTH_BITS: "gray16le", BOOL_FFV1: "gray"}),
        ):
            files = sorted(sequence.glob(pattern))
            encoders = [
                Encoder(scratch / f"{n}.mkv", *choice, *SIZE) for n, choice in enumerate(formats.items()) if files
            ]
            for file in files:
                pixels = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
                values = [pixels] * 2 if pixels.ndim == 3 else [pixels.astype(np.float32) / 1000, pixels > 0]
                for encoder, frame in zip(encoders, values, strict=True):
                    encoder.write(frame)
            for encoder in encoders:
                encoder.finish()
                if encoder.profile in (FFV1_RGB, DEPTH_BITS, BOOL_FFV1):
                    decode(encoder.path)


def decode_jpegs(raw: Path) -> None:
    for file in raw.glob("*/*.jpg"):
        simplejpeg.decode_jpeg(file.read_bytes())


def seconds(function: Callable[[], object]) -> float:
    cv2.setNumThreads(0)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        began = time.perf_counter()
        function()
        return time.perf_counter() - began


def measure(name: str, raw: Path, options: dict[str, str], frames: int) -> None:
    warehouses = {jobs: raw.with_name(f"warehouse-{jobs}") for jobs in (1, 2)}
    baseline = (
        partial(codecs_alone, raw, raw.with_name("scratch")) if "depth" in options else partial(decode_jpegs, raw)
    )
    tasks: dict[str, Callable[[], object]] = {
        "codecs alone" if "depth" in options else "decoding the JPEGs": baseline,
        **{f"convert --jobs {n}": partial(convert, "frames", raw, warehouses[n], jobs=n, **options) for n in (1, 2)},
        "decoding the videos": lambda: [decode(path) for path in warehouses[1].rglob("*.mkv")],
        **{f"validate --jobs {n}": partial(hwdata.validate, warehouses[1], jobs=n) for n in (1, 2)},
    }
    times: dict[str, list[float]] = {task: [] for task in tasks}
    for _ in range(ROUNDS):
        for warehouse in warehouses.values():
            shutil.rmtree(warehouse, ignore_errors=True)
        for task, function in tasks.items():
            times[task].append(isolated(seconds, function))
    print(name)
    for task, values in times.items():
        print(f"  {task:22}{frames / statistics.median(values):9,.1f} frames/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, nargs="*", default=[], help="default: the demo scene")
    footage = parser.parse_args().footage
    torch.set_num_threads(1)
    print(machine())
    for suffix, sequences, length, depth in (
        ("jpg", 16, 500, False),
        ("jpg", 64, 72, False),
        ("jpg", 2, 72, True),
        ("png", 2, 36, True),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            raw = Path(scratch, "raw")
            isolated(write_raw, raw, footage, suffix, sequences, length, depth)
            options = {"rgb": f"*.color.{suffix}"} | ({"depth": "*.depth.png", "depth_scale": "0.001"} if depth else {})
            name = f"{suffix.upper()}{' with depth' * depth}, {sequences} sequences of {length} frames"
            measure(name, raw, options, sequences * length)


if __name__ == "__main__":
    main()
