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


def batch_rate(batches: Iterable[Any], seconds: float, warm_up: int) -> float:
    """Batches a second after `warm_up` of them, over an even number, since two workers deliver in pairs."""
    began, counted, elapsed = time.perf_counter(), 0, 0.0
    for count, _ in enumerate(batches, 1 - warm_up):
        now = time.perf_counter()
        if count <= 0:
            began = now
        elif count % 2 == 0:
            counted, elapsed = count, now - began
            if elapsed >= seconds and count >= _LEAST_BATCHES:
                break
    return counted / elapsed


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
