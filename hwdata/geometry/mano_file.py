"""Reading the user's MANO model files, without chumpy or SciPy and without running code from them.

The official v1.2 files are Python 2 pickles of a dict of NumPy arrays, except that `shapedirs` is a chumpy `Select`
over a `Ch` and `J_regressor` is a SciPy sparse matrix.
"""

import io
import math
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.contract.unpickle import NUMPY_GLOBALS, unpickle

Side = Literal["left", "right"]

_FOLDERS = ("", "models", "mano", "mano/models", "models/mano", "mano_v1_2/models")
_PARENTS = (0, 1, 2, 0, 4, 5, 0, 7, 8, 0, 10, 11, 0, 13, 14)  # Of joints 1 to 15: five fingers of three joints.
_SHAPES = {
    "v_template": (778, 3),
    "shapedirs": (778, 3, 10),
    "posedirs": (778, 3, 135),
    "J_regressor": (16, 778),
    "weights": (778, 16),
    "hands_components": (45, 45),
    "hands_mean": (45,),
    "kintree_table": (2, 16),
    "f": (None, 3),
}
_ADVICE = "Download mano_v1_2.zip from https://mano.is.tue.mpg.de and give the folder it unpacks to."


@dataclass(frozen=True)
class _ModelFile:
    arrays: dict[str, np.ndarray]
    has_chumpy: bool  # Whether `shapedirs` is still in the official form, which the fix does not survive in.


def load_mano(mano_dir: str | os.PathLike[str], side: Side, *, left_shapedirs_fix: bool) -> dict[str, np.ndarray]:
    """Return one side's float64 arrays under their official keys, with `shapedirs` in the state asked for."""
    path = _find(Path(mano_dir).expanduser(), side)
    if path is None:
        raise NotDownloadedError(
            f"There is no MANO_{side.upper()}.pkl in {mano_dir} or its folders {', '.join(_FOLDERS[1:])}. {_ADVICE}"
        )
    model = _read(path)
    if side == "left" and _is_fixed(model, path) != left_shapedirs_fix:
        model.arrays["shapedirs"][:, 0] *= -1
    return model.arrays


def _find(root: Path, side: Side) -> Path | None:
    paths = (root / folder / f"MANO_{side.upper()}{suffix}" for folder in _FOLDERS for suffix in (".pkl", ".npz"))
    return next((path for path in paths if path.is_file()), None)


def _is_fixed(left: _ModelFile, path: Path) -> bool:
    """Whether the left file's shape basis is already mirrored. The official one is a copy of the right hand's."""
    right = _find(path.parent, "right")
    if right is None:
        if left.has_chumpy:
            return False
        raise NotDownloadedError(
            f"{path} is a re-saved model, and only MANO_RIGHT.pkl can show whether its shapedirs were fixed. "
            "Put that file beside it."
        )
    ours, theirs = (model.arrays["shapedirs"][:, 0] for model in (left, _read(right)))
    return bool(np.abs(ours + theirs).sum() < 0.5 * np.abs(ours - theirs).sum())


def _read(path: Path) -> _ModelFile:
    try:
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise NotDownloadedError(f"{path} is only a Git LFS pointer. {_ADVICE}")
        content = np.load(io.BytesIO(data)) if path.suffix == ".npz" else unpickle(data, path, _GLOBALS)
        if missing := [key for key in _SHAPES if key not in content]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        arrays = {key: _checked(key, content[key]) for key in _SHAPES}
        if tuple(arrays["kintree_table"][0, 1:]) != _PARENTS:
            raise ValueError("its kintree_table is not that of a hand")
        return _ModelFile(arrays, isinstance(content["shapedirs"], _Inert))
    except (
        ValueError,
        TypeError,
        LookupError,
        OSError,
        EOFError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise WarehouseError(f"{path} cannot be read as a MANO v1.2 model: {error}. {_ADVICE}") from error


def _checked(key: str, value: Any) -> np.ndarray:
    array, shape = _dense(value).astype(np.float64, order="C"), _SHAPES[key]
    if array.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{key} has shape {array.shape}, not {shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{key} is not finite")
    return array


def _dense(value: Any) -> np.ndarray:
    return value.array() if isinstance(value, _Inert) else np.asarray(value)


class _Inert:
    """Keeps the pickled state of a chumpy or SciPy object. As it stands, it is chumpy's `Ch`: a wrapped array."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        return _dense(self.state["x"])


class _Select(_Inert):
    def array(self) -> np.ndarray:
        chosen = _dense(self.state["a"]).ravel()[_dense(self.state["idxs"])]
        return chosen.reshape(self.state.get("preferred_shape", -1))


class _CompressedRows(_Inert):
    axis = 0

    def array(self) -> np.ndarray:
        shape = self.state["_shape"] if "_shape" in self.state else self.state["shape"]
        values, minor, starts = (_dense(self.state[key]) for key in ("data", "indices", "indptr"))
        if math.prod(shape) > 1 << 24:
            raise ValueError(f"it holds a sparse matrix of shape {shape}")
        major = np.searchsorted(starts, np.arange(len(values)), side="right") - 1
        dense = np.zeros(shape)
        np.add.at(dense, (minor, major) if self.axis else (major, minor), values)
        return dense


class _CompressedColumns(_CompressedRows):
    axis = 1


def _new_inert(kind: type, base: Any, state: Any) -> _Inert:
    """How protocols 0 and 1 make an instance."""
    if not issubclass(kind, _Inert):
        raise TypeError(f"{kind} is not a chumpy or SciPy class")
    return kind()


_GLOBALS = {
    **NUMPY_GLOBALS,
    ("chumpy.ch", "Ch"): _Inert,
    ("chumpy.reordering", "Select"): _Select,
    **{
        (f"scipy.sparse.{prefix}{layout}", f"{layout}_{kind}"): stand_in
        for layout, stand_in in (("csc", _CompressedColumns), ("csr", _CompressedRows))
        for prefix in ("", "_")
        for kind in ("matrix", "array")
    },
    **{(module, "_reconstructor"): _new_inert for module in ("copy_reg", "copyreg")},
    **{(module, "object"): None for module in ("__builtin__", "builtins")},
    **{(module, "set"): set for module in ("__builtin__", "builtins")},
}
