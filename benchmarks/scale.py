"""Opening time, memory, descriptors and rate at one and ten million frames.

    python benchmarks/scale.py [--footage FOLDER_OR_VIDEO ...] [--views 2000 20000]

Views have 500 JPEG frames of 640x480 with labels, and are hard links to one. Every process is held to 256 descriptors.
"""

import argparse
import resource
import shutil
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from corpus import clone_view, hand_labels
from footage import choose_reel
from timing import batch_rate, evict, isolated, machine, warm
from torch.utils.data import DataLoader, TensorDataset

import hwdata
from hwdata import HandWarehouseDataset

LENGTH, SIZE, BATCH = 500, (640, 480), 32


def write_view(work: Path, footage: list[Path]) -> Path:
    reel = choose_reel(footage, SIZE, lossless=False, depth=False)
    with hwdata.ReleaseWriter(work, "Seed", overwrite=True) as release, release.view("s", "c") as view:
        for frame in range(LENGTH):
            view.append(rgb=reel.jpegs[reel.at(frame)], timestamp_ns=frame * 33_333_333)
        for name, values in hand_labels(LENGTH, SIZE, 100, seed=0).items():
            view.write(name, values)
    return release.path / "data/s/c"


def make_release(seed: Path, folder: Path, views: int, *, own_videos: bool = False) -> Path:
    """`own_videos` copies each video instead, so that each must be scanned. The release has links of its own, since a
    new link changes a file's ctime."""
    shutil.rmtree(folder, ignore_errors=True)
    source = shutil.copytree(seed, folder / "source")
    for number in range(views):
        target = folder / f"Seed/v1/data/s{number // 8}/c{number % 8}"
        clone_view(source, target)
        if own_videos:
            (target / "observation/rgb.mkv").unlink()
            shutil.copy(seed / "observation/rgb.mkv", target / "observation")
    return folder / "Seed/v1"


def loader(dataset: torch.utils.data.Dataset) -> DataLoader:
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=2)


def opening_seconds(root: Path, cache: Path, first_batch: bool) -> float:
    began = time.perf_counter()
    dataset = HandWarehouseDataset(root, cache_dir=cache)
    if first_batch:
        batches = iter(loader(dataset))
        next(batches)
    return time.perf_counter() - began


def shuffled_rate(root: Path, cache: Path) -> float:
    return BATCH * batch_rate(loader(HandWarehouseDataset(root, cache_dir=cache)), seconds=4, warm_up=2)


def _worker_usage() -> tuple[float, int]:
    """The most anonymous memory that a worker does not share, in MB, and the most descriptors."""
    workers = psutil.Process().children()
    private = [
        sum(part.private_dirty for part in worker.memory_maps() if not part.path.startswith("/dev/shm"))
        for worker in workers
    ]
    return max(private) / 1e6, max(process.num_fds() for process in (psutil.Process(), *workers))


def idle_worker_megabytes() -> float:
    batches = iter(loader(TensorDataset(torch.zeros(10_000))))
    next(batches)
    return _worker_usage()[0]


def usage_over_time(root: Path, cache: Path, modalities: tuple[str, ...], most: int) -> list[tuple[float, int]]:
    dataset = HandWarehouseDataset(root, cache_dir=cache, modalities=modalities)
    batch_size = BATCH if "rgb" in modalities else 1024
    count = min(len(dataset), most) // batch_size - 8
    batches = islice(DataLoader(dataset, batch_size, shuffle=True, num_workers=2), count)
    return [_worker_usage() for step, _ in enumerate(batches, 1) if step % (count // 5) == 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, nargs="*", default=[], help="default: the demo scene")
    parser.add_argument("--views", type=int, nargs="*", default=[2000, 20_000])
    parser.add_argument("--work", type=Path, help="where to work; it needs about 45 GB")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        work = Path(scratch)
        seed, cache = isolated(write_view, work, arguments.footage), work / "cache"
        small = make_release(seed, work / "small", 64)
        fresh = make_release(seed, work / "large", 1000, own_videos=True)
        print(f"first batch from 1,000 never-seen views: {isolated(opening_seconds, fresh, cache, True):.1f} s")
        print(f"private memory of an idle torch worker: {isolated(idle_worker_megabytes):.0f} MB")
        for views in arguments.views:
            root = make_release(seed, work / "large", views)
            shutil.rmtree(cache)
            print(f"{views * LENGTH:,} frames in {views:,} views")
            print(f"  first opening: {isolated(opening_seconds, root, cache, False):.1f} s", flush=True)
            print(f"  catalog: {sum(path.stat().st_size for path in cache.glob('*/catalog/*')) / 1e9:.2f} GB")
            again = statistics.median(isolated(opening_seconds, root, cache, False) for _ in range(3))
            print(f"  opening again: {again:.2f} s", flush=True)
            warm(cache)
            rates = [[isolated(shuffled_rate, folder, cache) for folder in (root, small)] for _ in range(3)]
            large_rate, small_rate = np.median(rates, axis=0)
            print(f"  shuffled: {large_rate:,.0f}/s, {large_rate / small_rate:.0%} of 64 views' {small_rate:,.0f}/s")
            evict(cache)
            print(f"  with the catalog not in memory: {isolated(shuffled_rate, root, cache) / small_rate:.0%}")
            warm(cache)
            labels = ("camera", "mano", "keypoints")
            for name, modalities, most in (
                ("60,000 frames", ("rgb", *labels), 60_000),
                ("an epoch of labels", labels, 10**9),
            ):
                usage = isolated(usage_over_time, root, cache, modalities, most)
                memory = ", ".join(f"{megabytes:.0f}" for megabytes, _ in usage)
                print(f"  over {name}: worker MB {memory}; at most {max(n for _, n in usage)} descriptors", flush=True)


if __name__ == "__main__":
    main()
