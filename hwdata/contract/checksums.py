"""The checksums that our writer leaves in each view and in the release's manifest (an extension)."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from hwdata.contract.errors import WarehouseError
from hwdata.contract.files import read_registered
from hwdata.contract.text import parse_json

CHECKSUMS = "checksums.json"
MANIFEST = "doc/manifest.json"
MANIFEST_DIGEST = "doc/manifest.sha256"  # One line, as `sha256sum` prints it.

RESTORE = "Restore it or download it again; if the change is deliberate, run `hwdata seal` on the release."


class Checksum(msgspec.Struct, frozen=True, gc=False):
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Checksum":
        return cls(len(data), hashlib.sha256(data).hexdigest())

    @classmethod
    def of_file(cls, path: str | Path) -> "Checksum":
        with open(path, "rb") as file:
            return cls(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())


class Manifest(msgspec.Struct):
    """`files` maps paths from the release's folder to their checksums."""

    files: dict[str, Checksum]


class Place(NamedTuple):
    """A file, by its view's folder and its reference, with the checksum recorded for it, if any."""

    view: str
    ref: str
    recorded: Checksum | None

    @property
    def path(self) -> str:
        return f"{self.view}/{self.ref}"


def manifest_digest(manifest: bytes) -> bytes:
    """The content of `MANIFEST_DIGEST`."""
    return f"{Checksum.of(manifest).sha256}  manifest.json\n".encode()


def release_of(view: str) -> str:
    """The release that a view's folder lies in, or its parent if it has been moved out of one."""
    data = os.path.dirname(os.path.dirname(view))
    return os.path.dirname(data if os.path.basename(data) == "data" else view)


def check_unharmed(place: Place, found: Checksum) -> None:
    """Refuse a file that differs from its record in a way that faults produce and edits seldom do.

    Bit rot keeps a file's length, and a mix-up puts another file of the release in its place. Any other change is an
    edit, which is served if the file passes its own checks: those catch a file that was cut short. Tensors carry
    CRCs, so only a mix-up counts against them; assets carry no check at all, so every change does.
    """
    recorded, ref = place.recorded, place.ref
    if recorded is None or found == recorded:
        return
    checks_itself = ref.endswith((".json", ".jsonl", ".mkv")) and found.size != recorded.size
    if not checks_itself and not ref.endswith(".pt"):
        raise WarehouseError(f"{ref} does not match its checksum in {CHECKSUMS}. {RESTORE}")
    release = release_of(place.view)
    known = parse_json(read_registered(place.view, CHECKSUMS), CHECKSUMS, dict[str, Checksum])
    if os.path.exists(f"{release}/{MANIFEST}"):
        known |= parse_json(read_registered(release, MANIFEST), MANIFEST, Manifest).files
    if known.get(os.path.relpath(place.path, release)) == found:
        raise WarehouseError(f"{CHECKSUMS} disagrees with {MANIFEST} and with {ref} itself. {RESTORE}")
    for other, checksum in known.items():
        if checksum == found:
            raise WarehouseError(f"{ref} holds what was written as {other}, so files were mixed up. {RESTORE}")
