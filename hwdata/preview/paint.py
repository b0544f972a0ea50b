"""Colours and marks, shared by the pictures and their legend. Images are uint8 RGB `[H,W,3]`."""

from typing import Literal

import cv2
import numpy as np

Colour = tuple[int, ...]
State = Literal["valid", "invisible", "invalid"]

PAPER, INK, FAINT, ALARM = (22, 24, 28), (232, 234, 238), (150, 156, 166), (255, 84, 84)
HAND_COLOURS = ((72, 200, 255), (255, 170, 40))
FOREGROUND, BACKGROUND = (240, 240, 240), (58, 62, 72)
LINE = 18  # The height of a line of text.

_OBJECT_COLOURS = ((110, 235, 110), (240, 120, 245), (250, 245, 100), (165, 150, 255), (90, 235, 205), (255, 175, 190))
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42
_SHIFT = 4  # Places are drawn to a sixteenth of a pixel.
_CIRCLE = np.array([(np.cos(turn), np.sin(turn)) for turn in np.arange(12) * np.pi / 6])
_FAR = 2**14  # Points are kept this near, since OpenCV's fixed point overflows.


def object_colour(number: int) -> Colour:
    return _OBJECT_COLOURS[number % len(_OBJECT_COLOURS)]


def blank(height: int, width: int, colour: Colour = PAPER) -> np.ndarray:
    return np.full((height, width, 3), colour, np.uint8)


def hatch(image: np.ndarray, where: np.ndarray | bool = True) -> None:
    """Mark pixels that hold no valid value."""
    stripes = np.indices(image.shape[:2]).sum(0) % 7 < 2
    image[where & ~stripes], image[where & stripes] = (12, 12, 14), (170, 60, 60)


def fixed(points: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(points, -_FAR, _FAR) * 2**_SHIFT).astype(np.int32)


def disc(image: np.ndarray, centre: np.ndarray, radius: float, colour: Colour) -> None:
    """A polygon, since OpenCV draws small circles as diamonds."""
    cv2.fillConvexPoly(image, fixed(centre + radius * _CIRCLE), colour, cv2.LINE_AA, _SHIFT)


def stroke(image: np.ndarray, points: np.ndarray, colour: Colour, state: State = "valid") -> None:
    """A line through `points` `[N,2]`; dotted if it is invisible."""
    if state == "valid":
        cv2.polylines(image, [fixed(points)], False, colour, 2, cv2.LINE_AA, _SHIFT)
        return
    points = np.clip(points, -_FAR, _FAR)
    along = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
    for dot in np.column_stack([np.interp(np.arange(0, along[-1], 4.5), along, axis) for axis in points.T]):
        disc(image, dot, 0.4, colour)


def keypoint(image: np.ndarray, centre: np.ndarray, colour: Colour, state: State) -> None:
    """A light dot, a ring if it is invisible, or a cross if it is invalid."""
    if state == "invalid":
        for arm in (np.array([2.5, 2.5]), np.array([2.5, -2.5])):
            cv2.polylines(image, [fixed(np.array([centre - arm, centre + arm]))], False, ALARM, 1, cv2.LINE_AA, _SHIFT)
        return
    disc(image, centre, 2.4, colour)
    disc(image, centre, 1.3, INK if state == "valid" else PAPER)


def fill_polygons(shape: tuple[int, ...], polygons: np.ndarray) -> np.ndarray:
    """The union of `polygons` `[N,K,2]`. They go one at a time, since OpenCV would cut out their overlaps."""
    covered = np.zeros(shape, np.uint8)
    for polygon in fixed(polygons):
        cv2.fillPoly(covered, [polygon], (1,), shift=_SHIFT)
    return covered


def text_width(words: str) -> int:
    return cv2.getTextSize(words, _FONT, _FONT_SCALE, 1)[0][0]


def text(image: np.ndarray, words: str, x: int, y: int, colour: Colour = INK, room: int | None = None) -> int:
    """Write in the line whose top is `y`, and give the end's x. What does not fit in `room` is cut from the middle."""
    shown = words = words.encode("unicode_escape").decode()  # OpenCV's font may have only ASCII.
    kept = min(len(words), 400) // 2
    while kept > 1 and text_width(shown) > (image.shape[1] - x if room is None else room):
        kept -= 1
        shown = f"{words[:kept]}..{words[-kept:]}"
    cv2.putText(image, shown, (x, y + LINE - 5), _FONT, _FONT_SCALE, colour, 1, cv2.LINE_AA)
    return x + text_width(shown)
