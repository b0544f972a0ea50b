"""Torch tensors inside a plain pickle. Torch would hand each one's bytes to an unrestricted `torch.load`."""

import io
import pickletools
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from hwdata.contract.tensor_file import PT_GLOBALS
from hwdata.contract.unpickle import unpickle

_REBUILD = "torch._utils", "_rebuild_tensor_v2"


class PickledTensor:
    """Parsed only by `numpy`, since a file may hold many more tensors than are needed."""

    def __init__(self, storage: bytes, *layout: Any) -> None:
        self._storage, self._layout = storage, layout

    def numpy(self) -> np.ndarray:
        """The storage is three pickles of header, one that describes it, one of keys, a count, and the values."""
        file = io.BytesIO(self._storage)
        for _ in range(3):
            deque(pickletools.genops(file), 0)
        _, dtype, _, _, count = unpickle(file.read(), "a tensor", PT_GLOBALS, tuple)[:5]
        start = len(self._storage) - count * np.dtype(dtype).itemsize
        if start < 8 or self._storage[start - 8 : start] != count.to_bytes(8, "little"):
            raise ValueError(f"a tensor does not hold the {count} values that it declares")
        return PT_GLOBALS[_REBUILD](np.frombuffer(self._storage, dtype, count, start), *self._layout)  # type: ignore[operator]


#: For `Raw.pickle`: each tensor becomes a `PickledTensor`.
TENSOR_GLOBALS = {
    _REBUILD: PickledTensor,
    ("torch.storage", "_load_from_bytes"): memoryview,
    ("collections", "OrderedDict"): OrderedDict,
}
