"""Files against the checksums in a view's `checksums.json` and a release's manifest. Any difference is a breach."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from hwdata.contract.checksums import CHECKSUMS, MANIFEST, MANIFEST_DIGEST, RESTORE, Checksum, Manifest, manifest_digest
from hwdata.contract.errors import WarehouseError
from hwdata.contract.files import open_registered, read_registered
from hwdata.contract.names import check_ref
from hwdata.contract.text import parse_json
from hwdata.validation.log import Log

Listing = dict[str, Checksum]


def _files(folder: str, below: str = "") -> Iterator[str]:
    for path, folders, names in os.walk(os.path.join(folder, below)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.relpath(f"{path}/{name}", folder) for name in sorted(names) if not name.startswith("."))


def _compare(log: Log, listings: Sequence[Listing], scanned: Mapping[str, Checksum]) -> int:
    """Check the files of the log's folder against each listing, and give how many were read."""
    compared = 0
    for ref in dict.fromkeys(ref for listing in listings for ref in listing):
        with log.attempt("manifest"):
            found = scanned.get(check_ref(ref, "each listed file"))
            if found is None:
                with open_registered(f"{log.view}/{ref}", ref):
                    found = Checksum.of_file(f"{log.view}/{ref}")
            compared += 1
            if any(listing.get(ref, found) != found for listing in listings):
                log.flag("checksum", f"{ref} does not match its checksum. {RESTORE}")
    return compared


def _flag_unlisted(log: Log, refs: Sequence[str]) -> None:
    if refs:
        others = f" and {len(refs) - 1:,} more" if refs[1:] else ""
        log.flag("unlisted", f"there is no checksum for {refs[0]}{others}; `hwdata seal` records new files.")


def check_view_files(log: Log, listed: Listing | None, scanned: Mapping[str, Checksum]) -> int:
    """`listed` is the manifest's part for this view; `scanned` has the checksums that are known already."""
    listings = [listed] if listed else []
    if os.path.lexists(f"{log.view}/{CHECKSUMS}"):
        with log.attempt("manifest"):
            listings.append(parse_json(read_registered(log.view, CHECKSUMS), CHECKSUMS, Listing))
    if listings:
        known = {CHECKSUMS}.union(*listings)
        _flag_unlisted(log, [ref for ref in _files(log.view) if ref not in known])
    return _compare(log, listings, scanned)


class ReleaseFiles:
    """A release's documents and manifest, for some or all of its views.

    Attributes:
        listed: The manifest's files for each view, by the view's folder.
    """

    def __init__(self, log: Log, views: Sequence[str]) -> None:
        self._log, self._views = log, views
        self._others: Listing = {}
        self.listed: dict[str, Listing] = defaultdict(dict)
        if not os.path.isdir(f"{log.view}/doc"):
            log.flag("documents", "the release has no doc/, so it has no notes and no manifest to check files against.")
            return
        if not os.path.lexists(f"{log.view}/doc/RAW_TO_SHARED.md"):
            log.flag("documents", "doc/ has no RAW_TO_SHARED.md to say what was left out of the source, and why.")
        files: Listing | None = None
        with suppress(WarehouseError):
            files = parse_json(read_registered(log.view, MANIFEST), MANIFEST, Manifest).files
        for ref, checksum in (files or {}).items():
            parts = ref.split("/", 3)
            if len(parts) == 4 and parts[0] == "data":
                self.listed["/".join([log.view, *parts[:3]])][parts[3]] = checksum
            else:
                self._others[ref] = checksum
        # No single fault removes both of the signs that hwdata wrote or sealed the release.
        if any(CHECKSUMS in listing for listing in self.listed.values()) or any(
            os.path.lexists(f"{view}/{CHECKSUMS}") for view in views
        ):
            self._check_manifest(readable=files is not None)
        elif files is None:
            log.flag("no-manifest", f"there is no {MANIFEST} in hwdata's form, so no file was compared with one.")

    def _check_manifest(self, *, readable: bool) -> None:
        log = self._log
        with log.attempt("manifest"):
            manifest = read_registered(log.view, MANIFEST)
            if not readable:
                log.flag("manifest", f"{MANIFEST} is damaged: its files cannot be read. {RESTORE}")
            if read_registered(log.view, MANIFEST_DIGEST) != manifest_digest(manifest):
                log.flag("manifest", f"{MANIFEST} does not match {MANIFEST_DIGEST}. {RESTORE}")
        for view in self._views if readable else ():
            if view not in self.listed:
                message = "the manifest does not list every view; finish the conversion, or run `hwdata seal`"
                log.flag("manifest", message, found=f"{os.path.relpath(view, log.view)} unlisted")

    def check_rest(self, roots: Sequence[str]) -> int:
        """Check what the manifest lists under these folders, apart from the views that are there."""
        log = self._log

        def wanted(path: str) -> bool:
            return any(f"{path}/".startswith(os.path.join(root, "")) for root in roots)

        for view in sorted(filter(wanted, self.listed.keys() - set(self._views))):
            log.flag("not-downloaded", f"the view {view[len(log.view) + 1 :]} is in the manifest, but is missing.")
        if not wanted(log.view) or not self._others:
            return 0
        known = {MANIFEST, MANIFEST_DIGEST, *self._others}
        _flag_unlisted(log, [ref for below in ("doc", "script") for ref in _files(log.view, below) if ref not in known])
        return _compare(log, [self._others], {})
