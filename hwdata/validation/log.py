"""Collecting findings, so that a rule broken on many frames becomes one."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.validation.kinds import Kind
from hwdata.validation.report import Finding
from hwdata.validation.rules import RULES

_FIRST_FRAMES = 5
_ABSENT: Any = object()
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring = 2, 120


def shown(value: object) -> str:
    """A value from a data file, short enough for a message."""
    return "nothing" if value is _ABSENT else "null" if value is None else _brief.repr(value)


class Log:
    """The findings of one view or release. `about` gives a log that files the same findings under a component."""

    def __init__(self, view: str) -> None:
        self.view = view
        self._component: str | None = None
        self._found: dict[tuple[str, str | None, str], Finding] = {}
        self._last_frames: dict[tuple[str, str | None, str], int] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def about(self, component: str) -> "Log":
        log = Log(self.view)
        log._component, log._found, log._last_frames = component, self._found, self._last_frames
        return log

    def flag(
        self, rule: str, message: str, frame: int | None = None, *, found: str | None = None, section: str | None = None
    ) -> None:
        """Equal messages merge, so what varies from frame to frame belongs in `found`, of which the first is kept."""
        key = rule, self._component, message
        if key not in self._found:
            text = message if found is None else f"{message}; found {found}."
            severity, default_section, _ = RULES[rule]
            self._found[key] = Finding(rule, severity, section or default_section, text, self.view, self._component)
        if frame is not None and self._last_frames.get(key) != frame:
            finding, self._last_frames[key] = self._found[key], frame
            finding.count += bool(finding.frames)
            finding.frames = [*finding.frames, frame][:_FIRST_FRAMES]
            finding.frame = finding.frames[0]

    def flag_where(self, rule: str, message: str, wrong: np.ndarray, *, section: str | None = None) -> None:
        """Flag each frame for which anything in `wrong` `[T, ...]` is true."""
        for frame in np.flatnonzero(wrong.any(axis=tuple(range(1, wrong.ndim)))).tolist():
            self.flag(rule, message, frame, section=section)

    def flag_error(self, rule: str, error: WarehouseError) -> None:
        self.flag("not-downloaded" if isinstance(error, NotDownloadedError) else rule, error.problem, error.frame)

    def flag_repeats(self, rule: str, what: str, values: Iterable[object], frame: int | None = None) -> None:
        seen = set()
        for value in values:
            if value in seen:
                self.flag(rule, f"each {what} may occur only once", frame, found=f"{shown(value)} again")
            seen.add(value)

    def need(
        self, rule: str, holder: dict[str, Any], name: str, kind: Kind, within: str = "", frame: int | None = None
    ) -> Any:
        """A field if it is of this kind; else None, and a finding. `within` leads the field's name in messages."""
        value = holder.get(name, _ABSENT)
        if value is not _ABSENT and kind.test(value):
            return value
        self.flag(rule, f"{within}{name} must be {kind.description}", frame, found=shown(value))
        return None

    def allow(
        self, rule: str, holder: dict[str, Any], name: str, kind: Kind, within: str = "", frame: int | None = None
    ) -> Any:
        """As `need`, for a field that may be absent or null."""
        return None if holder.get(name) is None else self.need(rule, holder, name, kind, within, frame)

    @contextmanager
    def attempt(self, rule: str) -> Iterator[None]:
        """Turn what the reader refuses into a finding, and carry on after the block."""
        try:
            yield
        except WarehouseError as error:
            self.flag_error(rule, error)
        except RecursionError:
            self.flag("unreadable", "a JSON value is nested too deeply; correct or restore the file.")
