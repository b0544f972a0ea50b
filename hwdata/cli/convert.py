"""`hwdata convert`. Only the source that is named gets imported; its options are then added to the shared ones."""

import inspect
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

import typer

_GROUP = "hwdata.converters"

# Everything after SOURCE, `--help` included, is left for the source's own command.
CONTEXT = {"allow_extra_args": True, "allow_interspersed_args": False}


def source_list() -> str:
    return f"Sources: {', '.join(sorted(entry_points(group=_GROUP).names))}."


def convert(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE RAW WAREHOUSE", help="What RAW is; listed below.")],
) -> None:
    """Convert a download, or your own images or videos, into a release.

    `hwdata convert SOURCE --help` shows the options.
    """
    try:
        converter = import_module(_GROUP).load_converter(source)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    command.command(help=inspect.getdoc(converter), no_args_is_help=True)(_command(converter))
    command(context.args, prog_name=f"hwdata convert {source}")


def _parameter(name: str, option: Any) -> inspect.Parameter:
    metavar = "|".join(option.choices) or option.metavar
    described = typer.Option(f"--{name.replace('_', '-')}", help=option.help, metavar=metavar)
    kind, default = (bool, False) if option.kind is bool else (option.kind | None, option.default)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, described]
    )


def _command(converter: Any) -> Any:
    def run(
        raw: Annotated[Path, typer.Argument(metavar="RAW", help="A folder, packed or not, or one file. Only read.")],
        warehouse: Annotated[Path, typer.Argument(metavar="WAREHOUSE", help="Gets <dataset>/<release>.")],
        *,
        release: Annotated[str | None, typer.Option(metavar="ID", help="By default shared-v1.0.")] = None,
        dataset: Annotated[
            str | None, typer.Option(metavar="ID", help="By default the source's name, or RAW's.")
        ] = None,
        jobs: Annotated[int, typer.Option(metavar="N", help="Worker processes.")] = 1,
        mano_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The MANO models, if needed.")] = None,
        without: Annotated[list[str] | None, typer.Option(metavar="mano,depth,...", help="Leave these out.")] = None,
        sequence: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these; repeatable.")] = None,
        scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete the whole release first.")] = False,
        **options: Any,
    ) -> None:
        try:
            import_module(_GROUP).convert(
                converter,
                raw,
                warehouse,
                dataset=dataset,
                jobs=jobs,
                mano_dir=mano_dir,
                without=[name for names in without or () for name in names.replace(",", " ").lower().split()],
                sequences=sequence or (),
                scheduler=scheduler,
                overwrite=overwrite,
                **options | ({} if release is None else {"release": release}),
            )
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    raw, warehouse, *shared, _ = inspect.signature(run).parameters.values()
    parameters = [raw, warehouse, *(_parameter(*item) for item in converter.options().items()), *shared]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
