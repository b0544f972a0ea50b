"""Filling the cache ahead of training: indexes, and tiled copies of slow videos."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from hwdata.contract.errors import WarehouseError
from hwdata.contract.registry import MJPEG_COPY
from hwdata.reading.cache import Cache
from hwdata.reading.tiles import compress_tiles
from hwdata.reading.video import Video
from hwdata.reading.view import View

VIDEO_ROLES = {"rgb": "rgb", "depth": "depth", "masks": "segment"}

_SIZE_SAMPLES = 12


def videos_of(view: View, modalities: Collection[str] = VIDEO_ROLES) -> list[Video]:
    components = (view.find(VIDEO_ROLES[modality]) for modality in modalities)
    return [view.video(found.key) for found in components if found and found.schema.form == "video"]


def index_videos(folder: str, cache: Cache) -> list[WarehouseError]:
    """Build the packet tables and JPEG checkpoints of one view. Returns what went wrong."""
    failures = []
    for modality in VIDEO_ROLES:
        try:
            for video in videos_of(View(folder, cache), [modality]):
                video.build_checkpoints()
        except WarehouseError as error:
            failures.append(error)
    return failures


def slow_videos(folders: Sequence[str], modalities: Collection[str], cache: Cache) -> list[Video]:
    """The videos that a tiled copy makes faster: all but JPEG."""
    videos = (video for folder in folders for video in videos_of(View(folder, cache), modalities))
    return [video for video in videos if video.file.profile != MJPEG_COPY]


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
            fresh = Video(video.view, video.file, video.cache)  # So that its packet table goes when it is done.
            fresh.build_tiles(frames=counted(fresh))
        except WarehouseError as error:
            return error
        return None

    with ThreadPoolExecutor(jobs) as pool:
        try:
            return [failure for failure in pool.map(build, videos) if failure]
        finally:
            stopped = True
