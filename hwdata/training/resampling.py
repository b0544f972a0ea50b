"""Carrying pixels from a source frame into a virtual camera, in one resampling, from only the region that is needed."""

import math
from abc import ABC, abstractmethod

import cv2
import numpy as np
import torch
from torch.nn.functional import interpolate

from hwdata.geometry import project
from hwdata.training.virtual_camera import VirtualCameras
from hwdata.video.ffv1 import Region

_FAR = -1e4  # A place outside every picture.
_LEAST_VARIANCE = 0.09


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
    """A whole frame fitted into the output, by the antialiased bilinear filter of Pillow and torchvision."""

    def __init__(self, size: tuple[int, int], fitted: Region, out_size: tuple[int, int]) -> None:
        x0, y0, x1, y1 = fitted
        self._size, self._window = (x1 - x0, y1 - y0), (slice(y0, y1), slice(x0, x1))
        self._padded, self.copies = self._size != out_size, size == self._size == out_size

    def _place(self, resized: np.ndarray, out: np.ndarray, outside: float) -> None:
        if self._padded:
            out.fill(outside)
        out[self._window] = resized

    def smooth(self, source: np.ndarray, out: np.ndarray) -> None:
        # On channels-last uint8, torch is several times faster than OpenCV's area filter, and aliases less.
        picture = torch.from_numpy(np.atleast_3d(source))[None].permute(0, 3, 1, 2)
        resized = interpolate(picture, self._size[::-1], mode="bilinear", antialias=True)
        self._place(resized[0].permute(1, 2, 0).numpy(), np.atleast_3d(out), 0)

    def nearest(self, source: np.ndarray, out: np.ndarray, outside: float) -> None:
        self._place(cv2.resize(source, self._size, interpolation=cv2.INTER_NEAREST_EXACT), out, outside)

    def inside(self, out: np.ndarray) -> None:
        out.fill(False)
        out[self._window] = True


def _low_pass(shrink: float, size: tuple[int, int]) -> tuple[int, int, float]:
    """How often to halve a source, and the radius and sigma of the Gaussian that follows.

    Together with bilinear interpolation, they have about the variance of a triangle filter one output pixel wide.
    """
    halvings, variance = 0, (shrink**2 - 1) / 6
    while variance >= 1 and 2**halvings < min(size):  # Halving blurs with a variance of 1, and costs far less.
        halvings, variance = halvings + 1, (variance - 1) / 4
    if variance < _LEAST_VARIANCE:
        return halvings, 0, 0
    if variance > 0.75:
        return halvings, 2, math.sqrt(min(variance, 1))
    # A narrow Gaussian loses variance when it is sampled. This one gives the taps (v/2, 1-v, v/2), which at v = 0.5
    # remove the finest stripes altogether.
    variance = min(variance, 0.5)
    return halvings, 1, (2 * math.log(2 / variance - 2)) ** -0.5


class _Warp(Resampler):
    """`bounds` are the extremes `(x0, y0, x1, y1)` of the source positions, and `shrink` is their spacing."""

    def __init__(self, size: tuple[int, int], bounds: list[float], shrink: float) -> None:
        self._halvings, self._radius, self._sigma = _low_pass(shrink, size)
        # The region holds all that the filters read, and starts where a halving of the whole frame has a pixel.
        unit = 2**self._halvings
        margin = unit * (self._radius + 3) - 2
        (left, top, right, bottom), (width, height) = bounds, size
        self._covered = left > -0.5 and top > -0.5 and right < width - 0.5 and bottom < height - 0.5
        x0, y0 = (max(math.floor((low - margin) / unit) * unit, 0) for low in (left, top))
        x1, y1 = min(math.ceil(right + margin) + 1, width), min(math.ceil(bottom + margin) + 1, height)
        self._corner, self._shape, self.empty = (x0, y0), (y1 - y0, x1 - x0), x0 >= x1 or y0 >= y1
        self.region = None if (x0, y0, x1, y1) == (0, 0, width, height) else (x0, y0, x1, y1)
        self._inside: np.ndarray | None = None

    @abstractmethod
    def _sample(
        self, source: np.ndarray, out: np.ndarray, scale: float, interpolation: int, border: int, outside: float = 0
    ) -> None:
        """Read `source`, which is the region at `scale` times its size."""

    def smooth(self, source: np.ndarray, out: np.ndarray) -> None:
        for _ in range(self._halvings):
            source = cv2.pyrDown(source)
        if self._radius:
            source = cv2.GaussianBlur(source, (2 * self._radius + 1,) * 2, self._sigma)
        # A black border would darken the frame's edge, and bleed into the padding.
        extended = out if self._covered else np.empty_like(out)
        self._sample(source, extended, 0.5**self._halvings, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
        if not self._covered:
            out.fill(0)
            cv2.copyTo(extended, self._shown(out.shape[:2]), out)

    def nearest(self, source: np.ndarray, out: np.ndarray, outside: float) -> None:
        self._sample(source, out, 1, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, outside)

    def _shown(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._inside is None:
            self._inside = np.empty(shape, np.uint8)
            self.nearest(np.ones(self._shape, np.uint8), self._inside, 0)
        return self._inside

    def inside(self, out: np.ndarray) -> None:
        out[...] = self._covered if self._covered or self.empty else self._shown(out.shape).view(bool)


class AffineWarp(_Warp):
    def __init__(self, size: tuple[int, int], bounds: list[float], shrink: float, to_source: np.ndarray) -> None:
        super().__init__(size, bounds, shrink)
        self._matrix = to_source[:2].copy()
        self._matrix[:, 2] -= self._corner

    def _sample(
        self, source: np.ndarray, out: np.ndarray, scale: float, interpolation: int, border: int, outside: float = 0
    ) -> None:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(source, self._matrix * scale, out.shape[1::-1], out, flags, border, outside)


class LensWarp(_Warp):
    """`grid` holds the source positions of `_grid_points` that lie `step` apart, NaN where the lens does not see."""

    def __init__(self, size: tuple[int, int], grid: np.ndarray, step: int, to_rays: np.ndarray) -> None:
        seen = grid[~np.isnan(grid[..., 0])]
        # A pinhole's pixels are widest in its middle. Neighbours that the lens does not see are passed over.
        middle = len(grid) // 2
        around = grid[[middle - 1, middle + 1, middle, middle], [middle, middle, middle - 1, middle + 1]]
        shrink = float(np.fmax.reduce(np.hypot(*(around - grid[middle, middle]).T), initial=0)) / step
        super().__init__(size, [*seen.min(0).tolist(), *seen.max(0).tolist()] if len(seen) else [_FAR] * 4, shrink)
        self._covered &= seen.size == grid.size
        self._grid, self._step, self._to_rays = (grid - self._corner).astype(np.float32), step, to_rays
        self._map: np.ndarray | None = None

    def _sample(
        self, source: np.ndarray, out: np.ndarray, scale: float, interpolation: int, border: int, outside: float = 0
    ) -> None:
        if self._map is None:
            step = self._step
            fine = cv2.resize(self._grid, None, fx=step, fy=step, interpolation=cv2.INTER_LINEAR)
            if not self._covered:
                fine = cv2.patchNaNs(fine, _FAR).clip(_FAR, 3e4)
            self._map = fine[step : step + out.shape[0], step : step + out.shape[1]]
        places = self._map if scale == 1 else self._map * scale
        cv2.remap(source, places, None, interpolation, out, border, outside)  # type: ignore[call-overload]

    def depth(self, source: np.ndarray, out: np.ndarray) -> None:
        """Depth is Z, so it changes when the camera turns: by the Z, in the old frame, of each new pixel's ray."""
        super().depth(source, out)
        across, down, base = self._to_rays[2].astype(np.float32)
        columns, rows = (np.arange(length, dtype=np.float32) for length in out.shape[::-1])
        old_z = (across * columns + base) + down * rows[:, None]
        out /= np.where(old_z > 1e-6, old_z, np.float32(np.nan))


def _grid_points(size: tuple[int, int], step: int) -> np.ndarray:
    """The output pixels `[h,w,3]` that `cv2.resize` takes a grid's nodes to lie at, with one more ring around them."""
    across, down = ((np.arange(-(-length // step) + 2) - 0.5) * step - 0.5 for length in size)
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
    # A lens is evaluated on a grid. Between its nodes, a straight line is off by about step^2 / (8 f) output pixels.
    grids, step = {}, min(max(width // 32, 1), 8)
    if len(lensed := np.flatnonzero(cameras.through_lens)):
        points = _grid_points(cameras.size, step)
        rays = (points.reshape(-1, 3) @ to_source[lensed].swapaxes(1, 2)).astype(np.float32)
        places, seen = cameras.through(project, rays, lensed)
        places[~seen] = np.nan
        grids = dict(zip(lensed.tolist(), places.reshape(len(lensed), *points.shape[:2], 2), strict=True))
    return [
        LensWarp(size, grids[i], step, to_source[i])
        if i in grids
        else AffineWarp(size, bounds[i], shrinks[i], to_source[i])
        for i, size in enumerate(listed)
    ]
