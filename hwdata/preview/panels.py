"""The pictures of one sample: RGB with its labels drawn on, depth, and masks."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch

from hwdata.contract.wavefront import Mesh
from hwdata.geometry import CAMERA_MODELS, project
from hwdata.preview import paint
from hwdata.preview.paint import HAND_COLOURS, Colour, State
from hwdata.preview.tracks import Arrays, Track
from hwdata.reading.columns import is_hidden

_BONES = [(0 if joint % 4 == 1 else joint - 1, joint) for joint in range(1, 21)]
_AXIS_METRES = 0.05
_COARSE_FACES = 2000


def has_camera(sample: Arrays) -> bool:
    return bool(sample.get("intrinsic_valid", False))


def _project(sample: Arrays, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    camera = (torch.from_numpy(sample[key]) for key in ("intrinsic", "distortion", "camera_model"))
    uv, valid = project(torch.from_numpy(points.reshape(-1, 3)), *camera)
    return uv.numpy().reshape(*points.shape[:-1], 2), valid.numpy().reshape(points.shape[:-1])


def keypoint_states(sample: Arrays, slot: int) -> list[State]:
    valid = sample["keypoints_uv_valid"][slot] | sample["keypoints_xyz_valid"][slot]
    hidden = is_hidden(sample, "keypoints_visibility")[slot] | is_hidden(sample, "hand_visibility")[slot]
    return [("invisible" if unseen else "valid") if ok else "invalid" for ok, unseen in zip(valid, hidden, strict=True)]


def mano_is_placed(sample: Arrays, slot: int) -> bool:
    return all(sample[f"mano{part}_valid"][slot] for part in ("", "_betas", "_translation"))


class Panel:
    """A sample's picture, scaled to fit `(width, height)` with its aspect kept."""

    def __init__(self, sample: Arrays, width: int, height: int) -> None:
        self._sample, source = sample, sample["image_size"]
        self._size = np.rint(source * min(width / source[0], height / source[1])).clip(1).astype(int)
        self._scale = self._size / source

    def _resized(self, pixels: np.ndarray, interpolation: int = cv2.INTER_NEAREST_EXACT) -> np.ndarray:
        return cv2.resize(np.ascontiguousarray(pixels), self._size.tolist(), interpolation=interpolation)

    def _hatched(self, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        paint.hatch(image, self._resized(valid.astype(np.uint8)) == 0)
        return image

    def _place(self, uv: np.ndarray) -> np.ndarray:
        return (uv + 0.5) * self._scale - 0.5

    def depth(self) -> tuple[np.ndarray, str]:
        """The picture, and the range that its colours span: all but the nearest and farthest hundredth."""
        depth, valid = self._sample["depth"], self._sample["depth_valid"]
        near, far = np.percentile(depth[valid], [1, 99]) if valid.any() else (1, 1)
        # Logarithmic, which leaves more colours for what is near.
        levels = 235 - 215 * np.log(self._resized(depth).clip(near, far) / near) / max(np.log(far / near), 1e-6)
        colours = cv2.cvtColor(cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
        return self._hatched(colours, valid), f"depth {near:.2f}-{far:.2f} m" if valid.any() else "depth: invalid"

    def masks(self) -> tuple[np.ndarray, str]:
        sample = self._sample
        shade = np.subtract(paint.FOREGROUND, paint.BACKGROUND) * self._resized(sample["foreground"])[..., None]
        image = (paint.BACKGROUND + shade).astype(np.uint8)
        for slot, mask in enumerate(sample["object_mask"]):
            image[self._resized(mask.astype(np.uint8)) > 0] = paint.object_colour(slot)
        for side, mask in zip(sample["hands"], sample["hand_mask"], strict=True):
            image[self._resized(mask.astype(np.uint8)) > 0] = HAND_COLOURS[side]
        valid = sample["foreground_valid"] | sample["hand_mask_valid"].any(0) | sample["object_mask_valid"].any(0)
        return self._hatched(image, valid), "masks" if valid.any() else "masks: invalid"

    def rgb(self, track: Track) -> np.ndarray:
        sample = self._sample
        if sample.get("rgb_valid", False):
            smoothing = cv2.INTER_AREA if self._scale[0] < 1 else cv2.INTER_LINEAR
            image = self._resized(sample["rgb"].transpose(1, 2, 0), smoothing)
        else:
            image = paint.blank(self._size[1], self._size[0], paint.BACKGROUND)
        if has_camera(sample) and "object_pose" in sample:
            self._objects(image, track)
        for slot, side in enumerate(sample["hands"]):
            if has_camera(sample) and "mano" in sample and mano_is_placed(sample, slot):
                self._vertices(image, track, slot, side)
        for slot, side in enumerate(sample["hands"] if "keypoints_uv" in sample else ()):
            self._skeleton(image, slot, HAND_COLOURS[side])
        return image

    def _skeleton(self, image: np.ndarray, slot: int, colour: Colour) -> None:
        sample, states = self._sample, keypoint_states(self._sample, slot)
        uv, placed = sample["keypoints_uv"][slot], sample["keypoints_uv_valid"][slot]
        if has_camera(sample):
            projected, seen = _project(sample, sample["keypoints_xyz"][slot])
            uv, placed = np.where(placed[:, None], uv, projected), placed | seen & sample["keypoints_xyz_valid"][slot]
        uv = self._place(uv)
        for parent, child in _BONES:
            if placed[parent] and placed[child]:
                paint.stroke(image, uv[[parent, child]], colour, states[child])
        for joint in np.flatnonzero(placed):
            paint.keypoint(image, uv[joint], colour, states[joint])

    def _vertices(self, image: np.ndarray, track: Track, slot: int, side: int) -> None:
        vertices = track.mano_vertices(self._sample["mano"][slot], side)
        if vertices is not None:
            uv, seen = _project(self._sample, vertices)
            hidden = is_hidden(self._sample, "hand_visibility")[slot]
            colour = tuple((channel + (0 if hidden else 255)) // 2 for channel in HAND_COLOURS[side])
            for point in self._place(uv[seen]):
                paint.disc(image, point, 0.2, colour)

    def _objects(self, image: np.ndarray, track: Track) -> None:
        sample = self._sample
        for slot, info in track.objects(sample):
            state: State = "invisible" if is_hidden(sample, "object_visibility")[slot] else "valid"
            parts = [
                (sample["part_pose"][slot, number], track.mesh(info.object_id, part))
                for number, part in enumerate(info.part_ids)
                if sample["part_pose_valid"][slot, number]
            ]
            # The whole object's mesh has its parts at rest, so posed parts take its place.
            shapes = [shape for shape in parts if shape[1]]
            if not shapes and sample["object_pose_valid"][slot]:
                shapes = [(sample["object_pose"][slot], track.mesh(info.object_id))]
            for number, (pose, mesh) in enumerate(shapes + [shape for shape in parts if not shape[1]]):
                for line in self._outline(pose, mesh) if mesh else self._axes(pose):
                    paint.stroke(image, line, paint.object_colour(slot + number), state)

    def _axes(self, pose: np.ndarray) -> Iterator[np.ndarray]:
        for axis in pose[:3, :3].T:
            uv, seen = _project(self._sample, pose[:3, 3] + np.outer([0, _AXIS_METRES], axis))
            if seen.all():
                yield self._place(uv)

    def _outline(self, pose: np.ndarray, mesh: Mesh) -> Iterator[np.ndarray]:
        points, faces = mesh.vertices @ pose[:3, :3].T + pose[:3, 3], mesh.faces
        if CAMERA_MODELS[self._sample["camera_model"]] != "pinhole" and 0 < len(faces) < _COARSE_FACES:
            # A lens bends long edges, so each is followed in steps.
            starts, steps = points[faces][:, :, None], np.arange(8)[:, None] / 8
            points = (starts + steps * (np.roll(starts, -1, 1) - starts)).reshape(-1, 3)
            faces = np.arange(len(points)).reshape(len(faces), -1)
        uv, seen = _project(self._sample, points)
        margin = 4  # Where the picture's edge cuts the object, the outline runs outside it.
        polygons = self._place(uv)[faces[seen[faces].all(1)]] + margin
        covered = paint.fill_polygons(tuple(self._size[::-1] + 2 * margin), polygons)
        for contour in cv2.findContours(covered, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            ring = cv2.approxPolyDP(contour, 0.9, True)[:, 0] - margin
            yield np.vstack([ring, ring[:1]])
