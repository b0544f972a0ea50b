"""`hwdata info` and `hwdata seal`."""

from pathlib import Path
from typing import Annotated

import typer

from hwdata.cli.terminal import describe_bytes, progress, say

Root = Annotated[Path, typer.Argument(help="A warehouse, dataset, release, sequence or view folder.")]

_LISTED = 10


def info(root: Root, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Say what a warehouse holds, and what of it is not downloaded."""
    import json
    from collections import Counter

    from hwdata.reading.discovery import find_views
    from hwdata.reading.summary import summarise

    folders = find_views(root)
    with progress("Reading", len(folders), "views") as advance:
        summaries = summarise(folders, advance)
    if as_json:
        say(json.dumps({"releases": [vars(summary) for summary in summaries]}, indent=2))
    for summary in () if as_json else summaries:
        say(f"{summary.dataset_id or '?'} / {summary.release_id or '?'}  ({summary.path})")
        counts = f"{summary.sequences:,} sequences, {summary.views:,} views, {summary.frames:,} frames"
        say(f"  {counts}, {describe_bytes(summary.bytes)}")
        for name, value in vars(summary).items():
            title = name.replace("_", " ")
            if value and isinstance(value, Counter):
                shown = [f"{key} ({count:,})" for key, count in value.most_common(3 * _LISTED)]
                unit = "frames" if name == "splits" else "views"
                say(f"  {title} ({unit}): {', '.join(shown)}{', ...' if len(value) > len(shown) else ''}")
            elif value and isinstance(value, list):
                say("\n    ".join([f"  {title} ({len(value):,}):", *value[:_LISTED]]))
    if any(summary.unreadable for summary in summaries):
        raise typer.Exit(1)


def seal(root: Root) -> None:
    """Record a release's files as they are now, after you edited some on purpose."""
    from hwdata.contract.checksums import release_of
    from hwdata.reading.discovery import find_views
    from hwdata.writing.release import seal as seal_release

    for release in dict.fromkeys(map(release_of, find_views(root))):
        changed = seal_release(release)
        say("\n  ".join([f"Sealed {release}; {len(changed):,} files in views had changed.", *changed[:_LISTED]]))
