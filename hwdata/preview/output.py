"""Writing a contact sheet or a movie."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from hwdata.contract.registry import VOCABULARY
from hwdata.preview.layout import Layout
from hwdata.preview.tracks import LAYERS, Request, choose_samples, open_tracks
from hwdata.reading.discovery import Roots
from hwdata.training.options import Augment, HandCrop, check_choices, check_integer
from hwdata.video.movie import write_mp4

_SHEET_COUNT, _MOST_ON_SHEET, _MOVIE_COUNT = 12, 400, 300
_FRAMES_A_VIEW = 75
_SHEET_SIDE, _MOVIE_SIDE = 480, 960
_FPS, _SLIDESHOW_FPS = 15, 2


def write_preview(
    root: Roots,
    output: str | os.PathLike[str],
    *,
    split: str = "all",
    cameras: str | Iterable[str] | None = None,
    count: int | None = None,
    start: int | None = None,
    layers: str | Iterable[str] | None = None,
    crop: HandCrop | None = None,
    augment: Augment | None = None,
    seed: int = 0,
    mano_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[int], None] | None = None,
) -> int:
    """Draw samples of `HandWarehouseDataset`, and return how many. The file appears whole or not at all.

    Args:
        root, split, cameras, crop, augment, seed: As for the dataset.
        output: A `.png` gets samples spread over the data, and an `.mp4` consecutive ones of a few views.
        count: At most this many samples; by default 12 on a sheet and 300 in a movie.
        start: Draw consecutive samples from this frame of each view on.
        layers: Any of `keypoints`, `mano`, `objects`, `contact`, `masks`, `depth`; by default all that are there.
        mano_dir: Your MANO files, to draw MANO's vertices.
        progress: Called with 1 after each sample.
    """
    path = Path(output).expanduser()
    if path.suffix.lower() not in (".png", ".mp4") or path.is_dir():
        raise ValueError(f"the output is {path}; it must be a file whose name ends in .png or .mp4")
    movie = path.suffix.lower() == ".mp4"
    count = (_MOVIE_COUNT if movie else _SHEET_COUNT) if count is None else count
    check_integer("count", count, 1, math.inf if movie else _MOST_ON_SHEET)
    check_integer("start", start or 0, 0)
    check_choices("split", split, (*VOCABULARY["split"], "all"))
    mirrors = (crop and crop.mirror_left) or (augment and augment.flip)  # No object's pose can follow a mirror.
    default = [layer for layer in LAYERS if not (mirrors and layer == "objects")]
    chosen = check_choices("layers", default if layers is None else layers, LAYERS)
    request = Request(split, chosen, layers is not None, crop, augment, seed, start, mano_dir)

    camera_ids = None if cameras is None else [cameras] if isinstance(cameras, str) else list(cameras)
    tracks = open_tracks(root, camera_ids, request, math.ceil(count / _FRAMES_A_VIEW) if movie else count, count)
    samples = choose_samples(tracks, count, consecutive=movie or start is not None)
    layout = Layout(tracks, _MOVIE_SIDE if movie else _SHEET_SIDE)

    def tiles() -> Iterator[np.ndarray]:
        for track, position in samples:
            yield layout.tile(track, position)
            if progress:
                progress(1)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        if movie:
            sampling = tracks[0].view.info.sampling
            fps = round(np.clip(sampling.source_fps or _FPS, 1, 60)) if sampling.type == "dense" else _SLIDESHOW_FPS
            write_mp4(partial, (layout.page([tile], 1) for tile in tiles()), fps)
        else:
            page = layout.page(list(tiles()), _columns(len(samples), layout.tile_width / layout.tile_height))
            partial.write_bytes(cv2.imencode(".png", page[..., ::-1])[1].tobytes())
        partial.replace(path)
    return len(samples)


def _columns(count: int, aspect: float) -> int:
    """So that the sheet is a little wider than high, and its last row as full as can be."""
    ideal = math.sqrt(1.9 * count / aspect)
    return min(range(1, count + 1), key=lambda columns: abs(columns - ideal) + 0.6 * (-count % columns))
