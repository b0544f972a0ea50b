"""Hostile or absurd files, met by every entry point in a child whose time and memory are capped."""

import io
import json
import os
import pickle
import resource
import shutil
import sys
import zipfile
from functools import partial

import psutil
import pytest
import torch

import hwdata
from hwdata.contract.registry import MODALITIES
from tests.full_view import BOX
from tests.reliability.campaign import Child, command, limit, needs_linux
from tests.reliability.reads import attempt, view_reads
from tests.videos import edit_meta

pytestmark = needs_linux

SECONDS, EXTRA_BYTES = 60, 2**30
MOTION, FRAMES, RGB = "annotation/mano/motion.pt", "camera/frames.jsonl", "observation/rgb.mkv"


def setting(*keys, to, file="metainfo.json"):
    def change(view):
        document = holder = json.loads((view / file).read_text())
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = to(view) if callable(to) else to
        (view / file).write_text(json.dumps(document))

    return change


def outside(ref, absolute=False):
    """A sound copy of the file, which must never be opened."""

    def copy(view):
        path = shutil.copy(view / ref, view.parents[3] / "OUTSIDE")
        return str(path) if absolute else os.path.relpath(path, view)

    return copy


def replaced(ref, make):
    def change(view):
        (view / ref).parent.mkdir(exist_ok=True)
        (view / ref).unlink(missing_ok=True)
        make(view / ref)

    return change


def loop(path):
    path.symlink_to(path.name)


def sparse(path):
    with path.open("wb") as file:
        file.truncate(2**33)


class Payload:
    def __init__(self, path):
        self.marker = str(path.parent / "RAN")

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def rezipped(member, content):
    def make(path):
        torch.save(torch.zeros(6, 2, 61), saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
            for name in old.namelist():
                new.writestr(name, content() if name.endswith(member) else old.read(name))

    return replaced(MOTION, make)


def nested(ref, depth=200_000):
    def change(view):
        text = (view / ref).read_text()
        (view / ref).write_text(text.replace("{", '{"deep": ' + "[" * depth + "]" * depth + ", ", 1))

    return change


def cyclic(view):
    ref = hwdata.open_view(view).components["object/box/articulation"].ref()
    setting("parts", 0, "parent_id", to="lid", file=ref)(view)


def edited_beside(make):
    """An edit makes the reader consult the manifest."""

    def change(view):
        replaced("../../../doc/manifest.json", make)(view)
        (view / "checksums.json").write_text(json.dumps({"metainfo.json": {"size": 1, "sha256": ""}}))

    return change


def folder_loop(view):
    for name in "abcdefgh":
        (view.parent / name).symlink_to(".")
        (view.parents[2] / name).symlink_to(".")


def huge_video(view):
    edit_meta(view, lambda meta: meta["camera"].update(image_size=[8192, 8192]))


LEAVES, IRREGULAR, LIMIT = "inside the view", "not a regular file", "above the limit"

# Each case, and what some reader must say of it. None: readers may go ahead, since nothing they read is affected.
CASES = {
    "data_ref climbs out": (setting("components", "mano", "data_ref", to=outside(MOTION)), LEAVES),
    "data_ref is absolute": (setting("components", "rgb", "data_ref", to=outside(RGB, absolute=True)), LEAVES),
    "valid_ref climbs out": (setting("components", "mano", "valid_ref", to=outside(MOTION)), LEAVES),
    "frames_ref climbs out": (setting("sampling", "frames_ref", to=outside(FRAMES)), LEAVES),
    "mesh_ref climbs out": (setting("mesh_ref", to=outside(MOTION), file=f"{BOX}/metainfo.json"), LEAVES),
    "a ref is not text": (setting("components", "mano", "data_ref", to=["a"]), LEAVES),
    "a ref is too long": (setting("components", "mano", "data_ref", to="a" * 9999), "too long"),
    "an id climbs out": (setting("sequence_id", to="../../../../OUTSIDE"), None),
    "metainfo is a FIFO": (replaced("metainfo.json", os.mkfifo), IRREGULAR),
    "checksums are a FIFO": (replaced("checksums.json", os.mkfifo), IRREGULAR),
    "the manifest is a FIFO": (edited_beside(os.mkfifo), IRREGULAR),
    "a video is a FIFO": (replaced(RGB, os.mkfifo), IRREGULAR),
    "a tensor is a FIFO": (replaced(MOTION, os.mkfifo), IRREGULAR),
    "frames are endless": (replaced(FRAMES, lambda path: path.symlink_to("/dev/zero")), IRREGULAR),
    "metainfo is a loop": (replaced("metainfo.json", loop), "symbolic links"),
    "a video is a loop": (replaced(RGB, loop), "symbolic links"),
    "folders loop": (folder_loop, None),
    "a pickled object": (replaced(MOTION, lambda path: torch.save(Payload(path), path)), "could run code"),
    "a bare pickle": (replaced(MOTION, lambda path: path.write_bytes(pickle.dumps(Payload(path)))), "zip format"),
    "a zip bomb": (rezipped("data/0", lambda: bytes(2**27)), LIMIT),
    "a pickle asks for memory": (rezipped("data.pkl", lambda: b"\x80\x02Nr\xff\xff\xff\x0f."), "motion.pt"),
    "a pickle nests": (rezipped("data.pkl", lambda: b"\x80\x02})" + b"\x85" * 500_000 + b"Ns."), "motion.pt"),
    "a pickle doubles": (rezipped("data.pkl", lambda: b"\x80\x02})" + b"2\x86" * 60 + b"Ns."), "motion.pt"),
    "a tensor repeats": (replaced(MOTION, lambda path: torch.save(torch.zeros(1).expand(10**12), path)), LIMIT),
    "a tensor of 8 GiB": (replaced(MOTION, sparse), LIMIT),
    "metainfo of 8 GiB": (replaced("metainfo.json", sparse), LIMIT),
    "the manifest of 8 GiB": (edited_beside(sparse), LIMIT),
    "T past the limit": (setting("num_frames", to=10**30), "num_frames"),
    "T at the limit": (setting("num_frames", to=10**7), "num_frames is 10000000"),
    "an image past the limit": (setting("camera", "image_size", to=[10**6, 10**6]), LIMIT),
    "an image at the limit": (huge_video, "at 8192x8192"),
    "metainfo nests": (nested("metainfo.json"), "nested too deeply"),
    "metainfo nests a little": (nested("metainfo.json", 800), None),
    "a row nests": (nested(FRAMES), "nested too deeply"),
    "an object nests": (nested(f"{BOX}/metainfo.json"), "nested too deeply"),
    "parts form a cycle": (cyclic, None),
}
HARMLESS = {"metainfo nests a little", "folders loop"}


def meet(view, reads, folder):
    """Prints what each entry point makes of the view. Anything but a WarehouseError ends the child."""
    opened = partial(hwdata.open_view, view)
    dataset = partial(hwdata.HandWarehouseDataset, view.parents[2], split="all", modalities=MODALITIES)
    calls = [*(lambda read=read: read(opened()) for read in reads), lambda: dataset()[0], lambda: dataset().mesh(0)]
    calls += [lambda: dataset(crop=hwdata.HandCrop(16))[0]]
    print(*{str(result) for result in map(attempt, calls) if isinstance(result, Exception)}, sep="\n")
    for arguments in (["validate", "--jobs", 1], ["info"], ["index", "--jobs", 1], ["show", "-o", folder / "a.png"]):
        with pytest.raises(SystemExit) as stopped:
            command(*arguments, view.parents[2], *["--count=1"] * (arguments[0] == "show"))()
        print(f"{arguments[0]} exits with {stopped.value.code or 0}")


@pytest.fixture(scope="module")
def reads(sound, tmp_path_factory):
    """Also runs everything once, so that the children find it imported and compiled."""
    found = view_reads(hwdata.open_view(sound.view()))
    found = [found[name] for name in ("frames", "objects", "rgb", "rgb region", "depth", "mano", "segment", "contact")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [])
        meet(sound.view(), found, tmp_path_factory.mktemp("shown"))
    return found


def capped():
    def watch(event, arguments):
        if event == "open" and "OUTSIDE" in str(arguments[0]):
            print("A file beyond the view was opened.")
            os._exit(97)

    limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + EXTRA_BYTES)
    sys.addaudithook(watch)


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_within_the_caps(sound, reads, tmp_path, name):
    # Without checksums, as from another writer, so that they are not what refuses it.
    view = tmp_path / "Full/shared-v1.0/data/desk/full"
    shutil.copytree(sound.view(), view, ignore=shutil.ignore_patterns("checksums.json"))
    change, message = CASES[name]
    change(view)
    status, output = Child(partial(meet, view, reads, tmp_path), capped).wait(SECONDS)
    assert status == 0, output[-3000:]
    assert not any(word in output for word in ("Traceback", "MemoryError", "exits with 2")), output[-3000:]
    assert message is None or message in output
    assert f"validate exits with {int(name not in HARMLESS)}" in output
    assert not (view / MOTION).with_name("RAN").exists()


def test_the_payload_would_run_if_it_were_unpickled(tmp_path):
    torch.save(Payload(tmp_path / "a.pt"), tmp_path / "a.pt")
    torch.load(tmp_path / "a.pt", weights_only=False)
    assert (tmp_path / "RAN").exists()
