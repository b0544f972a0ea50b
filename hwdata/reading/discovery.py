"""Finding the views under a warehouse, dataset, release, sequence or view folder."""

import os
from collections.abc import Iterable, Iterator

from hwdata.contract.errors import WarehouseError
from hwdata.contract.metainfo import METAINFO
from hwdata.contract.names import natural_key

PathLike = str | os.PathLike[str]
Roots = PathLike | Iterable[PathLike]

_DEPTH = 5  # warehouse/dataset/release/data/sequence/camera
_VIEW_PARTS = {METAINFO, "observation", "annotation"}


def _walk(folder: str, depth: int) -> Iterator[str]:
    if os.access(f"{folder}/{METAINFO}", os.F_OK):
        yield folder
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    names = {entry.name for entry in entries}
    above = os.path.dirname(folder)
    in_data = os.path.basename(above) == "data"
    if names & _VIEW_PARTS and os.path.basename(os.path.dirname(above)) == "data":
        yield folder  # A view that lacks its metainfo is a partial download, which must not pass unnoticed.
        return
    for entry in entries if depth else ():
        beside_data = entry.name in ("doc", "script") and "data" in names
        # `raw` holds untouched downloads, unless it is a sequence or a camera that happens to have that name.
        downloads = entry.name == "raw" and not (
            (in_data and os.path.exists(f"{entry.path}/{METAINFO}"))
            or (os.path.basename(folder) == "data" and not os.path.isdir(f"{entry.path}/data"))
        )
        if entry.is_dir() and not beside_data and not downloads and entry.name != "lost+found":
            yield from _walk(entry.path, depth - 1)


def find_views(root: Roots, *, ordered: bool = True) -> list[str]:
    """The absolute folder of each view, once. Every root must hold at least one."""
    found: dict[str, None] = {}
    for path in [root] if isinstance(root, str | os.PathLike) else root:
        folder = os.path.realpath(os.path.expanduser(path))
        try:
            views = list(_walk(folder, _DEPTH))
        except OSError as error:
            raise WarehouseError(f"{error.filename} cannot be listed: {error.strerror}. Check the path.") from error
        if not views:
            raise WarehouseError(
                f"no view under {folder}: expected <dataset>/<release>/data/<sequence>/<camera>/{METAINFO}. Pass a "
                "warehouse or one of those folders, or make one with `hwdata convert`."
            )
        found.update(dict.fromkeys(views))
    if not found:
        raise ValueError("root is an empty list; pass at least one folder")
    return sorted(found, key=natural_key) if ordered else list(found)
