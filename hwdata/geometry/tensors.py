"""Argument checks and a safe length, shared by the geometry functions."""

import torch
from torch import Tensor


def floats(value: Tensor, name: str, *tail: int | str, like: Tensor | None = None) -> Tensor:
    """Return `value` as a tensor of shape [..., *tail], where a string in `tail` stands for any size.

    It takes the dtype and device of `like`. Without `like`, float64 stays and everything else becomes float32.
    """
    if like is not None:
        value = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    else:
        value = torch.as_tensor(value)
        value = value if value.dtype == torch.float64 else value.float()
    found = value.shape[value.ndim - len(tail) :]
    if value.ndim < len(tail) or any(isinstance(a, int) and a != b for a, b in zip(tail, found, strict=True)):
        raise ValueError(f"{name} must have shape [..., {', '.join(map(str, tail))}], got {list(value.shape)}.")
    return value


def leading_shape(**shapes: torch.Size) -> torch.Size:
    """Broadcast the arguments' leading dimensions, naming all of them if they do not fit."""
    rank = max(map(len, shapes.values()))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes.values()), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    if any(len(size) > 1 for size in sizes):
        found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise ValueError(f"The leading dimensions do not broadcast: {found}.")
    return torch.Size(size.pop() for size in sizes)


def safe_sqrt(squared: Tensor) -> Tensor:
    """A length of at least 1e-10, so that sin(r) / r and its kin have their limit and a finite gradient at zero."""
    return squared.clamp_min(1e-20).sqrt()
