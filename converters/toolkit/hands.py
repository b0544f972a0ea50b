"""From a source's MANO conventions to the contract's. `motion` is always `[T,2,61]`, with NaN for an absent hand."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128

import hwdata
from hwdata.writing.view import ViewWriter

from .declarations import provenance
from .geometry import check_residual, through_torch

SIDES = ("left", "right")

# Fingertip vertices, thumb to little finger, of the left hand and of the right.
Tips = tuple[Sequence[int], Sequence[int]]
SMPLX_TIPS: Tips = ((744, 320, 443, 554, 671),) * 2
MANOPTH_TIPS: Tips = ((745, 317, 445, 556, 673), (745, 317, 444, 556, 673))

_FRAMES_AT_ONCE = 512
_SAME_WRIST_METRES = 0.001


def model_profile(*, left_shapedirs_fix: bool) -> dict[str, Any]:
    return {"version": "1.2", "flat_hand_mean": True, "left_shapedirs_fix": left_shapedirs_fix}


def join_motion(pose: Any, betas: Any, translation: Any) -> np.ndarray:
    """`[...,61]` from `[...,48]`, `[...,10]` and `[...,3]`, whose leading axes broadcast."""
    parts = [np.asarray(part, np.float64) for part in (pose, betas, translation)]
    if (widths := [part.shape[-1] for part in parts]) != [48, 10, 3]:
        raise ValueError(f"MANO's pose, betas and translation need 48, 10 and 3 values, found {widths}")
    leading = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*leading, part.shape[-1])) for part in parts], -1)


class Mano:
    """The user's model files.

    Attributes:
        layers: By side, the `ManoLayer`.
        profile: The `model_profile` to declare on `mano`.
    """

    def __init__(self, mano_dir: str | os.PathLike[str], sides: Collection[str], *, left_shapedirs_fix: bool) -> None:
        layer: Any = partial(hwdata.geometry.ManoLayer, mano_dir, left_shapedirs_fix=left_shapedirs_fix)
        self.layers = {side: layer(side) for side in SIDES if side in sides}
        self.profile = model_profile(left_shapedirs_fix=left_shapedirs_fix)

    def digest(self) -> str:
        """Tells one set of model files from another, however they were saved."""
        digest = xxh3_128()
        for layer in self.layers.values():
            for array in (layer.template, layer.shapedirs, layer.hands_components, layer.hands_mean):
                digest.update(array.float().numpy().tobytes())
        return digest.hexdigest()

    def pose(self, side: str, root: Any, fingers: Any, *, pca: bool, flat_hand_mean: bool) -> np.ndarray:
        """One hand's 48 angles from its root rotation `[...,3]` and its fingers, as the source's layer was set up.

        Args:
            fingers: `[...,45]` angles, or with `pca` the first n coefficients.
            flat_hand_mean: False if the source's layer added the mean pose.
        """
        layer = self.layers[side]
        if pca:
            fingers = through_torch(layer.expand_pca, fingers, add_mean=False)
        mean = 0.0 if flat_hand_mean else layer.hands_mean.numpy()
        return np.concatenate([np.asarray(root, np.float64), np.asarray(fingers, np.float64) + mean], -1)

    def _by_side(self, motion: Any, shape: tuple[int, ...], of: Callable[[Any, int, Any], Any]) -> np.ndarray:
        motion = np.asarray(motion)
        result = np.full((len(motion), 2, *shape), np.nan)
        for slot, side in enumerate(SIDES):
            present = np.flatnonzero(np.isfinite(motion[:, slot]).all(-1))
            for start in range(0, len(present), _FRAMES_AT_ONCE):
                frames = present[start : start + _FRAMES_AT_ONCE]
                result[frames, slot] = through_torch(partial(of, self.layers[side], slot), motion[frames, slot])
        return result

    def rest_wrist(self, motion: Any) -> np.ndarray:
        """`[T,2,3]`: the posed wrist lies at this point plus the translation."""
        return self._by_side(motion, (3,), lambda layer, _, hand: layer.rest_wrist(hand[:, 48:58]))

    def to_camera(self, motion: Any, transform: Any) -> np.ndarray:
        """World-frame `motion` in the frame of `T_camera_from_world` `[4,4]` or `[T,4,4]`, turned about the wrist."""
        transform = np.asarray(transform)[..., None, :, :]
        return through_torch(hwdata.geometry.change_mano_frame, motion, transform, self.rest_wrist(motion))

    def vertices(self, motion: Any) -> np.ndarray:
        """`[T,2,778,3]`, to compare with a source's meshes."""
        return self._by_side(motion, (778, 3), lambda layer, _, hand: layer(hand).vertices)

    def keypoints(self, motion: Any, tips: Tips = SMPLX_TIPS, *, regress: bool = False) -> np.ndarray:
        """`[T,2,21,3]` in mano21 order: the chain's joints, or with `regress` those regressed from the posed mesh."""
        return self._by_side(
            motion, (21, 3), lambda layer, slot, hand: layer.keypoints(hand, tips=tips[slot], regress=regress)
        )

    def check(
        self, view: ViewWriter, motion: Any, xyz: Any, tips: Tips = SMPLX_TIPS, *, limit: float, regress: bool = False
    ) -> None:
        """Compare the source's own mano21 `xyz` with `motion`, by `check_residual` with `limit` in metres."""
        check_residual(
            view, "keypoints against MANO", self.keypoints(motion, tips, regress=regress), xyz, limit=limit, unit="m"
        )
        self._declare_wrist(view, motion, xyz)

    def write_keypoints(
        self, view: ViewWriter, motion: Any, tips: Tips = SMPLX_TIPS, *, regress: bool = False
    ) -> np.ndarray:
        """Derive `keypoints_xyz` for a source that has none, write and declare it, and return it."""
        xyz = self.keypoints(motion, tips, regress=regress)
        joints = "regressed from the posed MANO mesh" if regress else "of MANO's kinematic chain"
        method = f"16 joints {joints}, and the tip vertices {list(tips[0])} (left) and {list(tips[1])} (right)"
        view.write("keypoints_xyz", xyz)
        view.declare("keypoints_xyz", provenance=provenance("derived", method))
        self._declare_wrist(view, motion, xyz)
        return xyz

    def _declare_wrist(self, view: ViewWriter, motion: Any, xyz: Any) -> None:
        """Where xyz's wrist is MANO's root joint, the loader can turn the camera without the model files."""
        root = self.rest_wrist(motion) + np.asarray(motion)[..., 58:]
        gaps = np.linalg.norm(root - np.asarray(xyz)[:, :, 0], axis=-1)
        if (known := gaps[np.isfinite(gaps)]).size and known.max() <= _SAME_WRIST_METRES:
            view.declare("keypoints_xyz", wrist_is_mano_root=True)
