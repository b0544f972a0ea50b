"""Unrelated images, packed into views (§2.2). A shard's id names a batch, and implies no recording."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .converter import Option, Unit, UsageError

SHARD_CAMERA = "images"


def shard_option(default: int) -> Option:
    return Option("The most images in one view.", int, default)


def shards(name: str, count: int, size: int) -> Iterator[tuple[str, range]]:
    """Each shard's sequence id, and which of the `count` images of the set `name` it holds. The last is not padded."""
    if size < 1:
        raise UsageError(f"--shard-size is {size}; it must be at least 1")
    for number, start in enumerate(range(0, count, size)):
        yield f"{name}_{number:05d}", range(start, min(start + size, count))


def shard_view(
    release: ReleaseWriter, unit: Unit, source: dict[str, Any], **options: Any
) -> AbstractContextManager[ViewWriter]:
    """`release.view` for a shard of the official set that `source` locates."""
    official: dict[str, Any] = {"split_scheme": "official", "split_source": source, "source": source}
    return release.view(unit.sequence_id, SHARD_CAMERA, sampling="independent", **official, **options)
