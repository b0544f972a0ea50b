"""`hwdata seal`."""

from hwdata.cli.arguments import Root
from hwdata.cli.terminal import say_list


def seal(root: Root) -> None:
    """Record a release's files as they are now, after you edited some on purpose."""
    from hwdata.contract.checksums import release_of
    from hwdata.reading.discovery import find_views
    from hwdata.writing.seal import seal as seal_release

    for release in dict.fromkeys(map(release_of, find_views(root))):
        changed = seal_release(release)
        say_list(f"Sealed {release}; {len(changed):,} files in views had changed.", changed, "  ")
