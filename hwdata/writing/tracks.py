"""Arrays and JSONL rows on their way into a view. They are spooled to disk, so memory does not grow with T."""

import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.registry import SCHEMAS, Shape
from hwdata.contract.text import json_line
from hwdata.reading.arrays import is_finite

_SPOOL_BYTES = 2**16


class Workspace(NamedTuple):
    """The folder that will become the view, and one for files that will not be part of it."""

    view: Path
    scratch: Path

    def target(self, ref: str) -> Path:
        path = self.view / ref
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def temporary(self) -> Path:
        return self.scratch / uuid.uuid4().hex


class Spool:
    """A file that only grows. It holds no descriptor, since a view may have thousands of them."""

    def __init__(self, path: Path) -> None:
        self._path, self._pending = path, bytearray()

    def write(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) > _SPOOL_BYTES:
            self.flushed()

    def flushed(self) -> Path:
        with self._path.open("ab") as file:
            file.write(self._pending)
        self._pending.clear()
        return self._path


def as_array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError as error:
        raise WarehouseError("expected an array of numbers, found rows of unequal length.") from error
    if array.dtype.kind not in "biuf":
        raise WarehouseError(f"expected an array of numbers, found {type(value).__name__} of {array.dtype}.")
    return array


def valid_ref_of(ref: str) -> str:
    return ref.rpartition(".")[0] + "_valid.pt"


def save_tensor(path: Path, spool: Spool, dtype: str, shape: tuple[int, ...]) -> None:
    import torch

    array = np.memmap(spool.flushed(), dtype, "c", shape=shape or (1,)) if all(shape) else np.zeros(shape, dtype)
    with path.open("wb") as file:  # Given a path instead, torch would put its name in the bytes.
        try:
            torch.save(torch.from_numpy(array.reshape(shape)), file)
        except RuntimeError as error:  # torch's clean-up hides a failed write behind an error of its own.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


class Track(ABC):
    """One stream of per-frame data.

    Attributes:
        count: The frames given so far.
        pads: Whether it is fed frame by frame, so that frames it was not given are invalid instead of an error.
    """

    count = 0
    pads = False
    static = False

    @abstractmethod
    def skip(self) -> None:
        """Add one invalid frame."""

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Write the files, and return the fields of the metainfo entry that describe them."""

    def abandon(self) -> None:
        """Let go of any open file."""
        return

    def pad_to(self, count: int) -> None:
        while self.count < count:
            self.skip()


class Validity:
    """The `[T]` validity of a video or a JSONL file."""

    def __init__(self, workspace: Workspace, ref: str) -> None:
        self._workspace, self._ref, self._spool, self._count = workspace, ref, Spool(workspace.temporary()), 0

    def add(self, valid: bool) -> None:
        self._spool.write(b"\1" if valid else b"\0")
        self._count += 1

    def finish(self) -> dict[str, Any]:
        save_tensor(self._workspace.target(self._ref), self._spool, "bool", (self._count,))
        return {"valid_ref": self._ref, "valid_axes": ["T"]}


class TensorTrack(Track):
    """A `.pt` file and its validity. An entry is valid if the caller says so and all of it is finite.

    Attributes:
        failed_checks: How many entries were given as labels, neither all NaN nor marked invalid, but are not finite.
    """

    failed_checks = 0

    def __init__(
        self, workspace: Workspace, ref: str, dtype: str, shape: Shape, axes: tuple[str, ...], valid_ndim: int
    ) -> None:
        self.ref, self.dtype, self.static = ref, dtype, shape[0] != "T"
        self._workspace, self._axes, self._valid_ndim = workspace, axes, valid_ndim
        self._shape = shape if self.static else shape[1:]  # Letters become lengths with the first values.
        self._values, self._valid = Spool(workspace.temporary()), Spool(workspace.temporary())

    @classmethod
    def of(cls, workspace: Workspace, ref: str, schema_id: str) -> "TensorTrack":
        schema = SCHEMAS[schema_id]
        return cls(workspace, ref, schema.dtype, schema.shape, schema.axes, len(schema.valid_shape or ()))

    def extend(self, values: np.ndarray, valid: Any = None) -> None:
        """Add frames `[N, ...]`, or all of a static array."""
        found = values.shape if self.static else values.shape[1:]
        if len(found) != len(self._shape) or any(
            isinstance(e, int) and e != n for e, n in zip(self._shape, found, strict=True)
        ):
            each = "" if self.static else " for each frame"
            raise WarehouseError(f"expected shape {list(self._shape)}{each}, found {list(found)}.")
        if self.static and self.count:
            raise WarehouseError("it is static, and has been written already.")
        self._shape = found
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(self.dtype)
        usable = is_finite(stored, self._valid_ndim)
        failed = ~usable & ~np.isnan(stored).all(axis=tuple(range(self._valid_ndim, values.ndim)))
        if valid is not None:
            valid = as_array(valid)
            if valid.dtype != bool or valid.shape not in [usable.shape[:length] for length in range(usable.ndim + 1)]:
                raise WarehouseError(
                    f"validity must be bool {list(usable.shape)}, found {valid.dtype} {list(valid.shape)}."
                )
            valid = valid.reshape(valid.shape + (1,) * (usable.ndim - valid.ndim))
            usable, failed = usable & valid, failed & valid
        self.failed_checks += int(np.count_nonzero(failed))
        if self.dtype == "float32":
            stored[~usable] = np.nan
        elif (stored != values)[usable].any():
            raise WarehouseError(f"the values do not fit {self.dtype} without change.")
        self._values.write(stored.tobytes())
        self._valid.write(usable.tobytes())
        self.count += 1 if self.static else len(values)

    def skip(self) -> None:
        self.extend(np.zeros((1, *map(int, self._shape)), self.dtype), False)

    def share_validity(self, other: "TensorTrack") -> None:
        """Put NaN wherever `other`, whose validity file this track shares, is invalid."""
        values = np.memmap(self._values.flushed(), self.dtype, "r+").reshape(self.count, -1)
        values[~np.fromfile(other._valid.flushed(), bool)] = np.nan

    def finish(self, *, with_validity: bool = True) -> dict[str, Any]:
        shape = tuple(map(int, self._shape if self.static else (self.count, *self._shape)))
        save_tensor(self._workspace.target(self.ref), self._values, self.dtype, shape)
        fields: dict[str, Any] = {"data_ref": self.ref, "axes": self._axes}
        if with_validity:
            fields |= {"valid_ref": valid_ref_of(self.ref), "valid_axes": self._axes[: self._valid_ndim]}
            save_tensor(self._workspace.target(fields["valid_ref"]), self._valid, "bool", shape[: self._valid_ndim])
        return fields


class RecordsTrack(Track):
    """A JSONL file with one list, under `field`, for each frame. None stands for a frame without annotation."""

    def __init__(self, workspace: Workspace, ref: str, field: str, *, with_validity: bool = True) -> None:
        self.ref, self._field = ref, field
        self._rows = Spool(workspace.target(ref))
        self._validity = Validity(workspace, valid_ref_of(ref)) if with_validity else None

    def add(self, items: list[dict[str, Any]] | None) -> None:
        self._rows.write(json_line({"frame_index": self.count, self._field: items or []}))
        if self._validity:
            self._validity.add(items is not None)
        self.count += 1

    def skip(self) -> None:
        self.add(None)

    def finish(self) -> dict[str, Any]:
        self._rows.flushed()
        return {"data_ref": self.ref, "axes": ["T"], **(self._validity.finish() if self._validity else {})}
