"""`hwdata info`."""

import typer

from hwdata.cli.arguments import AsJson, Root
from hwdata.cli.terminal import describe_bytes, progress, say, say_list

_MOST_COUNTED = 30


def info(root: Root, as_json: AsJson = False) -> None:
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
                shown = [f"{key} ({count:,})" for key, count in value.most_common(_MOST_COUNTED)]
                unit = "frames" if name == "splits" else "views"
                say(f"  {title} ({unit}): {', '.join(shown)}{', ...' if len(value) > len(shown) else ''}")
            elif value and isinstance(value, list):
                say_list(f"  {title} ({len(value):,}):", value, "    ")
    if any(summary.unreadable for summary in summaries):
        raise typer.Exit(1)
