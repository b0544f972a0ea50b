"""The rules that hold across the views of a release (§2.2, §2.4, §2.5, §4.1, §5.5)."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import NAME, TEXT, WORDS
from hwdata.validation.log import Log, shown


class Ids(NamedTuple):
    """The frames that have an id, and its hash, so that ten million of them fit in memory."""

    frames: np.ndarray
    hashes: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]], field: str) -> "Ids":
        frames = [frame for frame, row in enumerate(rows) if field in row and NAME.test(row[field])]
        hashes = [xxh3_64_intdigest(str(rows[frame][field]).encode()) for frame in frames]
        return cls(np.array(frames, np.int32), np.array(hashes, np.uint64))


class Summary(NamedTuple):
    """What these rules need to know of one view."""

    log: Log
    split: str | None
    split_scheme: str | None
    segmentation: tuple[str, str] | None
    roles: dict[str, str | None]
    sample_ids: Ids
    sync_ids: Ids


def summarise(inspection: Inspection, rows: Sequence[dict[str, Any]]) -> Summary:
    meta, segment = inspection.meta, inspection.find("segment")
    split, scheme, sample_type = meta.get("split"), meta.get("split_scheme"), meta.get("sample_type")
    has_split = any(row.get("split", split) not in (None, "unknown") for row in rows)
    return Summary(
        inspection.log,
        split if WORDS["split"].test(split) else None,
        scheme if has_split and TEXT.test(scheme) else None,
        (segment.key, segment.schema_id) if segment else None,
        {component.key: component.role for component in inspection.components},
        Ids.of(rows if sample_type == "image" else (), "sample_id"),
        Ids.of(rows if sample_type == "video" else (), "sync_id"),
    )


def _name(view: Summary) -> str:
    return "/".join(view.log.view.split(os.sep)[-2:])


def _dissenters(votes: Sequence[tuple[Summary, Any]]) -> Iterator[tuple[Summary, Any, str]]:
    """Each view whose value is not the most common one, with its value and a view that has the common one."""
    voters = defaultdict(list)
    for view, value in votes:
        voters[value].append(view)
    common = max(voters, key=lambda value: len(voters[value]), default=None)
    for view, value in votes:
        if value != common:
            yield view, value, f"{_name(voters[common][0])} has {shown(common)}"


def check_release(views: Sequence[Summary]) -> None:
    for view, scheme, other in _dissenters([(view, view.split_scheme) for view in views if view.split_scheme]):
        view.log.flag("split-scheme", f"split_scheme is {shown(scheme)}, but {other}; a release has one.")
    splits, keys, sequences = defaultdict(list), defaultdict(list), defaultdict(list)
    for view in views:
        sequences[os.path.dirname(view.log.view)].append(view)
        if view.segmentation:
            splits[view.split].append((view, view.segmentation[1]))
        for key, role in view.roles.items():
            keys[key].append((view, role))
    for votes in splits.values():
        for view, schema_id, other in _dissenters(votes):
            log = view.log.about(view.segmentation[0]) if view.segmentation else view.log
            log.flag("segmentation-choice", f"it is {schema_id}, but in the same split {other}; choose one.")
    for key, roles in keys.items():
        for view, role, other in _dissenters(roles):
            view.log.about(key).flag("component-key", f"this key names the {role} here, but {other} under it.")
    for cameras in sequences.values():
        _check_sync_order([view for view in cameras if len(view.sync_ids.frames)])
    _check_sample_ids([view for view in views if len(view.sample_ids.frames)])


def _check_sync_order(cameras: Sequence[Summary]) -> None:
    """Instants that two cameras share must come in the same order in both."""
    reference = max(cameras, key=lambda view: len(view.sync_ids.frames), default=None)
    for view in cameras:
        if reference and view is not reference:
            _, here, there = np.intersect1d(view.sync_ids.hashes, reference.sync_ids.hashes, return_indices=True)
            order = np.argsort(here)
            for frame in view.sync_ids.frames[here[order]][1:][np.diff(there[order]) < 0].tolist():
                view.log.about("frames").flag(
                    "sync-id", f"sync_id comes in another order in {_name(reference)}.", frame
                )


def _check_sample_ids(views: Sequence[Summary]) -> None:
    if not views:
        return
    frames, hashes = (np.concatenate(column) for column in zip(*(view.sample_ids for view in views), strict=True))
    owners = np.repeat(np.arange(len(views)), [len(view.sample_ids.frames) for view in views])
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    for index in np.flatnonzero(firsts[inverse] != np.arange(len(hashes))).tolist():
        first = firsts[inverse[index]]
        found = f"the same on frame {frames[first]} of {_name(views[owners[first]])}"
        log = views[owners[index]].log.about("frames")
        log.flag("sample-id", "each sample_id must be unique in the release", int(frames[index]), found=found)
