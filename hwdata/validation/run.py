"""Validating everything under a folder."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from hwdata.contract.checksums import Checksum, release_of
from hwdata.contract.errors import WarehouseError
from hwdata.reading.discovery import Roots, find_views
from hwdata.reading.preparation import count_cores
from hwdata.validation.inspection import Inspection
from hwdata.validation.integrity import Listing, ReleaseFiles, check_view_files
from hwdata.validation.log import Log
from hwdata.validation.metainfo import check_folders
from hwdata.validation.opening import LenientView
from hwdata.validation.pixels import decode_run, pixel_rule, runs
from hwdata.validation.release import Summary, check_release, summarise
from hwdata.validation.report import Coverage, Report
from hwdata.validation.view import Checked, check_view, flag_fault


class _Outcome(NamedTuple):
    log: Log
    covered: Coverage
    summary: Summary | None
    figures: dict[str, Any] | None


def validate(
    root: Roots, *, jobs: int | None = None, decode: bool = True, progress: Callable[[int], None] | None = None
) -> Report:
    """Check views against the contract and their checksums. Nothing cached is trusted, and nothing is written.

    Faults in the data become findings. Only a `root` that holds no view raises a `WarehouseError`.

    Args:
        root: A warehouse, dataset, release, sequence or view folder, or a list of them. Rules across views see only
            the views under it.
        jobs: How many threads to use; by default, one for each core.
        decode: Whether to decode every frame. Without, videos are still read in full and their checksums compared,
            but pixels are not looked at.
        progress: Called with each further number of frames done; they add up to `count_frames(root)`.
    """
    jobs = count_cores() if jobs is None else jobs
    if jobs < 1:
        raise ValueError(f"jobs must be at least 1, found {jobs}")
    paths = [root] if isinstance(root, str | os.PathLike) else list(root)
    roots = [os.path.realpath(os.path.expanduser(path)) for path in paths]
    releases = defaultdict(list)
    for view in find_views(roots):
        releases[release_of(view)].append(view)
    report, lock = Report([], Coverage(), {}), threading.Lock()

    def advance(count: int) -> None:
        if progress:
            with lock:
                progress(count)

    # Views wait for their runs of frames, so the two cannot share a pool. Codecs and hashes release the GIL.
    with _pool(jobs) as each_view, _pool(jobs) as each_run:
        check = partial(_check_folder, each_run if decode else None, jobs, advance)
        for release, views in releases.items():
            log = Log(release)
            in_release = [view for view in views if os.path.dirname(os.path.dirname(view)) == f"{release}/data"]
            files = ReleaseFiles(log, in_release) if in_release else None
            outcomes = list(each_view(check, views, [files and files.listed.get(view) for view in views]))
            if files:
                report.covered.checksummed_files += files.check_rest(roots)
            check_release([outcome.summary for outcome in outcomes if outcome.summary])
            report.findings += log.findings
            for outcome in outcomes:
                report.findings += outcome.log.findings
                report.covered.add(outcome.covered)
                if outcome.figures:
                    report.figures[outcome.log.view] = outcome.figures
    return report


def count_frames(root: Roots) -> int:
    """The frames of the views under `root`, as their metainfo declares them."""
    total = 0
    for folder in find_views(root, ordered=False):
        with suppress(WarehouseError):
            total += len(LenientView(folder))
    return total


@contextmanager
def _pool(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` that keeps its order. An interrupt drops the work that has not begun."""
    if jobs == 1:
        yield map
        return
    pool = ThreadPoolExecutor(jobs, "hwdata-validate")
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _check_folder(
    each_run: Callable[..., Iterator[Any]] | None,
    jobs: int,
    advance: Callable[[int], None],
    folder: str,
    listed: Listing | None,
) -> _Outcome:
    log, covered, view, summary, figures = Log(folder), Coverage(views=1), None, None, None
    scanned: dict[str, Checksum] = {}
    with log.attempt("unreadable"):
        view = LenientView(folder)
    if view is not None:
        inspection = Inspection(view, view.written, log)
        view.check_repeated_keys(log)
        check_folders(log, view.written)
        checked = check_view(inspection)
        scanned = {video.file.ref: video.table.checksum for _, *pair in checked.videos for video in pair if video}
        summary, figures = summarise(inspection, checked.rows), checked.figures
        covered = Coverage(1, len(view), len(inspection.components), len(scanned))
        if each_run and scanned:
            covered.decoded_frames = _decode(inspection, checked, each_run, jobs, advance)
        else:
            advance(len(view))
    covered.checksummed_files = check_view_files(log, listed, scanned)
    return _Outcome(log, covered, summary, figures)


def _decode(
    inspection: Inspection,
    checked: Checked,
    each_run: Callable[..., Iterator[Any]],
    jobs: int,
    advance: Callable[[int], None],
) -> int:
    components, work = [], []
    for component, video, validity in checked.videos:
        if leader := video or validity:
            rule = pixel_rule(inspection, component)
            for frames in runs(leader, jobs):
                components.append(component)
                work.append((video, validity, frames, rule))
    total, count = 0, len(inspection.view)
    for done, (decoded, faults) in enumerate(each_run(decode_run, *zip(*work, strict=True))):
        total += decoded
        for fault in faults:
            flag_fault(inspection.log, components[done], fault)
        advance(count * (done + 1) // len(work) - count * done // len(work))
    return total
