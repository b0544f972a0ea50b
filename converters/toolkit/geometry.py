"""`hwdata.geometry` for converters: NumPy in, float64 NumPy out, and NaN for whatever is invalid."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import hwdata
from hwdata.contract.errors import WarehouseError
from hwdata.writing.view import ViewWriter


def through_torch(function: Callable[..., Any], *arrays: Any, **options: Any) -> np.ndarray:
    import torch

    return function(*(torch.from_numpy(np.array(array, np.float64)) for array in arrays), **options).numpy()


def rotation_matrix(axis_angle: Any) -> np.ndarray:
    """`[...,3]` in radians to `[...,3,3]`."""
    return through_torch(hwdata.geometry.axis_angle_to_matrix, axis_angle)


def axis_angle(matrix: Any) -> np.ndarray:
    """`[...,3,3]` to `[...,3]`."""
    return through_torch(hwdata.geometry.matrix_to_axis_angle, matrix)


def quaternion_matrix(quaternion: Any, order: Literal["wxyz", "xyzw"]) -> np.ndarray:
    """`[...,4]`, of any length, to `[...,3,3]`."""
    return through_torch(hwdata.geometry.quaternion_to_matrix, quaternion, order=order)


def rigid(rotation: Any, translation: Any = None) -> np.ndarray:
    """`[...,4,4]` from `[...,3,3]` and `[...,3]`, or from `[R|t]` `[...,3,4]` alone."""
    if translation is None:
        rotation, translation = np.asarray(rotation)[..., :3, :3], np.asarray(rotation)[..., :3, 3]
    return through_torch(hwdata.geometry.make_transform, rotation, translation)


def invert(transform: Any) -> np.ndarray:
    """`T_a_from_b` `[...,4,4]` to `T_b_from_a`."""
    return through_torch(hwdata.geometry.invert_transform, transform)


def _by_frame(array: Any, rank: int, points: np.ndarray) -> np.ndarray:
    """Line up the leading axes of a camera's or a pose's array with the first ones of `points` `[...,N,3]`."""
    array = np.asarray(array)
    leading = array.shape[: array.ndim - rank]
    return array.reshape(*leading, *[1] * (points.ndim - 2 - len(leading)), *array.shape[len(leading) :])


def move_points(transform: Any, points: Any) -> np.ndarray:
    """Apply `[4,4]`, or one `[T,4,4]` for each frame, to `[T,...,N,3]` or to fixed points `[N,3]`."""
    points = np.asarray(points)
    return through_torch(hwdata.geometry.transform_points, _by_frame(transform, 2, points), points)


def pinhole(fx: Any, fy: Any, cx: Any, cy: Any) -> np.ndarray:
    """K `[...,3,3]`."""
    entries = np.stack(np.broadcast_arrays(fx, 0.0, cx, 0.0, fy, cy, 0.0, 0.0, 1.0), -1)
    return entries.reshape(*entries.shape[:-1], 3, 3)


def project(points: Any, intrinsic: Any, distortion: Any = None, model: str = "pinhole") -> np.ndarray:
    """The pixels of camera-frame points `[T,...,N,3]`, by a calibration as the view stores it, fixed or by frame."""

    def pixels(xyz: Any, *calibration: Any) -> Any:
        uv, valid = hwdata.geometry.project(xyz, *hwdata.geometry.unpack_intrinsic(model, *calibration), model)
        return uv.masked_fill(~valid[..., None], np.nan)

    points = np.asarray(points)
    calibration = [_by_frame(intrinsic, 1 if model in ("fisheye624", "eucm") else 2, points)]
    calibration += [] if distortion is None else [_by_frame(distortion, 1, points)]
    return through_torch(pixels, points, *calibration)


def repeat(value: Any, count: int) -> np.ndarray:
    """A fixed calibration, once for each frame."""
    return np.broadcast_to(value, (count, *np.shape(value)))


def nan_where(invalid: Any, values: Any) -> np.ndarray:
    """`values` with NaN wherever `invalid`, which has its first axes, is true: placeholders, failed QA."""
    values = np.array(values, np.float64)
    values[np.asarray(invalid, bool)] = np.nan
    return values


def take_rows(values: Any, rows: np.ndarray) -> np.ndarray:
    """These rows of `values`, with NaN for one that is negative or beyond the last."""
    values = np.asarray(values, np.float64)
    taken, found = np.full((len(rows), *values.shape[1:]), np.nan), (rows >= 0) & (rows < len(values))
    taken[found] = values[rows[found]]
    return taken


def two_slots(left: Any = None, right: Any = None) -> np.ndarray:
    """`[T,2,...]` from each hand's `[T,...]`. A hand that is not given is NaN."""
    absent = np.full(np.shape(right if left is None else left), np.nan)
    return np.stack([absent if hand is None else np.asarray(hand, np.float64) for hand in (left, right)], 1)


def check_residual(view: ViewWriter, name: str, one: Any, other: Any, *, limit: float, unit: str) -> float:
    """Compare points `[...,D]` that the source stores twice, wherever both are finite, and report the distances.

    A median above `limit` means that a convention is not what the converter assumes, and fails the view; single bad
    frames do not. Hands `[T,2,K,D]` are judged apart. Returns the largest distance, or NaN if nothing was compared.
    """
    distances = np.linalg.norm(np.asarray(one, np.float64) - np.asarray(other, np.float64), axis=-1)
    groups = {name: distances}
    if distances.ndim == 3 and distances.shape[1] == 2:
        groups = {f"{name}, left": distances[:, 0], f"{name}, right": distances[:, 1]}
    largest = []
    for title, group in groups.items():
        if (known := group[np.isfinite(group)]).size:
            median = float(np.median(known))
            largest.append(float(known.max()))
            figures = {"points": known.size, "median": median, "max": largest[-1], "limit": limit, "unit": unit}
            view.report.setdefault("residuals", {})[title] = figures
            if median > limit:
                raise WarehouseError(
                    f"{title}: the median distance is {median:.3g} {unit}, above the limit of {limit:g}. The source "
                    "stores this twice and the two disagree: check that these are the official, unedited files."
                )
    return max(largest, default=np.nan)
