"""Decoding a component's videos, and the rules about their pixels (§3.2.2, §5.5)."""

from collections.abc import Callable, Iterator
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.metainfo import Component
from hwdata.contract.registry import IGNORE, INTENSITY, LABELS, UNASSIGNED
from hwdata.reading.arrays import is_depth
from hwdata.reading.video import Request, Video
from hwdata.validation.inspection import Inspection
from hwdata.video.pixels import new_frame

_SHORTEST_RUN, _LONGEST_RUN = 8, 512


class Fault(NamedTuple):
    rule: str
    message: str
    frame: int
    found: str | None = None


# Takes a frame's index, its pixels and, for depth, the validity video's. It may be called from several threads.
PixelRule = Callable[[int, np.ndarray, np.ndarray | None], Fault | None]


def pixel_rule(inspection: Inspection, component: Component) -> PixelRule:
    if component.role == "depth":
        return _depth
    valid, codes = inspection.validity(component), inspection.codes.get(component.key, [])

    def mask(frame: int, pixels: np.ndarray, _: np.ndarray | None) -> Fault | None:
        if valid is not None and not valid[frame]:
            return None
        if component.schema_id == INTENSITY and pixels.max() > 255:
            return Fault("intensity", "an intensity must be from 0 to 255", frame, str(pixels.max()))
        if component.schema_id == LABELS and frame < len(codes):
            flat = pixels.ravel()
            # Masks are long runs, and the ends of the runs hold every code.
            used = np.flatnonzero(np.bincount(flat[:-1][flat[:-1] != flat[1:]])).tolist()
            if unexplained := {*used, int(flat[-1])} - codes[frame] - {UNASSIGNED, IGNORE}:
                return Fault(
                    "mask-code", "each code in the mask needs a label", frame, f"{min(unexplained)} without one"
                )
        return None

    return mask


def _depth(frame: int, depth: np.ndarray, valid: np.ndarray | None) -> Fault | None:
    missing = np.isnan(depth)
    if not (allowed := missing | is_depth(depth)).all():
        wrong, message = ~allowed, "depth must be positive and finite, or else NaN"
    elif valid is not None and (missing == valid).any():
        wrong, message = missing == valid, "depth must be NaN exactly where the validity video is 0"
    else:
        return None
    y, x = np.argwhere(wrong)[0]
    return Fault("depth-pixels", message, frame, f"{depth[y, x]} at x={x}, y={y}")


def runs(video: Video, jobs: int) -> list[range]:
    """All frames, in stretches that can be decoded side by side without decoding anything twice."""
    count, bounds = video.file.num_frames, [0]
    length = min(max(count // (4 * jobs), _SHORTEST_RUN), _LONGEST_RUN)
    for start in (np.flatnonzero(np.diff(video.table.starts)) + 1).tolist():
        if start - bounds[-1] >= length:
            bounds.append(start)
    return [range(*pair) for pair in pairwise([*bounds, count])]


def decode_run(video: Video | None, validity: Video | None, frames: range, rule: PixelRule) -> tuple[int, list[Fault]]:
    """Give the number of pictures decoded, and the faults in them."""
    decoded, faults = 0, list[Fault]()
    streams = [_decoded(each, frames, faults) if each else repeat(None, len(frames)) for each in (video, validity)]
    for frame, pixels, valid in zip(frames, *streams, strict=True):
        decoded += (pixels is not None) + (valid is not None)
        if pixels is not None and (fault := rule(frame, pixels, valid)):
            faults.append(fault)
    return decoded, faults


def _decoded(video: Video, frames: range, faults: list[Fault]) -> Iterator[np.ndarray | None]:
    """Each frame, in one reused array. After a failure, None until the next frame that decoding can start from."""
    out, frame = new_frame(video.file.profile, video.file.width, video.file.height), frames.start
    while frame < frames.stop:
        try:
            for _, pixels in video.read([Request(index, None, out) for index in range(frame, frames.stop)]):
                yield pixels
                frame += 1
        except WarehouseError as error:
            faults.append(Fault("video", f"{video.file.ref} must decode", frame, f"that {error.problem.rstrip('.')}"))
            start = video.table.starts[frame]
            while frame < frames.stop and video.table.starts[frame] == start:
                yield None
                frame += 1
