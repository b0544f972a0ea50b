"""The order of samples, over ranks and across restarts."""

import datetime
import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed
from torch.utils.data import Subset

from hwdata import Augment, HandCrop, HandWarehouseDataset, WarehouseLoader, WarehouseSampler
from tests.scenes import keep_to_loopback, numbered, release, write_frames, write_numbered
from tests.videos import encode, jpeg, stamped


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warehouse")
    write_numbered(folder, 10, dataset="A")
    frames = [frame | {"rgb": jpeg(frame["rgb"])} for frame in map(numbered, range(10))]
    write_frames(folder, *frames * 100, dataset="B")
    return folder


@pytest.fixture(scope="module")
def both(warehouse):
    return HandWarehouseDataset(warehouse, modalities=())


@pytest.fixture(scope="module")
def ten(warehouse):
    return HandWarehouseDataset(warehouse / "A", modalities="keypoints", augment=Augment())


def epochs(sampler, count):
    return [sampler.set_epoch(epoch) or [int(index) for index in sampler] for epoch in range(count)]


def test_the_order_is_pinned(ten, both):
    """Saved checkpoints rely on it. If it must change, so must the state's version."""
    assert epochs(WarehouseSampler(ten), 2) == [[2, 8, 4, 7, 9, 6, 0, 3, 1, 5], [0, 7, 3, 1, 9, 8, 5, 2, 6, 4]]
    mixed = epochs(WarehouseSampler(both, {"A": 1, "B": 1}, 6, seed=1), 2)
    assert mixed == [[433, 7, 813, 8, 0, 410], [9, 465, 660, 240, 3, 6]]
    assert next(iter(WarehouseSampler(ten))).key == 887372448136608204
    assert epochs(WarehouseSampler(ten, seed=1), 1)[0] not in epochs(WarehouseSampler(ten), 2)


def test_weights_hold_whatever_the_sizes_and_nothing_repeats_early(both):
    run = np.array(epochs(WarehouseSampler(both, {"A": 1, "B": 3}, epoch_length=333), 12))
    assert run.shape == (12, 333) and set((run < 10).sum(1)) <= {83, 84}
    assert 0.15 < (run[:, :50] < 10).mean() < 0.35
    for stream, members in ((run[run < 10], range(10)), (run[run >= 10], range(10, 1010))):
        passes = stream[: len(stream) // len(members) * len(members)].reshape(-1, len(members))
        assert (np.sort(passes) == members).all() and len(np.unique(passes, axis=0)) > len(passes) * 0.9
    assert max(WarehouseSampler(both, {"A": 2, "B": 0})) == 9


def test_a_share_of_less_than_one_sample_an_epoch_still_comes(both):
    run = np.array(epochs(WarehouseSampler(both, {"A": 0.05, "B": 0.95}, epoch_length=4), 200))
    assert 25 < (run < 10).sum() < 55


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 12])
def test_ranks_share_an_epoch(ten, ranks):
    def parts(**options):
        samplers = [WarehouseSampler(ten, num_replicas=ranks, rank=rank, **options) for rank in range(ranks)]
        assert all(len(sampler) == len(list(sampler)) for sampler in samplers)
        return [list(sampler) for sampler in samplers]

    for options in ({}, {"frames_per_gop": 3}):
        training = parts(**options)
        assert {len(part) for part in training} == {-(-10 // ranks)}
        assert set(itertools.chain(*training)) == set(range(10))
        assert len({index.key for part in training for index in part}) == sum(map(len, training))
    assert {len(part) for part in parts(epoch_length=25)} == {-(-25 // ranks)}
    assert parts(shuffle=False) == [list(range(rank, 10, ranks)) for rank in range(ranks)]


@pytest.fixture(scope="module")
def long_gops(tmp_path_factory):
    """Two datasets of 43 frames, in GOPs of 8."""
    folder = tmp_path_factory.mktemp("gops")
    clip = encode(folder / "clip.mp4", stamped(43), "libx264", "yuv420p", {"g": "8", "sc_threshold": "0", "bf": "0"})
    for name in "AB":
        with release(folder / "warehouse", name) as writer, writer.view("s", "c") as view:
            view.copy_video(clip)
    return HandWarehouseDataset(folder / "warehouse", modalities="rgb")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("options", [{}, {"weights": {"A": 1, "B": 2}}, {"epoch_length": 50}], ids=str)
def test_blocks_share_a_gop_and_no_sample_is_lost(long_gops, options, ranks):
    samplers = [
        WarehouseSampler(long_gops, frames_per_gop=4, num_replicas=ranks, rank=r, **options) for r in range(ranks)
    ]
    run = np.array([epochs(sampler, 10) for sampler in samplers])
    blocks = run[..., : run.shape[-1] // 4 * 4].reshape(-1, 4)
    gops = blocks // 43 * 6 + blocks % 43 // 8
    assert (gops == gops[:, :1]).all(1).mean() > 0.85  # The last 3 frames of each video cannot fill a block.
    assert (gops[1:, 0] == gops[:-1, 0]).mean() < 0.2 and len(np.unique(np.sort(blocks), axis=0)) > 60
    counts = np.bincount(run.ravel()).reshape(2, 43)
    assert np.ptp(counts, axis=1).max() <= 1
    if not options:
        assert (np.sort(run.swapaxes(0, 1).reshape(10, -1)) == np.arange(86)).all()


def stream(loader, last_epoch):
    while loader.sampler.epoch <= last_epoch:
        for batch in loader:
            yield batch["sample_id"], batch["keypoints_uv"].tolist()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("options", [{}, {"epoch_length": 7, "frames_per_gop": 2, "num_replicas": 2, "rank": 1}])
def test_resuming_at_every_step(ten, options, drop_last):
    def new(state=None):
        loader = WarehouseLoader(ten, 3, sampler=WarehouseSampler(ten, **options), drop_last=drop_last)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    loader = new()
    states, batches = [loader.state_dict()], []
    for batch in stream(loader, 2):
        batches.append(batch)
        states.append(loader.state_dict())
    assert len(batches) == 3 * len(loader) == len({str(batch) for batch in batches})
    for step, state in enumerate(states):
        assert new(state).state_dict() == state
        assert list(stream(new(state), 2)) == batches[step:]
    for batch in batches:  # Stopped again after each step.
        resumed = new(states[0])
        assert next(stream(resumed, 2)) == batch
        states[0] = resumed.state_dict()


def test_a_peek_keeps_the_epoch_and_taking_every_batch_ends_it(ten):
    loader = WarehouseLoader(ten, 5, sampler=WarehouseSampler(ten), num_workers=1, persistent_workers=True)
    peeked = next(iter(loader))["frame_index"].tolist()
    taken = [torch.cat([batch["frame_index"] for batch in itertools.islice(loader, 2)]).tolist() for _ in range(2)]
    assert taken == epochs(WarehouseSampler(ten), 2) and peeked == taken[0][:5]


def test_a_foreign_state_is_refused(ten, both):
    def new(dataset=ten, batch_size=2, **options):
        return WarehouseLoader(dataset, batch_size, sampler=WarehouseSampler(dataset, **options))

    others = {
        "dataset": new(both),
        "batch_size: saved 3, now 2": new(batch_size=3),
        "seed: saved 1, now 0": new(seed=1),
        "num_replicas: saved 2, now 1": new(num_replicas=2),
        "epoch_length: saved 4, now None": new(epoch_length=4),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            new().load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"A": 1}}, "exactly the datasets A, B"),
        ({"weights": {"A": 1, "B": -1}}, "not negative"),
        ({"epoch_length": 0}, "epoch_length is 0"),
        ({"shuffle": False, "epoch_length": 5}, "reads each sample once"),
    ],
)
def test_wrong_options(both, options, message):
    with pytest.raises(ValueError, match=message):
        WarehouseSampler(both, **options)


def test_wrong_pairings(ten, both):
    with pytest.raises(TypeError, match="found Subset"):
        WarehouseSampler(Subset(ten, [0]))
    with pytest.raises(TypeError, match="needs sampler="):
        WarehouseLoader(ten, shuffle=True)
    with pytest.raises(ValueError, match="another dataset"):
        WarehouseLoader(both, sampler=WarehouseSampler(ten))


def two_epochs_and_a_restart(rank, warehouse, folder):
    def run(state=None, **loading):
        sampler = WarehouseSampler(dataset, {"A": 1, "B": 1}, epoch_length=95)
        loader, seen = WarehouseLoader(dataset, 4, sampler=sampler, **loading), []
        if state:
            loader.load_state_dict(state)
        while sampler.epoch < 2:
            for batch in loader:
                torch.distributed.barrier()  # Unequal steps would time out here.
                seen.append((batch["sample_id"], batch["rgb"].clone(), loader.state_dict()))
        return seen

    rendezvous, timeout = f"file://{folder}/rendezvous", datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=rank)
    dataset = HandWarehouseDataset(warehouse, crop=HandCrop(16), augment=Augment())
    whole = run(num_workers=2)
    saved = [whole[6][2]]
    torch.distributed.broadcast_object_list(saved, src=0)
    torch.save((whole, run(saved[0])), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_resume_mid_epoch_with_other_workers(warehouse, tmp_path, monkeypatch):
    keep_to_loopback(monkeypatch)
    HandWarehouseDataset(warehouse, crop=HandCrop())  # Loads the compiled code once, for both ranks.
    torch.multiprocessing.start_processes(two_epochs_and_a_restart, (warehouse, tmp_path), 2, start_method="fork")
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for whole, resumed in ranks:
        assert len(whole) == 24 and len(resumed) == 17
        for (names, pixels, state), again in zip(whole[7:], resumed, strict=True):
            assert names == again[0] and torch.equal(pixels, again[1]) and state == again[2]
    names = Counter(name for whole, _ in ranks for step in whole for name in step[0])
    assert sum(count for name, count in names.items() if name[0] == "A") == 96
    assert {count for name, count in names.items() if name[0] == "B"} == {1}
