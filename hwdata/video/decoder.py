"""Decoding chosen frames of FFV1, H.264, HEVC and any other FFmpeg codec from a packet table."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from hwdata.contract.errors import WarehouseError
from hwdata.video import ffv1
from hwdata.video.libraries import library
from hwdata.video.packets import PacketTable, Stream

_MAX_DECODERS = 8
_MAX_DECODER_PIXELS = 2**23  # Across the decoders kept, each of which holds several pictures.
_PADDING = 512  # Decoders count their borders and scratch rows against the limit on a picture's pixels.


class Decoder:
    """One single-threaded codec context, and how far into a video it has come."""

    def __init__(self, stream: Stream) -> None:
        self._av = library("av")
        self.stream = stream
        self.reformatter = self._av.video.reformatter.VideoReformatter()
        self._context: Any = None
        self._layout = ffv1.parse_layout(stream.extradata) if stream.sliceable else None
        self._slices: Sequence[int] | None = None
        self._start = self._next = -1  # The packet at which this pass began, and the one to feed next.
        self._passed = -1  # No frame up to this one will come any more.
        self._ready: dict[int, Any] = {}

    def frames(
        self, table: PacketTable, descriptor: int, wanted: Sequence[int], slices: Sequence[int] | None = None
    ) -> Iterator[Any]:
        """The frames `wanted`, which must ascend. With `slices`, only those slices of an FFV1 picture are right."""
        wanted_set = set(wanted)
        for index in wanted:
            start = index if table.intra else int(table.starts[index])
            in_reach = 0 <= self._start <= start <= self._next and self._passed < index
            if table.intra or slices != self._slices or not (in_reach or index in self._ready):
                self._restart(start, slices)
            try:
                while (frame := self._advance(table, descriptor, index, wanted_set, wanted[-1])) is None:
                    # Not every packet flagged as a key frame is one that decoding can start from.
                    if self._start == 0:
                        raise WarehouseError("the decoder gives no picture for it; restore the video.", frame=index)
                    self._restart(int(table.starts[max(table.packets["frame"].item(self._start) - 1, 0)]), slices, True)
            except self._av.FFmpegError as error:
                raise WarehouseError(f"it cannot be decoded ({error}); restore the video.", frame=index) from error
            stream = self.stream
            if (frame.width, frame.height, frame.format.name) != (stream.width, stream.height, stream.pixel_format):
                raise WarehouseError(
                    f"the picture is {frame.width}x{frame.height} {frame.format.name} in a {stream.width}x"
                    f"{stream.height} {stream.pixel_format} stream; a change of size or format needs a new view.",
                    frame=index,
                )
            yield frame

    def _new_context(self) -> Any:
        stream = self.stream
        context = self._av.CodecContext.create(stream.decoder, "r")
        context.width, context.height, context.thread_count = stream.width, stream.height, 1
        context.color_range, context.colorspace = stream.color_range, stream.colorspace
        context.extradata = stream.extradata or None
        context.options = {"max_pixels": str((stream.width + _PADDING) * (stream.height + _PADDING))}
        return context

    def _restart(self, start: int, slices: Sequence[int] | None, earlier: bool = False) -> None:
        # A flushed context remembers parameter sets from elsewhere in the stream, and a new one costs no more.
        if self._context is None or self.stream.codec != "ffv1":
            self._context = self._new_context()
        self._start = self._next = min(start, self._start - 1) if earlier else start
        self._slices, self._passed, self._ready = slices, -1, {}

    def _advance(self, table: PacketTable, descriptor: int, index: int, wanted: set[int], last: int) -> Any:
        """Feed packets until frame `index` comes out; None if it is passed over."""
        while index not in self._ready:
            if self._passed >= index or self._next > len(table):
                return None
            packet = None
            if self._next < len(table) and not (table.intra and self._next > index):
                data = table.read(descriptor, self._next)
                if self._slices and self._layout:
                    data = ffv1.keep_slices(data, self._layout, self._slices)
                packet = self._av.Packet(data)
                _, _, _, packet.pts, packet.is_keyframe = table.packets.item(self._next)
                if self.stream.codec == "h264":
                    # In HEVC, a higher temporal layer may still refer to a "non-reference" picture.
                    self._context.skip_frame = "DEFAULT" if packet.pts in wanted or packet.pts > last else "NONREF"
            self._next = self._next + 1 if packet else len(table) + 1
            for frame in self._context.decode(packet):
                if frame.pts is None:
                    continue
                if frame.is_corrupt and frame.pts >= table.packets["frame"].item(self._start):
                    raise WarehouseError(f"frame {frame.pts} is damaged; restore the video.", frame=index)
                self._passed = max(self._passed, frame.pts)
                if frame.pts >= index and not frame.is_corrupt:
                    self._ready[frame.pts] = frame
        self._ready = {shown: frame for shown, frame in self._ready.items() if shown >= index}
        return self._ready.pop(index)


class _Pool(threading.local):
    """The idle decoders of this thread, least recently used first."""

    def __init__(self) -> None:
        self.idle: OrderedDict[object, Decoder] = OrderedDict()


_pool = _Pool()


def forget_decoders() -> None:
    """Make this thread's next read start with a new decoder."""
    _pool.idle.clear()


os.register_at_fork(after_in_child=forget_decoders)


def decode_frames(
    table: PacketTable, descriptor: int, wanted: Sequence[int], slices: Sequence[int] | None = None
) -> Iterator[tuple[Any, Any]]:
    """Each of the ascending frames `wanted`, with a reformatter for it.

    All intra-only files with equal parameters share a decoder. A file with a GOP gets its own, which stays where it
    stopped, so that reading on costs one decode a frame. A decoder that failed or was abandoned is not used again.
    """
    key = table.stream if table.intra else table.checksum
    idle = _pool.idle
    decoder = idle.pop(key, None) or Decoder(table.stream)
    for frame in decoder.frames(table, descriptor, wanted, slices):
        yield frame, decoder.reformatter
    idle[key] = decoder
    while len(idle) > _MAX_DECODERS or (
        len(idle) > 3 and sum(kept.stream.width * kept.stream.height for kept in idle.values()) > _MAX_DECODER_PIXELS
    ):
        idle.popitem(last=False)
