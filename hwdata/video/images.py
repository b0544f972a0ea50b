"""Still images from outside a warehouse, as stored: never rotated, never reduced."""

import cv2
import numpy as np

from hwdata.contract.errors import UnsupportedError, WarehouseError
from hwdata.contract.limits import check_image_size
from hwdata.video.jpeg import decode_jpeg, inspect_jpeg

_PNG = b"\x89PNG\r\n\x1a\n"


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8")


def decode_image(data: bytes) -> np.ndarray:
    """A JPEG or PNG file's pixels: `[H,W]`, `[H,W,3]` RGB or `[H,W,4]` RGBA, uint8 or uint16.

    A JPEG always gives three channels, and a palette gives its colours.
    """
    if is_jpeg(data):
        return decode_jpeg(data, *inspect_jpeg(data)[:2])
    if not data.startswith(_PNG):
        raise WarehouseError("the file is neither a JPEG nor a PNG; restore it, or convert it to PNG.")
    check_image_size(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED) if b"IEND" in data[-4096:] else None
    if pixels is None:
        raise WarehouseError("the PNG is damaged or cut short; restore it or download it again.")
    if pixels.ndim == 2:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Gray, RGB or opaque RGBA as contiguous `[H,W,3]` uint8. Anything that this would change is refused."""
    if pixels.dtype != np.uint8:
        raise UnsupportedError(
            f"the image is {pixels.dtype} ({8 * pixels.itemsize} bits a channel); rgb/uint8/v1 holds uint8, and more "
            "bits are never reduced. If that loss is acceptable, convert the image yourself."
        )
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise WarehouseError(f"the image has shape {list(pixels.shape)}, expected [H,W,3] in RGB order, or [H,W].")
    if pixels.shape[2] == 4 and pixels[..., 3].min() < 255:
        raise UnsupportedError("the image has alpha that carries information, which RGB would lose; flatten it first.")
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))
