"""Carrying pixels from a source frame into a virtual camera, in one resampling, from only the region that is needed."""

import math
from abc import ABC, abstractmethod

import cv2
import numpy as np

from hwdata.geometry import project
from hwdata.training.virtual_camera import VirtualCameras
from hwdata.video.ffv1 import Region

_GRID = (
    8  # A lens is evaluated every this many output pixels; between them it is linear to a few hundredths of a pixel.
)
_FAR = -1e4  # A place outside every picture.
_LEAST_SIGMA = 0.3


class Resampler(ABC):
    """For one frame. Sources are the pixels of `region` alone, or of the whole frame if that is None.

    Attributes:
        empty: The output shows nothing of the source.
        copies: The output is the source as it is, so a decoder can write straight to it.
    """

    region: Region | None = None
    empty = copies = False

    @abstractmethod
    def smooth(self, source: np.ndarray, out: np.ndarray) -> None:
        """Interpolate, without aliasing. What lies outside the source becomes 0."""

    @abstractmethod
    def nearest(self, source: np.ndarray, out: np.ndarray, outside: float) -> None: ...

    @abstractmethod
    def inside(self, out: np.ndarray) -> None:
        """Mark the output pixels that show the source."""

    def depth(self, source: np.ndarray, out: np.ndarray) -> None:
        self.nearest(source, out, math.nan)


class Resize(Resampler):
    """A whole frame fitted into the output, with OpenCV's area filter when it shrinks."""

    def __init__(self, size: tuple[int, int], fitted: Region, out_size: tuple[int, int]) -> None:
        x0, y0, x1, y1 = fitted
        self._size, self._window = (x1 - x0, y1 - y0), (slice(y0, y1), slice(x0, x1))
        self._padded, self._shrinks = self._size != out_size, x1 - x0 < size[0] or y1 - y0 < size[1]
        self.copies = size == self._size == out_size

    def _resize(self, source: np.ndarray, out: np.ndarray, outside: float, interpolation: int) -> None:
        if self._padded:
            out.fill(outside)
        out[self._window] = cv2.resize(source, self._size, interpolation=interpolation)

    def smooth(self, source: np.ndarray, out: np.ndarray) -> None:
        self._resize(source, out, 0, cv2.INTER_AREA if self._shrinks else cv2.INTER_LINEAR)

    def nearest(self, source: np.ndarray, out: np.ndarray, outside: float) -> None:
        self._resize(source, out, outside, cv2.INTER_NEAREST_EXACT)

    def inside(self, out: np.ndarray) -> None:
        out.fill(False)
        out[self._window] = True


class _Warp(Resampler):
    """`bounds` are the extremes `(x0, y0, x1, y1)` of the source positions, and `shrink` is their spacing."""

    def __init__(self, size: tuple[int, int], bounds: list[float], shrink: float) -> None:
        # Together with bilinear interpolation, this blur has the variance of a triangle filter one output pixel wide.
        self._variance = max(shrink**2 - 1, 0) / 6
        margin = 1 + (3 * math.sqrt(self._variance) + 1 if self._variance > _LEAST_SIGMA**2 else 0)
        (left, top, right, bottom), (width, height) = bounds, size
        self._covered = left >= -0.5 and top >= -0.5 and right < width - 0.5 and bottom < height - 0.5
        x0, y0 = max(math.floor(left - margin), 0), max(math.floor(top - margin), 0)
        x1, y1 = min(math.ceil(right + margin) + 1, width), min(math.ceil(bottom + margin) + 1, height)
        self._corner, self._shape, self.empty = (x0, y0), (y1 - y0, x1 - x0), x0 >= x1 or y0 >= y1
        self.region = None if (x0, y0, x1, y1) == (0, 0, width, height) else (x0, y0, x1, y1)

    @abstractmethod
    def _sample(self, source: np.ndarray, out: np.ndarray, scale: float, interpolation: int, outside: float) -> None:
        """Read `source`, which is the region at `scale` times its size."""

    def smooth(self, source: np.ndarray, out: np.ndarray) -> None:
        variance, scale = self._variance, 1.0
        while variance >= 1 and min(source.shape[:2]) > 1:  # Halving blurs with a variance of 1, and costs far less.
            source, variance, scale = cv2.pyrDown(source), (variance - 1) / 4, scale / 2
        if (sigma := math.sqrt(min(variance, 1))) > _LEAST_SIGMA:
            taps = 3 if sigma < 0.7 else 5
            source = cv2.GaussianBlur(source, (taps, taps), sigma)
        self._sample(source, out, scale, cv2.INTER_LINEAR, 0)

    def nearest(self, source: np.ndarray, out: np.ndarray, outside: float) -> None:
        self._sample(source, out, 1, cv2.INTER_NEAREST, outside)

    def inside(self, out: np.ndarray) -> None:
        if self._covered or self.empty:
            out.fill(self._covered)
        else:
            self.nearest(np.ones(self._shape, np.uint8), out.view(np.uint8), 0)


class AffineWarp(_Warp):
    def __init__(self, size: tuple[int, int], bounds: list[float], shrink: float, to_source: np.ndarray) -> None:
        super().__init__(size, bounds, shrink)
        self._matrix = to_source[:2].copy()
        self._matrix[:, 2] -= self._corner

    def _sample(self, source: np.ndarray, out: np.ndarray, scale: float, interpolation: int, outside: float) -> None:
        matrix, flags = self._matrix * scale, interpolation | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(source, matrix, out.shape[1::-1], out, flags, cv2.BORDER_CONSTANT, outside)


class LensWarp(_Warp):
    """`grid` holds the source positions of `_grid_points`, NaN where the lens does not see."""

    def __init__(self, size: tuple[int, int], grid: np.ndarray, to_rays: np.ndarray) -> None:
        seen = grid[~np.isnan(grid[..., 0])]
        row, column = grid.shape[0] // 2, grid.shape[1] // 2
        steps = grid[[row - 1, row], [column, column - 1]] - grid[row, column]
        shrink = float(np.nan_to_num(np.hypot(*steps.T)).max()) / _GRID
        super().__init__(size, [*seen.min(0).tolist(), *seen.max(0).tolist()] if len(seen) else [_FAR] * 4, shrink)
        self._covered &= seen.size == grid.size
        self._grid, self._to_rays = (grid - self._corner).astype(np.float32), to_rays
        self._map: np.ndarray | None = None

    def _sample(self, source: np.ndarray, out: np.ndarray, scale: float, interpolation: int, outside: float) -> None:
        if self._map is None:
            fine = cv2.resize(self._grid, None, fx=_GRID, fy=_GRID, interpolation=cv2.INTER_LINEAR)
            if not self._covered:
                fine = cv2.patchNaNs(fine, _FAR).clip(_FAR, 3e4)
            self._map = fine[_GRID : _GRID + out.shape[0], _GRID : _GRID + out.shape[1]]
        places = self._map if scale == 1 else self._map * scale
        cv2.remap(source, places, None, interpolation, out, cv2.BORDER_CONSTANT, outside)  # type: ignore[call-overload]

    def depth(self, source: np.ndarray, out: np.ndarray) -> None:
        """Depth is Z, so it changes when the camera turns: by the Z, in the old frame, of each new pixel's ray."""
        super().depth(source, out)
        across, down, base = self._to_rays[2].astype(np.float32)
        columns, rows = (np.arange(length, dtype=np.float32) for length in out.shape[::-1])
        old_z = (across * columns + base) + down * rows[:, None]
        out /= np.where(old_z > 1e-6, old_z, np.float32(np.nan))


def _grid_points(size: tuple[int, int]) -> np.ndarray:
    """The output pixels `[h,w,3]` that `cv2.resize` takes a grid's nodes to lie at, with one more ring around them."""
    across, down = ((np.arange(-(-length // _GRID) + 2) - 0.5) * _GRID - 0.5 for length in size)
    return np.stack(np.broadcast_arrays(across, down[:, None], 1.0), -1)


def resamplers(cameras: VirtualCameras, sizes: np.ndarray) -> list[Resampler]:
    """One for each camera, whose source frames have `sizes` `[N,2]`."""
    listed = [(width, height) for width, height in sizes.tolist()]
    if cameras.fitted is not None:
        return [
            Resize(size, fitted, cameras.size) for size, fitted in zip(listed, cameras.fitted.tolist(), strict=True)
        ]
    to_source, (width, height) = np.linalg.inv(cameras.from_source), cameras.size
    corners = to_source[:, :2] @ np.array([[0, 0, width - 1, width - 1], [0, height - 1, 0, height - 1], [1, 1, 1, 1]])
    bounds = np.hstack([corners.min(2), corners.max(2)]).tolist()
    shrinks = np.linalg.norm(to_source[:, :2, :2], axis=1).max(1).tolist()
    grids = {}
    if len(lensed := np.flatnonzero(cameras.through_lens)):
        points = _grid_points(cameras.size)
        rays = (points.reshape(-1, 3) @ to_source[lensed].swapaxes(1, 2)).astype(np.float32)
        places, seen = cameras.through(project, rays, lensed)
        places[~seen] = np.nan
        grids = dict(zip(lensed.tolist(), places.reshape(len(lensed), *points.shape[:2], 2), strict=True))
    return [
        LensWarp(size, grids[i], to_source[i]) if i in grids else AffineWarp(size, bounds[i], shrinks[i], to_source[i])
        for i, size in enumerate(listed)
    ]
