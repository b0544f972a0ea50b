"""What the demo shows: one hand steadies a box while the other opens its lid, then waves.

The world has Z up, the table at Z = 0 and the person looking along +Y. Lengths are metres. The hands are capsules on a
skeleton with MANO's 16 joints, axes and parameter layout, but with made-up bone lengths.
"""

from typing import NamedTuple

import cv2
import numpy as np

FPS = 12
PERIOD = 24  # Frames in one opening and wave.

# The right hand at rest: fingers along -X, palm towards -Y, thumb towards +Z. Rows go from thumb to little finger.
REST_WRIST = np.array([0.095, 0.006, 0.006])
_KNUCKLES = np.array([[-24, -12, 24], [-88, 0, 24], [-93, 2, 2], [-86, 0, -19], [-74, -4, -38]]) / 1000
_POINTING = np.array([[-0.7, -0.1, 0.7], [-1, 0, 0.1], [-1, 0, -0.03], [-1, 0, -0.16], [-1, 0, -0.36]])
_POINTING /= np.linalg.norm(_POINTING, axis=1, keepdims=True)
_BONES = np.array([[32, 27, 25], [34, 23, 20], [36, 25, 21], [33, 24, 20], [26, 19, 18]]) / 1000
_RADII = np.array([[125, 105, 95], [100, 90, 82], [100, 92, 84], [96, 88, 80], [88, 80, 73]]) / 10_000
_BEND_AXES = np.vstack([[0.3, -0.75, 0.45], np.cross(_POINTING[1:], [0, -1, 0])])
_MANO_FINGERS = [1, 2, 4, 3, 0]  # Index, middle, little, ring, thumb.
_PALM_DOWN = np.array([[0.0, 0, -1], [-1, 0, 0], [0, 1, 0]])  # From the hand's axes to the world's; fingers along +Y.
_MIRROR = np.array([-1.0, 1, 1])

# Each part of the box is some slabs `[N,2,3]`, given by two corners in the box's frame when it is shut.
_WALLS = [
    [[-50, -40, 0], [50, 40, 6]],
    [[-50, -40, 6], [-45, 40, 55]],
    [[45, -40, 6], [50, 40, 55]],
    [[-45, -40, 6], [45, -35, 55]],
    [[-45, 35, 6], [45, 40, 55]],
]
PARTS = {"base": np.array(_WALLS) / 1000, "lid": np.array([[[-52, -44, 55], [52, 40, 63]]]) / 1000}
HINGE_AXIS, HINGE_ORIGIN = np.array([-1.0, 0, 0]), np.array([0, 0.04, 0.055])
TOUCHING = 0.001


class Hand(NamedTuple):
    """Attributes:
    rotation: `[3,3]`, from the hand's axes to the world's.
    fingers: `[45]`, each joint's axis-angle rotation, in MANO's order.
    keypoints: `[21,3]`, in mano21 order.
    """

    rotation: np.ndarray
    fingers: np.ndarray
    keypoints: np.ndarray

    def moved(self, offset: np.ndarray) -> "Hand":
        return self._replace(keypoints=self.keypoints + offset)

    def above_table(self) -> "Hand":
        lowest = min(self.keypoints[:, 2].min() - 0.012, self.keypoints[0, 2] - 0.028)
        return self.moved(np.array([0, 0, max(-lowest, 0)]))

    def mirrored(self) -> "Hand":
        fingers = (self.fingers.reshape(15, 3) * -_MIRROR).ravel()
        return Hand(self.rotation * np.outer(_MIRROR, _MIRROR), fingers, self.keypoints * _MIRROR)

    def capsules(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends `[N,2,3]` and radii `[N]` of the fingers' bones, and of a fan that makes the palm."""
        wrist, chains = self.keypoints[0], self.keypoints[1:].reshape(5, 4, 3)
        bones = np.stack([chains[:, :-1], chains[:, 1:]], 2).reshape(15, 2, 3)
        knuckles = np.vstack([chains[:, 0], (chains[1:-1, 0] + chains[2:, 0]) / 2, (chains[0, 1] + chains[1, 0]) / 2])
        knuckles[-1] += (wrist - knuckles[-1]) * 0.15
        heels = wrist + (knuckles - chains[2, 0]) * 0.4
        heels[[0, -1]] = wrist
        return np.vstack([bones, np.stack([heels, knuckles], 1)]), np.append(_RADII, [0.016, *[0.0125] * 8])

    def forearm(self, side: int) -> np.ndarray:
        """`[3,3]`: the wrist, the cuff and the elbow."""
        wrist = self.keypoints[0]
        along = self.rotation[:, 0] * (1 if side else -1) + [0.2 if side else -0.2, -0.9, 0]
        along[2] = 0.2  # The arm rises from the table, whichever way the hand points.
        return wrist + np.outer([0.004, 0.062, 0.4], along / np.linalg.norm(along))


class Moment(NamedTuple):
    """The scene at one instant. `parts` holds each part's `T_world_from_part`, and `gaps` each hand's from the box."""

    hands: tuple[Hand, Hand]
    parts: dict[str, np.ndarray]
    lid_angle: float
    gaps: tuple[float, float]
    head: np.ndarray


def _turn(*axis_angle: float) -> np.ndarray:
    return cv2.Rodrigues(np.array(axis_angle, float))[0]


def _rigid(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    return np.vstack([np.column_stack([rotation, translation]), [0, 0, 0, 1]])


def apply(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ transform[:3, :3].T + transform[:3, 3]


def look_at(eye: np.ndarray, target: np.ndarray) -> np.ndarray:
    """`T_camera_from_world` of an upright camera."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(forward, [0, 0, 1]) / np.linalg.norm(forward[:2])
    rotation = np.stack([right, np.cross(forward, right), forward])
    return _rigid(rotation, -rotation @ eye)


def _right_hand(rotation: np.ndarray, curls: np.ndarray) -> Hand:
    """With its wrist at the origin, and each finger's joints bent by about `curls` `[5]` radians."""
    bends = curls[:, None, None] * np.array([0.8, 1.1, 0.7])[:, None] * _BEND_AXES[:, None]
    points = [np.zeros(3)]
    for finger in range(5):
        points.append(_KNUCKLES[finger])
        turned = np.eye(3)
        for bend, length in zip(bends[finger], _BONES[finger], strict=True):
            turned = turned @ _turn(*bend)
            points.append(points[-1] + turned @ _POINTING[finger] * length)
    return Hand(rotation, bends[_MANO_FINGERS].ravel(), np.array(points) @ rotation.T)


def _gap(hand: Hand, parts: dict[str, np.ndarray]) -> float:
    ends, radii = hand.capsules()
    points = ends[:, 0] + np.linspace(0, 1, 9)[:, None, None] * (ends[:, 1] - ends[:, 0])
    gaps = []
    for name, slabs in PARTS.items():
        local = apply(np.linalg.inv(parts[name]), points)
        outside = local - local.clip(slabs[:, None, None, 0], slabs[:, None, None, 1])
        gaps.append((np.linalg.norm(outside, axis=-1) - radii).min())
    return float(min(gaps))


def _touching(hand: Hand, direction: np.ndarray, parts: dict[str, np.ndarray]) -> Hand:
    """Start the hand well back along `direction`, and slide it until it meets the box."""
    hand = hand.moved(-0.1 * direction)
    for _ in range(12):
        if (gap := _gap(hand, parts)) < TOUCHING / 4:
            break
        hand = hand.moved(gap * direction)
    return hand


def _ease(phase: float, start: float, end: float) -> float:
    return float(1 - np.cos(np.pi * np.clip((phase - start) / (end - start), 0, 1))) / 2


def moment(frame: int, take: int) -> Moment:
    """The scene at a frame. Each `take` has its own layout, and the motion drifts so that no two frames are equal."""
    offsets = np.random.default_rng(take).uniform(0, 2 * np.pi, 12)
    sway = np.sin(offsets + frame * np.linspace(0.11, 0.37, 12))
    phase = (frame / PERIOD + 0.15 * take) % 1
    lid_angle = 1.15 * (_ease(phase, 0.02, 0.3) - _ease(phase, 0.78, 1))
    base = _rigid(_turn(0, 0, 0.25 * np.sin(offsets[0]) + 0.06 * sway[0]), np.array([0.012 * sway[1], 0.02, 0]))
    hinge = _turn(*HINGE_AXIS * lid_angle)
    parts = {"base": base, "lid": base @ _rigid(hinge, HINGE_ORIGIN - hinge @ HINGE_ORIGIN)}
    across = base[:3, 0]

    def open_hand(away: float, curls: np.ndarray, turn: np.ndarray, raised: np.ndarray, beat: float) -> Hand:
        counting = 0.45 + 0.5 * np.sin(beat + 0.7 * np.arange(5) + 0.55 * frame)
        rotation = _turn(*(turn + away * (raised - turn) + 0.14 * sway[2:5])) @ _PALM_DOWN
        return _right_hand(rotation, curls + away * (counting - curls))

    away = _ease(phase, 0.32, 0.48) - _ease(phase, 0.64, 0.8)
    pointing = np.array([0.5, 0.15, 0.6, 0.75, 0.85])
    right = open_hand(away, pointing, np.array([0.2, 0.1, 0.8]), np.array([0.6, 0.35 * sway[5], 0.1]), offsets[6])
    right = right.moved(apply(parts["lid"], np.array([0.052, -0.03, 0.059])) - right.keypoints[8])
    right = _touching(right.above_table(), -across, parts).moved(away * np.array([0.055, 0.01, 0]))

    away = _ease(phase, 0.5, 0.66) - _ease(phase, 0.84, 1)
    holding = np.array([0.1, 0.3, 0.3, 0.35, 0.4])
    left = open_hand(away, holding, np.array([0, 0.75, 0.25]), np.array([0.5, 0.5 * sway[7], 0]), offsets[8]).mirrored()
    left = left.moved(apply(base, np.array([-0.05, 0.02, 0.035])) - left.keypoints[12])
    left = _touching(left.above_table(), across, parts).moved(away * np.array([-0.035, 0.01, 0.01]))

    eye = np.array([0.01, -0.19, 0.28]) + 0.015 * sway[9:]
    head = look_at(eye, np.array([0.02 + 0.03 * sway[5], -0.03, 0.06 + 0.015 * sway[7]]))
    return Moment((left, right), parts, lid_angle, (_gap(left, parts), _gap(right, parts)), head)


def mano_motion(hand: Hand, side: int, extrinsic: np.ndarray) -> np.ndarray:
    """`[61]` in a camera's frame. Betas are zero, and the translation takes the skeleton's rest wrist to the hand's."""
    orientation = cv2.Rodrigues(extrinsic[:3, :3] @ hand.rotation)[0].ravel()
    translation = apply(extrinsic, hand.keypoints[0]) - REST_WRIST * (1 if side else _MIRROR)
    return np.concatenate([orientation, hand.fingers, np.zeros(10), translation])


def corners(slabs: np.ndarray) -> np.ndarray:
    """`[N,8,3]`."""
    return slabs[:, np.array(list(np.ndindex(2, 2, 2))), np.arange(3)]


def slab_mesh(slabs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Vertices, and triangles that face outwards."""
    sides = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    faces = sides[:, [0, 1, 2, 0, 2, 3]].reshape(12, 3) + 8 * np.arange(len(slabs))[:, None, None]
    return corners(slabs).reshape(-1, 3), faces.reshape(-1, 3)
