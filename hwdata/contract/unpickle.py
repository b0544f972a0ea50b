"""Unpickling that can build only what the caller lists, so that a data file never runs code."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from hwdata.contract.errors import WarehouseError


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

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> Any:
            if (module, attribute) not in allowed:
                raise WarehouseError(
                    f"{name} holds the pickled object {module}.{attribute}; loading it could run code, so it is "
                    "refused. Save plain arrays instead."
                )
            return allowed[module, attribute]

        def persistent_load(self, reference: Any) -> Any:
            return (persistent_load or super().persistent_load)(reference)

    try:
        return Restricted(io.BytesIO(data), encoding="latin1").load()
    except WarehouseError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise WarehouseError(f"{name} is damaged ({error!r}); restore it or download it again.") from error
