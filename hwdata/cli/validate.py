"""`hwdata validate`."""

from pathlib import Path
from typing import Annotated

import typer

from hwdata.cli.arguments import ROOT_HELP, AsJson, Jobs
from hwdata.cli.terminal import progress, say


def validate(
    root: Annotated[Path, typer.Argument(help=ROOT_HELP, exists=True)],
    as_json: AsJson = False,
    jobs: Jobs = None,
    decode: Annotated[bool, typer.Option(help="Decode every frame and check its pixels.")] = True,
) -> None:
    """Check data against the contract and its checksums. Exits with 1 on a breach."""
    import json

    from hwdata.validation import run

    with progress("Validating", run.count_frames(root), "frames") as advance:
        report = run.validate(root, jobs=jobs, decode=decode, progress=advance)
    say(json.dumps(report.to_dict(), indent=2) if as_json else report)
    raise typer.Exit(0 if report.ok else 1)
