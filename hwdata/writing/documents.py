"""A release's `doc/`: the manifest, the verification report, RAW_TO_SHARED.md and the schema."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hwdata
from hwdata.contract.checksums import CHECKSUMS, MANIFEST, MANIFEST_DIGEST, Checksum, manifest_digest
from hwdata.contract.registry import RELEASE_SCHEMA, SCHEMA_PATH, SCHEMA_VERSION
from hwdata.contract.text import json_document, parse_json
from hwdata.writing.files import replace_file

REPORTS = "doc/verification"

_NO_NOTES = (
    "This release was written through `hwdata.ReleaseWriter`, and its author listed nothing as left out. Each "
    "component's `provenance` and `source_locator` say where it came from.\n"
)


def view_folders(release: Path) -> list[Path]:
    return sorted(folder for folder in release.glob("data/[!.]*/[!.]*") if folder.is_dir())


def report_path(release: Path, view: Path) -> Path:
    return release / REPORTS / view.parent.name / f"{view.name}.json"


def view_reports(release: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for view in view_folders(release):
        if (path := report_path(release, view)).exists():
            yield f"{view.parent.name}/{view.name}", parse_json(path.read_bytes(), path, dict)


def _quoted(text: str) -> str:
    """Any text as an inert code span of Markdown."""
    return "`" + json.dumps(text, ensure_ascii=False)[1:-1].replace("`", "\\u0060") + "`"


def _verification(release: Path) -> bytes:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    views, frames, fully_compared, failed = 0, 0, [], Counter[str]()
    for name, report in view_reports(release):
        views, frames = views + 1, frames + report["num_frames"]
        fully_compared += [_quoted(name)] if report.get("every_jpeg_compared") else []
        failed.update(report.get("failed_numerical_checks", {}))
        for video in report["videos"].values():
            compared = report["num_frames"] if video["frames_compared"] == "all" else len(video["frames_compared"])
            measures = {key: video[key] for key in ("bytes", "encode_seconds", "random_read_ms")}
            totals[video["profile"]].update(measures, videos=1, frames=report["num_frames"], compared=compared)
    lines = [
        "# Verification\n",
        f"{views:,} views, {frames:,} frames. Each view passed the validator's rules before it was published.",
        "`verification/<sequence>/<camera>.json` has its sampled frames, seed, candidates and residuals.\n",
        "| profile | videos | frames | frames compared pixel by pixel | MB | encode s | random read ms |",
        "|---|---|---|---|---|---|---|",
        *(
            f"| {profile} | {total['videos']:,} | {total['frames']:,} | {total['compared']:,} "
            f"| {total['bytes'] / 1e6:.1f} | {total['encode_seconds']:.2f} "
            f"| {total['random_read_ms'] / total['videos']:.2f} |"
            for profile, total in sorted(totals.items())
        ),
    ]
    if fully_compared:
        lines += [
            "\nEvery copied JPEG packet was compared with its source byte for byte. Pixels were compared on up to 16",
            f"frames of each view, and on all frames of {', '.join(fully_compared)}.",
        ]
    if failed:
        counts = ", ".join(f"{count:,} of {_quoted(key)}" for key, count in sorted(failed.items()))
        lines.append(f"\nLabels that were not finite throughout, and so are stored as invalid: {counts}.")
    return ("\n".join(lines) + "\n").encode()


def write_manifest(release: Path, fields: Mapping[str, Any]) -> None:
    """List every file of the release. The checksums of a view's files are those that the view records."""
    files: dict[str, Checksum] = {}
    for view in view_folders(release):
        prefix, record = view.relative_to(release).as_posix(), view / CHECKSUMS
        if record.exists():
            data = record.read_bytes()
            recorded = parse_json(data, record, dict[str, Checksum]) | {CHECKSUMS: Checksum.of(data)}
            files |= {f"{prefix}/{ref}": checksum for ref, checksum in recorded.items()}
    for path in sorted([*release.glob("doc/**/*"), *release.glob("script/**/*")]):
        if path.is_file() and (ref := path.relative_to(release).as_posix()) not in (MANIFEST, MANIFEST_DIGEST):
            files[ref] = Checksum.of_file(path)
    manifest = json_document({**fields, "files": files})
    replace_file(release, release / MANIFEST, manifest)
    replace_file(release, release / MANIFEST_DIGEST, manifest_digest(manifest))


def manifest_fields(release: Path) -> dict[str, Any]:
    """All of the present manifest but its list of files."""
    path = release / MANIFEST
    manifest = parse_json(path.read_bytes(), path, dict) if path.exists() else {}
    return {key: value for key, value in manifest.items() if key != "files"}


def write_documents(
    release: Path, options: Mapping[str, Any], sources: Mapping[str, Mapping[str, Any]], notes: str | None
) -> None:
    mapping = release / "doc/RAW_TO_SHARED.md"
    if notes or not mapping.exists():
        left_out = f"\nLeft out on request: {', '.join(options['without'])}.\n" if options["without"] else ""
        replace_file(release, mapping, f"# From raw to shared\n\n{(notes or _NO_NOTES).strip()}\n{left_out}".encode())
    replace_file(release, release / RELEASE_SCHEMA, SCHEMA_PATH.read_bytes())
    replace_file(release, release / "doc/VERIFICATION.md", _verification(release))
    fields = {
        "schema_version": SCHEMA_VERSION,
        "dataset_id": release.parent.name,
        "release_id": release.name,
        "writer": {"name": "hwdata", "version": hwdata.__version__},
        "options": options,
        "sources": manifest_fields(release).get("sources", {}) | dict(sources),
    }
    write_manifest(release, fields)
