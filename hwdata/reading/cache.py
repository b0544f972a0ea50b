"""The cache folder and its files. Everything in it is disposable: a file that fails any check is simply built again.

A cache file is HDF5, so that it can be inspected, with contiguous datasets. Its user block lists their offsets under a
checksum, so readers need only `pread` or `mmap`: no HDF5 handle crosses a fork, and the library never sees damage.
"""

import atexit
import mmap
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_hexdigest

from hwdata.contract.errors import WarehouseError

VERSION = 1
KINDS = ("catalog", "packets", "checkpoints", "tiles")

_USER_BLOCK = 2048
_LAYOUT_BYTES = 2**15  # More than HDF5's own structures take.
_Built = TypeVar("_Built")


class DamagedCacheError(Exception):
    """A cache file failed a check. Callers rebuild it; users never see this."""


class CacheWriteError(WarehouseError):
    """The cache folder has no room, or has gone."""


def digest(*parts: object) -> str:
    """A name for whatever the parts describe."""
    return xxh3_128_hexdigest(msgspec.msgpack.encode(parts))


@cache
def _stand_in(folder: str, reason: str) -> str:
    temporary, owner = tempfile.mkdtemp(prefix="hwdata-cache-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(temporary, ignore_errors=True) if os.getpid() == owner else None)
    warnings.warn(
        f"the cache folder {folder} cannot be written ({reason}), so new indexes go to {temporary} and last only for "
        "this run. Set HWDATA_CACHE or cache_dir= to a writable folder to keep them.",
        stacklevel=1,
    )
    return temporary


class Cache:
    """A cache folder: `folder`, else `$HWDATA_CACHE`, else the user's. One that cannot be written is still read.

    Readers do without an index that finds no room. With `must_keep`, that is an error, since keeping it is the point.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, must_keep: bool = False) -> None:
        import platformdirs

        chosen = folder or os.environ.get("HWDATA_CACHE") or platformdirs.user_cache_dir("hwdata")
        self.folder = os.path.abspath(os.path.expanduser(chosen))
        self._must_keep = must_keep
        self._roots: list[str] = []

    @property
    def roots(self) -> list[str]:
        """Where to look, with the folder that takes new files first."""
        if not self._roots:
            self._roots = [f"{self.folder}/v{VERSION}"]
            try:
                os.makedirs(self._roots[0], exist_ok=True)
                tempfile.TemporaryFile(dir=self._roots[0]).close()
            except OSError as error:
                self._roots.insert(0, _stand_in(self.folder, str(error.strerror)))
        return self._roots

    def path(self, kind: str, name: str) -> str:
        """Where a new file goes."""
        return f"{self.roots[0]}/{kind}/{name}"

    def load(self, kind: str, name: str, loader: Callable[["CacheFile"], _Built]) -> _Built | None:
        """What `loader` makes of the file; None if the file is absent, damaged or, by `loader`'s word, stale."""
        for root in self.roots:
            try:
                with CacheFile(f"{root}/{kind}/{name}") as file:
                    return loader(file)
            except (OSError, DamagedCacheError):
                continue
        return None

    @contextmanager
    def building(self, kind: str, name: str) -> Iterator[str]:
        """Hold the right to build one file, against other processes and machines, and give its path."""
        from filelock import FileLock

        with self.writing():
            os.makedirs(self.path(kind, ""), exist_ok=True)
            # A fixed set of lock files, since removing one that others wait on would be a race.
            with FileLock(self.path("locks", f"{kind}-{name[:2]}")):
                yield self.path(kind, name)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explain a failure to write."""
        try:
            yield
        except OSError as error:
            raise CacheWriteError(
                f"the cache folder {self.folder} cannot take a new file ({error.strerror or error}). Make room there, "
                "run `hwdata cache --clear`, or set HWDATA_CACHE to another folder."
            ) from error

    def dispensable(self) -> AbstractContextManager[None]:
        """For writes that a reader can do without."""
        return nullcontext() if self._must_keep else suppress(CacheWriteError)

    def files(self, kind: str) -> list[Path]:
        """The files of one kind, of any cache version."""
        return sorted(Path(self.folder).glob(f"v[0-9]*/{kind}/*"))


class Stream(NamedTuple):
    """A one-dimensional dataset too large to hold in memory."""

    dtype: np.dtype
    length: int
    chunks: Iterable[np.ndarray | bytes]

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def write_cache_file(path: str, note: object, datasets: dict[str, np.ndarray | Stream]) -> None:
    """Write a file under `Cache.building`. It appears whole or not at all; `note` is anything that msgpack takes."""
    import h5py

    datasets = {**datasets, "note": np.frombuffer(msgspec.msgpack.encode(note), np.uint8)}
    partial = f"{path}.partial"  # A fixed name, so that the next attempt takes over whatever a crash left.
    try:
        # HDF5 only lays the file out. Plain writes try the room and fill it, so a full disk is an ordinary OSError.
        with open(partial, "w+b") as file:
            file.write(bytes(_LAYOUT_BYTES))
            file.truncate(file.tell() + sum(data.nbytes for data in datasets.values()))
        offsets = {}
        with h5py.File(partial, "w", userblock_size=_USER_BLOCK, locking=False, alignment_interval=64) as layout:
            for name, data in datasets.items():
                early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                shape = (data.length,) if isinstance(data, Stream) else data.shape
                dataset = layout.create_dataset(name, shape, data.dtype, dcpl=early, fill_time="never")
                offsets[name] = dataset.id.get_offset() or 0
        places = {}
        with open(partial, "r+b") as file:
            for name, data in datasets.items():
                file.seek(offsets[name])
                checksum = xxh3_64()
                for chunk in data.chunks if isinstance(data, Stream) else [data]:
                    content = chunk if isinstance(chunk, bytes) else chunk.ravel().view("u1").data
                    checksum.update(content)
                    file.write(content)
                places[name] = offsets[name], file.tell() - offsets[name], checksum.intdigest()
            contents = msgspec.msgpack.encode((os.path.basename(path), places))
            file.seek(0)
            file.write(xxh3_64_intdigest(contents).to_bytes(8) + len(contents).to_bytes(2) + contents)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


class CacheFile:
    """An open cache file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        try:
            block = os.pread(self.descriptor, _USER_BLOCK, 0)
            contents = block[10 : 10 + int.from_bytes(block[8:10])]
            if xxh3_64_intdigest(contents) != int.from_bytes(block[:8]):
                raise DamagedCacheError
            name, self._places = msgspec.msgpack.decode(contents)
            if not path.endswith(name):
                raise DamagedCacheError
        except BaseException:
            os.close(self.descriptor)
            raise

    def __enter__(self) -> "CacheFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def offset(self, name: str) -> int:
        return self._places[name][0]

    def read(self, name: str) -> bytes:
        offset, size, checksum = self._places[name]
        data = os.pread(self.descriptor, size, offset)
        if xxh3_64_intdigest(data) != checksum:
            raise DamagedCacheError
        return data

    def note(self, kind: Any) -> Any:
        return msgspec.msgpack.decode(self.read("note"), type=kind)

    def map(self, checked: Iterable[str]) -> dict[str, np.ndarray]:
        """Every dataset as bytes, memory-mapped. Those not named in `checked` must carry checks of their own."""
        mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        whole = np.frombuffer(mapping, np.uint8)
        datasets = {name: whole[offset : offset + size] for name, (offset, size, _) in self._places.items()}
        whole_length = all(len(datasets[name]) == size for name, (_, size, _) in self._places.items())
        if not whole_length or any(xxh3_64_intdigest(datasets[name].data) != self._places[name][2] for name in checked):
            raise DamagedCacheError
        mapping.madvise(mmap.MADV_RANDOM)  # Else each record that is not in memory drags in a whole read-ahead window.
        return datasets
