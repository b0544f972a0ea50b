"""The formula of each camera model, between the camera frame and the image plane that K then scales to pixels.

Components lead here, which keeps every operation contiguous: points are [3,B,N], plane positions [2,B,N],
Jacobians [2,2,B,N] and coefficients [C,B,1], for B cameras. Where the returned mask is false, values may be anything.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from hwdata.geometry.tensors import safe_sqrt

_NEAREST = 1e-9  # Metres. Anything closer to the camera's plane would overflow a float32 gradient.
_TABLE_SIZE = 128
_NEWTON_STEPS = 20


class Lens(ABC):
    """B cameras of one model."""

    width = 0  # How many coefficients the model has.
    vectors: tuple[tuple[int, int], ...] = ()  # The pairs of them that are the x and y of a vector.

    def __init__(self, coefficients: Tensor) -> None:
        self.coefficients = coefficients

    @abstractmethod
    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return plane positions and where they hold."""

    @abstractmethod
    def unproject(self, plane: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit rays and where they hold."""


class Pinhole(Lens):
    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return points[:2] / points[2], points[2] > _NEAREST

    def unproject(self, plane: Tensor) -> tuple[Tensor, Tensor]:
        rays = _unit(plane, torch.ones_like(plane[0]))
        return rays, rays[2] > 0


class Eucm(Lens):
    """The enhanced unified camera model, which can see beyond 90 degrees."""

    width = 2

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta = self.coefficients
        z = points[2]
        distance = (beta * _dot(points[:2], points[:2]) + z * z).sqrt()
        divisor = torch.lerp(z, distance, alpha)
        # For alpha > 0.5 the image radius peaks, and then shrinks again, where the second term reaches zero.
        return points[:2] / divisor, (divisor > _NEAREST) & (torch.lerp(distance, z, alpha) > 0)

    def unproject(self, plane: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta = self.coefficients
        squared = beta * _dot(plane, plane)
        discriminant = 1 - (2 * alpha - 1) * squared
        z = (1 - alpha * alpha * squared) / (1 - alpha + alpha * discriminant.sqrt())
        return _unit(plane, z), discriminant > 0


class _PolynomialLens(Lens):
    """An ideal projection and then a polynomial, which is one-to-one only out to some radius.

    A table of the radial curve finds that radius and seeds the inverse. The Jacobian at each point places the fold
    exactly, and also finds folds that the tangential and thin-prism terms make.
    """

    @abstractmethod
    def _ideal(self, tangent: Tensor) -> Tensor:
        """The undistorted position of (X/Z, Y/Z)."""

    @abstractmethod
    def _rays(self, ideal: Tensor) -> Tensor:
        """The unit rays of undistorted positions."""

    @abstractmethod
    def _radii(self) -> Tensor:
        """Undistorted radii [_TABLE_SIZE] at even angles from the axis to the edge of the model's domain."""

    @abstractmethod
    def _gain(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        """The radial factor at a squared radius, and its derivative by that."""

    def _distort(self, ideal: Tensor) -> tuple[Tensor, Tensor]:
        """The distorted position and its Jacobian."""
        gain, slope = self._gain(_dot(ideal, ideal))
        return ideal * gain, _diagonal(gain) + _outer(2 * slope * ideal, ideal)

    @torch.no_grad()
    def _table(self) -> tuple[Tensor, Tensor, Tensor]:
        """Undistorted radii [S], distorted radii [B,S], and the index [B,1] of the first sample past the fold."""
        radii = self._radii()
        distorted = radii * self._gain(radii * radii)[0]
        rising = (distorted.diff() > 0).cumprod(-1).sum(-1, keepdim=True)
        return radii, distorted, (rising + 1).clamp_max(_TABLE_SIZE - 1)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        ideal = self._ideal(points[:2] / points[2])
        plane, jacobian = self._distort(ideal)
        radii, _, end = self._table()
        return plane, (points[2] > _NEAREST) & _unfolded(ideal, jacobian, radii[end])

    def unproject(self, plane: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            radii, distorted, end = self._table()
            limit = radii[end]
            # Start below the answer and short of the fold: from there Newton's method stays on the right branch.
            seeds = distorted.masked_fill(torch.arange(_TABLE_SIZE, device=end.device) >= end - 1, math.inf)
            radius = safe_sqrt(_dot(plane, plane)).contiguous()
            below = (torch.searchsorted(seeds, radius) - 1).clamp(0, _TABLE_SIZE - 1)
            ideal = plane * (radii[below] / radius)
            tolerance = ((1e-11 if plane.dtype == torch.float64 else 1e-5) * (1 + radius)).square()
            for step in range(_NEWTON_STEPS + 1):
                reached, jacobian = self._distort(ideal)
                error = reached - plane
                inside, close = _unfolded(ideal, jacobian, limit), _dot(error, error) < tolerance
                moving = inside & ~close
                if step == _NEWTON_STEPS or not moving.any():
                    break
                ideal = torch.where(moving, ideal - _solve(jacobian, error), ideal)
        if torch.is_grad_enabled() and (plane.requires_grad or self.coefficients.requires_grad):
            error = self._distort(ideal)[0] - plane
        # One more step polishes the root, and its gradient is that of the implicit function.
        return self._rays(ideal - _solve(jacobian, error)), inside & close


class Rational8(_PolynomialLens):
    """OpenCV's rational model: k1 k2 p1 p2 k3 k4 k5 k6."""

    width = 8
    vectors = ((3, 2),)

    def _ideal(self, tangent: Tensor) -> Tensor:
        return tangent

    def _rays(self, ideal: Tensor) -> Tensor:
        return _unit(ideal, torch.ones_like(ideal[0]))

    def _radii(self) -> Tensor:
        return _angles(math.radians(89.9), self.coefficients).tan()

    def _gain(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        k1, k2, _, _, k3, k4, k5, k6 = self.coefficients
        above, above_slope = _polynomial(squared, k1, k2, k3)
        below, below_slope = _polynomial(squared, k4, k5, k6)
        gain = above / below
        return gain, (above_slope - gain * below_slope) / below

    def _distort(self, ideal: Tensor) -> tuple[Tensor, Tensor]:
        radial, jacobian = super()._distort(ideal)
        shift, shift_jacobian = _tangential(ideal, self.coefficients[2:4].flip(0))  # OpenCV lists y's term first.
        return radial + shift, jacobian + shift_jacobian


class Fisheye4(_PolynomialLens):
    """OpenCV's fisheye model, a polynomial in the angle from the axis: k1 k2 k3 k4."""

    width = 4

    def _ideal(self, tangent: Tensor) -> Tensor:
        radius = safe_sqrt(_dot(tangent, tangent))
        return tangent * (radius.atan() / radius)

    def _rays(self, ideal: Tensor) -> Tensor:
        angle = safe_sqrt(_dot(ideal, ideal))
        return torch.cat([ideal * (angle.sin() / angle), angle.cos()[None]])

    def _radii(self) -> Tensor:
        return _angles(math.pi / 2, self.coefficients)

    def _gain(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        return _polynomial(squared, *self.coefficients[:6])


class Fisheye624(Fisheye4):
    """Project Aria's model: k0..k5 p0 p1 s0..s3. The p and s terms act on the radially distorted position."""

    width = 12
    vectors = ((6, 7), (8, 10), (9, 11))

    def _distort(self, ideal: Tensor) -> tuple[Tensor, Tensor]:
        radial, radial_jacobian = super()._distort(ideal)
        shift, shift_jacobian = _tangential(radial, self.coefficients[6:8])
        squared = _dot(radial, radial)
        quartic = self.coefficients[9::2] * squared
        prism = self.coefficients[8::2] + quartic
        shift_jacobian = shift_jacobian + _outer(2 * (prism + quartic), radial)
        chained = (shift_jacobian[:, :, None] * radial_jacobian).sum(1)
        return radial + shift + prism * squared, radial_jacobian + chained


def _angles(last: float, like: Tensor) -> Tensor:
    return torch.linspace(0, last, _TABLE_SIZE, dtype=like.dtype, device=like.device)


def _polynomial(x: Tensor, *coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """1 + c0 x + c1 x^2 + ... and its derivative, by Horner's rule."""
    value = slope = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = torch.addcmul(coefficient, value, x)
        slope = torch.addcmul(value, slope, x)
    return 1 + value * x, slope


def _tangential(position: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The Brown-Conrady decentring shift p |m|^2 + 2 m (p . m) at position m, and its Jacobian."""
    along, mixed = 2 * _dot(p, position), _outer(2 * p, position)
    return p * _dot(position, position) + position * along, mixed + mixed.transpose(0, 1) + _diagonal(along)


def _unfolded(ideal: Tensor, jacobian: Tensor, limit: Tensor) -> Tensor:
    """Whether a position is short of the fold, with the image there neither mirrored nor turned around."""
    a, b, c, d = jacobian.flatten(0, 1)
    return (_dot(ideal, ideal) < limit * limit) & (a * d > b * c) & (a + d > 0)


def _solve(matrix: Tensor, vector: Tensor) -> Tensor:
    a, b, c, d = matrix.flatten(0, 1)
    x, y = vector
    return torch.stack([d * x - b * y, a * y - c * x]) / (a * d - b * c)


def _unit(xy: Tensor, z: Tensor) -> Tensor:
    return torch.cat([xy, z[None]]) / (_dot(xy, xy) + z * z).sqrt()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.addcmul(a[0] * b[0], a[1], b[1])


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, None] * b


def _diagonal(value: Tensor) -> Tensor:
    return torch.eye(2, dtype=value.dtype, device=value.device)[..., None, None] * value
