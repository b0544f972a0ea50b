"""All the views under some roots, with their per-frame columns in memory-mapped tables.

Workers share the tables' pages, and hold no Python object for a frame.
"""

import os
from collections import Counter, OrderedDict, defaultdict
from itertools import compress
from typing import Any

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.names import natural_key
from hwdata.reading.cache import Cache
from hwdata.reading.columns import FRAMES, VIEWS, ViewEntry
from hwdata.reading.discovery import Roots, find_views
from hwdata.reading.table import Group, Spec, Table, corner, widen
from hwdata.reading.video import Video, VideoFile

_VIDEO_BYTES = 48 * 2**20  # Packet tables that one process keeps.
_BYTES_A_FRAME, _BYTES_A_VIDEO = 33, 4096


class Survey:
    """Only the metainfo of every view, in order of dataset, release, sequence and camera."""

    def __init__(self, root: Roots, cache: Cache) -> None:
        self.cache = cache
        releases = defaultdict(list)  # By the folder above the sequences, whatever it is called.
        for folder in find_views(root, ordered=False):
            releases[os.path.dirname(os.path.dirname(folder))].append(folder)
        self.parts = [sorted(folders) for folders in releases.values()]
        tables = [Table(cache, folders, VIEWS) for folders in self.parts]
        self.states = [table.state for table in tables]
        found = [
            (entry, folders[position], part, position)
            for part, folders in enumerate(self.parts)
            for position, entry in enumerate(tables[part].notes)
        ]
        keys = {name: natural_key(name) for name in {name for entry, *_ in found for name in entry.ids}}
        found.sort(key=lambda item: [keys[name] for name in item[0].ids])
        self.views: list[ViewEntry] = [item[0] for item in found]
        self.folders: list[str] = [item[1] for item in found]
        self.places = np.array([item[2:] for item in found])

    def check_unique(self) -> None:
        """Refuse what would show the same sample twice."""
        releases = defaultdict(set)
        for view in self.views:
            releases[view.dataset_id].add(view.release_id)
        for dataset, names in releases.items():
            if len(names) > 1:
                raise WarehouseError(
                    f"the dataset {dataset} has several releases here ({', '.join(sorted(names))}), which would "
                    "duplicate its samples. Pass the folder of one release, or a list of such folders."
                )
        for ids, count in Counter(view.ids for view in self.views).items():
            if count > 1:
                folders = [folder for view, folder in zip(self.views, self.folders, strict=True) if view.ids == ids]
                raise WarehouseError(
                    f"{' and '.join(folders[:2])} both call themselves {'/'.join(ids)}, which would duplicate samples. "
                    "Pass only one, or correct the ids in their metainfo.json."
                )


class Catalog:
    """The frames of the `chosen` views of a survey, numbered through in order: a frame's number is its *row*.

    Attributes:
        views, folders: For each view.
        starts: The first row of each view, and then the number of rows.
    """

    def __init__(self, survey: Survey, chosen: list[int]) -> None:
        self.cache, self._parts, self._states = survey.cache, survey.parts, survey.states
        self.views, self.folders = [survey.views[i] for i in chosen], [survey.folders[i] for i in chosen]
        self._part, self._position = survey.places[chosen].T
        self._tables: dict[str, dict[int, Table]] = {}
        self._first_rows: dict[str, np.ndarray] = {}
        self._specs: dict[str, Spec] = {}
        self._videos: OrderedDict[tuple[int, str], Video] = OrderedDict()
        self._video_bytes = 0
        self.load(FRAMES)  # Proves each view's frame count before anything is sized by it.
        self.lengths = np.array([view.num_frames for view in self.views])
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_videos": OrderedDict(), "_video_bytes": 0}

    def __len__(self) -> int:
        return int(self.starts[-1])

    def narrow(self, kept: np.ndarray) -> None:
        """Keep only the views marked in `kept`, so that faults in the others cannot matter. Call it before any read."""
        self.views, self.folders = list(compress(self.views, kept)), list(compress(self.folders, kept))
        self._part, self._position, self.lengths = self._part[kept], self._position[kept], self.lengths[kept]
        self._first_rows = {name: rows[kept] for name, rows in self._first_rows.items()}
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])

    def load(self, group: Group) -> None:
        """Make a group ready to use. Raises what is wrong with the first view that cannot give it."""
        if group.name in self._tables:
            return
        # A view whose frame count is unproven is not among the chosen, and must not size its neighbours' tables.
        unproven = {part: table.failures for part, table in self._tables.get(FRAMES.name, {}).items()}
        parts = np.unique(self._part).tolist()
        tables = {
            part: Table(self.cache, self._parts[part], group, unproven.get(part, ()), self._states[part])
            for part in parts
        }
        first_rows, spec, failures = np.zeros(len(self.views), np.int64), dict(group.records), []
        for part, table in tables.items():
            views = np.flatnonzero(self._part == part)
            first_rows[views] = (np.cumsum(table.lengths) - table.lengths)[self._position[views]]
            for name, (dtype, shape) in table.spec.items():
                widen(spec, name, dtype, shape)
            for view, position in zip(views.tolist(), self._position[views].tolist(), strict=True):
                if position in table.failures:
                    failures.append(table.failures[position].error(self.folders[view]))
                elif table.lengths[position] != self.views[view].num_frames:
                    raise WarehouseError("it changed while the dataset was being opened.", view=self.folders[view])
        if failures:
            others = [f"{error.view} ({error.component})" for error in failures[1:6]]
            more = f" {len(failures) - 1} more views fail too, such as {', '.join(others)}." if others else ""
            failures[0].problem += more
            raise failures[0]
        self._tables[group.name], self._first_rows[group.name], self._specs[group.name] = tables, first_rows, spec

    def notes(self, group: Group) -> list[Any]:
        """Each view's note."""
        self.load(group)
        tables = self._tables[group.name]
        return [tables[part].notes[at] for part, at in zip(self._part.tolist(), self._position.tolist(), strict=True)]

    def index(self, group: Group, name: str) -> np.ndarray:
        """One of the group's index columns, for every row."""
        self.load(group)
        columns = {part: table.index(name) for part, table in self._tables[group.name].items()}
        spans = zip(self._part.tolist(), self._first_rows[group.name].tolist(), self.lengths.tolist(), strict=True)
        return np.concatenate([columns[part][first : first + length] for part, first, length in spans])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The view and the frame of each row; both are -1 for the row -1."""
        views = np.searchsorted(self.starts, rows, "right") - 1
        return views, np.where(rows < 0, -1, rows - self.starts[views])

    def gather(self, group: Group, views: np.ndarray, frames: np.ndarray) -> dict[str, np.ndarray]:
        """The loaded group's record columns at these frames, as new arrays. The view -1 gives zeros."""
        out = {name: np.zeros((len(views), *shape), dtype) for name, (dtype, shape) in self._specs[group.name].items()}
        tables, rows = self._tables[group.name], self._first_rows[group.name][views] + frames
        parts = np.where(views < 0, -1, self._part[views])
        distinct = set(parts.tolist())
        for part in distinct - {-1}:
            if tables[part].spec:
                where = slice(None) if len(distinct) == 1 else np.flatnonzero(parts == part)
                records = tables[part].records(rows[where])
                for name, (_, shape) in tables[part].spec.items():
                    out[name][where, *corner(shape)] = records[name]
        return out

    def video(self, view: int, file: VideoFile) -> Video:
        """A reader for one of a view's videos. The most recently used keep their packet tables in memory."""
        video = self._videos.pop((view, file.ref), None)
        if video is None:
            video = Video(self.folders[view], file, self.cache)
            self._video_bytes += _BYTES_A_VIDEO + _BYTES_A_FRAME * file.num_frames
            while self._video_bytes > _VIDEO_BYTES and self._videos:
                _, dropped = self._videos.popitem(last=False)
                self._video_bytes -= _BYTES_A_VIDEO + _BYTES_A_FRAME * dropped.file.num_frames
        self._videos[view, file.ref] = video
        return video
