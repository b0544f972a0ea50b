"""Time every read path beside the other ways to load the same samples, and check that the pixels agree.

    python benchmarks/random_access.py [--footage FOLDER_OR_VIDEO ...] [--only REGEX] [--json FILE]

A folder holds JPEG or PNG frames and, with `depth` in their names, 16-bit depth PNGs in millimetres. Peers that are not
installed are skipped. Run nothing else meanwhile.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from contenders import OURS, Contest
from corpus import Corpus
from timing import batch_rate, evict, isolated, machine, warm
from workloads import CODEC, WORKLOADS, Workload

_PACKAGES = {"DALI": "nvidia.dali", "WebDataset": "webdataset", "decord": "decord", "torchcodec": "torchcodec"}
_WARM_UP = 1.0  # Seconds, in which every loader gets its buffers.


def _installed(peer: str) -> bool:
    try:
        return find_spec(_PACKAGES.get(peer.split()[0].rstrip(","), "numpy")) is not None
    except ModuleNotFoundError:
        return False


def _prepare(workload: Workload, corpus: Corpus) -> Path:
    """The cache folder, in the state that the workload calls for."""
    cache = corpus.folder / {"first": "first", "cached": "cached"}.get(workload.state, "indexed")
    commands = {"first": [], "cached": [["index"], ["cache", "--modalities", "rgb,depth,masks"]]}
    if not cache.exists():
        # The other views are hard links to these, and so share their packet tables, checkpoints and tiles.
        folders = {view.parent for view in corpus.views[: workload.recipe.distinct]}
        for command in commands.get(workload.state, [["index"]]):
            for root in [corpus.root] if len(folders) > 1 else folders:
                arguments = [sys.executable, "-m", "hwdata", *command, str(root), "--cache-dir", str(cache)]
                subprocess.run(arguments, check=True, capture_output=True)
    return cache


def _rate(contest: Contest, name: str, seconds: float, seed: int) -> float:
    workload = contest.workload
    torch.set_num_threads(1)
    if name == CODEC:
        return contest.codec_rate(seconds)
    warm_up = 0.2 if workload.state == "cold" else _WARM_UP
    if workload.state == "first" and name == OURS:  # The whole epoch counts, with its start.
        shutil.rmtree(contest.cache, ignore_errors=True)
        seconds, warm_up = np.inf, 0
    batches = contest.batches(name, contest.order(seed), workload.batch_size, workload.workers)
    if workload.state == "cold":
        evict(contest.corpus.folder)
    return workload.batch_size * batch_rate(batches, seconds, warm_up)


def _pixels(contest: Contest, name: str, in_order: bool) -> dict[str, np.ndarray]:
    peers.CACHED_DECODERS = 1  # Four samples need no full cache.
    return contest.pixels(name, np.arange(4) if in_order else contest.order(99)[:4])


def _difference(contest: Contest, name: str, ours: dict[str, np.ndarray]) -> float:
    """The largest difference between a peer's values and ours. WebDataset cannot be asked for chosen samples."""
    if name == "WebDataset":
        ours = isolated(_pixels, contest, OURS, True)
    theirs = isolated(_pixels, contest, name, name == "WebDataset")
    shared = ours.keys() & theirs.keys()
    return max((float(np.abs(ours[key].astype(np.float64) - theirs[key]).max()) for key in shared), default=0.0)


def _disk_bytes(folder: Path, pattern: str) -> int:
    return sum({(status := path.stat()).st_ino: status.st_blocks * 512 for path in folder.glob(pattern)}.values())


def run(workload: Workload, corpus: Corpus, seconds: float, rounds: int) -> dict[str, Any]:
    contest = Contest(workload, corpus, _prepare(workload, corpus))
    differences, rates = {}, {}
    warm(corpus.folder)
    ours = isolated(_pixels, contest, OURS, False)
    for name in [OURS, *filter(_installed, workload.peers)]:
        try:
            if name not in (OURS, CODEC):
                differences[name] = _difference(contest, name, ours)
            rates[name] = [isolated(_rate, contest, name, seconds, 0)]
        except (RuntimeError, EOFError) as error:
            if name == OURS:
                raise
            print(f"  {name} cannot read this: {str(error).strip().splitlines()[-1:]}")
    if differences.get("loose files, OpenCV") and workload.task != "resize":
        raise SystemExit(f"{workload.name}: hwdata's pixels differ from OpenCV's on the source files")
    # Further rounds alternate between hwdata, the fastest peer under a DataLoader, DALI and the codec.
    rivals = sorted(rates.keys() - {OURS, CODEC}, key=lambda name: -rates[name][0])
    in_a_loader = [name for name in rivals if name != "DALI"]
    deciding = [name for name in rates if name in (OURS, CODEC, "DALI", *in_a_loader[:1])]
    for seed in range(1, rounds):
        warm(corpus.folder)
        for name in deciding:
            rates[name].append(isolated(_rate, contest, name, seconds, seed))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"{workload.name}")
    for name, rate in medians.items():
        ratio = "" if name == OURS else f"{medians[OURS] / rate:6.2f}x"
        pixels = {None: "", 0: "same pixels"}.get(
            differences.get(name), f"differs by up to {differences.get(name, 0):g}"
        )
        print(f"  {name:26}{rate:10,.1f}/s {ratio:8} {pixels}", flush=True)
    patterns = {"rgb": "Bench/v1/data/*/*/observation/rgb.mkv", "depth": "Bench/v1/data/*/*/observation/depth*.mkv"}
    patterns |= {
        "masks": "Bench/v1/data/*/*/annotation/segment/mask.mkv",
        "cache": f"{contest.cache.name}/*/[ct][hi]*/*",
    }
    patterns |= {"loose rgb": "loose/*.color.*", "loose depth": "loose/*.depth.png", "loose masks": "loose/*.mask.png"}
    sizes = {name: _disk_bytes(corpus.folder, pattern) // corpus.stored for name, pattern in patterns.items()}
    return {"rates": medians, "rounds": rates, "differences": differences, "bytes_a_frame": sizes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, nargs="*", default=[], help="default: the demo scene")
    parser.add_argument(
        "--work", type=Path, help="keeps the corpora (about 10 GB) for further runs on the same footage"
    )
    parser.add_argument("--only", default="", help="run the workloads whose names match")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time of one measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="add the results to this file")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.work or Path(scratch)).absolute()
        results = json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
        for workload in WORKLOADS:
            if re.search(arguments.only, workload.name):
                corpus = isolated(Corpus, workload.recipe, work, arguments.footage)
                results[workload.name] = run(workload, corpus, arguments.seconds, arguments.rounds)
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
