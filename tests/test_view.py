"""`open_view` on views that another tool wrote, and finding views in a tree."""

import pickle
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch

from hwdata import NotDownloadedError, NotProvidedError, UnsupportedError, WarehouseError, open_view
from hwdata.reading.discovery import find_views
from tests import videos
from tests.videos import DEPTH, FFV1, edit_meta, encode, same_bits, stamped

FRAMES = stamped(4)
DEPTHS = np.where(FRAMES[..., 0] > 99, FRAMES[..., 1] / 50 + 1, np.nan).astype(np.float32)


@pytest.fixture
def folder(tmp_path):
    rgb = encode(tmp_path / "rgb.mkv", FRAMES, "ffv1", "bgr0")
    depth = encode(tmp_path / "depth.mkv", videos.split_bits(DEPTHS), "ffv1", "gray16le")
    return videos.foreign_view(tmp_path / "view", 4, (64, 48), rgb=(rgb, FFV1), depth=(depth, DEPTH))


def set_fields(folder, key, **fields):
    edit_meta(folder, lambda meta: meta["components"].setdefault(key, {}).update(fields))


class TestRead:
    @pytest.mark.parametrize("frames", [[], [3, 0, 3], range(1, 3), np.array([2, 1]), torch.tensor([1])])
    def test_keys_standard_names_and_kinds_of_index(self, folder, frames):
        view, listed = open_view(folder), [int(frame) for frame in frames]
        for name in ("rgb", "their_rgb"):
            values, valid = view.read(name, frames)
            assert same_bits(values, FRAMES[listed]) and same_bits(valid, np.ones(len(listed), bool))
        assert view.read("mano", frames)[0][:, 1, 0].tolist() == [frame + 0.5 for frame in listed]
        assert same_bits(view.read("depth.valid", frames)[0], ~np.isnan(DEPTHS[listed]))

    def test_results_own_their_memory(self, folder):
        view = open_view(folder)
        for name in ("mano", "rgb"):
            for tensor in view.read(name):
                tensor.zero_()
            assert view.read(name)[0].any() and view.read(name)[1].all()

    def test_a_used_view_pickles_and_writes_nothing_inside_itself(self, folder, monkeypatch):
        monkeypatch.setenv("HOME", str(folder.parent))
        before, view = sorted(folder.iterdir()), open_view("~/view")
        view.read("rgb", [1], region=(0, 0, 5, 5))
        assert same_bits(pickle.loads(pickle.dumps(view)).read("rgb", [2])[0], FRAMES[[2]])
        assert sorted(folder.iterdir()) == before

    @pytest.mark.parametrize(
        ("name", "arguments", "error", "message"),
        [
            ("rgb", {"frames": [4]}, IndexError, r"frame 4 is outside 0\.\.3"),
            ("mano", {"frames": [-1]}, IndexError, "frame -1"),
            ("rgb", {"frames": [True, False]}, TypeError, "not a mask"),
            ("rgb", {"frames": [0.5]}, TypeError, "integer"),
            ("rgb", {"region": (0, 0, 65, 9)}, ValueError, "inside 64x48"),
            ("rgb", {"region": (5, 5, 5, 9)}, ValueError, "not empty"),
            ("mano", {"region": (0, 0, 1, 1)}, ValueError, "region applies only"),
            ("extrinsic", {}, NotProvidedError, "this view has: hands, their_rgb, their_depth"),
            ("mano.visibility", {}, NotProvidedError, "attributes are: none"),
        ],
    )
    def test_wrong_calls_fail(self, folder, name, arguments, error, message):
        with pytest.raises(error, match=message):
            open_view(folder).read(name, **arguments)

    def test_invalid_floats_become_nan_and_valid_ones_must_be_finite(self, folder):
        valid = torch.tensor([[True, False]] * 4)
        torch.save(valid, folder / "hands_ok.pt")
        set_fields(folder, "hands", valid_ref="hands_ok.pt")
        values, found = open_view(folder).read("mano")
        assert same_bits(found, valid) and same_bits(values.isnan().all(-1), ~valid)
        values[2, 0, 5] = torch.inf
        torch.save(values, folder / "hands.pt")
        with pytest.raises(WarehouseError, match="component mano, frame 2: a value marked valid is not finite"):
            open_view(folder).read("mano")

    def test_a_static_component_with_a_scalar_validity_file(self, folder):
        torch.save(torch.tensor(False), folder / "mesh_ok.pt")
        set_fields(folder, "cup", available=True, schema_id="mesh/obj/v1", data_ref="cup.obj", valid_ref="mesh_ok.pt")
        assert open_view(folder).read("cup.valid")[0].tolist() is False


class TestFaults:
    @pytest.mark.parametrize(("name", "file"), [("rgb", "rgb.mkv"), ("mano", "hands.pt")])
    def test_not_downloaded_leaves_the_rest_readable(self, folder, name, file):
        (folder / file).write_text("version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(NotDownloadedError, match="git lfs pull"):
            open_view(folder).read(name)
        (folder / file).unlink()
        with pytest.raises(NotDownloadedError, match=f"{file} is registered but missing"):
            open_view(folder).read(name)
        (folder / file).symlink_to(file)
        with pytest.raises(WarehouseError, match=f"{file} cannot be read"):
            open_view(folder).read(name)
        assert same_bits(open_view(folder).read("depth")[0], DEPTHS)

    @pytest.mark.parametrize(
        ("fields", "error", "message"),
        [
            ({"available": False, "reason": "lens cap"}, NotProvidedError, r"not provided \(lens cap\)"),
            ({"schema_id": "rgb/uint10/v1"}, UnsupportedError, "rgb/uint10/v1"),
            ({"storage": None}, UnsupportedError, "declares no `storage`"),
            ({"storage": {"profile": DEPTH}}, UnsupportedError, "storage.profile is"),
            ({"data_ref": "depth.mkv"}, WarehouseError, "is ffv1 gray16le at 128x48, but"),
            ({"data_ref": "../rgb.mkv"}, WarehouseError, "inside the view"),
            ({"data_ref": "x" * 300}, WarehouseError, "cannot be read"),
            ({"data_ref": "."}, WarehouseError, "not a regular file"),
            ({"valid_ref": "hands.pt"}, WarehouseError, r"has shape \[4, 2, 61\], expected \[4\]"),
            ({"valid_ref": None}, WarehouseError, "neither valid_ref nor valid"),
        ],
    )
    def test_a_component_fails_only_when_asked_for(self, folder, fields, error, message):
        set_fields(folder, "their_rgb", **fields)
        view = open_view(folder)
        assert view.read("mano")[1].all()
        with pytest.raises(error, match=f"view {folder}, component .*{message}"):
            view.read("rgb")

    def test_a_quoted_false_does_not_make_a_component_available(self, folder):
        set_fields(folder, "hands", available="false")
        with pytest.raises(WarehouseError, match="component hands: available is the text 'false'"):
            open_view(folder)

    def test_versions(self, folder):
        edit_meta(folder, lambda meta: meta.update(schema_version="hand-warehouse/1.7", later="kept"))
        assert open_view(folder).meta["later"] == "kept"
        edit_meta(folder, lambda meta: meta.update(schema_version="hand-warehouse/2.0"))
        with pytest.raises(UnsupportedError, match=r"hand-warehouse/2\.0"):
            open_view(folder)

    def test_rows_out_of_step_fail(self, folder):
        rows = (folder / "frames.jsonl").read_text().splitlines(keepends=True)
        for order, message in [([0, 1, 2], "3 rows, but num_frames is 4"), ([0, 2, 1, 3], "frame 1: .*frame_index 2")]:
            (folder / "frames.jsonl").write_text("".join(rows[i] for i in order))
            with pytest.raises(WarehouseError, match=message):
                _ = open_view(folder).frames

    def test_a_video_replaced_after_opening(self, folder):
        view = open_view(folder)
        view.read("rgb", [0])
        encode(folder / "rgb.mkv", FRAMES[::-1], "ffv1", "bgr0")
        with pytest.raises(WarehouseError, match="replaced after it was opened"):
            view.read("rgb", [2])
        assert same_bits(open_view(folder).read("rgb")[0], FRAMES[::-1])

    def test_any_value_in_any_field_of_the_metainfo(self, folder):
        set_fields(folder, "hands", attributes={"visibility": {"data_ref": "ok.pt", "visibility_type": "boolean"}})
        original, rng = (folder / "metainfo.json").read_bytes(), random.Random(0)

        def spoil(node):
            key = rng.choice([*node, *["components"] * 20 * ("components" in node)])
            if isinstance(node[key], dict) and rng.random() < 0.9:
                return spoil(node[key])
            node[key] = rng.choice(
                [None, -1, 0, 10**7, 10**30, 1.5, "", "x", "ok.pt", [], [[]], [9999, 9999], {}, {"a": 1}]
            )

        for _ in range(400):
            (folder / "metainfo.json").write_bytes(original)
            edit_meta(folder, spoil)
            for name in ("rgb", "depth", "mano", "mano.visibility"):
                with suppress(WarehouseError):
                    view = open_view(folder)
                    assert repr(view) and view.objects == {} and len(view.read(name, [1])[0]) == 1 and view.frames


def tree(root, *views):
    for view in views:
        (root / view).mkdir(parents=True)
        (root / view / "metainfo.json").write_text("{}")
    return [str(root / view) for view in views]


class TestDiscovery:
    def test_from_every_level_once_and_in_natural_order(self, tmp_path):
        views = tree(tmp_path, "a/r/data/200-2/c", "a/r/data/200-10/c", "b/r/data/s/c")
        assert find_views(tmp_path) == find_views([tmp_path / "b", tmp_path, views[0]]) == views
        for level in ("b", "b/r", "b/r/data", "b/r/data/s", "b/r/data/s/c"):
            assert find_views(tmp_path / level) == views[2:]

    @pytest.mark.parametrize("warehouse", ["store", "data", "data/store", "raw"])
    def test_downloads_documents_and_hidden_folders_are_skipped(self, tmp_path, warehouse):
        views = tree(tmp_path / warehouse, "d/r/data/s/c")
        tree(tmp_path / warehouse, "d/raw/data/s/c", "d/r/doc/example", "d/r/script/x/y", "d/r/.staging/s/c")
        assert find_views(tmp_path / warehouse) == find_views(tmp_path / warehouse / "d") == views

    def test_sequences_and_cameras_may_have_any_name(self, tmp_path):
        names = ["data", "doc", "raw", "script"]
        views = tree(tmp_path, *(f"d/r/data/{sequence}/{camera}" for sequence in names for camera in names))
        assert find_views(tmp_path) == views

    def test_symlinks(self, tmp_path):
        (view,) = tree(tmp_path / "store", "d/r/data/s/c")
        tree(tmp_path / "elsewhere", "e/r/data/s/c")
        links = {"d/latest": "r", "d/r/data/again": "..", "e": "../elsewhere/e", "loop": "loop", "gone": "nowhere"}
        for link, target in links.items():
            (tmp_path / "store" / link).symlink_to(target)
        assert find_views(tmp_path / "store") == [view, str(tmp_path / "store/e/r/data/s/c")]

    @pytest.mark.parametrize("link", ["d/r/data/t", "d/r/data/s/left"])
    def test_a_dangling_link_among_views_fails(self, tmp_path, link):
        tree(tmp_path, "d/r/data/s/c", "d/r/doc")
        (tmp_path / link).symlink_to("unmounted")
        with pytest.raises(NotDownloadedError, match=f"{link} links to a folder that is missing"):
            find_views(tmp_path)

    def test_a_view_without_its_metainfo_is_not_passed_over(self, tmp_path):
        (tmp_path / "d/r/data/s/c/observation").mkdir(parents=True)
        with pytest.raises(WarehouseError, match="not fully downloaded"):
            open_view(*find_views(tmp_path))

    def test_nothing_found_fails(self, tmp_path):
        with pytest.raises(WarehouseError, match="no view under"):
            find_views(tmp_path)
        shutil.rmtree(tmp_path)
        with pytest.raises(WarehouseError, match="cannot be listed"):
            find_views(tmp_path)
