"""The pictures that corpora are made of: the footage that the benchmark is pointed to, else the demo scene."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

Size = tuple[int, int]

_MOST_FRAMES = 72
_JPEG_QUALITY = 90


@dataclass
class Reel:
    """Consecutive frames: RGB, the source's own JPEG files if it has them, and depth in millimetres if it has that."""

    rgb: list[np.ndarray]
    jpegs: list[bytes]
    depth: list[np.ndarray]
    lossless: bool = False

    @property
    def size(self) -> Size:
        return self.rgb[0].shape[1::-1]

    def at(self, step: int) -> int:
        """The frame at this step of playing forwards and backwards for ever."""
        turn = max(len(self.rgb) - 1, 1)
        return min(turn - abs(step % (2 * turn) - turn), len(self.rgb) - 1)


def _load(path: Path) -> Reel:
    if path.is_file():
        with av.open(str(path)) as container:
            frames = islice(container.decode(video=0), _MOST_FRAMES)
            return Reel([frame.to_ndarray(format="rgb24") for frame in frames], [], [])
    images = sorted(file for file in path.iterdir() if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    colour = [file for file in images if "depth" not in file.name][:_MOST_FRAMES]
    depth = [cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in images if "depth" in file.name][:_MOST_FRAMES]
    is_png = colour[0].suffix.lower() == ".png"
    rgb = [cv2.imread(str(file), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION) for file in colour]
    jpegs = [] if is_png else [file.read_bytes() for file in colour]
    return Reel(rgb, jpegs, [np.where(frame == 65535, 0, frame) for frame in depth], is_png)


def _demo(size: Size) -> Reel:
    from hwdata.demo import render_frames

    frames = list(render_frames(size[::-1], 24))
    depth = [np.rint(np.nan_to_num(frame.depth) * 1000).astype(np.uint16) for frame in frames]
    return Reel([frame.rgb for frame in frames], [], depth, lossless=True)


def _fit(frame: np.ndarray, size: Size, interpolation: int) -> np.ndarray:
    """The middle of the frame, enlarged only if it is too small, so that its detail stays real."""
    scale = max(size[0] / frame.shape[1], size[1] / frame.shape[0])
    if scale > 1:
        frame = cv2.resize(frame, None, fx=scale * 1.001, fy=scale * 1.001, interpolation=interpolation)
    top, left = (frame.shape[0] - size[1]) // 2, (frame.shape[1] - size[0]) // 2
    return np.ascontiguousarray(frame[top : top + size[1], left : left + size[0]])


def choose_reel(paths: Sequence[Path], size: Size, *, lossless: bool, depth: bool) -> Reel:
    """Frames of this size, from the smallest footage that is large enough, and of the wanted kind if there is one."""
    reels = [reel for reel in map(_load, paths) if reel.depth or not depth] or [_demo(size)]
    large = [reel for reel in reels if reel.size[0] >= size[0] and reel.size[1] >= size[1]]
    reel = min(large, key=lambda r: (r.size, r.lossless != lossless)) if large else max(reels, key=lambda r: r.size)
    rgb = [_fit(frame, size, cv2.INTER_CUBIC) for frame in reel.rgb]
    quality = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
    jpegs = reel.jpegs if reel.size == size else []
    jpegs = jpegs or [cv2.imencode(".jpg", frame[..., ::-1], quality)[1].tobytes() for frame in rgb]
    return Reel(rgb, jpegs, [_fit(frame, size, cv2.INTER_NEAREST) for frame in reel.depth], reel.lossless)
