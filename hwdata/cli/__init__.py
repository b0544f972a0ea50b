"""The `hwdata` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import sys

import typer

from hwdata.cli import convert, demo, info, prepare, seal, show, validate
from hwdata.cli.terminal import complain
from hwdata.contract.errors import WarehouseError

app = typer.Typer(
    help="Convert, check and look at hand-object datasets in the hand-warehouse/1.0 format.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command(context_settings=convert.CONTEXT, epilog=convert.source_list(), no_args_is_help=True)(convert.convert)
app.command()(validate.validate)
app.command()(show.show)
app.command()(info.info)
app.command()(prepare.index)
app.command()(prepare.cache)
app.command()(seal.seal)


def main() -> None:
    """Exit status 0 is success, 1 a fault in the data or the disk, 2 a wrong call."""
    try:
        app(prog_name="hwdata")
    except (WarehouseError, OSError) as error:
        complain(error)
        sys.exit(1)
