"""The catalog's group for hand boxes, which the contract does not store: from uv, else projected xyz, else the mask."""

from collections import defaultdict

import cv2
import numpy as np
import torch

from hwdata.contract.errors import located
from hwdata.contract.registry import HANDS, INTENSITY, POLYGONS
from hwdata.contract.rows import PolygonsRow
from hwdata.geometry import project
from hwdata.reading.columns import camera_columns, present_video
from hwdata.reading.entities import Entities, read_labels
from hwdata.reading.table import Columns, Group
from hwdata.reading.view import View

_FOREGROUND = 128  # The intensity from which a pixel counts towards a box.


def box_sides(boxes: np.ndarray, width: np.ndarray | int, height: np.ndarray | int) -> np.ndarray:
    """The longer side of each box `(x0, y0, x1, y1)`; 0 if it is NaN, a point, or wholly outside the image."""
    x0, y0, x1, y1 = np.moveaxis(boxes, -1, 0)
    touches = (x1 >= -0.5) & (y1 >= -0.5) & (x0 <= width - 0.5) & (y0 <= height - 0.5) & (x1 >= x0) & (y1 >= y0)
    sides = np.maximum(x1 - x0, y1 - y0)
    return np.where(touches & np.isfinite(sides), sides, 0)


def _around(uv: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The box around the valid points `[..., K, 2]`, or NaN if they do not span one."""
    usable = valid[..., None]
    low, high = uv.min(-2, initial=np.inf, where=usable), uv.max(-2, initial=-np.inf, where=usable)
    return np.where((high > low).any(-1, keepdims=True), np.concatenate([low, high], -1), np.nan)


def _projected(view: View) -> tuple[np.ndarray, np.ndarray] | None:
    xyz = view.find("keypoints_xyz")
    if xyz is None or not (camera := camera_columns(view)):
        return None
    points = torch.from_numpy(view.array(xyz.key)[0]).flatten(1, 2)
    uv, valid = project(
        points, *(torch.from_numpy(camera[name]) for name in ("intrinsic", "distortion", "camera_model"))
    )
    return uv.unflatten(1, (2, -1)).numpy(), valid.unflatten(1, (2, -1)).numpy()


def _pixel_box(pixels: np.ndarray) -> list[float]:
    left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
    return [left - 0.5, top - 0.5, left + width - 0.5, top + height - 0.5] if width else [np.nan] * 4


def _fill_from_mask(view: View, boxes: np.ndarray) -> None:
    segment, missing = view.find("segment"), np.isnan(boxes[..., 0])
    if segment is None or not missing.any() or not segment.supported:
        return
    codes: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    with located(component=segment.key):
        if segment.schema_id != INTENSITY:
            for frame, code, owner, _ in read_labels(Entities(view), segment):
                if owner in (0, 1) and missing[frame, owner]:
                    codes[frame][owner].append(code)
        elif segment.entry.get("entity_id") in HANDS:  # A mask of both hands together cannot place either.
            hand = HANDS.index(segment.entry["entity_id"])
            for frame in np.flatnonzero(missing[:, hand] & view.array(f"{segment.key}.valid")[1]).tolist():
                codes[frame][hand] = []
        if codes and segment.schema_id == POLYGONS:
            rows = view.rows(segment.ref(), PolygonsRow)
            for frame, hands in codes.items():
                for hand, own in hands.items():
                    rings = [
                        ring for shape in rows[frame].instances if shape.mask_value in own for ring in shape.polygons
                    ]
                    points = np.array([point for ring in rings for point in ring]).reshape(-1, 2)
                    boxes[frame, hand] = _around(points, np.ones(len(points), bool))
        elif codes:
            present_video(view, segment)
            for (frame, hands), mask in zip(codes.items(), view.video(segment.key).frames(codes), strict=True):
                for hand, own in hands.items():
                    pixels = np.logical_or.reduce([mask == code for code in own]) if own else mask >= _FOREGROUND
                    boxes[frame, hand] = _pixel_box(pixels)


def _boxes(view: View) -> Columns:
    boxes, inside = np.full((len(view), 2, 4), np.nan, np.float32), np.zeros((len(view), 2), np.uint8)
    size, uv = view.info.camera.image_size, view.find("keypoints_uv")
    for source in (lambda: uv and view.array(uv.key), lambda: _projected(view)):
        missing = np.isnan(boxes[..., 0])
        if missing.any() and (found := source()):
            points, valid = found
            boxes[missing] = _around(points, valid)[missing]
            in_image = valid & ((points >= -0.5) & (points <= np.subtract(size, 0.5))).all(-1)
            inside[missing] = in_image.sum(-1)[missing]
    _fill_from_mask(view, boxes)
    return Columns({"box": np.nan_to_num(boxes), "side": box_sides(boxes, *size), "inside": inside})


BOXES = Group("boxes", _boxes, {"box": ("<f4", (2, 4))}, {"side": ("<f4", (2,)), "inside": ("u1", (2,))})
