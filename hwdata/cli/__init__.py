"""The `hwdata` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import sys

import typer

from hwdata.cli import inspect, prepare
from hwdata.cli.convert import CONTEXT, convert, source_list
from hwdata.cli.demo import demo
from hwdata.cli.show import show
from hwdata.cli.terminal import complain
from hwdata.cli.validate import validate
from hwdata.contract.errors import WarehouseError

app = typer.Typer(
    help="Convert, check and look at hand-object datasets in the hand-warehouse/1.0 format.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command(context_settings=CONTEXT, epilog=source_list(), no_args_is_help=True)(convert)
app.command()(validate)
app.command()(show)


for _command in (inspect.info, prepare.index, prepare.cache, inspect.seal):
    app.command()(_command)


def main() -> None:
    """Exit status 0 is success, 1 a fault in the data or the disk, 2 a wrong call."""
    try:
        app(prog_name="hwdata")
    except (WarehouseError, OSError) as error:
        complain(error)
        sys.exit(1)
