"""Measuring a rate, each time in a process of its own."""

import multiprocessing
import os
import platform
import time
import traceback
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

_LEAST_BATCHES = 6


def isolated(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a forked child, so that no contender inherits another's threads, decoders or buffers."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        try:
            sender.send((function(*arguments), None))
        except Exception:
            sender.send((None, traceback.format_exc()))

    child = context.Process(target=run)
    child.start()
    sender.close()
    result, failure = receiver.recv()
    child.join()
    if failure:
        raise RuntimeError(failure)
    return result


def batch_rate(batches: Iterable[Any], seconds: float, warm_up: float) -> float:
    """Batches a second over at least `seconds`, after a warm-up of `warm_up` seconds from the first batch.

    Without a warm-up, the wait for the first batch counts too. Two workers deliver in pairs, so pairs are counted.
    """
    began, first, skipped, counted, elapsed = time.perf_counter(), None, 0, 0, 0.0
    for count, _ in enumerate(batches, 1):
        now = time.perf_counter()
        first = first or now
        if count % 2:
            continue
        if warm_up and (not skipped or began - first < warm_up):
            began, skipped = now, count
            continue
        counted, elapsed = count - skipped, now - began
        if elapsed >= seconds and counted >= _LEAST_BATCHES:
            break
    return counted / elapsed


def warm(folder: Path) -> None:
    """Bring a folder's files into the page cache."""
    buffer = bytearray(2**22)
    for path in {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}.values():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "av", "opencv-python-headless", "simplejpeg"))
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}"
