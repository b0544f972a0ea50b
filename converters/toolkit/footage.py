"""What `frames` and `video` share: footage of the user's own, named after its files."""

import math
from typing import Any

from hwdata.contract.registry import VOCABULARY

from .archives import ARCHIVE
from .converter import Converter, Option, UsageError, safe_id, say
from .indexer import archive_stem


class Footage(Converter):
    split = Option("The split of these sequences.", default="unknown", choices=VOCABULARY["split"], per_view=True)
    view_type = Option("ego for a worn camera.", default="unknown", choices=VOCABULARY["view_type"], per_view=True)
    fps = Option("The true capture rate.", float, per_view=True)
    camera = Option("The camera's id.", default="camera", metavar="ID", per_view=True)
    sequence_id = Option("The id of RAW's one sequence, if not its name.", metavar="ID", per_view=True)

    def prepare(self) -> None:
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise UsageError(f"--fps is {self.fps}; it must be above 0")
        for flag, value in (("--camera", self.camera), ("--sequence-id", self.sequence_id)):
            if value is not None and (not value or safe_id(value) != value):
                raise UsageError(f"{flag} is {value!r}, which cannot name a folder")
        name = self.given.name
        if self.given.is_file():
            name = archive_stem(name) if ARCHIVE.fullmatch(name) else self.given.stem
        self.name = safe_id(name)
        self.dataset_id = "footage" if self.name == "raw" else self.name  # A warehouse keeps `raw` for downloads.

    def skips(self, name: str) -> bool:
        """An archive that lies among the footage is likely its backup."""
        return self.given.is_dir()

    def sequence_ids(self, names: list[str]) -> list[str]:
        """The id of each sequence, by its path in RAW, which may be empty. They are shown to the user."""
        if self.sequence_id and len(names) > 1:
            raise UsageError(f"--sequence-id names one sequence, but RAW holds {len(names)}")
        ids = [self.sequence_id or safe_id(name) or self.name for name in names]
        shown = ", ".join(ids[:8]) + (f" and {len(ids) - 8:,} more" if ids[8:] else "")
        say(f"Dataset {self.dataset_id}; sequence{'s' if ids[1:] else ''} {shown}; camera {self.camera}.")
        return ids

    def view_options(self) -> dict[str, Any]:
        return {"view_type": self.view_type, "split": self.split, "split_reason": "no --split was given"}
