"""One group of columns over the views of one release, as a memory-mapped cache file.

A frame's values lie together in one record that ends in a checksum, so a read touches one page and is checked without
ever reading the whole file. Columns that filters scan are stored apart, and are checked whole on opening.
"""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from hwdata import __version__
from hwdata.contract import errors
from hwdata.contract.files import Signature, signature
from hwdata.reading.cache import Cache, CacheFile, DamagedCacheError, Stream, digest, write_cache_file
from hwdata.reading.view import View

# A column's dtype and the shape of one frame. A length of 0, or the dtype "S1", grows to the largest in any view.
Spec = dict[str, tuple[str, tuple[int, ...]]]

_CHUNK_BYTES = 2**24


class Columns(NamedTuple):
    """What one view gives to a group: arrays `[T, ...]`, of which absent ones are zeros, and a note."""

    arrays: dict[str, np.ndarray]
    note: Any = None


class Group(NamedTuple):
    """Columns that are built, and can fail, together.

    Attributes:
        records: The columns that samples gather.
        scanned: The columns that filters scan.
        note: The type of each view's note.
    """

    name: str
    build: Callable[[View], Columns]
    records: Spec
    scanned: Spec
    note: Any = Any


class Failure(msgspec.Struct, array_like=True):
    """Why a view has no columns. It matters only to a dataset that selects the view."""

    kind: str
    problem: str
    component: str | None
    frame: int | None

    def error(self, view: str) -> errors.WarehouseError:
        return getattr(errors, self.kind, errors.WarehouseError)(
            self.problem, view=view, component=self.component, frame=self.frame
        )


class _Header(msgspec.Struct):
    state: str  # The digest of the signatures of every file that was read, or looked for.
    refs: list[list[str]]  # The distinct lists of such files...
    refs_of_view: list[int]  # ...and which one each view has.
    lengths: list[int]
    spec: Spec
    notes: msgspec.Raw
    failures: dict[int, Failure]


@cache
def _weights(count: int) -> np.ndarray:
    return np.random.RandomState(0).randint(0, 2**64, count, np.uint64) | np.uint64(1)


def _checksums(records: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A weighted sum of each record's 32-bit words and its row number; the last two words are the checksum itself."""
    words = records.view(np.uint32)[:, :-2]
    weights = _weights(words.shape[1] + 1)
    return np.einsum("ij,j->i", words, weights[1:], dtype=np.uint64) + (rows.astype(np.uint64) + 1) * weights[0]


def _record_dtype(spec: Spec) -> np.dtype:
    fields = [(name, dtype, shape) for name, (dtype, shape) in spec.items() if all(shape)]
    return np.dtype([*fields, ("checksum", "<u8")], align=True)


def widen(spec: Spec, name: str, dtype: np.dtype | str, shape: tuple[int, ...]) -> None:
    """Make room in `spec` for a column of this dtype and shape."""
    old_dtype, old_shape = spec.get(name, (dtype, shape))
    wider = np.promote_types(old_dtype, dtype) if np.dtype(old_dtype).kind == "S" else np.dtype(old_dtype)
    spec[name] = wider.str, tuple(map(max, old_shape, shape))


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The part of a padded frame that a frame of this shape fills."""
    return tuple(slice(length) for length in shape)


def _same_file(one: Signature | None, other: Signature | None) -> bool:
    """Whether the inode is the same, whatever has been written to it since."""
    return bool(one and other and one[1] == other[1])


class Table:
    """Opening builds the file if it is absent, damaged, or older than any file that it was made from.

    The views at the positions `skipped` are not read, and get no rows. `opened` is the state of a table that has just
    looked at the files which every opening of a view reads, so that this one need not look at them again.

    Attributes:
        lengths, notes, failures: For each view, by position.
        spec: The record columns that some view has.
    """

    def __init__(
        self, cache: Cache, folders: Sequence[str], group: Group, skipped: Collection[int] = (), opened: str = ""
    ) -> None:
        self._cache, self._folders, self._group, self._skipped = cache, folders, group, set(skipped)
        self._opened = opened
        # Another version may read the same files otherwise, or support what this one refuses.
        self._name = f"{digest(os.fsencode(os.pathsep.join(folders)), group.name, sorted(skipped), __version__)}.h5"
        self._mapped: dict[str, np.ndarray] | None = None
        header = self._open(lambda header: header.state == self._state(header))
        self.state, self.lengths, self.spec, self.failures = header.state, header.lengths, header.spec, header.failures
        kind: Any = list[group.note | None]  # type: ignore[name-defined]
        self.notes: list[Any] = msgspec.msgpack.decode(header.notes, type=kind)
        self._dtype = _record_dtype(self.spec)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}

    def _state(self, header: _Header) -> str:
        refs = header.refs
        views = zip(self._folders, header.refs_of_view, strict=True)
        return digest(self._opened, [[signature(f"{folder}/{ref}") for ref in refs[which]] for folder, which in views])

    def _open(self, usable: Callable[[_Header], bool], damaged: Signature | None = None) -> _Header:
        def load(file: CacheFile) -> _Header:
            header, found = file.note(_Header), signature(file.path)
            if _same_file(found, damaged) or not usable(header):
                raise DamagedCacheError
            self._mapped, self._path, self._file = file.map(checked=self._group.scanned), file.path, found
            return header

        header = self._cache.load("catalog", self._name, load)
        if header is None:
            with self._cache.building("catalog", self._name) as path:
                header = self._cache.load("catalog", self._name, load)  # Whoever held the lock may have built it.
                if header is None:
                    self._build(path)
                    header = self._cache.load("catalog", self._name, load)
        if header is None:
            raise errors.WarehouseError(
                f"files under {os.path.commonpath(self._folders)} changed while they were in use, or the cache folder "
                f"{self._cache.folder} does not keep what is written to it. Open the dataset again."
            )
        return header

    def _datasets(self, damaged: bool = False) -> dict[str, np.ndarray]:
        # Reading a mapping past the end of a file that has been cut short would kill the process.
        written_to = (now := signature(self._path)) != self._file and _same_file(now, self._file)
        if self._mapped is None or damaged or written_to:
            self._open(lambda header: header.state == self.state, self._file if damaged else None)
        return self._mapped or {}

    def index(self, name: str) -> np.ndarray:
        dtype, shape = self._group.scanned[name]
        return self._datasets()[name].view(dtype).reshape(-1, *shape)

    def records(self, rows: np.ndarray) -> np.ndarray:
        """The structured records of these rows, checked."""
        for damaged in (False, True):
            raw = self._datasets(damaged)["records"].reshape(-1, self._dtype.itemsize).take(rows, axis=0)
            records = raw.view(self._dtype)[:, 0]
            if np.array_equal(records["checksum"], _checksums(raw, rows)):
                return records
        raise errors.WarehouseError(f"the cache in {self._cache.folder} is damaged even when new; check that disk.")

    def _view_columns(self, folder: str) -> tuple[Columns | Failure, int, dict[str, Any]]:
        view = View(folder, self._cache)
        if self._opened:
            view.touched.clear()
        try:
            return self._group.build(view), len(view), view.touched
        except errors.WarehouseError as error:
            outside = isinstance(error.__cause__, OSError | ImportError | RuntimeError)
            if outside and not isinstance(error, errors.NotDownloadedError):
                error.view = folder
                raise  # A fault of the disk or of a library may pass, so it must not be remembered.
            return Failure(type(error).__name__, error.problem, error.component, error.frame), len(view), view.touched

    def _build(self, path: str) -> None:
        group, refs, signatures, notes = self._group, dict[tuple[str, ...], int](), [], []
        header = _Header("", [], [], [], {}, msgspec.Raw(), {})
        index: dict[str, list[np.ndarray]] = {name: [] for name in group.scanned}
        spooled: list[list[tuple[str, np.dtype, tuple[int, ...]]]] = []
        # A record's width is known only after the last view, so the values wait in a temporary file.
        with tempfile.TemporaryFile(dir=os.path.dirname(path)) as spool:
            for position, folder in enumerate(self._folders):
                skip = position in self._skipped
                columns, length, touched = (Columns({}), 0, {}) if skip else self._view_columns(folder)
                if isinstance(columns, Failure):
                    header.failures[position], columns = columns, Columns({})
                    length = 0  # What the metainfo claims may be the very thing that is wrong.
                header.lengths.append(length)
                header.refs_of_view.append(refs.setdefault(tuple(touched), len(refs)))
                signatures.append(list(touched.values()))
                notes.append(columns.note)
                for name, (dtype, shape) in group.scanned.items():
                    index[name].append(np.broadcast_to(columns.arrays.get(name, 0), (length, *shape)).astype(dtype))
                arrays = {name: array for name, array in columns.arrays.items() if name in group.records and array.size}
                spooled.append([(name, array.dtype, array.shape) for name, array in arrays.items()])
                for name, array in arrays.items():
                    header.spec.setdefault(name, group.records[name])
                    widen(header.spec, name, array.dtype, array.shape[1:])
                    spool.write(array.tobytes())
            header.state, header.refs = digest(self._opened, signatures), list(map(list, refs))
            header.notes = msgspec.Raw(msgspec.msgpack.encode(notes))
            record = _record_dtype(header.spec)
            spool.seek(0)
            lengths = header.lengths if header.spec else []
            records = Stream(record, sum(lengths), _padded_records(spool, spooled, lengths, record))
            write_cache_file(path, header, {"records": records, **{k: np.concatenate(v) for k, v in index.items()}})


def _padded_records(spool: BinaryIO, spooled: list[Any], lengths: list[int], dtype: np.dtype) -> Iterator[np.ndarray]:
    first, step = 0, max(_CHUNK_BYTES // dtype.itemsize, 1)
    for columns, length in zip(spooled, lengths, strict=False):
        arrays = {
            name: np.frombuffer(spool.read(kind.itemsize * int(np.prod(shape))), kind).reshape(shape)
            for name, kind, shape in columns
        }
        for start in range(0, length, step):
            records = np.zeros(min(step, length - start), dtype)
            for name, array in arrays.items():
                records[name][:, *corner(array.shape[1:])] = array[start : start + step]
            rows = first + start + np.arange(len(records))
            records["checksum"] = _checksums(records.view(np.uint8).reshape(len(records), -1), rows)
            yield records
        first += length
