"""Unpickling that can build only what the caller lists, so that a data file never runs code."""

import io
import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from hwdata.contract.errors import WarehouseError

_MAX_INNER_TUPLES = 1000


class _WholeLines(io.BytesIO):
    def readline(self, size: int | None = -1) -> bytes:
        """The unpickler would take what is left of a cut line for a name."""
        if not (line := super().readline(size)).endswith(b"\n"):
            raise EOFError
        return line


class _Unpickler(pickle._Unpickler):
    """Python's own unpickler, since the one in C has no hook for what it builds.

    That one also allocates a table as long as the highest memo index, which a file can set to billions.
    """

    dispatch: ClassVar = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, data: bytes, name: object, allowed: Mapping[tuple[str, str], Any]) -> None:
        super().__init__(_WholeLines(data), encoding="latin1")
        self._name, self._allowed = name, allowed
        self._inner: dict[int, tuple[int, object]] = {}  # Each is kept alive, so that its id stays its own.

    def find_class(self, module: str, attribute: str) -> Any:
        if (module, attribute) not in self._allowed:
            raise WarehouseError(
                f"{self._name} holds the pickled object {module}.{attribute}; loading it could run code, so it is "
                "refused. Save plain arrays instead."
            )
        return self._allowed[module, attribute]

    def count_inner_tuples(self) -> None:
        """Keys are hashed and compared by recursion: nesting overflows the stack, and each repeat doubles the time."""
        built, count = self.stack[-1], 0
        for item in built:
            if isinstance(item, (tuple, frozenset)):
                count += 1 + self._inner.get(id(item), (0,))[0]
        if count > _MAX_INNER_TUPLES:
            raise WarehouseError(
                f"{self._name} nests more tuples than the limit of {_MAX_INNER_TUPLES:,}. Save plain arrays instead."
            )
        if count:
            self._inner[id(built)] = count, built

    def load_bytearray(self) -> None:
        """The inherited method fills as much memory as the file asks for before it reads any."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))


def _counted(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_count(unpickler: _Unpickler) -> None:
        load(unpickler)
        unpickler.count_inner_tuples()

    return load_and_count


for (_code,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET):
    _Unpickler.dispatch[_code] = _counted(_Unpickler.dispatch[_code])
_Unpickler.dispatch[pickle.BYTEARRAY8[0]] = _Unpickler.load_bytearray  # type: ignore[assignment]


def unpickle(
    data: bytes,
    name: object,
    allowed: Mapping[tuple[str, str], Any],
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Load a pickle whose globals are looked up in `allowed`, by (module, name), and nowhere else.

    Args:
        data: The pickle. Python 2 strings are read as Latin-1, which is what NumPy's old pickles need.
        name: The file, for messages.
        allowed: What stands in for each global that the pickle may name.
        persistent_load: Resolves references to data kept outside the pickle.
    """
    unpickler = _Unpickler(data, name, allowed)
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    try:
        return unpickler.load()
    except WarehouseError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise WarehouseError(f"{name} is damaged ({error!r}); restore it or download it again.") from error


# NumPy's own constructors are not safe to hand to a pickle: `ndarray(shape, object, buffer)` and a forged dtype state
# both turn bytes of the file into pointers. With these stand-ins a pickle never gets hold of a real dtype.


class _DType:
    def __init__(self, code: str, align: bool = False, copy: bool = False) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def build(self) -> np.dtype:
        dtype = np.dtype("O" if self.code in ("O4", "O8") else str(self.code))
        if dtype.kind not in "biufcSUO":
            raise WarehouseError(f"Pickled arrays of type {self.code!r} are not read. Save plain arrays instead.")
        return dtype.newbyteorder(self.order)


class _Array(np.ndarray):
    """An array that checks its pickled state. Arithmetic on it, and pickling it again, give plain arrays."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:  # type: ignore[override]
        shape, described, fortran, content = state[-4:]
        dtype = _DType.build(described)
        if dtype.hasobject and len(content) != math.prod(shape):
            raise ValueError(f"an array of shape {shape} has {len(content)} items")
        super().__setstate__((1, shape, dtype, fortran, content))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _empty_array(*_: Any) -> np.ndarray:
    return _Array((0,), np.uint8)


def _scalar(dtype: _DType, content: bytes | str) -> Any:
    if not content:
        return _DType.build(dtype).type()
    return np.frombuffer(_latin1(content) if isinstance(content, str) else content, _DType.build(dtype))[0]


def _from_buffer(content: bytes, dtype: _DType, shape: tuple[int, ...], order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(content, _DType.build(dtype)).copy()
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    """How Python 3 spells `bytes` in protocols 0 to 2."""
    if encoding != "latin1":
        raise ValueError(f"bytes are encoded as {encoding!r}")
    return text.encode("latin1")


#: For `unpickle`: arrays and scalars of numbers, strings or objects, as NumPy 1 and 2 pickle them in any protocol.
NUMPY_GLOBALS: Mapping[tuple[str, str], Any] = {
    ("numpy", "dtype"): _DType,
    ("numpy", "ndarray"): None,  # The array classes are only ever an argument of `_reconstruct`.
    ("numpy", "matrix"): None,
    ("numpy.matrixlib.defmatrix", "matrix"): None,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _empty_array for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): _scalar for core in ("core", "_core")},
    **{(f"numpy.{core}.numeric", "_frombuffer"): _from_buffer for core in ("core", "_core")},
    ("_codecs", "encode"): _latin1,
    ("__builtin__", "bytes"): _latin1,
    ("builtins", "bytes"): _latin1,
}
