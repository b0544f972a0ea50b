"""Intrinsics and rigid transforms (§4.3, §4.4, §5.4.3)."""

import numpy as np

from hwdata.contract.metainfo import Component
from hwdata.contract.registry import CAMERAS, MODELS
from hwdata.reading.arrays import is_finite
from hwdata.validation.inspection import Inspection, Stored
from hwdata.validation.log import Log

# Published rotations are off by up to 1e-3 in each element, which moves R^T R by up to 2 * sqrt(3) times as much.
_ORTHOGONALITY = 4e-3
_LAST_ROW = 1e-5


def usable(stored: Stored) -> np.ndarray:
    """Where the values are both marked valid and finite."""
    values, valid = stored
    return valid & is_finite(values, valid.ndim)


def check_intrinsic(inspection: Inspection, component: Component, log: Log) -> None:
    model = MODELS[component.schema_id]
    if component.entry.get("distortion_ref") is not None and not CAMERAS[model].distortion:
        log.flag("intrinsic", f"{model} has no distortion_ref; declare the model that the coefficients belong to.")
    if not (stored := inspection.array(component)):
        return
    values, valid = stored[0], usable(stored)
    if values.ndim == 3:
        focal = values[:, [0, 1], [0, 1]]
        lower = np.abs(values[:, [1, 2, 2, 2], [0, 0, 1, 2]] - [0, 0, 0, 1]).max(1) > _LAST_ROW
        log.flag_where("intrinsic", "K must be upper triangular, with the last row [0, 0, 1].", valid & lower)
    else:
        focal = values[:, : 2 if model == "eucm" else 1]
    log.flag_where("intrinsic", "the focal length must be positive.", valid & (focal <= 0).any(1))
    if model == "eucm":
        alpha, beta = values[:, 4], values[:, 5]
        wrong = (alpha < 0) | (alpha > 1) | (beta <= 0)
        log.flag_where("intrinsic", "alpha must be from 0 to 1, and beta positive.", valid & wrong)


def check_rigid(inspection: Inspection, component: Component, log: Log) -> None:
    if not (stored := inspection.array(component)):
        return
    rule = "extrinsic" if component.role == "extrinsic" else "pose"
    matrices = np.where(usable(stored)[:, None, None], stored[0], np.eye(4))
    rotations = matrices[:, :3, :3]
    skewed = np.abs(rotations.mT @ rotations - np.eye(3)).max((1, 2)) > _ORTHOGONALITY
    log.flag_where(rule, "the rotation block is not orthogonal; remove any scale or shear.", skewed)
    log.flag_where(rule, "the rotation block is a reflection.", ~skewed & (np.linalg.det(rotations) < 0))
    last_row = np.abs(matrices[:, 3] - [0, 0, 0, 1]) > _LAST_ROW
    log.flag_where(rule, "the last row must be [0, 0, 0, 1]; is the matrix transposed?", last_row)
