"""Time from a new Python process to `import hwdata`, to `hwdata --help`, and to a first batch.

python benchmarks/startup.py [--footage FOLDER_OR_VIDEO ...] [--work DIR]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus import Corpus
from timing import isolated, machine, warm
from workloads import VGA

_LOADER = "from torch.utils.data import DataLoader; next(iter(DataLoader(dataset, 32, shuffle=True, num_workers=2)))"
_LOOSE = """
import cv2, glob
class Loose(list):
    def __getitem__(self, index):
        return cv2.imread(super().__getitem__(index), cv2.IMREAD_COLOR_RGB)
dataset = Loose(glob.glob({pattern!r}))
"""


def seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, nargs="*", default=[], help="default: the demo scene")
    parser.add_argument("--work", type=Path, help="the corpora of random_access.py")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        corpus = isolated(Corpus, VGA, (arguments.work or Path(scratch)).absolute(), arguments.footage)
        warm(corpus.folder)

        def ours(cache: str, options: str = "") -> list[str]:
            places = f"{str(corpus.root)!r}, cache_dir={f'{scratch}/{cache}'!r}"
            return ["-c", f"import hwdata; dataset = hwdata.HandWarehouseDataset({places}, {options}); {_LOADER}"]

        loose = _LOOSE.format(pattern=f"{corpus.folder}/loose/*.jpg") + _LOADER
        tasks = {
            "python alone": lambda _: ["-c", "pass"],
            "import hwdata": lambda _: ["-c", "import hwdata"],
            "hwdata --help": lambda _: ["-m", "hwdata", "--help"],
            "first batch, loose files with OpenCV": lambda _: ["-c", loose],
            "first batch, never seen": lambda run: ours(str(run)),
            "first batch, seen before": lambda _: ours("0"),
            "first batch of crops, seen before": lambda _: ours("0", "crop=hwdata.HandCrop()"),
        }
        for name, command in tasks.items():
            print(f"{name:40}{statistics.median(seconds(*command(run)) for run in range(3)):6.2f} s", flush=True)


if __name__ == "__main__":
    main()
