"""What goes into the writer comes out of the reader, for each id of schema.json."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import hwdata
from tests.full_view import BOX, FULL, VIDEO, write_full_release

REGISTRY = json.loads((Path(hwdata.__file__).parent / "schema.json").read_text())


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("warehouse"))


def components(release):
    for name, sources in release.sources.items():
        view = hwdata.open_view(release.view(name))
        for key, entry in view.meta["components"].items():
            yield view, key, entry, sources


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def assert_read(view, name, source):
    for found, expected in zip(view.read(name), source, strict=True):
        assert_same_bits(found, expected)


def assert_torch_loads(view, entry, source, data="data_ref"):
    for field, expected in zip((data, "valid_ref"), source, strict=True):
        assert_same_bits(torch.load(view.path / entry[field], weights_only=True), expected)


def assert_includes(found, expected):
    assert [{name: one[name] for name in other} for one, other in zip(found, expected, strict=True)] == expected


def assert_rows(rows, field, expected):
    assert [row["frame_index"] for row in rows] == list(range(len(expected)))
    for row, items in zip(rows, expected, strict=True):
        assert_includes(row[field], items)


@pytest.mark.parametrize("schema_id", REGISTRY["components"])
def test_schema_id(release, schema_id):
    form = REGISTRY["components"][schema_id]["form"]
    cases = [case for case in components(release) if case[2]["schema_id"] == schema_id]
    assert cases, f"tests/full_view.py must write a {schema_id}"
    for view, key, entry, sources in cases:
        source = sources[key]
        if form in ("video", "tensor"):
            assert_read(view, key, source)
        if form == "tensor":
            assert_torch_loads(view, entry, source)
        elif form == "records":
            assert_rows(view.records(key), "relations" if key == "contact" else "instances", source[0])
            assert_same_bits(view.read(f"{key}.valid")[1], source[1])
        elif form == "mesh":
            for found, expected in zip(view.mesh(key), source, strict=True):
                assert_same_bits(found, expected)
        elif form == "document":
            for name, expected in zip(("parts", "joints"), source, strict=True):
                assert_includes(view.document(entry["data_ref"])[name], expected)
        if "instances_ref" in entry:
            assert_rows(view.records(f"{key}.instances"), "labels", sources[f"{key}.instances"][0])
        if "distortion_ref" in entry:
            assert_read(view, f"{key}.distortion", sources[f"{key}.distortion"])
            assert_torch_loads(view, entry, sources[f"{key}.distortion"], "distortion_ref")
        for name, attribute in entry.get("attributes", {}).items():
            shared = sources[f"{key.replace('xyz', 'uv')}.{name}"]
            assert_read(view, f"{key}.{name}", shared)
            assert_torch_loads(view, attribute, shared)


def test_every_storage_profile_is_written(release):
    entries = [entry for _, _, entry, _ in components(release)]
    used = {entry[field]["profile"] for entry in entries for field in ("storage", "valid_storage") if field in entry}
    assert used == set(REGISTRY["storage_profiles"])


def test_depth_validity_video(release):
    frames = hwdata.open_view(release.view()).video("depth", validity=True).frames()
    assert_same_bits(np.stack(list(frames)), release.sources[FULL]["depth"][1])


def test_frames_and_assets(release):
    frames = hwdata.open_view(release.view(VIDEO)).frames
    assert [(row["timestamp_ns"], row["sync_id"]) for row in frames[:2]] == [
        (10**18, "t0"),
        (10**18 + 33_333_333, "t1"),
    ]
    assets = {path.name for path in (release.view() / BOX / "assets").iterdir()}
    assert assets == {"box.obj", "box.mtl", "paint.png", "lid.obj"}
