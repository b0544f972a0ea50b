"""Projection and its inverse for every camera model, also when one batch mixes them.

Every model is a matrix K [...,3,3] in pixels and coefficients [...,12], zero padded; shorter is accepted:

    rational8         k1 k2 p1 p2 k3 k4 k5 k6
    opencv_fisheye4   k1 k2 k3 k4
    fisheye624        k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3
    eucm              alpha beta

`model` is a name, an index into `CAMERA_MODELS`, or an integer tensor [...] of indices. Leading dimensions broadcast.
Results have the dtype of the first argument. Where `valid` is false, the value and its gradient are zero.
"""

import math
from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor
from torch.nn.functional import pad

from hwdata.geometry.lenses import Eucm, Fisheye4, Fisheye624, Lens, Pinhole, Rational8
from hwdata.geometry.tensors import floats, leading_shape

CAMERA_MODELS = ("unknown", "pinhole", "rational8", "opencv_fisheye4", "fisheye624", "eucm")
DISTORTION_WIDTH = 12

_LENSES: dict[str, type[Lens]] = {
    "pinhole": Pinhole,
    "rational8": Rational8,
    "opencv_fisheye4": Fisheye4,
    "fisheye624": Fisheye624,
    "eucm": Eucm,
}

Model = str | int | Tensor
_Direction = Callable[[Tensor, Tensor, Lens], tuple[Tensor, Tensor]]


def unpack_intrinsic(model: str | int, intrinsic: Tensor, distortion: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Turn a view's stored calibration into K [...,3,3] and coefficients [...,12]. NaN passes through.

    Args:
        model: Any model but "unknown".
        intrinsic: [...,15] for fisheye624 (f cx cy, then the coefficients), [...,6] for eucm (fx fy cx cy alpha
            beta), else K.
        distortion: [...,8] for rational8 and [...,4] for opencv_fisheye4; the other models store none.
    """
    name = _model_name(model)
    if name == "unknown":
        raise ValueError("The camera model 'unknown' has no intrinsic to unpack.")
    width = _LENSES[name].width
    if name in ("fisheye624", "eucm"):
        slots = [0, 0, 1, 2] if name == "fisheye624" else [0, 1, 2, 3]
        packed = floats(intrinsic, f"The intrinsic of {name}", slots[-1] + 1 + width)
        matrix = packed.new_zeros(*packed.shape[:-1], 3, 3)
        matrix[..., [0, 1, 0, 1], [0, 1, 2, 2]] = packed[..., slots]
        matrix[..., 2, 2] = 1
        return matrix, _padded(packed[..., -width:], matrix)
    matrix = floats(intrinsic, f"The intrinsic of {name}", 3, 3)
    if name == "pinhole":
        return matrix, matrix.new_zeros(*matrix.shape[:-2], DISTORTION_WIDTH)
    if distortion is None:
        raise ValueError(f"{name} needs its distortion [..., {width}], got None.")
    padded = _padded(distortion, matrix)
    if distortion.shape[-1] not in (width, DISTORTION_WIDTH):
        raise ValueError(f"The distortion of {name} must have shape [..., {width}], got {list(distortion.shape)}.")
    return matrix, padded


def project(
    points: Tensor, intrinsic: Tensor, distortion: Tensor | None = None, model: Model = "pinhole"
) -> tuple[Tensor, Tensor]:
    """Project camera-frame points [...,N,3] to pixels.

    Returns:
        uv: [...,N,2], pixels; they may lie outside the image.
        valid: [...,N]. False behind the camera (for eucm, outside its domain), past the radius where the distortion
            folds back, for "unknown", and for input that is not finite or a K that is singular.
    """
    return _by_model(_project, floats(points, "points", "N", 3), 2, intrinsic, distortion, model)


def unproject(
    uv: Tensor, intrinsic: Tensor, distortion: Tensor | None = None, model: Model = "pinhole"
) -> tuple[Tensor, Tensor]:
    """Turn pixels [...,N,2] into camera-frame rays.

    Returns:
        rays: [...,N,3], of unit length. Only eucm's can have Z <= 0.
        valid: [...,N]. False where no ray that `project` accepts lands on the pixel, or none was found.
    """
    return _by_model(_unproject, floats(uv, "uv", "N", 2), 3, intrinsic, distortion, model)


def depth_to_points(
    depth: Tensor, intrinsic: Tensor, distortion: Tensor | None = None, model: Model = "pinhole"
) -> tuple[Tensor, Tensor]:
    """Lift depth maps [...,H,W], which hold Z in metres, to camera-frame points.

    Rays are found once for each camera, so pass a single K [3,3] for frames that share it.

    Returns:
        points: [...,H,W,3], metres.
        valid: [...,H,W]. False where the depth is not finite and positive, or the pixel has no ray with Z > 0.
    """
    depth = floats(depth, "depth", "H", "W")
    height, width = depth.shape[-2:]
    u, v = (torch.arange(size, dtype=depth.dtype, device=depth.device) for size in (width, height))
    pixels = torch.stack(torch.meshgrid(u, v, indexing="xy"), -1).flatten(0, 1)
    rays = unproject(pixels, intrinsic, distortion, model)[0].unflatten(-2, (height, width))
    leading_shape(depth=depth.shape[:-2], camera=rays.shape[:-3])
    forward = rays[..., 2] > 1e-6
    valid = forward & (depth > 0) & (depth < math.inf)
    return rays / rays[..., 2].where(forward, 1)[..., None] * depth.where(valid, 0)[..., None], valid


def reorient_distortion(distortion: Tensor, model: Model, turn: Tensor) -> Tensor:
    """Return the coefficients [...,C] of the camera that is rolled or mirrored about its optical axis.

    `turn` [...,2,2] is the orthogonal matrix that takes a point's (X, Y) to the new camera's. Radial terms stay as they
    are, and the tangential and thin-prism terms turn as vectors.
    """
    distortion = floats(distortion, "distortion", "C")
    turn, (indices, names) = floats(turn, "turn", 2, 2, like=distortion), _model_indices(model)
    padded = _padded(distortion, distortion)
    leading = leading_shape(distortion=padded.shape[:-1], model=indices.shape, turn=turn.shape[:-2])
    result = padded.expand(*leading, -1).clone()
    for name in _LENSES.keys() & names:
        chosen = (indices == CAMERA_MODELS.index(name)).to(padded.device)[..., None]
        for pair in map(list, _LENSES[name].vectors):
            result[..., pair] = (turn * padded[..., None, pair]).sum(-1).where(chosen, result[..., pair])
    return result[..., : distortion.shape[-1]]


def mirror_distortion(distortion: Tensor, model: Model) -> Tensor:
    """Return the coefficients [...,C] of the camera whose image is flipped left to right (X becomes -X).

    K changes as well: `cx` becomes `W - 1 - cx` and the skew changes sign.
    """
    return reorient_distortion(distortion, model, torch.tensor([[-1.0, 0.0], [0.0, 1.0]]))


def _model_name(model: str | int) -> str:
    if isinstance(model, str) and model in CAMERA_MODELS:
        return model
    if isinstance(model, Integral) and 0 <= model < len(CAMERA_MODELS):
        return CAMERA_MODELS[model]
    raise ValueError(f"model must be one of {', '.join(CAMERA_MODELS)}, or its index; got {model!r}.")


def _model_indices(model: Model) -> tuple[Tensor, list[str]]:
    """Return the indices as a tensor, and the names of the models among them."""
    if isinstance(model, str):
        return torch.tensor(CAMERA_MODELS.index(_model_name(model))), [model]
    indices = torch.as_tensor(model)
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise ValueError(f"model must be a name or hold integers, got {indices.dtype}.")
    return indices.long(), [_model_name(index) for index in indices.unique().tolist()]


def _padded(distortion: Tensor | None, like: Tensor) -> Tensor:
    if distortion is None:
        return like.new_zeros(DISTORTION_WIDTH)
    distortion = floats(distortion, "distortion", "C", like=like)
    if distortion.shape[-1] > DISTORTION_WIDTH:
        raise ValueError(f"distortion holds at most {DISTORTION_WIDTH} coefficients, got {list(distortion.shape)}.")
    return pad(distortion, (0, DISTORTION_WIDTH - distortion.shape[-1]))


def _by_model(
    direction: _Direction, values: Tensor, width: int, intrinsic: Tensor, distortion: Tensor | None, model: Model
) -> tuple[Tensor, Tensor]:
    """Flatten the leading dimensions, and map `values` [...,N,*] to [...,N,width] with each model's own lens."""
    intrinsic = floats(intrinsic, "intrinsic", 3, 3, like=values)
    coefficients = _padded(distortion, values)
    indices, names = _model_indices(model)
    if distortion is not None and isinstance(model, str) and model == "pinhole" and (coefficients.abs() > 0).any():
        raise ValueError("distortion is not zero but model is 'pinhole', which would ignore it; pass the model too.")
    shapes = {"intrinsic": intrinsic.shape[:-2], "distortion": coefficients.shape[:-1], "model": indices.shape}
    cameras, leading = leading_shape(**shapes), leading_shape(coordinates=values.shape[:-2], **shapes)
    cameras = cameras if cameras.numel() == 1 else leading
    count, shape = cameras.numel(), (*leading, values.shape[-2])
    values = values.expand(*shape, -1).reshape(count, math.prod(shape) // max(count, 1), values.shape[-1])
    affine = intrinsic[..., :2, :].expand(*cameras, 2, 3).reshape(count, 6)
    coefficients = coefficients.expand(*cameras, -1).reshape(count, DISTORTION_WIDTH)

    if len(names) == 1 and names != ["unknown"]:
        result, valid = _one_model(direction, names[0], values, affine, coefficients)
    else:
        # Zeros that still depend on the input, so that a loss on a batch of unknown cameras can be differentiated.
        result = pad(values[..., :0], (0, width))
        valid = torch.zeros(values.shape[:2], dtype=torch.bool, device=values.device)
        indices = indices.to(values.device).expand(cameras).reshape(count)
        for name in names:
            if name != "unknown":
                rows = (indices == CAMERA_MODELS.index(name)).nonzero()[:, 0]
                result[rows], valid[rows] = _one_model(direction, name, values[rows], affine[rows], coefficients[rows])
    return result.reshape(*shape, width), valid.reshape(shape)


def _one_model(
    direction: _Direction, name: str, values: Tensor, affine: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    """Map `values` [B,N,*] through the top of K [B,6] and coefficients [B,12], and zero whatever is invalid."""
    lens = _LENSES[name]
    camera = torch.cat([affine, coefficients[:, : lens.width]], -1).T[..., None]
    values = values.permute(2, 0, 1).contiguous()
    result, valid = direction(values, camera[:6], lens(camera[6:]))
    # A sum is finite only if all its terms are.
    valid = valid & (values.sum(0) + result.sum(0) + camera.sum(0)).isfinite()
    valid = valid & (camera[0] * camera[4] != camera[1] * camera[3])
    if result.requires_grad and not valid.all():
        # Masking the output would still let 0 * NaN into the gradients: go again with harmless stand-ins.
        identity = camera.new_tensor([1, 0, 0, 0, 1, 0] + [0] * lens.width)[:, None, None]
        camera = camera.where(valid.any(-1, keepdim=True), identity)
        on_axis = values.new_tensor([0, 0, 1])[:, None, None] if len(values) == 3 else camera[2:6:3].detach()
        result, _ = direction(values.where(valid, on_axis), camera[:6], lens(camera[6:]))
    return result.where(valid, 0).permute(1, 2, 0).contiguous(), valid


def _project(points: Tensor, affine: Tensor, lens: Lens) -> tuple[Tensor, Tensor]:
    plane, valid = lens.project(points)
    return affine[2::3].addcmul(affine[0::3], plane[0]).addcmul(affine[1::3], plane[1]), valid


def _unproject(uv: Tensor, affine: Tensor, lens: Lens) -> tuple[Tensor, Tensor]:
    fx, skew, _, shear, fy, _ = affine
    u, v = uv - affine[2::3]
    return lens.unproject(torch.stack([fy * u - skew * v, fx * v - shear * u]) / (fx * fy - skew * shear))
