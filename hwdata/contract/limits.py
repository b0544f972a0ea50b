"""Sizes past which input is refused. Each is far above real use."""

from hwdata.contract.errors import UnsupportedError

MAX_FRAMES = 10_000_000
MAX_SIDE = 16_384
MAX_PIXELS = 2**26
MAX_DOCUMENT_BYTES = 2**26  # One JSON file.
MAX_FILE_BYTES = 2**32  # One `.pt`, JSONL or OBJ file.
MAX_EXPANDED_BYTES = 2**29  # A tensor that repeats its stored values through zero strides.
MAX_CLUSTER_BYTES = 2**30  # One top-level Matroska element.
MAX_ID_BYTES = 250  # A file name holds 255, and some ids get a suffix such as `.json`.
MAX_ENTITIES = 1024  # Objects or labels in one frame; parts or joints in one object.


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnsupportedError(f"{what} is {found:,}, above the limit of {limit:,}; correct it or split the data.")


def check_image_size(width: int, height: int) -> None:
    check_limit("the image's longer side", max(width, height), MAX_SIDE)
    check_limit("the image's pixel count", width * height, MAX_PIXELS)
