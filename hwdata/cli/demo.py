"""`hwdata demo`."""

import shlex
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from hwdata.cli.terminal import progress, say

_BATCH, _SECONDS = 32, 1.0

_NEXT = """
Try next:
  hwdata info {folder}
  hwdata validate {folder}
  hwdata show {folder} -o demo.mp4
  hwdata show {folder} --crop --augment -o crops.png
  hwdata convert --help

or, in Python:
  dataset = hwdata.HandWarehouseDataset({text!r}, split="train")
  loader = torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2)"""


def _report_loading(release: Path) -> None:
    from torch.utils.data import DataLoader

    from hwdata.training.dataset import HandWarehouseDataset

    dataset = HandWarehouseDataset(release, split="train")
    loader = DataLoader(dataset, _BATCH, shuffle=True)
    batch, *_ = loader  # The first epoch also indexes the videos, so it is not timed.
    say(f"Loaded {len(dataset)} training samples through a DataLoader. A batch holds, among others:")
    for key in ("rgb", "intrinsic", "mano", "keypoints_uv", "keypoints_xyz"):
        say(f"  {key:<14}{str(batch[key].dtype).removeprefix('torch.'):<8}{list(batch[key].shape)}")
    loaded, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < _SECONDS:
        loaded += sum(len(each["rgb"]) for each in loader)
    height, width = batch["rgb"].shape[2:]
    say(f"Rate: {loaded / elapsed:,.0f} frames/s ({width}x{height} JPEG with labels, shuffled, in one process)")


def _leave_sheet(release: Path, folder: Path) -> Path:
    """Under the first name that holds no other picture."""
    from hwdata.preview import write_preview

    with tempfile.TemporaryDirectory() as scratch:
        write_preview(release, sheet := Path(scratch, "demo.png"), count=6)
        picture = sheet.read_bytes()
    names = (folder / ("demo.png" if number == 1 else f"demo-{number}.png") for number in count(1))
    path = next(name for name in names if not name.exists() or (name.is_file() and name.read_bytes() == picture))
    path.write_bytes(picture)
    return path


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="The warehouse to put it in.", file_okay=False)
    ] = Path("hwdata-demo"),
) -> None:
    """Render a small synthetic dataset, write it as a release, load it and draw it.

    Nothing that is in DIR already gets replaced.
    """
    say("Rendering two synthetic hands and a box, from two cameras.")
    from hwdata.contract.errors import WarehouseError
    from hwdata.demo import write_demo

    folder = folder.expanduser()
    try:
        with progress("Rendering", None, "frames") as advance:
            release = write_demo(folder, progress=advance)
    except WarehouseError as error:
        error.problem += " For the demo, pass another folder: hwdata demo DIR"
        raise
    say(f"Release: {release}")
    _report_loading(release)
    say(f"Contact sheet: {_leave_sheet(release, folder).absolute()}")
    say(_NEXT.format(folder=shlex.quote(str(folder)), text=str(folder)))
