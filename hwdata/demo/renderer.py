"""A ray caster for the demo's scene. Each pixel's ray comes from the lens, so a fisheye is as exact as a pinhole."""

import copy
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch

from hwdata.contract.limits import MAX_SIDE
from hwdata.demo.scene import PARTS, Moment, apply, corners, look_at, moment
from hwdata.geometry import project, unproject
from hwdata.training.options import check_choices, check_integer

CAMERAS = {"ego": "opencv_fisheye4", "exo": "pinhole"}
MASK_CODES = {"hand_left": 1, "hand_right": 2, "box": 3, "background": 4}  # Sleeves stay 0, which is unassigned.

_DEPTH_RANGE = 1.0
_LIGHT = np.array([-0.35, -0.25, 0.9], np.float32)
_TABLE_SIDE, _TEXELS, _SHADOW_TEXELS = 1.6, 1536, 384
_SKINS = [(232, 178, 148), (168, 114, 82), (214, 160, 118)]
_SLEEVES = [(62, 84, 122), (206, 204, 196), (128, 58, 62)]
_PAINTS = {"base": (52, 128, 132), "lid": (226, 222, 206)}
_UNIT_CUBE = corners(np.array([[[-1, -1, -1], [1, 1, 1]]]))[0]


class Frame(NamedTuple):
    """One rendered picture. Hand 0 is the left one, and 3D values are metres in the camera's frame.

    Attributes:
        rgb: uint8 `[H,W,3]`.
        depth: float32 `[H,W]`: Z in whole millimetres, as a sensor gives it; NaN beyond its range.
        mask: uint16 `[H,W]`, of `MASK_CODES`.
        intrinsic, distortion, extrinsic: `[3,3]`, `[4]` or None for a pinhole, and `T_camera_from_world`.
        keypoints_uv, keypoints_xyz, keypoints_visibility: `[2,21,2]`, `[2,21,3]` and bool `[2,21]`.
        scene: What it shows, in the world's frame.
    """

    rgb: np.ndarray
    depth: np.ndarray
    mask: np.ndarray
    intrinsic: np.ndarray
    distortion: np.ndarray | None
    extrinsic: np.ndarray
    keypoints_uv: np.ndarray
    keypoints_xyz: np.ndarray
    keypoints_visibility: np.ndarray
    scene: Moment


class _Lens:
    def __init__(self, model: str, height: int, width: int) -> None:
        focal = np.hypot(height, width) * (0.82 if model == "pinhole" else 0.5)
        self.intrinsic = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
        self.distortion = None if model == "pinhole" else np.array([-0.04, 0.006, -0.001, 0.0002])
        distortion = None if self.distortion is None else torch.from_numpy(self.distortion)
        self._camera = torch.from_numpy(self.intrinsic), distortion, model
        pixels = np.dstack(np.meshgrid(np.arange(width), np.arange(height))).reshape(-1, 2).astype(np.float64)
        self.rays = unproject(torch.from_numpy(pixels), *self._camera)[0].float().numpy().reshape(height, width, 3)

    def project(self, points: np.ndarray) -> np.ndarray:
        """NaN for points that the lens does not see."""
        uv, valid = project(torch.from_numpy(points.reshape(-1, 3)), *self._camera)
        return uv.where(valid[:, None], torch.nan).numpy().reshape(*points.shape[:-1], 2)

    def windows(self, hulls: np.ndarray) -> list[tuple[slice, slice]]:
        """For each set of points `[N,K,3]`, rows and columns that hold its picture, with room for bent edges."""
        uv = self.project(hulls)
        low, high = uv.min(1), uv.max(1)
        margin, size = 2 + 0.05 * (high - low), self.rays.shape[1::-1]
        low = np.nan_to_num(low - margin, nan=0).clip(0, size).astype(int)
        high = np.nan_to_num(high + margin, nan=MAX_SIDE).clip(0, size).astype(int)
        return [(slice(y0, y1), slice(x0, x1)) for (x0, y0), (x1, y1) in zip(low, high, strict=True)]


_lens = lru_cache(len(CAMERAS))(_Lens)


@lru_cache(1)
def _table_top() -> np.ndarray:
    """Planks, and a cutting mat with a grid."""
    rng, side = np.random.default_rng(0), _TEXELS

    def noise(rows: int, columns: int) -> np.ndarray:
        return cv2.resize(rng.standard_normal((rows, columns), np.float32), (side, side), interpolation=cv2.INTER_CUBIC)

    planks = rng.normal(0, 0.05, 12).repeat(side // 12).astype(np.float32)[:, None]
    grain = 1 + planks + 0.05 * noise(260, 10) + 0.04 * noise(700, 50) + 0.03 * noise(12, 12)
    grain[:: side // 12] *= 0.55
    top = grain[..., None] * np.array([158, 126, 94], np.float32)
    mat = top[side // 2 - 144 : side // 2 + 145, side // 2 - 240 : side // 2 + 241]
    mat[:] = np.array([66, 74, 84]) + 3 * noise(900, 900)[: mat.shape[0], : mat.shape[1], None]
    for step, light in ((12, 10), (48, 26)):
        mat[::step] += light
        mat[:, ::step] += light
    return cv2.GaussianBlur(top, (0, 0), 0.7)


def _shadows(capsules: list[tuple[np.ndarray, float]], slabs: list[np.ndarray]) -> np.ndarray:
    """How much light reaches each part of the table."""
    light, scale = np.full((_SHADOW_TEXELS, _SHADOW_TEXELS), 255, np.uint8), _SHADOW_TEXELS / _TABLE_SIDE

    def fall(points: np.ndarray) -> np.ndarray:
        places = points[:, :2] - points[:, 2:] * _LIGHT[:2] / _LIGHT[2]
        return np.rint(places * scale + _SHADOW_TEXELS / 2).astype(np.int32)

    for ends, radius in capsules:
        cv2.polylines(light, [fall(ends)], False, (140,), round(2 * radius * scale))
    for points in slabs:
        cv2.fillConvexPoly(light, cv2.convexHull(fall(points)), (140,))
    return cv2.GaussianBlur(light, (0, 0), 1.6).astype(np.float32) / 255


class _Buffers:
    """For each pixel, the nearest surface so far: its distance along the ray, normal, colour and mask code."""

    def __init__(self, rays: np.ndarray, eye: np.ndarray, shadows: np.ndarray) -> None:
        self.rays, self.eye = rays, eye
        self.distance = eye[2] / np.maximum(-rays[..., 2], np.float32(0.02))
        x, y = ((eye[axis] + self.distance * rays[..., axis]) / _TABLE_SIDE + 0.5 for axis in (0, 1))
        wood = cv2.remap(_table_top(), x * _TEXELS, y * _TEXELS, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        light = cv2.remap(
            shadows, x * _SHADOW_TEXELS, y * _SHADOW_TEXELS, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        self.colour = wood * (light / (1 + 0.5 * np.square(np.square(self.distance))))[..., None]
        self.normal = np.zeros_like(rays)
        self.code = np.full(rays.shape[:2], MASK_CODES["background"], np.uint16)

    def _take(
        self, window: tuple[slice, slice], distance: np.ndarray, colour: tuple[int, ...], code: int
    ) -> np.ndarray:
        nearer = (distance > 0) & (distance < self.distance[window])
        self.distance[window][nearer] = distance[nearer]
        self.colour[window][nearer], self.code[window][nearer] = colour, code
        return nearer

    def capsule(
        self, window: tuple[slice, slice], ends: np.ndarray, radius: float, colour: tuple[int, ...], code: int
    ) -> None:
        """A ray meets a capsule where it meets the ball about the bone's point nearest to its hit on the cylinder."""
        rays, start = self.rays[window], (ends[0] - self.eye).astype(np.float32)
        length = float(np.linalg.norm(ends[1] - ends[0]))
        axis = ((ends[1] - ends[0]) / length).astype(np.float32)
        along, towards, offset = rays @ axis, rays @ start, start @ axis
        a, b = np.maximum(1 - along**2, 1e-7), towards - along * offset
        entry = (b - np.sqrt(np.maximum(b * b - a * (start @ start - offset**2 - radius**2), 0))) / a
        place = (entry * along - offset).clip(0, length)
        middle = towards + place * along
        inside = middle**2 - (start @ start + place * (2 * offset + place)) + radius**2
        distance = np.where(inside > 0, middle - np.sqrt(np.abs(inside)), -1)
        hit = self._take(window, distance, colour, code)
        self.normal[window][hit] = (rays[hit] * distance[hit, None] - start - place[hit, None] * axis) / radius

    def slab(self, window: tuple[slice, slice], pose: np.ndarray, slab: np.ndarray, colour: tuple[int, ...]) -> None:
        rays = self.rays[window] @ pose[:3, :3].astype(np.float32)
        rays[rays == 0] = 1e-9
        low, high = (side / rays for side in (slab - apply(np.linalg.inv(pose), self.eye)).astype(np.float32))
        entries, exits = np.minimum(low, high), np.maximum(low, high)
        distance = np.maximum(np.maximum(entries[..., 0], entries[..., 1]), entries[..., 2])
        hit = self._take(
            window, np.where((distance[..., None] <= exits).all(-1), distance, -1), colour, MASK_CODES["box"]
        )
        self.normal[window][hit] = -np.sign(rays[hit]) * (entries[hit] == distance[hit, None]) @ pose[:3, :3].T

    def shaded(self) -> np.ndarray:
        """Skin takes its neighbours' normals too, which hides the seams between capsules."""
        solid = self.code != MASK_CODES["background"]
        skin = (self.code == MASK_CODES["hand_left"]) | (self.code == MASK_CODES["hand_right"])
        blurred = cv2.GaussianBlur(self.normal * skin[..., None], (0, 0), len(skin) / 200)
        normal = np.where(skin[solid, None], blurred[solid] + 0.15 * self.normal[solid], self.normal[solid])
        normal /= np.linalg.norm(normal, axis=-1, keepdims=True) + 1e-9
        facing = -(normal * self.rays[solid]).sum(-1)
        self.colour[solid] *= (0.3 + 0.48 * (normal @ _LIGHT).clip(0) + 0.32 * facing)[:, None]
        return cv2.GaussianBlur(self.colour, (3, 3), 0.55)


def _render(scene: Moment, lens: _Lens, extrinsic: np.ndarray, take: int, grain: np.ndarray) -> Frame:
    skin, sleeve = _SKINS[take % len(_SKINS)], _SLEEVES[take % len(_SLEEVES)]
    capsules = []
    for side, hand in enumerate(scene.hands):
        arm, code = hand.forearm(side), MASK_CODES["hand_right" if side else "hand_left"]
        capsules += [(ends, float(radius), skin, code) for ends, radius in zip(*hand.capsules(), strict=True)]
        capsules += [(arm[:2], 0.021, skin, code), (arm[1:], 0.029, sleeve, 0)]
    slabs = [(scene.parts[name], slab, _PAINTS[name]) for name, part in PARTS.items() for slab in part]
    slab_corners = [apply(pose, corners(slab[None])[0]) for pose, slab, _ in slabs]

    world_from_camera = np.linalg.inv(extrinsic).astype(np.float32)
    rays = cv2.transform(lens.rays, world_from_camera[:3, :3])
    buffers = _Buffers(rays, world_from_camera[:3, 3], _shadows([item[:2] for item in capsules], slab_corners))
    hulls = [(apply(extrinsic, ends)[:, None] + radius * _UNIT_CUBE).reshape(-1, 3) for ends, radius, *_ in capsules]
    for window, capsule in zip(lens.windows(np.array(hulls)), capsules, strict=True):
        buffers.capsule(window, *capsule)
    for window, slab in zip(lens.windows(apply(extrinsic, np.array(slab_corners))), slabs, strict=True):
        buffers.slab(window, *slab)
    rgb = (buffers.shaded() + grain).clip(0, 255).astype(np.uint8)
    depth = np.where(
        buffers.distance < _DEPTH_RANGE, (buffers.distance * lens.rays[..., 2]).round(3), np.float32("nan")
    )

    xyz = apply(extrinsic, np.array([hand.keypoints for hand in scene.hands]))
    uv, size = lens.project(xyz), np.array(depth.shape[::-1])
    x, y = np.rint(uv).clip(0, size - 1).astype(int).transpose(2, 0, 1)
    own = buffers.code[y, x] == [[MASK_CODES["hand_left"]], [MASK_CODES["hand_right"]]]
    # A joint lies under its own skin, which is thicker at the wrist and the thumb's base.
    under = np.linalg.norm(xyz, axis=-1) - buffers.distance[y, x] < [0.045, 0.035, *[0.024] * 19]
    visible = own & under & (np.abs(uv - (size - 1) / 2) < size / 2).all(-1)
    return Frame(
        rgb, depth, buffers.code, *copy.deepcopy((lens.intrinsic, lens.distortion, extrinsic)), uv, xyz, visible, scene
    )


def render_frames(size: tuple[int, int], num_frames: int, *, camera: str = "exo", take: int = 0) -> Iterator[Frame]:
    """Render consecutive frames, one at a time. The same arguments give the same frames.

    Args:
        size: `(H, W)`.
        num_frames: Any number; the action repeats, but never exactly.
        camera: `exo` is a fixed pinhole across the table, and `ego` a fisheye on the moving head.
        take: Chooses the layout, the timing and the colours. Both cameras of a take see the same scene.
    """
    height, width = size
    for length in size:
        check_integer("each of size", length, 16, MAX_SIDE)
    check_integer("num_frames", num_frames)
    check_choices("camera", camera, CAMERAS)
    lens, rng = _lens(CAMERAS[camera], height, width), np.random.default_rng(take)
    tripod = look_at(np.array([0.12 - 0.1 * (take % 3), 0.24, 0.48]), np.array([0.025, -0.025, 0.055]))
    scenes = (moment(frame, take) for frame in range(num_frames))
    return (
        _render(scene, lens, scene.head if camera == "ego" else tripod, take, _grain(rng, height, width))
        for scene in scenes
    )


def _grain(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    return 1.5 * rng.standard_normal((height, width, 1), np.float32)
