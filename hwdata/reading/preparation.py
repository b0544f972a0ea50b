"""Filling the cache ahead of training: indexes, and tiled copies of slow videos."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hwdata.contract.errors import WarehouseError, located
from hwdata.contract.registry import MJPEG_COPY
from hwdata.reading.cache import Cache
from hwdata.reading.tiles import compress_tiles
from hwdata.reading.video import Video
from hwdata.reading.view import View

VIDEO_ROLES = {"rgb": "rgb", "depth": "depth", "masks": "segment"}

_SIZE_SAMPLES = 12


class Plan(NamedTuple):
    cached: list[Video]
    pending: list[Video]
    failures: list[WarehouseError]


def count_cores() -> int:
    """Those that this process may use, which under a job scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _video_of(folder: str, modality: str, cache: Cache) -> Video | None:
    view = View(folder, cache)
    found = view.find(VIDEO_ROLES[modality])
    with located(folder):
        return view.video(found.key) if found and found.schema.form == "video" else None


def _unopened(video: Video) -> Video:
    """The same video without its packet table; those of a large release would not all fit in memory."""
    return Video(video.view, video.file, video.cache)


def index_videos(folder: str, cache: Cache) -> list[WarehouseError]:
    """Build the packet tables and JPEG checkpoints of one view. Returns what went wrong."""
    failures = []
    for modality in VIDEO_ROLES:
        try:
            if video := _video_of(folder, modality, cache):
                video.build_checkpoints()
        except WarehouseError as error:
            failures.append(error)
    return failures


def plan_tiles(
    folders: Sequence[str], modalities: Collection[str], cache: Cache, advance: Callable[[int], None]
) -> Plan:
    """Sort out the videos that a tiled copy makes faster: all but JPEG."""
    plan = Plan([], [], [])
    for folder in folders:
        for modality in modalities:
            try:
                video = _video_of(folder, modality, cache)
                if video and video.file.profile != MJPEG_COPY and not video.is_jpeg:
                    (plan.cached if video.has_tiles() else plan.pending).append(_unopened(video))
            except WarehouseError as error:
                plan.failures.append(error)
        advance(1)
    return plan


def estimate_tile_bytes(videos: Sequence[Video]) -> int:
    """The size of the videos' tiled copies, from compressing a few frames of each storage profile."""
    total = 0.0
    for profile in {video.file.profile for video in videos}:
        alike = [video for video in videos if video.file.profile == profile]
        tried = alike[:: -(-len(alike) // _SIZE_SAMPLES)]
        frames = [frame for video in tried for frame in video.frames([video.file.num_frames // 2])]
        packed = sum(len(tile) + 16 for frame in frames for tile in compress_tiles(frame))
        pixels = sum(video.file.num_frames * video.file.width * video.file.height for video in alike)
        total += pixels * packed / sum(frame.shape[0] * frame.shape[1] for frame in frames)
    return round(total)


def build_tiles(videos: Sequence[Video], jobs: int, advance: Callable[[int], None]) -> list[WarehouseError]:
    """Make each video's tiled copy. Threads do, since the codecs and LZ4 release the GIL. Returns what went wrong."""
    stopped = False

    def counted(video: Video) -> Iterator:
        for frame in video.frames():
            if stopped:
                raise InterruptedError
            yield frame
            advance(1)

    def build(video: Video) -> WarehouseError | None:
        try:
            fresh = _unopened(video)
            fresh.build_tiles(frames=counted(fresh))
        except WarehouseError as error:
            return error
        return None

    with ThreadPoolExecutor(jobs) as pool:
        try:
            return [failure for failure in pool.map(build, videos) if failure]
        finally:
            stopped = True
