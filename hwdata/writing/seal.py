"""Renewing a release's checksums after deliberate edits."""

import os
from contextlib import suppress
from pathlib import Path

from hwdata.contract.checksums import CHECKSUMS, Checksum
from hwdata.contract.errors import WarehouseError
from hwdata.contract.text import json_document, parse_json
from hwdata.writing.documents import manifest_fields, view_folders, write_manifest
from hwdata.writing.files import replace_file
from hwdata.writing.lock import sole_writer


def seal(release: str | os.PathLike[str]) -> list[str]:
    """Record the files of a release as they are now, after deliberate edits. Returns those that had changed."""
    folder, changed = Path(release).absolute(), []
    if not view_folders(folder):
        raise WarehouseError(f"{folder} is not a release: it has no data/<sequence>/<camera>.")
    with sole_writer(folder):
        for view in view_folders(folder):
            record, before = view / CHECKSUMS, {}
            with suppress(OSError, WarehouseError):
                before = parse_json(record.read_bytes(), record, dict[str, Checksum])
            paths = sorted(path for path in view.rglob("[!.]*") if path.is_file() and path != record)
            now = {path.relative_to(view).as_posix(): Checksum.of_file(path) for path in paths}
            changed += [
                str(view / ref) for ref in sorted(before.keys() | now.keys()) if before.get(ref) != now.get(ref)
            ]
            if before != now:
                replace_file(folder, record, json_document(now))
        write_manifest(folder, manifest_fields(folder))
    return changed
