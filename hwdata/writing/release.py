"""Writing a release: each view whole or not at all."""

import os
import shlex
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from hwdata.contract.errors import WarehouseError
from hwdata.contract.metainfo import FRAMES, METAINFO
from hwdata.contract.names import check_id
from hwdata.contract.registry import CAMERAS, MODALITIES, SCHEMA_VERSION, VOCABULARY
from hwdata.contract.text import json_document, parse_json
from hwdata.writing.completion import verify_draft
from hwdata.writing.documents import report_path, view_folders, view_reports, write_documents
from hwdata.writing.draft import Draft, Locator, locator
from hwdata.writing.files import COMMAND, STAGING, replace_file
from hwdata.writing.lock import sole_writer
from hwdata.writing.rasters import LOSSLESS_RGB, RgbTrack
from hwdata.writing.tracks import Workspace
from hwdata.writing.view import ViewWriter

DEFAULT_RELEASE = "shared-v1.0"

_OPTIONS = "script/options.json"


def _choose(name: str, value: object, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(allowed)}")


class ReleaseWriter:
    """Writes `<warehouse>/<dataset_id>/<release_id>`. Use it in a `with` block; leaving that writes `doc/`.

    Opening a release again with the same options adds views to it. While the block is open, the writer can be pickled
    to other processes that see the same folder, and they can write views too.

    Args:
        warehouse: The folder that holds datasets.
        dataset_id: The dataset's folder.
        release_id: The release's folder.
        options: Whatever decides the content, as JSON. A release begun with other options is refused.
        without: Modalities to drop, whatever the views are given.
        rgb_candidates: The lossless profiles to try for RGB that cannot be copied. The smallest verified one is kept.
        notes: Markdown for RAW_TO_SHARED.md: how the source was mapped, and what was left out and why.
        command: What `script/command.sh` records; this program's own command line by default.
        overwrite: Delete an existing release first.

    Attributes:
        path: The release's folder.
        sources: Raw file name to its size, SHA-256 or origin; entries join the manifest.
        compare_every_jpeg: Whether the next view of copied JPEGs has all its pixels compared, not just 16 frames'. True
            until the release has one such view.
    """

    def __init__(
        self,
        warehouse: str | os.PathLike[str],
        dataset_id: str,
        release_id: str = DEFAULT_RELEASE,
        *,
        options: Mapping[str, Any] | None = None,
        without: Collection[str] = (),
        rgb_candidates: Sequence[str] = tuple(LOSSLESS_RGB),
        notes: str | None = None,
        command: Sequence[str] | None = None,
        overwrite: bool = False,
    ) -> None:
        for modality in without:
            _choose("without", modality, MODALITIES[1:])
        for profile in rgb_candidates or ["empty"]:
            _choose("rgb_candidates", profile, LOSSLESS_RGB)
        if "raw" in (dataset_id, release_id):
            raise ValueError("'raw' names the folder of untouched downloads; choose another dataset or release id")
        folder = Path(warehouse).expanduser().absolute()
        self.path = folder / check_id(dataset_id, "dataset_id") / check_id(release_id, "release_id")
        self.without, self.notes = frozenset(without), notes
        self.sources: dict[str, dict[str, Any]] = {}
        self.compare_every_jpeg = True
        settings = {**(options or {}), "without": sorted(without), "rgb_candidates": sorted(rgb_candidates)}
        self._options = parse_json(json_document(settings), "options")
        self._command, self._overwrite = command or [Path(sys.executable).name, *sys.orig_argv[1:]], overwrite
        self._open, self._reserved, self._stack = False, False, ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stack": None}

    @contextmanager
    def reserve(self) -> Iterator[Path]:
        """Lock the release ahead of opening it, and give a work folder that no crash leaves behind for good."""
        with sole_writer(self.path):
            work = self.path / STAGING / uuid.uuid4().hex
            work.mkdir()
            self._reserved = True
            try:
                yield work
            finally:
                self._reserved = False

    def __enter__(self) -> "ReleaseWriter":
        with ExitStack() as stack:
            if not self._reserved:
                stack.enter_context(sole_writer(self.path))
            for name in ("data", "doc", "script") if self._overwrite else ():
                with suppress(FileNotFoundError):  # One rename each, so that no half-deleted view is ever seen.
                    (self.path / name).rename(self.path / STAGING / name)
            if view_folders(self.path):
                self._check_same_options()
                reports = view_reports(self.path)
                self.compare_every_jpeg = not any(report.get("every_jpeg_compared") for _, report in reports)
            replace_file(self.path, self.path / _OPTIONS, json_document(self._options))
            script = f"#!/bin/sh\n{shlex.join(self._command)}\n".encode(errors="surrogateescape")
            replace_file(self.path, self.path / COMMAND, script)
            self._open, self._stack = True, stack.pop_all()
        return self

    def _check_same_options(self) -> None:
        path, choice = self.path / _OPTIONS, "Use another release id, or ask to overwrite it."
        if not path.exists():
            raise WarehouseError(f"{self.path} exists, and another tool wrote it. {choice}")
        before = parse_json(path.read_bytes(), path, dict)
        changed = [
            f"{name} was {before.get(name)!r} and is now {self._options.get(name)!r}"
            for name in sorted(before.keys() | self._options.keys())
            if before.get(name) != self._options.get(name)
        ]
        if changed:
            raise WarehouseError(f"{self.path} was written with other options: {'; '.join(changed)}. {choice}")

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._open = False
        # After a failure, the views that are done still get their documents, if the disk lets them.
        with self._stack, suppress(*([OSError] if failure else [])):
            if view_folders(self.path):
                write_documents(self.path, self._options, self.sources, self.notes)
            else:
                for name in (_OPTIONS, COMMAND):
                    (self.path / name).unlink()
                with suppress(OSError):
                    (self.path / "script").rmdir()

    def has_view(self, sequence_id: str, camera_id: str) -> bool:
        """Whether the view is published. A published view is always complete."""
        return (self.path / "data" / sequence_id / camera_id / METAINFO).exists()

    @contextmanager
    def view(
        self,
        sequence_id: str,
        camera_id: str,
        *,
        view_type: Literal["ego", "exo", "unknown"] = "unknown",
        split: str = "unknown",
        split_scheme: str | None = None,
        split_source: Locator | None = None,
        split_reason: str = "the source declares no split",
        sampling: Literal["dense", "sparse", "independent"] = "dense",
        source_fps: float | None = None,
        selection: str = "every frame of the source",
        camera_model: str = "pinhole",
        image_size: Sequence[int] | None = None,
        clock_domain: str | None = None,
        source: Locator | None = None,
    ) -> Iterator[ViewWriter]:
        """Write one view. It is verified and published when the block ends, and discarded if the block fails.

        Args:
            sequence_id: The recording, or the shard of independent images.
            camera_id: The camera.
            view_type: Say `ego` or `exo` whenever the source does.
            split: `train`, `val`, `test` or `unknown`.
            split_scheme: The name of the official protocol; without one, a split is recorded as the writer's own.
            split_source: Where that protocol is defined.
            split_reason: Why the split is unknown, if it is.
            sampling: `dense` for consecutive frames, `sparse` for chosen ones, `independent` for unrelated images.
            source_fps: The true capture rate, if known.
            selection: Which frames were taken, and why.
            camera_model: The model that `intrinsic` belongs to. A pinhole without intrinsics is recorded as unknown.
            image_size: `(W, H)`; needed only if the view has no image.
            clock_domain: The clock of `timestamp_ns`; by default, one private to this view.
            source: The raw file behind the view, for components that declare none of their own.
        """
        _choose("view_type", view_type, VOCABULARY["view_type"])
        _choose("split", split, VOCABULARY["split"])
        _choose("sampling", sampling, ("dense", "sparse", "independent"))
        _choose("camera_model", camera_model, CAMERAS)
        if not self._open or not (self.path / STAGING).exists():  # A pickled copy outlives the block.
            raise ValueError("views can be written only inside `with ReleaseWriter(...) as release:`")
        target = self.path / "data" / check_id(sequence_id, "sequence_id") / check_id(camera_id, "camera_id")
        if target.exists():
            raise WarehouseError("it exists already; skip it with has_view(), or use another id.", view=target)
        meta = {
            "schema_version": SCHEMA_VERSION,
            "dataset_id": self.path.parent.name,
            "release_id": self.path.name,
            "sequence_id": sequence_id,
            "camera_id": camera_id,
            "sample_type": "image" if sampling == "independent" else "video",
            "num_frames": 0,
            "hand_slots": VOCABULARY["hand_slots"],
            "sampling": {
                "type": sampling,
                "source_fps": source_fps,
                "frames_ref": FRAMES,
                "selection": selection,
            },
            "camera": {"model": camera_model},
            "view_type": view_type,
            "split": split,
            "split_scheme": split_scheme or "chosen by the writer",
            "split_source_locator": locator(split_source or COMMAND),
        } | ({"split_reason": split_reason} if split == "unknown" else {})
        work = self.path / STAGING / uuid.uuid4().hex
        workspace = Workspace(work / sequence_id / camera_id, work / ".scratch")
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, work, ignore_errors=True)
            workspace.scratch.mkdir(parents=True)
            draft = Draft(workspace, str(target), self.without)
            writer = ViewWriter(
                draft,
                meta,
                source=source,
                image_size=image_size,
                clock_domain=clock_domain or f"{sequence_id}/{camera_id}",
                rgb_candidates=self._options["rgb_candidates"],
            )
            cleanup.callback(writer.abandon)
            yield writer
            self._publish(draft, writer, target)

    def _publish(self, draft: Draft, writer: ViewWriter, target: Path) -> None:
        rgb, every_jpeg = draft.tracks.get("rgb"), False
        if isinstance(rgb, RgbTrack):
            every_jpeg = rgb.compare_every_jpeg = rgb.copies_jpeg and self.compare_every_jpeg
        try:
            writer.finish()
            report = verify_draft(draft) | {"every_jpeg_compared": every_jpeg} | writer.report
        except WarehouseError as error:
            error.view = str(target)  # Not the staging folder, which is about to go.
            raise
        if target.exists():
            raise WarehouseError("another writer published it meanwhile.", view=target)
        replace_file(self.path, report_path(self.path, target), json_document(report))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.workspace.view.rename(target)
        self.compare_every_jpeg &= not every_jpeg
