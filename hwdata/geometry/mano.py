"""The MANO hand model on the contract's `motion` [...,61].

`motion` is 16 axis-angle rotations in radians (the wrist's, then the fingers' measured from the flat hand), 10 betas,
and a translation in metres that is added to the model's output. NaN, the contract's invalid value, passes through and
stays in its own hand.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hwdata.contract.errors import UnsupportedError
from hwdata.geometry.mano_file import Side, load_mano
from hwdata.geometry.rigid import axis_angle_to_matrix, matrix_to_axis_angle
from hwdata.geometry.tensors import floats, leading_shape

# MANO's joints (wrist, index, middle, little, ring, thumb) and then the tips (thumb to little), in mano21 order.
_MANO21 = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]
_MIRROR = [1, -1, -1] * 16 + [1] * 10 + [-1, 1, 1]


class ManoOutput(NamedTuple):
    """A posed hand, in metres, in the frame of its `motion`.

    Attributes:
        vertices: [...,778,3].
        joints: [...,16,3], the kinematic chain in MANO's order: wrist, index, middle, little, ring, thumb.
    """

    vertices: Tensor
    joints: Tensor


class ManoLayer(nn.Module):
    """One side of MANO v1.2. Results have the dtype and device of the input.

    The licensed arrays are left out of `state_dict`, so checkpoints do not pass them on.

    Args:
        mano_dir: The folder with MANO_LEFT.pkl and MANO_RIGHT.pkl, or the unpacked download above it.
        side: "left" or "right".
        left_shapedirs_fix: Whether the left hand's shape basis is mirrored in X, so that equal betas give mirrored
            hands. It must match how the betas were fitted, and holds whatever state the file is in. Ignored for right.

    Attributes:
        faces: int64 [F,3].
        hands_mean: float64 [45], the mean finger pose in radians.
    """

    faces: Tensor
    hands_mean: Tensor
    hands_components: Tensor
    template: Tensor
    shapedirs: Tensor
    posedirs: Tensor
    weights: Tensor
    regressor: Tensor
    joint_template: Tensor
    joint_shapedirs: Tensor

    def __init__(self, mano_dir: str | os.PathLike[str], side: Side, *, left_shapedirs_fix: bool) -> None:
        super().__init__()
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', got {side!r}.")
        if left_shapedirs_fix not in (True, False):
            raise ValueError(f"left_shapedirs_fix must be True or False, got {left_shapedirs_fix!r}.")
        self.side, self.left_shapedirs_fix = side, bool(left_shapedirs_fix)
        arrays = load_mano(mano_dir, side, left_shapedirs_fix=self.left_shapedirs_fix)
        model = {key: torch.from_numpy(array) for key, array in arrays.items()}
        buffers = {
            "faces": model["f"].long(),
            "hands_mean": model["hands_mean"],
            "hands_components": model["hands_components"],
            "template": model["v_template"],
            "shapedirs": model["shapedirs"],
            "posedirs": model["posedirs"],
            "weights": model["weights"],
            "regressor": model["J_regressor"],
            "joint_template": model["J_regressor"] @ model["v_template"],
            "joint_shapedirs": torch.tensordot(model["J_regressor"], model["shapedirs"], 1),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    @classmethod
    def from_profile(cls, mano_dir: str | os.PathLike[str], side: Side, model_profile: Mapping[str, Any]) -> Self:
        """Build the model that a view's `model_profile` describes.

        Raises:
            UnsupportedError: The profile names another model, or does not say enough to choose one.
        """
        profile = model_profile if isinstance(model_profile, Mapping) else {}
        fix = profile.get("left_shapedirs_fix")
        demands = {
            'version "1.2"': str(profile.get("version")).removeprefix("v") == "1.2",
            "flat_hand_mean true": profile.get("flat_hand_mean") is True,
            "left_shapedirs_fix true or false": isinstance(fix, bool) or side != "left",
            "no use_pca": not profile.get("use_pca"),
        }
        if unmet := [demand for demand, met in demands.items() if not met]:
            raise UnsupportedError(
                f"model_profile must have {' and '.join(unmet)}, found {model_profile!r}. If you know how the "
                "parameters were fitted, build ManoLayer(mano_dir, side, left_shapedirs_fix=...) directly."
            )
        return cls(mano_dir, side, left_shapedirs_fix=fix is True)

    def extra_repr(self) -> str:
        return f"side={self.side!r}, left_shapedirs_fix={self.left_shapedirs_fix}"

    def forward(self, motion: Tensor) -> ManoOutput:
        """Pose the mesh and the joints for `motion` [...,61]."""
        return self._pose(motion, slice(None))

    def keypoints(
        self, motion: Tensor, *, tips: Sequence[int] = (744, 320, 443, 554, 671), regress: bool = False
    ) -> Tensor:
        """Return [...,21,3] in mano21 order, in metres, in the frame of `motion` [...,61].

        Args:
            tips: The vertices taken as fingertips, thumb to little finger. Datasets differ; the default is smplx's.
            regress: Regress the joints from the posed mesh, as FreiHAND does. Otherwise they are the kinematic
                chain's, and only the five tips are skinned, which is much cheaper.
        """
        if len(tips) != 5 or not all(0 <= tip < len(self.template) for tip in tips):
            raise ValueError(f"tips must be five vertex indices below {len(self.template)}, got {tips!r}.")
        if regress:
            vertices = self._pose(motion, slice(None)).vertices
            with torch.autocast(vertices.device.type, enabled=False):
                # The regressor's rows sum to one only roughly, which must not scale the translation.
                translation = floats(motion, "motion", 61)[..., None, 58:]
                joints = self.regressor.to(vertices) @ (vertices - translation) + translation
            ends = vertices[..., list(tips), :]
        else:
            ends, joints = self._pose(motion, list(tips))
        return torch.cat([joints, ends], -2)[..., _MANO21, :]

    def expand_pca(self, coefficients: Tensor, *, add_mean: bool) -> Tensor:
        """Turn the first n PCA coefficients [...,n] into finger rotations [...,45], in radians.

        Args:
            add_mean: Add `hands_mean`. True for parameters fitted with `flat_hand_mean=False`.
        """
        coefficients = floats(coefficients, "coefficients", "n")
        if coefficients.shape[-1] > 45:
            raise ValueError(f"MANO has 45 pose components, got coefficients of shape {list(coefficients.shape)}.")
        with torch.autocast(coefficients.device.type, enabled=False):
            pose = coefficients @ self.hands_components[: coefficients.shape[-1]].to(coefficients)
        return pose + self.hands_mean.to(pose) if add_mean else pose

    def rest_wrist(self, betas: Tensor) -> Tensor:
        """Return the point [...,3] about which a hand of shape `betas` [...,10] rotates, in the model's frame.

        The posed wrist lies at this point plus the translation, whatever the pose.
        """
        betas = floats(betas, "betas", 10)
        return self.joint_template[0].to(betas) + (self.joint_shapedirs[0].to(betas) * betas[..., None, :]).sum(-1)

    def _pose(self, motion: Tensor, chosen: slice | list[int]) -> ManoOutput:
        """Linear blend skinning of the chosen vertices."""
        motion = floats(motion, "motion", 61)
        pose, betas, translation = motion.reshape(-1, 61).split([48, 10, 3], -1)
        with torch.autocast(motion.device.type, enabled=False):  # bfloat16 would cost millimetres.
            local = axis_angle_to_matrix(pose.unflatten(-1, (16, 3)))
            rest = self.joint_template.to(motion) + _blend(self.joint_shapedirs, betas)
            rotations, joints = _chain(local, rest)
            bends = (local[:, 1:] - torch.eye(3, dtype=motion.dtype, device=motion.device)).flatten(1)
            shaped = self.template[chosen].to(motion) + _blend(self.shapedirs[chosen], betas)
            shaped = shaped + _blend(self.posedirs[chosen], bends)
            bones = torch.cat([rotations, joints[..., None] - rotations @ rest[..., None]], -1)
            skin = (self.weights[chosen].to(motion) @ bones.flatten(2)).unflatten(-1, (3, 4))
            vertices = (skin[..., :3] * shaped[..., None, :]).sum(-1) + skin[..., 3]
        leading, translation = motion.shape[:-1], translation[:, None]
        return ManoOutput(*((x + translation).reshape(*leading, *x.shape[1:]) for x in (vertices, joints)))


def _blend(basis: Tensor, amounts: Tensor) -> Tensor:
    """Mix the offsets [V,3,n] by amounts [B,n] into [B,V,3]."""
    return (amounts @ basis.to(amounts).flatten(0, 1).T).unflatten(-1, basis.shape[:2])


def _chain(local: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """Each joint's global rotation [B,16,3,3] and position [B,16,3], walking the five fingers side by side."""
    rotation, position, parent = local[:, :1], rest[:, :1], rest[:, :1]
    rotations, positions = [], []
    for knuckle in (1, 2, 3):
        position = position + (rotation * (rest[:, knuckle::3] - parent)[..., None, :]).sum(-1)
        rotation, parent = rotation @ local[:, knuckle::3], rest[:, knuckle::3]
        rotations.append(rotation)
        positions.append(position)
    return (
        torch.cat([local[:, :1], torch.stack(rotations, 2).flatten(1, 2)], 1),
        torch.cat([rest[:, :1], torch.stack(positions, 2).flatten(1, 2)], 1),
    )


def change_mano_frame(motion: Tensor, transform: Tensor, rest_wrist: Tensor) -> Tensor:
    """Express `motion` [...,61] in another frame.

    MANO turns about its rest wrist J, not the origin, so the translation t becomes `R (t + J) + T - J`.

    Args:
        transform: `T_target_from_source` [...,4,4], a rotation R and a translation T. To reflect, use `mirror_mano`.
        rest_wrist: [...,3], from `ManoLayer.rest_wrist`. It affects only the translation.
    """
    motion = floats(motion, "motion", 61)
    transform = floats(transform, "transform", 4, 4, like=motion)
    wrist = floats(rest_wrist, "rest_wrist", 3, like=motion)
    leading = leading_shape(motion=motion.shape[:-1], transform=transform.shape[:-2], rest_wrist=wrist.shape[:-1])
    rotation = transform[..., :3, :3]
    with torch.autocast(motion.device.type, enabled=False):
        orientation = matrix_to_axis_angle(rotation @ axis_angle_to_matrix(motion[..., :3]))
    translation = (rotation * (motion[..., 58:] + wrist)[..., None, :]).sum(-1) + transform[..., :3, 3] - wrist
    return torch.cat([part.expand(*leading, -1) for part in (orientation, motion[..., 3:58], translation)], -1)


def mirror_mano(motion: Tensor) -> Tensor:
    """Return the `motion` [...,61] that gives the other side's model this hand's mirror image (X becomes -X).

    Betas are kept, which is exact only with the left shapedirs fix. Hand slots are not swapped.
    """
    motion = floats(motion, "motion", 61)
    return motion * motion.new_tensor(_MIRROR)
