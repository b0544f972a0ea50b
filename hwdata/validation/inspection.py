"""One view under inspection: its files, read once and without letting one fault hide the next."""

import os
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from hwdata.contract.checksums import release_of
from hwdata.contract.errors import WarehouseError
from hwdata.contract.files import open_registered, read_registered
from hwdata.contract.limits import MAX_DOCUMENT_BYTES
from hwdata.contract.metainfo import Component
from hwdata.contract.names import check_ref
from hwdata.contract.registry import HANDS, RELEASE_SCHEMA, SCHEMA_PATH, SCHEMA_VERSION
from hwdata.contract.text import parse_json, parse_jsonl
from hwdata.reading.arrays import read_stored
from hwdata.reading.view import View
from hwdata.validation.kinds import TEXT, one_of
from hwdata.validation.log import Log, shown

Stored = tuple[np.ndarray, np.ndarray]


def _registered_ids(folder: str, ref: str) -> set[str]:
    """The keys of each table in a `schema.json`; none if it cannot be read."""
    with suppress(WarehouseError):
        registry = parse_json(read_registered(folder, ref, MAX_DOCUMENT_BYTES), ref, dict)
        return {name for table in registry.values() if isinstance(table, dict) for name in table}
    return set()


class Inspection:
    """A view, its log, and what the rules have learnt about it so far.

    Attributes:
        meta: `metainfo.json` as written; `view.meta` may hold stand-ins for broken fields.
        components: The available components that this version knows.
        objects: Each object's metainfo, by its folder's name; empty if unreadable.
        parts: The registered parts of each object; None if its articulation is unreadable.
        vertex_counts: By the path of each mesh; None if it is unreadable.
        codes: For each raster label map, the codes that each frame's labels explain.
    """

    def __init__(self, view: View, meta: dict[str, Any], log: Log) -> None:
        self.view, self.meta, self.log = view, meta, log
        self.components: list[Component] = []
        self.objects: dict[str, dict[str, Any]] = {}
        self.parts: dict[str, set[str] | None] = {}
        self.vertex_counts: dict[str, int | None] = {}
        self.codes: dict[str, list[set[int]]] = {}
        self._by_role: dict[tuple[object, ...], list[Component]] = defaultdict(list)
        self._arrays: dict[tuple[str, str | None], Stored | None] = {}

    def admit(self, component: Component) -> list[Component]:
        """Count a component in, and give all so far that play its role for the same owner."""
        self.components.append(component)
        rivals = self._by_role[component.role, *component.owner]
        rivals.append(component)
        return rivals

    def find(self, role: str, object_id: str | None = None, part_id: str | None = None) -> Component | None:
        return next(iter(self._by_role.get((role, object_id, part_id), ())), None)

    def is_entity(self, name: str) -> bool:
        return name in HANDS or name in self.objects

    def registered(
        self, log: Log, rule: str, holder: dict[str, Any], name: str, known: list[str], within: str = ""
    ) -> str | None:
        """A field that must be one of the registry's ids, to which a later 1.x or the release may have added."""
        value = holder.get(name)
        if TEXT.test(value) and value not in known and self._is_addition(str(value)):
            message = f"{within}{name} {shown(value)} is unsupported by this hwdata, so what it covers is not checked."
            log.flag("unsupported", message)
            return None
        kind = one_of(known)
        return log.need(rule, holder, name, kind._replace(description="in schema.json") if known[8:] else kind, within)

    def _is_addition(self, name: str) -> bool:
        if self.meta.get("schema_version") == self.view.meta["schema_version"] != SCHEMA_VERSION:
            return True
        theirs = _registered_ids(release_of(self.view.folder), RELEASE_SCHEMA)
        return name in theirs - _registered_ids(str(SCHEMA_PATH.parent), SCHEMA_PATH.name)

    def present(self, log: Log, ref: object, what: str) -> str | None:
        """`ref`, if it stays inside the view and its file is there."""
        with log.attempt("ref"):
            path = check_ref(ref, what)
            with open_registered(f"{self.view.folder}/{path}", path):
                return path
        return None

    def has(self, ref: str) -> bool:
        return os.path.lexists(f"{self.view.folder}/{ref}")

    def array(self, component: Component | None, attribute: str | None = None) -> Stored | None:
        """Values and validity as stored, or None if they cannot be read."""
        if component is None:
            return None
        key = component.key, attribute
        if key not in self._arrays:
            self._arrays[key] = None
            if self._has_files(component, attribute):
                with self.log.about(component.key).attempt("tensor"):
                    self._arrays[key] = read_stored(component, attribute, len(self.view), self.view.content)
        return self._arrays[key]

    def _has_files(self, component: Component, attribute: str | None) -> bool:
        log, entry, within = self.log.about(component.key), component.entry, ""
        data = {None: ["data_ref"], "valid": [], "distortion": ["distortion_ref"]}.get(attribute)
        needs_file = data is not None and "T" in (component.schema.valid_shape or ())
        if data is None:
            entry, data, within = entry["attributes"][attribute], ["data_ref"], f"attributes.{attribute}."
        fields = data + ["valid_ref"] * (needs_file or entry.get("valid_ref") is not None)
        return all([self.present(log, entry.get(field), within + field) for field in fields])  # noqa: C419

    def validity(self, component: Component) -> np.ndarray | None:
        stored = self.array(component, "valid")
        return stored[1] if stored else None

    def document(self, log: Log, ref: str) -> dict[str, Any] | None:
        with log.attempt("unreadable"):
            return self.view.document(ref)
        return None

    def rows(self, log: Log, ref: object, what: str) -> list[dict[str, Any]]:
        """At most T rows of a JSONL file, even if some are out of place; none if it cannot be parsed."""
        path = self.present(log, ref, what)
        if path is None:
            return []
        try:
            rows = parse_jsonl(self.view.content(path), path)
        except WarehouseError as error:
            log.flag_error("unreadable", error)
            return []
        if len(rows) != len(self.view):
            log.flag("rows", f"{path} has {len(rows):,} rows, but num_frames is {len(self.view):,}.")
        for frame, row in enumerate(rows):
            if type(index := row.get("frame_index")) is not int or index != frame:
                log.flag("rows", f"frame_index in {path} must count the rows from 0", frame, found=shown(index))
        return rows[: len(self.view)]
