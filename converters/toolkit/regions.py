"""Label images whose source calls the background 0, which the contract keeps for "unassigned"."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hwdata.contract.registry import BACKGROUND

BACKGROUND_CODE = 254  # It still fits gray8.


def with_background(codes: np.ndarray, label: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    """The `mask` and `labels` for `view.append`. `label` describes each other code that the image holds."""
    background = {"mask_value": BACKGROUND_CODE, "category_id": BACKGROUND}
    labels = [
        ({"mask_value": code, **label(code)} if code else background) | {"source_instance_id": code}
        for code in np.flatnonzero(np.bincount(codes.ravel())).tolist()
    ]
    return {"mask": np.where(codes == 0, BACKGROUND_CODE, codes), "labels": labels}
