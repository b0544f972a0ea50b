"""Conversion, indexing and caching, each killed, interrupted or left without room at seeded points, then run again."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import numpy as np
import pytest

import hwdata
from hwdata.reading.checkpoints import load_compiled_code
from tests.converters import scene as s
from tests.reliability.campaign import Child, cases, command, limit, needs_linux, tell
from tests.reliability.reads import Reader

pytestmark = needs_linux

_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}
_PAGE, _WORKING_ROOM = 4096, 2**15


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def inodes(paths):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


class Conversion:
    """Three views of JPEGs, depth and a camera."""

    def __init__(self, folder, jobs):
        camera, files = s.Scene(3).camera(size=(32, 32)), {}
        for take in "abc":
            files[f"{take}/K.txt"] = s.saved(np.savetxt, camera.K)
            files |= {f"{take}/color/{t}.jpg": camera.jpeg(t) for t in range(3)}
            files |= {f"{take}/depth/{t}.png": s.encode(camera.depth_mm(t)) for t in range(3)}
        self.raw, self.jobs = s.pack(folder / "lab.tar.gz", files), jobs

    def command(self, out, *more):
        layout = "--rgb", "color/*.jpg", "--depth", "depth/*.png", "--depth-scale", 1000, "--intrinsic", "K.txt"
        return command("convert", "frames", self.raw, out, *layout, "--jobs", self.jobs, *more)

    def learn(self, out):
        self.names, self.data = names(out), s.contents(out / "lab/shared-v1.0/data")

    def finished(self, out):
        """Every view that can be seen is whole."""
        data = out / "lab/shared-v1.0/data"
        views = tuple(f"{view.relative_to(data)}/" for view in data.glob("*/*"))
        assert s.contents(data) == {name: content for name, content in self.data.items() if name.startswith(views)}
        return [path for path in data.rglob("*") if path.is_file()]

    def check(self, out):
        assert names(out) == self.names
        assert s.contents(out / "lab/shared-v1.0/data") == self.data
        assert hwdata.validate(out, jobs=1, decode=False).ok


class Preparation:
    """`hwdata index` or `hwdata cache`."""

    def __init__(self, folder, sound, *arguments):
        self.root, self.arguments = sound.path / "data/desk", arguments
        self.reader, self.before = Reader(sound.view(), folder / "elsewhere"), s.contents(sound.path)
        load_compiled_code()

    def command(self, out):
        return command(*self.arguments, self.root, "--cache-dir", out, "--jobs", 1)

    def _files(self, out):
        return {name: len(content) for name, content in s.contents(out).items() if "/locks/" not in name}

    def learn(self, out):
        self.sizes = self._files(out)

    def finished(self, out):
        return list(out.rglob("*.h5"))

    def check(self, out):
        assert self._files(out) == self.sizes
        assert self.reader.read(self.reader.open(out)) == self.reader.expected
        assert s.contents(self.root.parents[1]) == self.before


@pytest.fixture(scope="module", params=["convert --jobs 1", "convert --jobs 2", "index", "cache"])
def job(request, tmp_path_factory, sound):
    """With what an undisturbed run leaves, and how many file-system events and pages it takes."""
    folder = tmp_path_factory.mktemp("job")
    if request.param.startswith("convert"):
        job = Conversion(folder, int(request.param[-1]))
    else:
        job = Preparation(folder, sound, request.param, *["--modalities=depth,masks,rgb"] * (request.param == "cache"))
    job.name, seen = request.param, multiprocessing.RawValue("q")
    with pytest.raises(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [])
        job.command(folder / "first")()  # Here, so that the children find everything imported.
    ended = Child(job.command(folder / "out"), partial(at_event, folder / "out", seen, None, None)).wait()
    assert ended.status == 0, ended.output
    job.learn(folder / "out")
    job.events, sizes = seen.value, list(map(len, s.contents(folder / "out").values()))
    job.pages = sum(-(-size // _PAGE) for size in sizes) + _WORKING_ROOM // _PAGE
    job.largest = max(sizes) + _WORKING_ROOM
    return job


def at_event(folder, seen, number, act):
    """Count this process's and its workers' file-system events in `folder`, and `act` just before one of them."""

    def hook(event, arguments):
        # Descriptors and relative names come from locking, and from removing a tree.
        if event in _EVENTS and (str(arguments[0]).startswith(str(folder)) or not os.path.isabs(str(arguments[0]))):
            seen.value += 1
            if seen.value == number:
                act()

    sys.addaudithook(hook)


def points(seed, count, end):
    """One in each of `count` equal stretches of 1..end."""
    rng = random.Random(seed)
    return [1 + int((stretch + rng.random()) * end / count) for stretch in range(count)]


def run_again(job, out):
    finished = inodes(job.finished(out))
    ended = Child(job.command(out)).wait()
    assert ended.status == 0, ended.output
    assert inodes(finished) == finished, "finished work was done again"
    job.check(out)


def kill_all():
    os.killpg(0, signal.SIGKILL)


def kill_the_leader():
    os.kill(os.getpgrp(), signal.SIGKILL)


def press_ctrl_c():
    os.killpg(0, signal.SIGINT)


@pytest.mark.parametrize(
    ("title", "acts", "status", "count"),
    [
        ("SIGKILL", (kill_all, kill_the_leader), -signal.SIGKILL, cases(3, 50)),
        ("Ctrl-C", (press_ctrl_c,), 130, cases(1, 15)),
    ],
    ids=["kill", "interrupt"],
)
def test_stopped_at_any_point(job, tmp_path, title, acts, status, count):
    counts = Counter()
    for number, act in zip(points(title, count, job.events), cycle(acts)):
        out, ended = tmp_path / "out", None
        while ended is None or ended.status == 0:  # Progress files make the number of events vary a little.
            shutil.rmtree(out, ignore_errors=True)
            ended = Child(job.command(out), partial(at_event, out, multiprocessing.RawValue("q"), number, act)).wait()
            number -= 1
        assert (ended.status, "Traceback" in ended.output) == (status, False), (number, ended.output)
        counts.update(["points", *["with finished work"] * bool(job.finished(out))])
        run_again(job, out)
    tell(f"{job.name}, {title}", counts)


@contextmanager
def small_disk(folder, pages):
    """Gives the call that makes room again, or None where no file system can be mounted."""
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={pages * _PAGE}", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True, check=False).returncode:
        yield None
        return
    try:
        yield partial(subprocess.run, ["mount", "-o", "remount,size=64m", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("shortage", ["full disk", "file size limit"])
def test_without_room(job, tmp_path, shortage):
    counts, out = Counter(), tmp_path / "disk/out"
    for point in points(shortage, cases(1, 15), job.pages if shortage == "full disk" else job.largest):
        with small_disk(out.parent, point if shortage == "full disk" else 2**14) as make_room:
            if shortage == "full disk" and not make_room:
                pytest.skip("mounting a small file system takes privileges")
            cap = partial(limit, resource.RLIMIT_FSIZE, resource.RLIM_INFINITY if shortage == "full disk" else point)
            ended = Child(job.command(out), cap).wait()
            assert "Traceback" not in ended.output, (point, ended.output)
            if make_room:
                make_room()
            if ended.status == 0:
                job.check(out)
            else:
                assert ended.status == 1, (point, ended.output)
                causes = "No space left", "File too large", "not enough room", "cannot be written"
                assert "error: " in ended.output and any(cause in ended.output for cause in causes), ended.output
                run_again(job, out)
            counts.update(["points", *["failed"] * ended.status])
            shutil.rmtree(out)
    tell(f"{job.name}, {shortage}", counts)


@pytest.fixture
def conversion(tmp_path):
    job = Conversion(tmp_path, 1)
    assert Child(job.command(tmp_path / "expected")).wait().status == 0
    job.learn(tmp_path / "expected")
    return job


def test_of_two_conversions_into_one_release_one_is_refused(conversion, tmp_path):
    out, paused, go = tmp_path / "out", multiprocessing.Event(), multiprocessing.Event()
    pause = partial(at_event, out, multiprocessing.RawValue("q"), 60, lambda: (paused.set(), go.wait(60)))
    first = Child(conversion.command(out), pause)
    assert paused.wait(60)
    others = [Child(conversion.command(out, *more)).wait() for more in ([], ["--overwrite"])]
    go.set()
    assert first.wait().status == 0
    for status, output in others:
        assert (status, output.count("\n")) == (1, 1) and "another process is writing" in output, output
    conversion.check(out)


def test_conversions_that_start_together_never_mix(conversion, tmp_path):
    for attempt in range(cases(1, 15)):
        out = tmp_path / f"out{attempt}"
        ends = [child.wait() for child in [Child(conversion.command(out)) for _ in range(3)]]
        assert all(status == 0 or (status == 1 and "another process is writing" in text) for status, text in ends), ends
        conversion.check(out)


def test_a_release_is_kept_unless_asked_and_a_killed_overwrite_leaves_no_mixture(conversion, tmp_path):
    old = tmp_path / "old"
    assert Child(conversion.command(old, "--without", "depth")).wait().status == 0
    before = s.contents(old)
    status, output = Child(conversion.command(old)).wait()
    assert (status, s.contents(old)) == (1, before) and "was written with other options" in output
    for number in points("overwrite", cases(2, 20), 60):
        out = shutil.copytree(old, tmp_path / f"out{number}", dirs_exist_ok=True)
        kill = partial(at_event, out, multiprocessing.RawValue("q"), number, kill_all)
        assert Child(conversion.command(out, "--overwrite"), kill).wait().status == -signal.SIGKILL
        if s.contents(out / "lab/shared-v1.0/data") != s.contents(old / "lab/shared-v1.0/data"):
            conversion.finished(out)
        assert Child(conversion.command(out, "--overwrite")).wait().status == 0
        conversion.check(out)
