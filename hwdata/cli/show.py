"""`hwdata show`."""

from pathlib import Path
from typing import Annotated

import typer

from hwdata.cli.arguments import Root
from hwdata.cli.terminal import progress, say

_LAYERS = "Any of keypoints, mano, objects, contact, masks, depth; or none. By default, all that are there."


def show(
    root: Root,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png sheet, or an .mp4.")],
    split: Annotated[str, typer.Option(metavar="NAME", help="train, val, test, unknown or all.")] = "all",
    camera: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this camera; repeatable.")] = None,
    count: Annotated[int | None, typer.Option(metavar="N", help="By default 12, or 300 in a movie.")] = None,
    start: Annotated[int | None, typer.Option(metavar="FRAME", help="Consecutive frames from this one on.")] = None,
    layers: Annotated[str | None, typer.Option(metavar="A,B", help=_LAYERS)] = None,
    mano_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your MANO files, to draw its vertices.", exists=True)
    ] = None,
    crop: Annotated[bool, typer.Option("--crop", help="Draw the samples of HandCrop().")] = False,
    mirror_left: Annotated[bool, typer.Option("--mirror-left", help="Crop, and mirror left hands.")] = False,
    augment: Annotated[bool, typer.Option("--augment", help="Apply Augment().")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="For --augment.")] = 0,
) -> None:
    """Draw samples with their labels, as the dataset gives them."""
    from hwdata.preview import write_preview
    from hwdata.training.options import Augment, HandCrop

    names = None if layers is None else [name for name in layers.replace(",", " ").lower().split() if name != "none"]
    try:
        with progress("Drawing", None, "samples") as advance:
            drawn = write_preview(
                root,
                output,
                split=split,
                cameras=camera,
                count=count,
                start=start,
                layers=names,
                crop=HandCrop(mirror_left=mirror_left) if crop or mirror_left else None,
                augment=Augment() if augment else None,
                seed=seed,
                mano_dir=mano_dir,
                progress=advance,
            )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    say(f"Drew {drawn:,} sample{'s' * (drawn > 1)}: {output}")
