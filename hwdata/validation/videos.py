"""Storage records against the files that they describe (§3.1, §3.2). Nothing here decodes a frame."""

from typing import Any

import numpy as np

from hwdata.contract.metainfo import Component
from hwdata.contract.registry import H264_RGB, MJPEG_COPY, SOURCE_COPY
from hwdata.reading.video import Video
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import (
    INTEGER,
    NAME,
    OBJECT,
    POSITIVE,
    STATEMENT,
    TEXT,
    WORDS,
    Kind,
    list_of,
    mentioned,
    one_of,
)
from hwdata.validation.log import Log, shown

_FIELDS = {
    "codec": TEXT,
    "pixel_format": TEXT,
    "encoded_size": list_of(INTEGER, 2),
    "decoder": STATEMENT,
    "encoder_parameters": STATEMENT,
    "source_lossy": Kind('true, false or "unknown"', lambda value: isinstance(value, bool) or value == "unknown"),
}
_GOP = "gop|keyint|key_?frame|^g$"


def check_depth(inspection: Inspection, component: Component, log: Log) -> None:
    log.need("depth", component.entry, "depth_type", one_of(["z"]))
    log.need("depth", component.entry, "depth_origin", WORDS["depth_origin"])


def check_videos(inspection: Inspection, component: Component) -> tuple[Video | None, Video | None]:
    """Scan a component's video and its validity video, and give those that can be decoded."""
    log, schema = inspection.log.about(component.key), component.schema
    video = _check_video(inspection, component, log, "storage", list(schema.profiles))
    if video and component.role == "rgb":
        _check_repeats(log, video, inspection.validity(component))
    if not schema.valid_profile:
        return video, None
    return video, _check_video(inspection, component, log, "valid_storage", [schema.valid_profile])


def _check_video(
    inspection: Inspection, component: Component, log: Log, field: str, profiles: list[str]
) -> Video | None:
    storage, within = log.need("storage", component.entry, field, OBJECT), f"{field}."
    profile = None if storage is None else inspection.registered(log, "storage", storage, "profile", profiles, within)
    if profile is None:
        return None
    declared = {name: log.need("storage", storage, name, kind, within) for name, kind in _FIELDS.items()}
    _check_record(log, storage, within)
    ref = "data_ref" if field == "storage" else "valid_ref"
    if not inspection.present(log, component.entry.get(ref), ref):
        return None
    with log.attempt("video"):
        video = inspection.view.video(component.key, validity=field != "storage")
        stream = video.table.stream
        actual = {
            "codec": stream.codec,
            "pixel_format": stream.pixel_format,
            "encoded_size": [stream.width, stream.height],
        }
        for name, value in actual.items():
            if declared[name] is not None and _rangeless(declared[name]) != _rangeless(value):
                log.flag("storage", f"{within}{name} is {shown(declared[name])}, but {video.file.ref} has {value}.")
        if profile == H264_RGB and not _bypasses_transform(stream.extradata):
            log.flag("lossy", f"{video.file.ref} is not lossless H.264; encode the source with libx264rgb at CRF 0.")
        longest = longest_gop(video)
        gop = next(iter(mentioned("^(gop|gop_size|keyint)$", declared["encoder_parameters"], storage)), None)
        if profile != SOURCE_COPY and INTEGER.test(gop) and gop and 0 < gop < longest:
            log.flag("storage", f"{field} records a GOP of {gop}, but {video.file.ref} has one of {longest} frames.")
        return video
    return None


def longest_gop(video: Video) -> int:
    return int(np.diff(np.flatnonzero(video.table.packets["key"]), append=len(video.table)).max(initial=1))


def _rangeless(value: object) -> str:
    """FFmpeg's versions differ on whether full range is part of a pixel format's name."""
    return str(value).replace("yuvj", "yuv")


def _check_record(log: Log, storage: dict[str, Any], within: str) -> None:
    decoder, parameters = storage.get("decoder"), storage.get("encoder_parameters")
    if isinstance(decoder, dict):
        log.need("storage", decoder, "name", TEXT, f"{within}decoder.")
        if not mentioned("version", decoder):
            log.need("storage", decoder, "version", NAME, f"{within}decoder.")
    log.allow("storage", storage, "storage_fps", POSITIVE, within)
    if storage["profile"] != SOURCE_COPY:
        log.allow("storage", storage, "timebase_role", one_of(["index_only"]), within)
    missing = []
    if "timebase_role" not in storage and storage["profile"] != SOURCE_COPY:
        missing.append("timebase_role: index_only")
    if storage["profile"] in (MJPEG_COPY, SOURCE_COPY) and parameters and "copy" not in str(parameters):
        missing.append("stream_copy in encoder_parameters")
    if storage["profile"] == H264_RGB and isinstance(parameters, dict) and not mentioned(_GOP, parameters, storage):
        missing.append("the GOP")
    for what in missing:
        log.flag("undeclared", f"{within[:-1]} does not record {what}.", section="3.1.2")


def _bypasses_transform(configuration: bytes) -> bool:
    """Whether the first SPS of an `avcC` record allows lossless macroblocks, which x264 does only at CRF 0."""
    bits, at = "".join(f"{byte:08b}" for byte in configuration[12:20]), 0
    for field in ("parameter set id", "chroma format", "luma depth", "chroma depth"):  # Exp-Golomb codes.
        at += 2 * (bits.find("1", at) - at) + 1 + (field == "chroma format")  # 4:4:4 is followed by one flag.
    return configuration[9:10] == bytes([244]) and bits[at : at + 1] == "1"


def _check_repeats(log: Log, video: Video, valid: np.ndarray | None) -> None:
    if video.table.intra and valid is not None:
        checksums = video.table.packets["checksum"]
        repeated = np.append(False, (checksums[1:] == checksums[:-1]) & valid[1:] & valid[:-1])
        message = "the image repeats the one before, byte for byte; if it stands in for a missing one, mark it invalid."
        log.flag_where("unusual", message, repeated, section="3.1.2")
