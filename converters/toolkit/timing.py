"""Joining a source's records to frames by time (§4.1)."""

from typing import Any

import numpy as np

from .geometry import take_rows


class Nearest:
    """For each frame, the record that is nearest in time, if it lies within the tolerance. Times are integer ns.

    Attributes:
        rows: `[T]`, each frame's place in `record_times`, which may be in any order; -1 where there is none.
    """

    def __init__(self, frame_times: Any, record_times: Any, tolerance_ns: int) -> None:
        self._frames, self._records = np.asarray(frame_times, np.int64), np.asarray(record_times, np.int64)
        self._tolerance_ns, self.rows = tolerance_ns, np.full(len(self._frames), -1)
        if len(self._records):
            ordered, first = np.unique(self._records, return_index=True)
            beside = (np.searchsorted(ordered, self._frames) + np.array([[-1], [0]])).clip(0, len(ordered) - 1)
            gaps = np.abs(ordered[beside] - self._frames)
            nearer = np.where(gaps[0] <= gaps[1], *beside)
            self.rows = np.where(gaps.min(0) <= tolerance_ns, first[nearer], -1)

    @property
    def found(self) -> np.ndarray:
        return self.rows >= 0

    def take(self, values: Any) -> np.ndarray:
        """`[T,...]` from one value for each record, with NaN for the frames that have none."""
        return take_rows(values, self.rows)

    def entry(self, key: str, frame: int, clock_domain: str) -> dict[str, Any]:
        """The frame's `annotation_matches` for the component `key`; empty if it has no record."""
        if self.rows[frame] < 0:
            return {}
        time = int(self._records[self.rows[frame]])
        delta = time - int(self._frames[frame])
        method = {"match_method": "nearest", "tolerance_ns": self._tolerance_ns} if delta else {"match_method": "exact"}
        source = {"source_frame_id": None, "source_timestamp_ns": time, "clock_domain": clock_domain}
        return {key: {**source, "delta_ns": delta, **method}}
