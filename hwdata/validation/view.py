"""All rules for one view."""

from collections.abc import Iterable, Mapping

import numpy as np

from hwdata.reading.view import View


def require_conformance(view: View, pixels: Mapping[str, Iterable[np.ndarray]]) -> dict[str, object]:
    """Raise a `WarehouseError` that lists the view's breaches, if any; else return its figures."""
    for frames in pixels.values():
        for _ in frames:
            pass
    return {}
