"""A component's `.pt` files, checked against the registry, and what makes a value usable."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hwdata.contract.errors import NotProvidedError, WarehouseError
from hwdata.contract.metainfo import Component, check_word
from hwdata.contract.names import check_ref
from hwdata.contract.registry import CAMERAS, MODELS, Shape
from hwdata.contract.spellings import is_whole_hand
from hwdata.contract.tensor_file import parse_tensor

Read = Callable[[str], bytes]

# The contract asks for these roles' validity without fixing its shape (§5.4.5): it may also be this, besides ours.
OTHER_VALID_SHAPES: dict[str | None, Shape] = {"keypoints": ("T",), "template_keypoints": (), "vertex_part_ids": ("V",)}


def is_depth(values: np.ndarray) -> np.ndarray:
    """Where a depth is positive and finite, which is what its validity video holds (§3.2.2)."""
    return (values > 0) & (values < np.inf)


def is_finite(values: np.ndarray, valid_ndim: int) -> np.ndarray:
    """For each entry along the first `valid_ndim` axes, whether all of it is finite."""
    return np.asarray(np.isfinite(values).all(axis=tuple(range(valid_ndim, values.ndim))))


def _checked(array: np.ndarray, ref: str, dtype: str, shape: Shape, lengths: dict[str, int]) -> np.ndarray:
    """`lengths` binds each letter of a shape to the first length seen for it."""
    expected = [lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in shape]
    fits = array.ndim == len(shape) and all(
        isinstance(e, str) or e == n for e, n in zip(expected, array.shape, strict=True)
    )
    if not fits:
        raise WarehouseError(
            f"{ref} has shape {list(array.shape)}, expected [{', '.join(map(str, expected))}]; restore the file or "
            "write the view again."
        )
    lengths.update((axis, length) for axis, length in zip(shape, array.shape, strict=True) if isinstance(axis, str))
    if array.dtype != dtype and (array.dtype, dtype) != (np.float64, "float32"):
        raise WarehouseError(f"{ref} is {array.dtype}, expected {dtype}; save it again as that.")
    return array


def _validity(
    read: Read, entry: dict[str, Any], shape: Shape, other_shape: Shape | None, lengths: dict[str, int], static: bool
) -> np.ndarray:
    if entry.get("valid_ref") is not None:
        ref = check_ref(entry["valid_ref"], "valid_ref")
        stored = parse_tensor(read(ref), ref)
        expected = other_shape if other_shape is not None and stored.ndim == len(other_shape) else shape
        valid = np.asarray(_checked(stored, ref, "bool", expected, lengths).view(np.uint8) != 0)
        return valid if valid.ndim >= len(shape) else valid[..., None].repeat(lengths.get(str(shape[-1]), 1), -1)
    declared = entry.get("valid", True if static else None)
    if not isinstance(declared, bool):
        raise WarehouseError("it declares neither valid_ref nor valid, so nothing says which values can be used.")
    return np.full([lengths.get(axis, 1) if isinstance(axis, str) else axis for axis in shape], declared)


def read_stored(
    component: Component, attribute: str | None, num_frames: int, read: Read
) -> tuple[np.ndarray, np.ndarray]:
    """Values and validity as the files hold them, with shapes and dtypes checked. `attribute` may be `valid`."""
    schema, entry, lengths = component.schema, component.entry, {"T": num_frames}
    dtype, shape, valid_shape = schema.dtype, schema.shape, schema.valid_shape or ()
    distortion = CAMERAS[MODELS.get(component.schema_id, "unknown")].distortion
    other_shape = OTHER_VALID_SHAPES.get(schema.name)
    if attribute == "valid" and not schema.valid_profile:
        if other_shape is None:
            valid = _validity(read, entry, valid_shape, None, lengths, static=not valid_shape)
        else:  # Only the values say how many points there are.
            valid = read_stored(component, None, num_frames, read)[1]
        return valid, valid
    if attribute is None:
        ref = component.ref()
    elif attribute == "distortion" and distortion:
        ref, shape = component.ref("distortion_ref"), ("T", len(distortion))
    elif attribute in component.attributes:
        entry = component.attributes[attribute]
        ref = check_ref(entry.get("data_ref"), f"data_ref of the attribute {attribute}")
        dtype = "float32" if check_word(entry.get("visibility_type"), "visibility_type") == "ratio" else "bool"
        shape = valid_shape = ("T", 2) if is_whole_hand(entry) and not component.owner[0] else valid_shape or ("T",)
    else:
        raise NotProvidedError(
            f"not provided; the component's attributes are: {', '.join(component.attributes) or 'none'}."
        )
    values = _checked(parse_tensor(read(ref), ref), ref, dtype, shape, lengths)
    return values, _validity(read, entry, valid_shape, other_shape, lengths, static="T" not in shape)


def read_array(
    component: Component, attribute: str | None, num_frames: int, read: Read
) -> tuple[np.ndarray, np.ndarray]:
    """As `read_stored`, but floats are sure to be float32, invalid ones NaN and valid ones finite."""
    values, valid = read_stored(component, attribute, num_frames, read)
    if values.dtype.kind == "f":
        values = values.astype(np.float32, copy=False)
        values[~valid] = np.nan
        broken = valid & ~is_finite(values, valid.ndim)
        if broken.any():
            frame = int(np.argwhere(broken)[0, 0]) if attribute or "T" in component.schema.shape else None
            raise WarehouseError("a value marked valid is not finite; correct it or mark it invalid.", frame=frame)
    return values, valid
