"""Video files: each becomes a sequence."""

import posixpath
from collections import Counter
from collections.abc import Iterator

from hwdata.contract.errors import WarehouseError
from hwdata.video.source import SourceVideo
from hwdata.writing.release import ReleaseWriter

from .toolkit import Unit, provenance, say
from .toolkit.footage import Footage

_SUFFIXES = ".3gp .asf .avi .dv .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv .y4m"


class Video(Footage):
    """A video file, or a folder of them. Each becomes a sequence, with its stream copied wherever that is exact."""

    notes = """
Each video file is one sequence. Frame i is the i-th frame that a sequential decode shows, as stored: a rotation tag is
recorded in `storage` and not applied. `timestamp_ns` is the container's presentation time, and `source_fps` its average
rate unless `--fps` was given.

Left out: audio, subtitles, metadata and any other video stream, for which the contract has no component.
"""

    def units(self) -> Iterator[Unit]:
        names = self.raw.glob("**/*")
        if names != [self.given.name]:
            names = [name for name in names if posixpath.splitext(name)[1].lower() in _SUFFIXES.split()]
        if not names:
            raise WarehouseError(f"{self.given} holds no file that ends in {_SUFFIXES}; name any other one as RAW.")
        stems = [posixpath.splitext(name)[0] for name in names]
        counts = Counter(stems)
        titles = [stem if counts[stem] == 1 else name for stem, name in zip(stems, names, strict=True)]
        for name, sequence_id in zip(names, self.sequence_ids(titles), strict=True):
            yield Unit(sequence_id, [self.camera], [name], name)

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        with self.raw.path(unit.data) as path:
            fps, source = self.fps or SourceVideo(path).fps, self.raw.locator(unit.data)
            with release.view(
                unit.sequence_id, self.camera, source_fps=fps, source=source, **self.view_options()
            ) as view:
                video, reason = view.copy_video(path)
                for frame, time in enumerate(video.times_ns):
                    view.append(timestamp_ns=time, source_frame_id=frame)
                method = f"stream {video.stream_index} of the file, {'encoded losslessly' if reason else 'copied'}"
                view.declare("rgb", provenance=provenance("format_conversion", method))
        if video.num_streams > 1:
            say(f"of its {video.num_streams} video streams, took FFmpeg's best: stream {video.stream_index}.")
        if video.rotation:
            say(f"players apply a rotation of {video.rotation} degrees; the frames are kept as stored, unrotated.")
        if reason:
            say(f"re-encoded losslessly, because {reason}.")
