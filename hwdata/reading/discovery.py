"""Finding the views under a warehouse, dataset, release, sequence or view folder."""

import os
from collections.abc import Iterable, Iterator
from glob import glob

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.contract.metainfo import METAINFO
from hwdata.contract.names import natural_key

PathLike = str | os.PathLike[str]
Roots = PathLike | Iterable[PathLike]

_DEPTH = 5  # warehouse/dataset/release/data/sequence/camera
_VIEW_PARTS = {METAINFO, "observation", "annotation"}


def _walk(folder: str, real: str, ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each view's folder as reached from `folder`, and as reached from `real`, the same without symlinks."""
    if real in ancestors:  # A loop of symlinks.
        return
    if os.access(f"{folder}/{METAINFO}", os.F_OK):
        yield folder, real
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    names = {entry.name for entry in entries}
    above = os.path.dirname(folder)
    holds_sequences, holds_cameras = os.path.basename(folder) == "data", os.path.basename(above) == "data"
    if names & _VIEW_PARTS and os.path.basename(os.path.dirname(above)) == "data":
        yield folder, real  # A view that lacks its metainfo is a partial download, which must not pass unnoticed.
        return
    for entry in entries if len(ancestors) < _DEPTH else ():
        # These hold no views, unless they are a sequence or a camera that happens to have the name.
        if entry.name in ("raw", "lost+found") or (entry.name in ("doc", "script") and "data" in names):
            is_camera = holds_cameras and os.path.exists(f"{entry.path}/{METAINFO}")
            if not is_camera and not (holds_sequences and glob(f"*/{METAINFO}", root_dir=entry.path)):
                continue
        if entry.is_symlink() and os.path.isdir(entry.path):
            yield from _walk(entry.path, os.path.realpath(entry.path), (*ancestors, real))
        elif entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, f"{real}/{entry.name}", (*ancestors, real))
        elif entry.is_symlink() and not os.path.exists(entry.path) and _beside_views(folder, entry.name):
            raise NotDownloadedError(f"{entry.path} links to a folder that is missing; restore it or remove the link.")


def _beside_views(folder: str, name: str) -> bool:
    """Whether `name` stands where a release keeps its `data`, a sequence or a camera."""
    return any(
        os.path.basename(data) == "data" and os.path.isdir(f"{os.path.dirname(data)}/doc")
        for data in (f"{folder}/{name}", folder, os.path.dirname(folder))
    )


def find_views(root: Roots, *, ordered: bool = True) -> list[str]:
    """The absolute folder of each view, once. Every root must hold at least one."""
    found: dict[str, str] = {}
    for path in [root] if isinstance(root, str | os.PathLike) else root:
        folder = os.path.realpath(os.path.expanduser(path))
        try:
            views = list(_walk(folder, folder))
        except OSError as error:
            raise WarehouseError(f"{error.filename} cannot be listed: {error.strerror}. Check the path.") from error
        if not views:
            raise WarehouseError(
                f"no view under {folder}: expected <dataset>/<release>/data/<sequence>/<camera>/{METAINFO}. Pass a "
                "warehouse or one of those folders, or make one with `hwdata convert`."
            )
        for view, real in sorted(views):
            if real not in found or view == real:  # A link such as `latest` must not double the samples.
                found[real] = view
    if not found:
        raise ValueError("root is an empty list; pass at least one folder")
    return sorted(found.values(), key=natural_key) if ordered else list(found.values())
