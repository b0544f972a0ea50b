"""`hwdata index` and `hwdata cache`."""

import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hwdata.cli.arguments import Jobs, Root
from hwdata.cli.terminal import complain, describe_bytes, progress, say
from hwdata.contract.errors import WarehouseError

if TYPE_CHECKING:
    from hwdata.reading.cache import Cache

CacheDir = Annotated[Path | None, typer.Option(help="The cache folder; else $HWDATA_CACHE, else the user's.")]


def _finish(failures: Iterable[WarehouseError]) -> None:
    messages = dict.fromkeys(map(str, failures))
    for message in messages:
        complain(message)
    if messages:
        raise typer.Exit(1)


def _writable_cache(folder: Path | None) -> "Cache":
    from hwdata.reading.cache import Cache

    cache = Cache(folder, must_keep=True)
    with warnings.catch_warnings(action="ignore"):  # Its stand-in would be of no use here.
        has_stand_in = len(cache.roots) > 1
    if has_stand_in:
        raise WarehouseError(f"nothing would be kept, since {cache.folder} cannot be written; pass --cache-dir.")
    return cache


def index(root: Root, cache_dir: CacheDir = None, jobs: Jobs = None) -> None:
    """Build the catalog, packet tables and JPEG checkpoints now, instead of during the first epoch."""
    from concurrent.futures import ThreadPoolExecutor

    from hwdata.reading import columns
    from hwdata.reading.boxes import BOXES
    from hwdata.reading.catalog import Catalog, Survey
    from hwdata.reading.entities import ENTITY_MODALITIES, entity_group
    from hwdata.reading.preparation import count_cores, index_videos

    cache, failures, jobs = _writable_cache(cache_dir), [], jobs or count_cores()
    survey = Survey(root, cache)
    catalog = Catalog(survey, list(range(len(survey.views))))
    groups = [*columns.LABEL_GROUPS, BOXES, entity_group(ENTITY_MODALITIES)]
    with progress("Cataloguing", len(groups), "tables") as advance:
        for group in groups:
            try:
                catalog.load(group)
            except WarehouseError as error:
                failures.append(error)
            advance(1)
    with progress("Indexing videos", len(survey.folders), "views") as advance, ThreadPoolExecutor(jobs) as pool:
        for found in pool.map(index_videos, survey.folders, [cache] * len(survey.folders)):
            failures += found
            advance(1)
    say(f"Indexed {len(survey.views):,} views, {len(catalog):,} frames, in {cache.folder}")
    _finish(failures)


def cache(
    root: Annotated[Path | None, typer.Argument(help="The data; --list and --clear cover all without it.")] = None,
    modalities: Annotated[str, typer.Option(help="Any of depth, masks, rgb. JPEG is never copied.")] = "depth,masks",
    show: Annotated[bool, typer.Option("--list", help="List what is cached.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Delete ROOT's copies, or the whole cache.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only tell the size.")] = False,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
) -> None:
    """Keep a disposable, bit-exact copy of slow videos that datasets then use by themselves.

    It can be interrupted; running it again goes on with the videos that are left.
    """
    from hwdata.reading.discovery import find_views
    from hwdata.reading.preparation import VIDEO_ROLES, build_tiles, count_cores, estimate_tile_bytes, plan_tiles

    wanted = dict.fromkeys(word.strip().lower() for word in modalities.split(","))
    if wanted.keys() - VIDEO_ROLES.keys():
        raise typer.BadParameter(f"the choices are {', '.join(VIDEO_ROLES)}", param_hint="--modalities")
    if show or clear:
        _list_or_clear(root, cache_dir, clear and not dry_run)
        return
    if root is None:
        raise typer.BadParameter("pass ROOT, --list or --clear")
    store = _writable_cache(cache_dir)
    folders = find_views(root)
    with progress("Checking", len(folders), "views") as advance:
        cached, pending, failures = plan_tiles(folders, wanted, store, advance)
    frames, size = sum(video.file.num_frames for video in pending), estimate_tile_bytes(pending)
    free = shutil.disk_usage(store.folder).free
    say(f"{len(cached):,} of {len(cached + pending):,} videos ({', '.join(wanted)}) are cached in {store.folder}")
    if pending:
        say(f"The other {frames:,} frames will take about {describe_bytes(size)}; {describe_bytes(free)} are free.")
    if pending and not dry_run:
        if size > free:
            raise WarehouseError("that is not enough room; cache fewer modalities or sequences, or pass --cache-dir.")
        with progress("Caching", frames, "frames") as advance:
            failed = build_tiles(pending, jobs or count_cores(), advance)
        say(f"Cached {len(pending) - len(failed):,} videos.")
        failures += failed
    _finish(failures)


def _list_or_clear(root: Path | None, cache_dir: Path | None, clear: bool) -> None:
    from hwdata.reading.cache import KINDS, Cache
    from hwdata.reading.tiles import tiles_source

    store = Cache(cache_dir)
    say(f"{'Cleared from' if clear else 'In'} {store.folder}:")
    for kind in KINDS if root is None else ["tiles"]:
        sources = {path: tiles_source(str(path)) if kind == "tiles" else None for path in store.files(kind)}
        if root is not None:
            sources = {
                path: video for path, video in sources.items() if video and Path(video).is_relative_to(root.resolve())
            }
        sizes = {path: path.stat().st_blocks * 512 for path in sources}
        say(f"  {kind}: {len(sizes):,} files, {describe_bytes(sum(sizes.values()))}")
        for path, video in sources.items():
            if clear:
                path.unlink(missing_ok=True)
            elif video:
                say(f"    {describe_bytes(sizes[path]):>9}  {video}")
