import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

from hwdata import HandWarehouseDataset, NotDownloadedError, UnsupportedError, WarehouseError
from hwdata.reading import table
from tests.full_view import BOX, FULL, LOSSLESS, T, write_full_release
from tests.test_dataset import EVERYTHING, assert_same, snapshot, whole
from tests.test_entities import edit_rows
from tests.videos import FFV1, edit_meta, encode, foreign_view, stamped, stamps

LABELS = {"split": "all", "modalities": ("camera", "mano", "keypoints", "objects", "contact")}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("full"))


@pytest.fixture
def release(full, tmp_path):
    """A copy that is in the catalog already."""
    release = full.copy(tmp_path / "warehouse")
    whole(release.path, split="all", modalities=EVERYTHING)
    return release


@pytest.fixture
def builds(monkeypatch):
    paths, write = [], table.write_cache_file
    monkeypatch.setattr(table, "write_cache_file", lambda path, *rest: (paths.append(path), write(path, *rest)))
    return paths


def tables(cache):
    return sorted(cache.glob("v*/catalog/*"))


def test_opening_again_builds_nothing_and_an_edit_only_its_own_table(release, builds):
    before = snapshot(release.path)
    whole(release.path, split="all", modalities=EVERYTHING)
    whole(release.path, split="train", cameras="full")
    assert not builds and snapshot(release.path) == before
    (release.view() / "camera/extrinsic.pt").touch()
    whole(release.path, split="all", modalities=EVERYTHING)
    assert len(builds) == 1


def test_another_version_does_not_trust_the_catalog(release, builds, monkeypatch):
    monkeypatch.setattr(table, "__version__", "99")
    HandWarehouseDataset(release.path, split="all", modalities=())
    assert builds


def rewrite_mano(view):
    """In place, at the same size, and with the old time put back."""
    path = view / "annotation/mano/motion.pt"
    before = path.stat()
    torch.save(torch.load(path) + 1, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_pose(view):
    torch.save(torch.zeros(T, dtype=torch.bool), view / "new.pt")
    os.replace(view / "new.pt", view / BOX / "pose_valid.pt")


def swap_hands(rows):
    for label in rows[0]["labels"][:2]:
        label["mask_value"] = 3 - label["mask_value"]


def add_object(view):
    (view / "annotation/object/apple").mkdir()
    (view / "annotation/object/apple/metainfo.json").write_text('{"object_id": "apple"}')


def add_view(view):
    edit_meta(shutil.copytree(view, view.parent / "new"), lambda meta: meta.update(camera_id="new"))


CHANGES = {
    "tensor": rewrite_mano,
    "validity": replace_pose,
    "frames": lambda view: edit_rows(view / "camera/frames.jsonl", lambda rows: rows[0].update(timestamp_ns=5)),
    "labels": lambda view: edit_rows(view / "annotation/segment/instances.jsonl", swap_hands),
    "contact": lambda view: edit_rows(view / "annotation/contact/relations.jsonl", lambda r: r[0].update(relations=[])),
    "component": lambda view: edit_meta(view, lambda meta: meta["components"].pop("depth")),
    "ids": lambda view: edit_meta(view, lambda meta: meta.update(sequence_id="zz")),
    "object": add_object,
    "new view": add_view,
    "lost view": shutil.rmtree,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_never_served_stale(release, tmp_path, name):
    options = {"split": "all", "modalities": EVERYTHING}
    before = whole(release.path, **options)
    CHANGES[name](release.view(FULL))
    after = whole(release.path, **options)
    assert_same(after, whole(release.path, cache_dir=tmp_path / "unused", **options))
    with pytest.raises(AssertionError):
        assert_same(after, before)


def test_a_replaced_video_is_read_anew(tmp_path):
    frames = stamped(6)
    view = foreign_view(
        tmp_path / "a/b", 3, (64, 48), rgb=(encode(tmp_path / "v.mkv", frames[:3], "ffv1", "bgr0"), FFV1)
    )
    assert stamps(whole(view)["rgb"].transpose(0, 2, 3, 1)) == [0, 1, 2]
    encode(view / "rgb.mkv", frames[3:], "ffv1", "bgr0")
    assert stamps(whole(view)["rgb"].transpose(0, 2, 3, 1)) == [3, 4, 5]


@pytest.mark.parametrize("ref", ["annotation/mano/motion.pt", "observation/depth.mkv", BOX, "camera/frames.jsonl"])
def test_a_removed_file_is_missed_until_it_is_back(full, release, tmp_path, ref):
    options = {"split": "all", "modalities": EVERYTHING}
    (release.view() / ref).rename(tmp_path / "away")
    for _ in range(2):
        with pytest.raises(NotDownloadedError, match=f"desk/full.*{ref}"):
            HandWarehouseDataset(release.path, **options)
    (tmp_path / "away").rename(release.view() / ref)
    assert_same(whole(release.path, **options), whole(full.path, **options))


def test_a_library_that_failed_to_load_is_not_remembered(release, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setitem(sys.modules, "av", None)
        with pytest.raises(UnsupportedError, match="needs the package av"):
            HandWarehouseDataset(release.view(), require="depth")
    assert len(HandWarehouseDataset(release.view(), require="depth")) == T - 1


def damage(path, rng):
    with open(path, "r+b") as file:
        data = file.read()
        # Most of a small file is padding, where damage would prove nothing.
        at = int(rng.choice(np.flatnonzero(np.frombuffer(data, np.uint8))))
        file.seek(at)
        kind = rng.integers(4)
        file.write(bytes(200) if kind == 0 else bytes([data[at] ^ 1 << rng.integers(8)]))
        if kind == 1:
            file.truncate(rng.choice([0, at]))


@pytest.mark.parametrize("when", ["before opening", "while open", "before a worker starts"])
def test_a_damaged_catalog_is_rebuilt(full, tmp_path, builds, when):
    rng, options = np.random.default_rng(len(when)), LABELS | {"cache_dir": tmp_path}
    expected = whole(full.path, **options)
    builds.clear()
    for _ in range(12):
        dataset = HandWarehouseDataset(full.path, **options)
        for path in tables(tmp_path):
            damage(path, rng)
        if when == "before opening":
            dataset = HandWarehouseDataset(full.path, **options)
        assert_same(whole(dataset if when == "while open" else pickle.loads(pickle.dumps(dataset))), expected)
        shutil.rmtree(tmp_path)
    assert len(builds) > 12 * 7 + 10


def test_a_catalog_that_is_emptied_or_deleted_while_open(full, tmp_path):
    dataset = HandWarehouseDataset(full.path, cache_dir=tmp_path, **LABELS)
    expected = whole(dataset)
    for path in tables(tmp_path):
        os.truncate(path, 0)
    assert_same(whole(dataset), expected)
    shutil.rmtree(tmp_path)
    assert_same(whole(dataset), expected)
    assert_same(whole(pickle.loads(pickle.dumps(dataset))), expected)


def test_an_open_dataset_never_mixes_old_and_new_labels(release):
    dataset = HandWarehouseDataset(release.path, **LABELS)
    expected = whole(dataset)
    rewrite_mano(release.view())
    HandWarehouseDataset(release.path, **LABELS)
    assert_same(whole(dataset), expected)
    with pytest.raises(WarehouseError, match=r"changed while they were in use.*Open the dataset again"):
        whole(pickle.loads(pickle.dumps(dataset)))


AT_ONCE = """
import hashlib, multiprocessing, os, sys
from hwdata import HandWarehouseDataset
from hwdata.reading import table

def open_it():
    barrier.wait()
    dataset = HandWarehouseDataset(sys.argv[1], split="all", cache_dir=sys.argv[2])
    content = b"".join(sample[key].numpy().tobytes() for sample in dataset for key in ("rgb", "mano", "intrinsic"))
    os.write(1, f"read {hashlib.sha256(content).hexdigest()}\\n".encode())

write, context = table.write_cache_file, multiprocessing.get_context("fork")
table.write_cache_file = lambda path, *rest: (os.write(1, f"built {path}\\n".encode()), write(path, *rest))
barrier = context.Barrier(8)
for process in [context.Process(target=open_it) for _ in range(8)]:
    process.start()
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_eight_processes_build_each_table_once(full, tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", AT_ONCE, full.path, tmp_path], capture_output=True, text=True, timeout=180
    )
    built, read = (
        [line[len(word) :] for line in run.stdout.splitlines() if line.startswith(word)] for word in ("built ", "read ")
    )
    assert len(read) == 8 and len(set(read)) == 1, run.stderr
    assert sorted(built) == list(map(str, tables(tmp_path)))


def test_trees_of_symlinks(full, release, tmp_path):
    options = {"split": "all", "modalities": EVERYTHING}
    files = shutil.copytree(release.path, tmp_path / "files/Full/shared-v1.0", copy_function=os.symlink)
    (tmp_path / "folders").mkdir()
    (tmp_path / "folders/Full").symlink_to(release.path.parent)
    for root in (files, tmp_path / "folders"):
        assert_same(whole(root, **options), whole(full.path, **options))
    rewrite_mano(release.view())
    assert_same(whole(files, **options), whole(release.path, **options))
    (release.view() / "annotation/mano/motion.pt").unlink()
    with pytest.raises(NotDownloadedError, match=r"motion\.pt"):
        HandWarehouseDataset(files, **options)


def test_an_unwritable_cache_folder_gives_one_warning(full, tmp_path):
    (tmp_path / "file").touch()
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = [whole(full.path, split="all", cache_dir=tmp_path / "file/cache") for _ in range(2)]
    assert ["cannot be written" in str(warning.message) for warning in caught] == [True]
    assert_same(batches[1], whole(full.path, split="all"))


@pytest.mark.parametrize(
    ("frames", "message"), [(10**15, "above the limit"), (9_999_999, "has 6 rows, but num_frames is 9999999")]
)
def test_a_huge_frame_count_is_refused_before_anything_is_sized_by_it(release, frames, message):
    edit_meta(release.view(LOSSLESS), lambda meta: meta.update(num_frames=frames))
    tracemalloc.start()
    try:
        with pytest.raises(WarehouseError, match=f"room/wall.*{message}"):
            HandWarehouseDataset(release.path, split="all", modalities=EVERYTHING)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_a_false_frame_count_costs_the_other_views_nothing(release, tmp_path):
    edit_meta(release.view(LOSSLESS), lambda meta: meta.update(num_frames=200_000))
    assert len(HandWarehouseDataset(release.path, cameras="full", cache_dir=tmp_path / "cache")) == T
    assert sum(path.stat().st_size for path in tables(tmp_path / "cache")) < 500_000
