"""An order of samples, and of their augmentation, that depends on nothing but seed, epoch and position."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed
from torch.utils.data import DataLoader, DistributedSampler

from hwdata.training.dataset import HandWarehouseDataset
from hwdata.training.draws import KeyedIndex, mix
from hwdata.training.options import check_integer

_STATE_VERSION = 1
_CHUNK = 4096


def _random_order(count: int, *key: int) -> np.ndarray:
    """A permutation from our own hash, which no NumPy release can change under a saved checkpoint."""
    bits = np.uint64(max(count - 1, 1).bit_length())
    numbers = np.arange(count, dtype=np.uint64)
    return (np.sort(mix(*key, numbers) >> bits << bits | numbers) & ((np.uint64(1) << bits) - np.uint64(1))).astype(
        np.int64
    )


class WarehouseSampler(DistributedSampler[int]):
    """Shuffles, mixes datasets by weight, and shares an epoch out among ranks in equal parts.

    Call `set_epoch` before each epoch, or let `WarehouseLoader` or Lightning do it.

    Args:
        dataset: The dataset that the loader reads.
        weights: The share of each `dataset_id`, whatever its size. Each dataset goes through all its samples before it
            repeats one, also across epochs. By default every sample is equally likely.
        epoch_length: Samples an epoch, over all ranks; the dataset's length by default. It is rounded up to a multiple
            of the number of ranks times `frames_per_gop`.
        frames_per_gop: Draw this many frames of one GOP side by side, so that a batch decodes them in one pass. Make
            the batch size a multiple of it. It gains nothing for JPEG and other intra-only video.
        seed: The same on all ranks.
        shuffle: False is for evaluation: in order, each sample exactly once over all ranks, whose parts may then
            differ in length by one.
        num_replicas, rank: From `torch.distributed` by default, if it is running.
    """

    def __init__(
        self,
        dataset: HandWarehouseDataset,
        weights: Mapping[str, float] | None = None,
        epoch_length: int | None = None,
        frames_per_gop: int = 1,
        seed: int = 0,
        *,
        shuffle: bool = True,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if not isinstance(dataset, HandWarehouseDataset):
            raise TypeError(f"expected a HandWarehouseDataset, found {type(dataset).__name__}; give it a list of roots")
        check_integer("epoch_length", len(dataset) if epoch_length is None else epoch_length)
        check_integer("frames_per_gop", frames_per_gop)
        check_integer("seed", seed, 0)
        if not shuffle and (weights is not None or epoch_length or frames_per_gop > 1):
            raise ValueError("shuffle=False reads each sample once; drop weights, epoch_length and frames_per_gop")
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            num_replicas, rank = 1 if num_replicas is None else num_replicas, rank or 0
        super().__init__(dataset, num_replicas, rank, shuffle, int(seed))
        self._sources, self._shares = [range(len(dataset))], np.ones(1)
        if weights is not None:
            self._set_weights(dataset.dataset_ranges(), weights)
        self._continues = weights is not None or epoch_length is not None
        self._block = int(frames_per_gop)
        self._gops = dataset.gop_numbers() if frames_per_gop > 1 else None
        unit = self._block if self._continues else 1
        self.num_samples = math.ceil((epoch_length or len(dataset)) / (self.num_replicas * unit)) * unit
        self.total_size = self.num_samples * self.num_replicas
        if not shuffle:
            self.num_samples, self.total_size = len(range(self.rank, len(dataset), self.num_replicas)), len(dataset)
        self._dataset = dataset
        self.skip = 0  # How many samples the next iteration passes over, on resuming.

    def _set_weights(self, ranges: Mapping[str, range], weights: Mapping[str, float]) -> None:
        if not isinstance(weights, Mapping) or weights.keys() != ranges.keys():
            raise ValueError(f"weights must map exactly the datasets {', '.join(ranges)} to numbers, found {weights!r}")
        shares = np.array([weights[name] for name in ranges], np.float64)
        if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.sum() > 0):
            raise ValueError(f"weights must be finite, not negative and not all zero, found {weights!r}")
        self._sources, self._shares = list(ranges.values()), shares / shares.sum()

    def describe(self) -> dict[str, Any]:
        """Everything that decides the order, but the epoch and the rank."""
        return {
            "dataset": self._dataset.fingerprint(),
            "dataset_seed": self._dataset.seed,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "weights": self._shares.tolist(),
            "epoch_length": self.total_size if self._continues else None,
            "frames_per_gop": self._block,
            "num_replicas": self.num_replicas,
        }

    def __repr__(self) -> str:
        return f"WarehouseSampler({', '.join(f'{name}={value!r}' for name, value in self.describe().items())})"

    def _pass(self, source: int, number: int) -> np.ndarray:
        """One pass over a source's samples, in blocks that share a GOP as far as the GOPs' sizes allow."""
        span = self._sources[source]
        order = span.start + _random_order(len(span), self.seed, 0, source, number)
        if self._gops is None:
            return order
        # Sorting by a fresh hash of the GOP brings its frames together, and leaves the GOPs in random order.
        gops = mix(self.seed, 1, number, self._gops[order])
        by_gop = np.argsort(gops, kind="stable")
        order, gops = order[by_gop], gops[by_gop]
        first, end = np.searchsorted(gops, gops, "left"), np.searchsorted(gops, gops, "right")
        left_over = np.arange(len(order)) - first >= (end - first) // self._block * self._block
        order = np.concatenate([order[~left_over], order[left_over]])
        # In an endless run, the pass begins by filling the block that the one before it left open.
        opening = min(-number * len(order) % self._block, len(order)) if self._continues else 0
        count = (len(order) - opening) // self._block
        blocks, rest, head = np.split(order, [count * self._block, len(order) - opening])
        blocks = blocks.reshape(count, self._block)[_random_order(count, self.seed, 2, source, number)]
        return np.concatenate([head, blocks.ravel(), rest])

    def _epoch_order(self) -> np.ndarray:
        if not self._continues:
            return np.resize(self._pass(0, self.epoch), self.total_size)
        # Each source is an endless run of passes. An epoch takes the next stretch of each, in whole blocks; a random
        # offset rounds the shares without bias.
        blocks = self.total_size // self._block
        offsets = (mix(self.seed, 3, np.arange(self.epoch + 1)) >> np.uint64(24)) / 2**40
        edges = np.minimum(np.floor(np.cumsum(self._shares) * blocks + offsets[:, None]), blocks).astype(np.int64)
        edges[:, np.flatnonzero(self._shares)[-1] :] = blocks
        counts = np.diff(edges, prepend=0) * self._block
        stretches = []
        for source, (start, count) in enumerate(zip(counts[:-1].sum(0).tolist(), counts[-1].tolist(), strict=True)):
            size = len(self._sources[source])
            for number in range(start // size, -(-(start + count) // size)):
                stretches.append(
                    self._pass(source, number)[max(start - number * size, 0) : start + count - number * size]
                )
        # Only the sources' turns are shuffled, so that each keeps its own order.
        turns = np.repeat(np.arange(len(self._sources)), counts[-1] // self._block)
        places = np.argsort(turns[_random_order(blocks, self.seed, 4, self.epoch)], kind="stable")
        order = np.empty((blocks, self._block), np.int64)
        order[places] = np.concatenate(stretches).reshape(blocks, self._block)
        return order.ravel()

    def _positions(self) -> np.ndarray:
        """This rank's places in the epoch: every n-th block, and an equal part of what is left after whole rounds."""
        rounds, rest = divmod(self.num_samples, self._block)
        starts = (np.arange(rounds) * self.num_replicas + self.rank) * self._block
        tail = rounds * self.num_replicas * self._block + self.rank * rest + np.arange(rest)
        return np.concatenate([(starts[:, None] + np.arange(self._block)).ravel(), tail])

    def __iter__(self) -> Iterator[int]:
        positions, epoch = self._positions()[self.skip :], self.epoch if self.shuffle else 0
        self.skip = 0
        indices = self._epoch_order()[positions] if self.shuffle else positions
        for start in range(0, len(positions), _CHUNK):
            keys = mix(self.seed, 5, epoch, positions[start : start + _CHUNK])
            yield from map(KeyedIndex, indices[start : start + _CHUNK].tolist(), keys.tolist())


class WarehouseLoader(DataLoader[Any]):
    """A `DataLoader` over a `WarehouseSampler` that can stop and resume at any batch, with any number of workers.

    Its state counts the batches handed out, not those prefetched. Finishing an epoch moves the sampler on to the next.
    """

    sampler: WarehouseSampler

    def __init__(self, dataset: HandWarehouseDataset, batch_size: int = 1, **options: Any) -> None:
        if not isinstance(options.get("sampler"), WarehouseSampler) or not options.get("in_order", True):
            raise TypeError("WarehouseLoader needs sampler=hwdata.WarehouseSampler(dataset), and batches in order")
        if options["sampler"].dataset is not dataset:
            raise ValueError("the sampler was made for another dataset; give the sampler and the loader the same one")
        check_integer("batch_size", batch_size)
        super().__init__(dataset, batch_size, **options)
        self._progress = self.sampler.epoch, 0  # The epoch, and the batches of it that were handed out.
        self._resuming = False

    def _place(self) -> tuple[int, int]:
        """The epoch that the loader is in, and how many of its batches it has handed out."""
        return self._progress if self._progress[0] == self.sampler.epoch else (self.sampler.epoch, 0)

    def _start(self) -> tuple[int, int]:
        """The place at which an iteration begins."""
        return self._place() if self._resuming else (self.sampler.epoch, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that nothing is decided until the first batch is asked for: Lightning calls `iter` on
        # resuming, and only then `set_epoch`.
        epoch, done = self._start()
        self._progress, self._resuming = (epoch, done), False
        self.sampler.set_epoch(epoch)
        self.sampler.skip = done * (self.batch_size or 1)
        try:
            for count, batch in enumerate(super().__iter__(), done + 1):
                self._progress = epoch, count
                yield batch
        finally:  # Also for a caller who takes every batch, but never asks for one more.
            if self._progress == (epoch, len(self)) and self.sampler.epoch == epoch and not self._resuming:
                self.sampler.set_epoch(epoch + 1)

    def _configuration(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "batch_size": self.batch_size, **self.sampler.describe()}

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, the same on every rank."""
        epoch, batches = self._place()
        return {**self._configuration(), "epoch": epoch, "batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state` at the next iteration. A state from other data or other settings is refused."""
        changes = [
            f"\n  {name}: saved {state.get(name)!r}, now {value!r}"
            for name, value in self._configuration().items()
            if state.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"this checkpoint's place in the data does not fit this loader:{''.join(changes)}\n"
                "Restore those settings, or load only the model's weights and start a new run."
            )
        self.sampler.set_epoch(state["epoch"])
        self._progress, self._resuming = (state["epoch"], state["batches"]), True
