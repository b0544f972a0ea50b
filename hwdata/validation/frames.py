"""The rows of `frames.jsonl` (§2.2, §2.4, §4.1)."""

from typing import Any

from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import (
    ANYTHING,
    INTEGER,
    NAME,
    NUMBER,
    OBJECT,
    SHORT_NAME,
    STATEMENT,
    TEXT,
    WORDS,
    Kind,
    mentioned,
    nullable,
)
from hwdata.validation.log import Log, shown
from hwdata.validation.opening import fields_of

_TIME, _CLOCK = nullable(INTEGER), nullable(TEXT)
_SOURCE_FRAME = Kind("the source's own number or name", lambda value: NAME.test(value) or STATEMENT.test(value))
_MATCH = {
    "source_frame_id": ANYTHING,
    "source_timestamp_ns": _TIME,
    "clock_domain": _CLOCK,
    "match_method": WORDS["match_method"],
    "delta_ns": _TIME,
}
_TOLERANCE = "toleran|max|allow|threshold"


def check_frames(inspection: Inspection) -> list[dict[str, Any]]:
    """Check the rows and return them."""
    log, meta = inspection.log.about("frames"), inspection.meta
    rows = inspection.rows(log, inspection.view.info.sampling.frames_ref, "sampling.frames_ref")
    sampling, is_video = fields_of(meta, "sampling").get("type"), meta.get("sample_type") == "video"
    check_sample_id = log.need if sampling == "independent" else log.allow
    check_source_frame = log.need if sampling == "sparse" else log.allow
    has_split_source = bool(mentioned("split.*(source|locator)", meta))
    latest: dict[str, int] = {}
    sync_ids: set[object] = set()
    source_frame = None
    for frame, row in enumerate(rows):
        time = log.need("frame", row, "timestamp_ns", _TIME, frame=frame)
        clock = log.need("frame", row, "clock_domain", _CLOCK if time is None else TEXT, frame=frame)
        log.need("frame", row, "source_locator", STATEMENT, frame=frame)
        check_sample_id("sample-id", row, "sample_id", SHORT_NAME, frame=frame)
        before, source_frame = (
            source_frame,
            check_source_frame("frame", row, "source_frame_id", _SOURCE_FRAME, "", frame),
        )
        if sampling == "dense" and type(before) is type(source_frame) is int and source_frame != before + 1:
            log.flag("unusual", "the sampling is dense, but source_frame_id jumps.", frame, section="2.2")
        if is_video and time is not None and clock:
            if time < latest.get(clock, time):
                log.flag("unusual", "timestamp_ns goes backwards.", frame, section="4.1")
            latest[clock] = time
        sync_id = log.allow("sync-id", row, "sync_id", NAME, frame=frame)
        if is_video and sync_id is not None:
            if sync_id in sync_ids:
                log.flag("sync-id", "two frames of one video cannot share a sync_id", frame, found=shown(sync_id))
            sync_ids.add(sync_id)
        split = log.allow("split", row, "split", WORDS["split"], frame=frame)
        if split not in (None, "unknown") and not has_split_source and not mentioned("split.", row):
            log.flag("split", "a frame's own split needs its source, such as split_source_locator.", frame)
        matches = log.allow("annotation-match", row, "annotation_matches", OBJECT, frame=frame)
        for key in matches or ():
            if log.need("annotation-match", matches, key, OBJECT, "annotation_matches.", frame) is not None:
                _check_match(inspection, log, frame, key, matches[key], time, clock)
    return rows


def _check_match(
    inspection: Inspection, log: Log, frame: int, key: str, match: dict[str, Any], time: int | None, clock: str | None
) -> None:
    within, entry = f"annotation_matches.{key}.", inspection.view.info.components.get(key)
    _, source_time, source_clock, method, delta = (
        log.need("annotation-match", match, name, kind, within, frame) for name, kind in _MATCH.items()
    )
    if entry is None:
        log.flag("unusual", f"annotation_matches names {shown(key)}, which is no component.", frame, section="4.1")
    if time is not None and source_time is not None and clock == source_clock:
        if delta not in (None, source_time - time):
            message = f"{within}delta_ns must be source_timestamp_ns minus timestamp_ns"
            log.flag("annotation-match", message, frame, found=f"{delta}, not {source_time - time}")
    elif delta is not None and not (method == "interpolated" and clock == source_clock):
        log.flag("annotation-match", f"{within}delta_ns must be null without two times on one clock.", frame)
    extra = match.keys() - _MATCH.keys()
    if method == "nearest":
        if not extra and not mentioned(_TOLERANCE, entry, fields_of(entry or {}, "valid_policy")):
            log.flag("annotation-match", f"{within}tolerance_ns, or the like, is needed for a nearest match.", frame)
        tolerance = match.get("tolerance_ns")
        if delta is not None and NUMBER.test(tolerance) and abs(delta) > match["tolerance_ns"]:
            log.flag("unusual", f"{within}delta_ns is beyond its tolerance_ns.", frame, section="4.1")
    elif method == "interpolated" and not extra:
        log.flag("annotation-match", f"{within}source_frame_ids and weights, or the like, are needed.", frame)
