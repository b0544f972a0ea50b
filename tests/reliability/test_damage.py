"""Seeded damage to every kind of file: `validate` reports it, and each read is right or says where it failed."""

import random
import shutil
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import cycle, islice, product
from unittest import mock

import numpy as np
import pytest
import torch

import hwdata
from hwdata.contract.files import signature
from hwdata.reading.cache import Cache
from hwdata.reading.preparation import VIDEO_ROLES, build_tiles, plan_tiles
from tests import videos
from tests.full_view import FULL, POLYGON
from tests.reliability.campaign import cases, tell
from tests.reliability.reads import Reader

# Whether the cache is warm, and whether the damage comes after opening. Rot leaves a file's times as they were.
MOMENTS = ("cold", "warm", "cold, open", "warm, open", "rot", "rot, tiles")


def flip(rng, path, others):
    data = path.read_bytes()
    return {path: videos.flipped(data, rng.randrange(len(data)), rng.randrange(8))}


def truncate(rng, path, others):
    data = path.read_bytes()
    line_ends = [at + 1 for at, byte in enumerate(data[:-1]) if byte == 10] or [0]
    return {path: data[: rng.choice([rng.randrange(len(data))] * 3 + [rng.choice(line_ends), len(data) - 1, 0])]}


def swap_ranges(rng, path, others):
    data = path.read_bytes()
    size = min(rng.choice([1, 4, 64, 512]), len(data) // 2)
    first = rng.randrange(len(data) - 2 * size + 1)
    second = rng.randrange(first + size, len(data) - size + 1)
    changed = bytearray(data)
    changed[first : first + size], changed[second : second + size] = data[second:][:size], data[first:][:size]
    return {path: bytes(changed)}


def swap_files(rng, path, others):
    """Mostly with a file so like it that it would pass for it."""
    others = [other for other in others if other != path]
    alike = [other for other in others if other.suffix == path.suffix]
    namesakes = [other for other in alike if other.name == path.name]
    neighbours = [other for other in alike if other.parent == path.parent]
    other = rng.choice(rng.choice([group for group in (namesakes, namesakes, neighbours, alike, others) if group]))
    return {path: other.read_bytes(), other: path.read_bytes()}


def kind_of(path, release):
    top, *rest = path.relative_to(release).parts
    if top != "data":
        return path.name if path.name.startswith("manifest") else top
    return path.name if len(rest) == 3 else path.suffix


def damages(seed, count, files, kinds, harms):
    """`(harm, moment, {path: new content})`, evenly over the kinds of file and of harm."""
    rng = random.Random(seed)
    plan = list(product(kinds.values(), harms))
    rng.shuffle(plan)
    for paths, harm in islice(cycle(plan), count):
        changes = {}
        while all(path.read_bytes() == data for path, data in changes.items()):
            changes = harm(rng, rng.choice(paths), files)
        yield harm.__name__, rng.choice(MOMENTS), changes


class Trial:
    def __init__(self, views, folder):
        self.folder, self.counts, self.faults = folder, Counter(), []
        self.readers = [Reader(view, folder / "warm") for view in views]
        tiled = Cache(folder / "tiles")
        pending = plan_tiles(list(map(str, views)), VIDEO_ROLES, tiled, lambda _: None).pending
        assert not build_tiles(pending, 1, lambda _: None)

    def run(self, harm, moment, changes, check):
        """`check` is called with the views concerned while the damage is in place."""
        readers = [reader for reader in self.readers if any(reader.folder in path.parents for path in changes)]
        views = [reader.folder for reader in readers]
        readers = readers or self.readers[:1]
        cache = self.folder / ("cold" if "cold" in moment else "tiles" if "tiles" in moment else "warm")
        case = f"{harm} of {' and '.join(map(str, changes))} ({moment})"
        for reader in readers if "cold" not in moment else ():
            view = reader.open(cache)["view"]
            for key in [key for key, component in view.components.items() if component.schema.form == "video"]:
                assert view.video(key).table
        opened = [reader.open(cache) if "open" in moment else None for reader in readers]
        with ExitStack() as undo:
            undo.callback(shutil.rmtree, self.folder / "cold", ignore_errors=True)
            before = {str(path): signature(str(path)) for path in changes}
            for module in ("view", "video", "table") if "rot" in moment else ():
                unchanged = mock.patch(f"hwdata.reading.{module}.signature", lambda p: before.get(p) or signature(p))
                undo.enter_context(unchanged)
            for path, data in changes.items():
                undo.callback(path.write_bytes, path.read_bytes())
                path.write_bytes(data)
            if not check(views):
                self.faults.append(f"{case}: validate passed it")
            for reader, sources in zip(readers, opened, strict=True):
                for name, found in reader.read(sources or reader.open(cache)).items():
                    if fault := self._judge(reader, name, found, changes):
                        self.faults.append(f"{case}: {name} {fault}")
        self.counts.update(["cases", harm])

    def _judge(self, reader, name, found, changes):
        self.counts["reads right" if isinstance(found, str) else "reads refused"] += 1
        if isinstance(found, str):
            return found != reader.expected[name] and "gave a wrong value"
        if found.view != str(reader.folder):
            return f"does not name the view: {found}"
        if not found.component and not any(path.name in ("metainfo.json", "checksums.json") for path in changes):
            return f"does not name the component: {found}"
        if found.frame is None and any(word in found.problem for word in ("packet no", ", line ", "whole frames")):
            return ".obj" not in found.problem and f"does not name the frame: {found}"
        return None

    def conclude(self, title):
        tell(title, self.counts)
        assert not self.faults, "\n".join(self.faults[:40])
        assert self.counts["reads refused"]
        for reader in self.readers:  # Nothing of the damage stays in a cache once the files are restored.
            assert reader.read(reader.open(self.folder / "warm")) == reader.expected


def test_damage_to_our_own_release(sound, tmp_path):
    release = sound.copy(tmp_path).path
    files, kinds = sorted(path for path in release.rglob("*") if path.is_file()), defaultdict(list)
    for path in files:
        kinds[kind_of(path, release)].append(path)
    assert kinds.keys() == {
        *(".pt", ".mkv", ".json", ".jsonl", ".obj", ".mtl", ".png", "metainfo.json", "checksums.json"),
        *("doc", "script", "manifest.json", "manifest.sha256"),
    }
    # Videos and tensors are where the values are, so they count three times.
    kinds |= {f"{suffix} {again}": kinds[suffix] for suffix in (".mkv", ".pt") for again in (2, 3)}
    trial = Trial(sorted(release.glob("data/*/*")), tmp_path)
    for case in damages(1, cases(34, 1020), files, kinds, (flip, truncate, swap_ranges, swap_files)):
        trial.run(*case, check=lambda views: not hwdata.validate(views or release, jobs=1, decode=False).ok)
    trial.conclude("Our release")


def test_damage_to_another_writers_files(tmp_path):
    """They come with no checksums but the CRCs in Matroska, FFV1 and zip."""
    frames, rng = videos.stamped(6), np.random.default_rng(0)
    depth = videos.split_bits(rng.uniform(0.3, 2, (6, 48, 64)).astype(np.float32))
    ffv1 = {"level": "3", "slicecrc": "1", "g": "3"}
    given = [
        {"rgb": (videos.mux_jpegs(tmp_path / "a.mkv", [videos.jpeg(frame) for frame in frames]), videos.MJPEG)},
        {"rgb": (videos.encode(tmp_path / "b.mkv", frames, "libx264", "yuv420p", {"g": "3"}), videos.COPY)},
        {
            "rgb": (videos.encode(tmp_path / "c.mkv", frames, "ffv1", "bgr0", ffv1), videos.FFV1),
            "depth": (videos.encode(tmp_path / "d.mkv", depth, "ffv1", "gray16le", ffv1), videos.DEPTH),
        },
    ]
    views = [videos.foreign_view(tmp_path / f"view{i}", 6, (64, 48), **files) for i, files in enumerate(given)]
    kinds = {suffix: sorted(tmp_path.glob(f"view*/*{suffix}")) for suffix in (".mkv", ".pt")}
    trial = Trial(views, tmp_path)
    for case in damages(2, cases(30, 300), [], kinds, (flip, truncate, swap_ranges)):
        trial.run(*case, check=lambda _: True)
    trial.conclude("Another writer's")


def test_each_flip_in_a_tensors_zip_is_harmless_or_refused(sound):
    from hwdata.contract.tensor_file import parse_tensor

    data, counts = (sound.view() / "camera/intrinsic.pt").read_bytes(), Counter()
    expected = torch.load(sound.view() / "camera/intrinsic.pt", weights_only=True)
    for at in range(0, 8 * len(data), cases(7, 1)):
        try:
            assert videos.same_bits(parse_tensor(videos.flipped(data, *divmod(at, 8)), "intrinsic.pt"), expected)
            counts["right"] += 1
        except hwdata.WarehouseError:
            counts["refused"] += 1
    tell("Each bit of a tensor", counts)


def test_edits_are_served_and_sealing_accepts_them(sound, tmp_path, cli):
    release = sound.copy(tmp_path)
    view, meta = release.view(), release.view() / "metainfo.json"
    torch.save(torch.ones(6, 2, 61), view / "annotation/mano/motion.pt")
    meta.write_text(meta.read_text().replace('"split": "train"', '"split": "val"'))
    assert hwdata.HandWarehouseDataset(view, split="val")[0]["mano"].eq(1).all()
    assert {finding.rule for finding in hwdata.validate(release.path).breaches} >= {"checksum"}
    assert cli("seal", release.path)[0] == 0
    assert "checksum" not in {finding.rule for finding in hwdata.validate(release.path).breaches}

    meta.write_text(meta.read_text().replace('"view_type": "exo"', '"view_type": "ego"'))  # As long as before.
    with pytest.raises(hwdata.WarehouseError, match=r"metainfo.json does not match its checksum.*hwdata seal"):
        hwdata.open_view(view)
    assert cli("seal", release.path)[0] == 0
    assert hwdata.open_view(view).meta["view_type"] == "ego"


def test_a_misplaced_checksums_file_is_named_as_the_cause(sound, tmp_path):
    release = sound.copy(tmp_path)
    shutil.copy(release.view(POLYGON) / "checksums.json", release.view(FULL))
    with pytest.raises(hwdata.WarehouseError, match=r"checksums.json disagrees with doc/manifest.json"):
        hwdata.open_view(release.view(FULL))
