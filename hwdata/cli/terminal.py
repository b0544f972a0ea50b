"""Messages and progress. Names come from data files, so they are printed as text and never as markup or escapes."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LOG_SECONDS = 5.0
_MOST_LISTED = 10


def _plain(message: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(message))


def say(message: object = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(_plain(message).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say_list(heading: str, items: Sequence[str], indent: str) -> None:
    """The heading, which should count the items, and the first few of them."""
    say(f"\n{indent}".join([heading, *items[:_MOST_LISTED]]))


def complain(message: object) -> None:
    print(f"error: {_plain(message)}", file=sys.stderr, flush=True)


def describe_bytes(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


@contextmanager
def progress(task: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts finished work: a bar on a terminal, and a line every few seconds in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress, TextColumn

        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn(unit))
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            handle = bar.add_task(task, total=total)
            yield lambda count: bar.advance(handle, count)
        return
    done, logged = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        if time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            print(f"{task}: {done:,}{f' of {total:,}' if total else ''} {unit}", file=sys.stderr, flush=True)

    yield advance
