"""`hwdata validate`."""

from pathlib import Path
from typing import Annotated

import typer

from hwdata.cli.terminal import progress, say


def validate(
    root: Annotated[Path, typer.Argument(help="A warehouse, dataset, release, sequence or view folder.", exists=True)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Threads to use; by default, one for each core.")] = None,
    decode: Annotated[bool, typer.Option(help="Decode every frame and check its pixels.")] = True,
) -> None:
    """Check data against the contract and its checksums. Exits with 1 on a breach."""
    import json

    from hwdata.validation import run

    with progress("validating", run.count_frames(root), "frames") as advance:
        report = run.validate(root, jobs=jobs, decode=decode, progress=advance)
    say(json.dumps(report.to_dict(), indent=2) if as_json else report)
    raise typer.Exit(0 if report.ok else 1)
