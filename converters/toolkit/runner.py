"""One conversion, from listing RAW to the summary."""

import os
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from hwdata.cli import terminal
from hwdata.contract.errors import WarehouseError
from hwdata.contract.names import check_id
from hwdata.writing.documents import manifest_fields, view_folders
from hwdata.writing.lossless import SEED
from hwdata.writing.release import DEFAULT_RELEASE

from .converter import LISTENER, Converter, Failure, Unit, UsageError
from .indexer import Indexer, spool_name
from .job import Job, Outcome, Task, WatchedRelease, describe
from .pools import Results, dask_client, in_processes, on_dask
from .raw import Raw


@dataclass
class Summary:
    """`written` and `skipped` count views, and `frames` those of the written ones. `path` is the release's folder."""

    path: Path
    written: int = 0
    skipped: int = 0
    frames: int = 0
    failures: list[Failure] = field(default_factory=list)

    def fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        terminal.complain(f"{failure.sequence_id}: {failure.problem}")


class ConversionError(WarehouseError):
    """Some units failed. All others were converted, as `summary` tells."""

    summary: Summary


def load_converter(source: str) -> type[Converter]:
    sources = entry_points(group="hwdata.converters")
    if source not in sources.names:
        raise UsageError(f"there is no source {source!r}; there are {', '.join(sorted(sources.names))}")
    return sources[source].load()


def convert(
    source: str | type[Converter],
    raw: str | os.PathLike[str],
    warehouse: str | os.PathLike[str],
    *,
    release: str = DEFAULT_RELEASE,
    dataset: str | None = None,
    jobs: int = 1,
    mano_dir: str | os.PathLike[str] | None = None,
    without: Collection[str] = (),
    sequences: Sequence[str] = (),
    scheduler: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Summary:
    """Do what `hwdata convert` does, and print what it prints. Views that are there already are skipped.

    Args:
        source: A name in the entry-point group `hwdata.converters`, or a converter's class.
        raw: The download: a folder of archives or of unpacked files, or one file. It is never changed.
        warehouse: The release goes to `<warehouse>/<dataset>/<release>`.
        release: The release's id.
        dataset: The dataset's id, if not the source's own.
        jobs: Worker processes.
        mano_dir: The folder of the MANO models, for sources that need them.
        without: Modalities to leave out.
        sequences: Convert only sequences whose id matches one of these globs.
        scheduler: The address of a Dask scheduler, whose workers see `raw` and `warehouse` at the same paths.
        overwrite: Delete the whole release first.
        options: The source's own.

    Raises:
        ConversionError: After all other units are done, if any failed.
    """
    began, given = time.monotonic(), Path(os.path.abspath(Path(raw).expanduser()))
    without, sequences = ([names] if isinstance(names, str) else list(names) for names in (without, sequences))
    kind = load_converter(source) if isinstance(source, str) else source
    if not given.exists():
        raise UsageError(f"RAW is {raw}, which does not exist")
    if jobs < 1 or (scheduler and jobs > 1):
        raise UsageError(f"--jobs is {jobs}; it must be at least 1, and with --scheduler the cluster sets it")
    converter = kind(given, without, mano_dir, options)
    settings = {"converter": kind.__name__, **converter.settings(per_view=False)}
    settings |= {"mano_model": converter.mano.digest()} if converter.mano else {}
    try:
        converter.dataset_id = converter.dataset_id if dataset is None else dataset
        ids = converter.dataset_id, release
        writer = WatchedRelease(
            warehouse, *ids, options=settings, without=set(without), notes=converter.notes, overwrite=overwrite
        )
    except WarehouseError as error:
        raise UsageError(str(error)) from error
    run = _Run(converter, writer, sequences, overwrite)
    with ExitStack() as stack:
        stack.callback(LISTENER.reset, LISTENER.set(terminal.say))
        pool: Callable[[Job, Iterator[Task]], Results] = partial(in_processes, jobs=jobs)
        if scheduler:
            pool = partial(on_dask, client=stack.enter_context(dask_client(scheduler)))
        if not writer.path.parents[1].exists():
            stack.callback(_remove_if_empty, writer.path.parents[1])
        work = stack.enter_context(writer.reserve())
        if units := run.list_units(work):
            with writer:
                run.convert(units, work, pool)
    return _conclude(run.summary, time.monotonic() - began)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _conclude(summary: Summary, seconds: float) -> Summary:
    skipped = f", and skipped {_count(summary.skipped, 'finished view')}" if summary.skipped else ""
    written = f"{_count(summary.written, 'view')} ({_count(summary.frames, 'frame')})"
    terminal.say(f"Wrote {written} in {seconds:.1f} s{skipped}: {summary.path}")
    if summary.failures:
        names = list(dict.fromkeys(failure.sequence_id for failure in summary.failures))
        error = ConversionError(
            f"{_count(len(names), 'sequence')} failed: {', '.join(names[:10])}{', ...' if names[10:] else ''}. Running "
            f"again converts only what is missing. The first problem: {summary.failures[0].problem}"
        )
        error.summary = summary
        raise error
    return summary


class _Run:
    def __init__(self, converter: Converter, release: WatchedRelease, patterns: Sequence[str], overwrite: bool) -> None:
        self._converter, self._release, self._patterns, self._overwrite = converter, release, patterns, overwrite
        self.summary = Summary(release.path)
        self._earlier = {} if overwrite else manifest_fields(release.path).get("sources", {})
        if overwrite and (lost := [v for v in view_folders(release.path) if not self._selected(v.parent.name)]):
            raise UsageError(
                f"--overwrite deletes the whole release, and --sequence would not bring back {lost[0].parent.name}. "
                "To convert some sequences again, delete their folders and leave out --overwrite"
            )

    def _selected(self, sequence: str) -> bool:
        return not self._patterns or any(sequence == glob or fnmatchcase(sequence, glob) for glob in self._patterns)

    def _finished(self, sequence_id: str, camera_id: str) -> bool:
        return not self._overwrite and self._release.has_view(sequence_id, camera_id)

    def list_units(self, work: Path) -> list[Unit]:
        converter, release, given = self._converter, self._release, self._converter.given
        converter.raw = Raw(given if given.is_dir() else given.parent, work / "raw")
        try:
            with terminal.progress("Reading RAW", None, "files") as advance:
                indexer = Indexer(
                    converter.raw,
                    converter,
                    selected=self._selected,
                    finished=self._finished,
                    hashed=self._earlier,
                    advance=advance,
                )
                indexer.run(given, (release.path, release.path.parents[1]))
            for sequence, problem in indexer.damaged.items():
                self.summary.fail(Failure(sequence, problem))
            listed = [unit for unit in converter.units() if unit.sequence_id not in indexer.damaged]
        except (UsageError, WarehouseError, OSError):
            raise
        except Exception as error:
            raise WarehouseError(f"{given}: {describe(error)}") from error
        release.sources |= indexer.sources
        chosen = [unit for unit in listed if self._selected(unit.sequence_id)]
        if not chosen and not indexer.damaged:
            if self._patterns:
                example = f"; its ids look like {listed[0].sequence_id}" if listed else ""
                raise UsageError(f"no sequence of {given} matches --sequence {', '.join(self._patterns)}{example}")
            raise WarehouseError(f"{given} holds nothing that this source's converter knows; check RAW and SOURCE.")
        units, views = [], set()
        for unit in chosen:
            if isinstance(unit, Failure):
                self.summary.fail(unit)
                continue
            units.append(unit)
            for camera in unit.cameras:
                view = f"{check_id(unit.sequence_id, 'sequence_id')}/{check_id(camera, 'camera_id')}"
                if view in views:
                    raise WarehouseError(f"two parts of {given} would both become {view}; rename or remove one.")
                views.add(view)
        return units

    def convert(self, units: list[Unit], work: Path, pool: Callable[[Job, Iterator[Task]], Results]) -> None:
        release, raw = self._release, self._converter.raw
        todo = [sum(not release.has_view(unit.sequence_id, camera) for camera in unit.cameras) for unit in units]
        pending = [number for number, views in enumerate(todo) if views]
        known = all(units[number].frames for number in pending)
        total = sum(views * (unit.frames or 0) for views, unit in zip(todo, units, strict=True)) if known else None
        # A seeded unit starts, and has every JPEG of one view compared. If it has none to compare, a later one does.
        seeded = random.Random(SEED).choice(pending) if pending else None
        order = sorted(range(len(units)), key=lambda number: (number != seeded, bool(todo[number])))
        unhashed = [name for name, source in release.sources.items() if "size" in source and "sha256" not in source]

        def tasks() -> Iterator[Task]:
            for number in order:
                compare = release.compare_every_jpeg and bool(todo[number])
                release.compare_every_jpeg &= not compare
                yield Task(number, units[number], compare)

        job, left = Job(self._converter, release, work / "progress"), Counter(unit.sequence_id for unit in units)
        job.progress.mkdir()
        with terminal.progress("Converting", total, "frames") as advance, closing(pool(job, tasks())) as results:
            shown: Counter[int] = Counter()

            def show(number: int, frames: int) -> None:
                advance(max(0, frames - shown[number]))
                shown[number] = max(frames, shown[number])

            for result in results:
                if result is None:
                    for path in job.progress.iterdir():
                        with suppress(OSError, ValueError):  # It is being written.
                            show(int(path.name), int(path.read_text()))
                    continue
                task, outcome = result
                (job.progress / str(task.number)).unlink(missing_ok=True)
                show(task.number, outcome.frames)
                release.compare_every_jpeg |= task.compare_every_jpeg and not outcome.compared
                sequence = units[task.number].sequence_id
                self._take(sequence, outcome)
                left[sequence] -= 1
                if not left[sequence]:
                    (raw.work / spool_name(sequence)).unlink(missing_ok=True)
        if self.summary.written or self.summary.skipped:
            self._hash(unhashed, pool(job, (Task(number, name) for number, name in enumerate(unhashed))))
        for name, source in release.sources.items():  # Finished views may come from another file of the same name.
            before = self._earlier.get(name, {})
            hashes = {*before.get("earlier_sha256", ()), before.get("sha256")} - {source.get("sha256"), None}
            source |= {"earlier_sha256": sorted(hashes)} if hashes else {}

    def _take(self, sequence_id: str, outcome: Outcome) -> None:
        for message in outcome.said:
            terminal.say(f"{sequence_id}: {message}")
        self.summary.written += outcome.written
        self.summary.skipped += outcome.skipped
        self.summary.frames += outcome.frames
        if outcome.problem:
            self.summary.fail(Failure(sequence_id, outcome.problem))

    def _hash(self, names: list[str], results: Results) -> None:
        """Zips and plain tars are read at random, so their SHA-256 takes a pass of its own."""
        with terminal.progress("Hashing RAW", len(names), "archives") as advance, closing(results):
            for result in results:
                advance(int(result is not None))
                if result:
                    name, outcome = names[result[0].number], result[1]
                    self._release.sources[name] |= {"sha256": outcome.sha256} if outcome.sha256 else {}
                    self._take(name, outcome)
