"""The images and clocks of a VRS file."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from hwdata.contract.errors import UnsupportedError, WarehouseError

_CUT_SHORT = re.compile(rb"beyond the end of the file|Rebuilding index|Corrupt (file or )?index|bytes missing")
_STDERR = threading.Lock()


@contextmanager
def _native_log() -> Iterator[IO[bytes]]:
    """Collects what the library prints. That is the only sign that it gives of a file cut short."""
    with _STDERR, tempfile.TemporaryFile() as log:
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


class Recording:
    def __init__(self, path: Path) -> None:
        import pyvrs

        self._path, self._data = path, pyvrs.RecordType.DATA
        with _native_log() as log:
            try:
                self._reader = pyvrs.SyncVRSReader(str(path))
            except RuntimeError as error:
                raise WarehouseError(f"{path} cannot be read ({error}); download it again.") from error
            log.seek(0)
            if _CUT_SHORT.search(log.read()):
                self._reader.close()
                raise WarehouseError(f"{path} is cut short; download it again.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def _records(self, stream: str, kind: str = "data") -> Any:
        if stream not in self._reader.stream_ids or not self._reader.get_stream_info(stream)[f"{kind}_records_count"]:
            streams = ", ".join(sorted(self._reader.stream_ids))
            raise WarehouseError(
                f"{self._path} has no {kind} in {stream}, of its streams {streams}; download it again."
            )
        return self._reader.filtered_by_fields(stream_ids={stream}, record_types={kind})

    def record_times(self, stream: str) -> np.ndarray:
        """In ns. On a Quest they are timecode."""
        return np.round(np.array(self._records(stream).get_timestamp_list()) * 1e9).astype(np.int64)

    def capture_times(self, stream: str) -> np.ndarray:
        """In ns, on an Aria's own clock."""
        records, kind = self._records(stream), int(stream.partition("-")[0])
        self._reader.skip_trailing_blocks(kind, self._data, 1)
        times = np.array([record.metadata_blocks[0]["capture_timestamp_ns"] for record in records])
        self._reader.skip_trailing_blocks(kind, self._data, 0)
        return times

    def timecodes(self) -> list[tuple[int, int]]:
        """Pairs of an Aria's own time and the timecode at that moment."""
        for stream in sorted(name for name in self._reader.stream_ids if name.startswith("285-")):
            if self._records(stream, "configuration")[0].metadata_blocks[0].get("mode") == "TIMECODE":
                blocks = (record.metadata_blocks[0] for record in self._records(stream))
                return [(block["monotonic_timestamp_ns"], block["real_timestamp_ns"]) for block in blocks]
        return []

    def images(self, stream: str) -> Iterator[bytes | np.ndarray]:
        """A JPEG or PNG as it is stored, or 8-bit pixels."""
        for frame, record in enumerate(self._records(stream)):
            kinds = [str(spec) for spec in record.image_specs]
            kind = set(kinds[0].split("/")) if len(kinds) == 1 else set()
            if kind & {"jpg", "png"}:
                yield record.image_blocks[0].tobytes()
            elif "raw" in kind and kind & {"pixel=grey8", "pixel=rgb8"}:
                yield record.image_blocks[0]
            else:
                raise UnsupportedError(
                    f"{self._path}, stream {stream}, holds {', '.join(kinds) or 'no image'}. Only JPEG, PNG and 8-bit "
                    "pixels can be stored without loss; HOT3D-Clips has these cameras as JPEG.",
                    frame=frame,
                )

    def size(self, stream: str) -> tuple[int, int]:
        settings = self._records(stream, "configuration")[0].metadata_blocks[0]
        return settings["image_width"], settings["image_height"]
