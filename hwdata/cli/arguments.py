"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ROOT_HELP = "A warehouse, dataset, release, sequence or view folder."

Root = Annotated[Path, typer.Argument(help=ROOT_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Threads to use; by default, one for each core.")]
