"""Opening a view whose metainfo may be broken, so that the rest of it can still be checked."""

import json
from contextlib import suppress
from typing import Any

from hwdata.contract.errors import WarehouseError
from hwdata.contract.limits import MAX_FRAMES, check_image_size
from hwdata.contract.metainfo import FRAMES, METAINFO, is_readable_version
from hwdata.contract.registry import SCHEMA_VERSION
from hwdata.contract.text import parse_jsonl
from hwdata.reading.view import View
from hwdata.validation.kinds import INTEGER, TEXT, Kind, list_of
from hwdata.validation.log import Log, shown


def _is_image_size(value: Any) -> bool:
    with suppress(WarehouseError):
        if list_of(INTEGER, 2).test(value) and min(value) > 0:
            check_image_size(*value)
            return True
    return False


VERSION = Kind(f"{SCHEMA_VERSION} or a later 1.x", is_readable_version)
IMAGE_SIZE = Kind("[W, H], positive and within hwdata's limits", _is_image_size)
FRAME_COUNT = Kind(f"an integer from 1 to {MAX_FRAMES:,}", lambda value: type(value) is int and 0 < value <= MAX_FRAMES)


def fields_of(holder: dict[str, Any], name: str) -> dict[str, Any]:
    """A field that should be an object, or else an empty one."""
    return holder[name] if isinstance(holder.get(name), dict) else {}


class LenientView(View):
    """A view with no cache and no trust in checksums. `written` is its metainfo; `meta` is the least that reads it."""

    def __init__(self, path: str) -> None:
        super().__init__(path, None, check_checksums=False)

    def document(self, ref: str) -> dict[str, Any]:
        document = super().document(ref)
        if hasattr(self, "written"):
            return document
        self.written: dict[str, Any] = document
        return self._stand_in(document)

    def _stand_in(self, meta: dict[str, Any]) -> dict[str, Any]:
        version, count = meta.get("schema_version"), meta.get("num_frames")
        frames_ref = fields_of(meta, "sampling").get("frames_ref")
        frames_ref = str(frames_ref) if TEXT.test(frames_ref) else FRAMES
        if not FRAME_COUNT.test(count):
            count = 1
            with suppress(WarehouseError):
                count = min(len(parse_jsonl(self.content(frames_ref), frames_ref)), MAX_FRAMES) or 1
        components = {
            key: entry | {"available": bool(entry.get("available"))}
            for key, entry in fields_of(meta, "components").items()
            if isinstance(entry, dict)
        }
        sizes = [fields_of(meta, "camera").get("image_size")]
        sizes += [
            fields_of(entry, "valid_storage" if "valid_storage" in entry else "storage").get("encoded_size")
            for entry in components.values()
        ]
        return dict.fromkeys(("dataset_id", "release_id", "sequence_id", "camera_id", "split", "view_type"), "") | {
            "schema_version": version if VERSION.test(version) else SCHEMA_VERSION,
            "num_frames": count,
            "sampling": {"type": "", "frames_ref": frames_ref},
            "camera": {"model": "", "image_size": next(filter(IMAGE_SIZE.test, sizes), [1, 1])},
            "components": components,
        }

    def check_repeated_keys(self, log: Log) -> None:
        """A JSON parser keeps only the last of two equal keys, so the first would vanish unseen."""

        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            fields = dict(pairs)
            if len(fields) < len(pairs):
                key = next(key for key, value in pairs[::-1] if fields.pop(key, pairs) is pairs)
                log.flag("component-key", f"{METAINFO} has a key twice in one object", found=shown(key))
            return fields

        with log.attempt("unreadable"), suppress(ValueError):
            json.loads(self.content(METAINFO), object_pairs_hook=unique)
