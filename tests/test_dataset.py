import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import resize

import hwdata
from hwdata import HandWarehouseDataset, NotDownloadedError, ReleaseWriter, UnsupportedError, WarehouseError
from hwdata.geometry import CAMERA_MODELS
from tests.full_view import FULL, IMAGES, LOSSLESS, POLYGON, VIDEO, H, K, T, W, write_full_release
from tests.videos import DEPTH, edit_meta, encode, foreign_view, same_bits, split_bits

EVERYTHING = ("rgb", "depth", "camera", "mano", "keypoints", "masks", "objects", "contact")
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("full"))


def whole(root, **options):
    """All the samples, as one batch of arrays."""
    dataset = root if isinstance(root, HandWarehouseDataset) else HandWarehouseDataset(root, **options)
    batch = next(iter(DataLoader(dataset, len(dataset))))
    return {key: value.numpy() if torch.is_tensor(value) else value for key, value in batch.items()}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert found[key] == value if isinstance(value, str | list) else same_bits(found[key], value), key


def assert_masked(batch, key, source, fill=0.0):
    values, valid = source
    usable = valid.reshape(valid.shape + (1,) * (values.ndim - valid.ndim))
    np.testing.assert_array_equal(batch[key], np.where(usable, values, fill).astype(np.float32), key, strict=True)
    np.testing.assert_array_equal(batch[f"{key}_valid"], valid, key, strict=True)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in [folder, *folder.rglob("*")]}


def write_labelled(warehouse, dataset, views, release="shared-v1.0"):
    """`views` maps `<sequence>/<camera>` to the arguments of each frame's `append`."""
    with ReleaseWriter(warehouse, dataset, release) as writer:
        for name, frames in views.items():
            with writer.view(*name.split("/"), image_size=(W, H), split="train") as view:
                for frame in frames:
                    view.append(**frame)
    return writer.path


@pytest.mark.parametrize("fill", [0.0, -7.5, math.nan])
def test_every_value_equals_its_source(full, fill):
    batch, source = whole(full.view(), modalities=EVERYTHING, fill=fill), full.sources[FULL]
    for key in ("depth", "intrinsic", "extrinsic", "mano", "keypoints_uv", "keypoints_xyz"):
        assert_masked(batch, key, source[key], fill)
    assert_masked(batch, "hand_visibility", source["mano.visibility"], fill)
    assert_masked(batch, "keypoints_visibility", source["keypoints_uv.visibility"], fill)
    for key, name in {
        "object_pose": "pose",
        "object_visibility": "pose.visibility",
        "joint_state": "joint_state",
    }.items():
        assert_masked(batch, key, [array[:, None] for array in source[f"object/box/{name}"]], fill)
    parts = zip(*(source[f"object/box/parts/{part}/pose"] for part in ("base", "drawer", "lid")), strict=True)
    assert_masked(batch, "part_pose", [np.stack(arrays, 1)[:, None] for arrays in parts], fill)
    assert same_bits(batch["rgb"], source["rgb"][0].transpose(0, 3, 1, 2)) and batch["rgb_valid"].all()
    assert same_bits(batch["mano_betas_valid"], source["mano"][1])
    assert same_bits(batch["mano_translation_valid"], source["mano"][1])
    np.testing.assert_array_equal(batch["distortion"][:, 0], np.where(source["intrinsic"][1], 0, fill))
    np.testing.assert_array_equal(batch["foreground"], np.full((T, H, W), fill))
    assert batch["timestamp_ns"].tolist() == [10**18 + frame * 33_333_333 for frame in range(T)]
    assert batch["frame_index"].tolist() == batch["source_frame_id"].tolist() == list(range(T))
    assert batch["image_size"].tolist() == [[W, H]] * T
    assert batch["sample_id"] == [f"Full/desk/full/{frame}" for frame in range(T)]
    assert (batch["dataset_id"], batch["sequence_id"], batch["camera_id"]) == (["Full"] * T, ["desk"] * T, ["full"] * T)


@pytest.mark.parametrize(
    ("name", "model"), [(POLYGON, "rational8"), (VIDEO, "fisheye624"), (IMAGES, "opencv_fisheye4"), (LOSSLESS, "eucm")]
)
def test_each_profile_and_lens(full, name, model):
    batch, source = whole(full.view(name)), full.sources[name]
    pictures, kept = source["rgb"]
    assert batch["frame_index"].tolist() == np.flatnonzero(kept).tolist()
    assert same_bits(batch["rgb"], pictures[kept].transpose(0, 3, 1, 2))
    assert same_bits(batch["intrinsic_valid"], source["intrinsic"][1][kept])
    assert CAMERA_MODELS[batch["camera_model"][0]] == model
    assert batch["intrinsic"][0].tolist() == [[40, 0, 23.5], [0, 40 if name == VIDEO else 42, 15.5], [0, 0, 1]]
    stored = source["intrinsic.distortion"][0][0] if "intrinsic.distortion" in source else None
    stored = source["intrinsic"][0][0, 3 if name == VIDEO else 4 :] if stored is None else stored
    assert batch["distortion"][0].tolist() == [*stored, *[0] * (12 - len(stored))]
    assert not batch["intrinsic"][~batch["intrinsic_valid"]].any()
    assert not batch["distortion"][~batch["intrinsic_valid"]].any()


def documented_keys():
    """Each key of the manual's table, as (modalities, shape or None for text, dtype if it is stated)."""
    text = (Path(__file__).parents[1] / "docs/loading.md").read_text()
    lengths, keys, modalities = {"H": H, "W": W, "O": 1, "P": 3, "J": 2}, {}, None

    def shapes(cell):
        found = re.findall(r"\[(.*?)\]", cell)
        return [tuple(lengths.get(axis) or int(axis) for axis in axes.split(",") if axis) for axes in found]

    for line in text.split("| modality | key |")[1].split("\n\n")[0].splitlines()[2:]:
        modality, names, shape, valid = (cell.strip() for cell in line.split("|")[1:5])
        named = {"always": EVERYTHING, "those three": EVERYTHING[5:], "": modalities}
        modalities = named[modality] if modality in named else re.findall(r"\w+", modality)
        for position, name in enumerate(re.findall(r"\w+", names)):
            listed = shapes(shape) or [None]
            keys[name] = modalities, listed[position % len(listed)], shape.partition("`")[0].strip()
            if "✓" in valid:
                keys[f"{name}_valid"] = modalities, shapes(valid)[0], "bool"
    return keys


@pytest.mark.parametrize("modalities", [EVERYTHING, *([name] for name in EVERYTHING)], ids="+".join)
def test_the_manual_lists_every_key(full, modalities):
    sample = HandWarehouseDataset(full.view(), modalities=modalities)[0]
    keys = {name: entry for name, entry in documented_keys().items() if set(entry[0]) & set(modalities)}
    assert sample.keys() == keys.keys()
    for name, (_, shape, dtype) in keys.items():
        if shape is None:
            assert type(sample[name]) is str
        else:
            assert sample[name].shape == shape, name
            assert str(sample[name].dtype).removeprefix("torch.") in ([dtype] if dtype else ["float32", "int64"]), name


def test_order_is_natural_whatever_the_order_of_roots(tmp_path):
    names = ["200-2/cam2", "200-2/cam10", "200-10/cam1"]
    roots = [write_labelled(tmp_path, dataset, dict.fromkeys(names[::-1], ({}, {}))) for dataset in ("set10", "set9")]
    expected = [f"{dataset}/{name}/{frame}" for dataset in ("set9", "set10") for name in names for frame in (0, 1)]
    for root in (tmp_path, str(tmp_path), roots, iter(roots[::-1]), [tmp_path, roots[0] / "data/200-2"]):
        assert whole(root, modalities=())["sample_id"] == expected
    dataset = HandWarehouseDataset(tmp_path)
    assert [sample["sample_id"] for sample in dataset] == expected
    assert dataset[-1]["sample_id"] == dataset[np.int8(11)]["sample_id"] == expected[-1]
    for index in (12, -13, 2**70):
        with pytest.raises(IndexError, match=f"index {index} is outside this dataset of 12"):
            dataset[index]
    with pytest.raises(TypeError):
        dataset[1.0]


@pytest.mark.parametrize(
    ("options", "cameras"),
    [
        ({"split": "train"}, ["head", "full", "wall"]),
        ({"split": ["val", "test"]}, ["side", "any"]),
        ({"split": "all", "view_type": "exo"}, ["full", "side"]),
        ({"view_type": "ego"}, ["head"]),
        ({"split": "all", "view_type": ("ego", "unknown")}, ["head", "wall", "any"]),
        ({"cameras": "side"}, ["side"]),
        ({"cameras": ["wall", "full"]}, ["full", "wall"]),
    ],
)
def test_filters(full, options, cameras):
    assert whole(full.path, modalities="camera", **options)["camera_id"] == np.repeat(cameras, T).tolist()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"split": None}, WarehouseError, r'several splits \(train, val, test\).*split="all"'),
        ({"split": "unknown"}, WarehouseError, "no frame is in the split unknown; this data has train, val, test"),
        ({"split": "valid"}, ValueError, "split has 'valid'; the choices are train, val"),
        ({"split": []}, ValueError, "split is .*one or more strings"),
        ({"view_type": "egocentric"}, ValueError, "choices are ego, exo"),
        ({"view_type": "ego", "cameras": "full"}, WarehouseError, "no view has the view_type 'ego'; there are exo"),
        ({"cameras": ["full", "ful"]}, WarehouseError, "no view has the camera_id 'ful'; there are any, full"),
        ({"cameras": [0]}, ValueError, r"cameras is \[0\].*strings"),
        ({"modalities": ["mask"]}, ValueError, "modalities has 'mask'"),
        ({"require": "hands"}, ValueError, "require has 'hands'"),
        ({"split": "test", "require": "mano"}, WarehouseError, "no sample is left.*6 frames without mano"),
        ({"size": 224}, ValueError, r"must be \(height, width\)"),
        ({"size": (0, 4)}, ValueError, "size is 0"),
        ({"size": (8, 8), "crop": hwdata.HandCrop()}, ValueError, "drop size"),
        ({"crop": 256}, TypeError, "must be a hwdata.HandCrop"),
        ({"fill": "nan"}, TypeError, "fill must be a number"),
        ({"transform": "flip"}, TypeError, "transform must be callable"),
        ({"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_refusals(full, options, kind, message):
    with pytest.raises(kind, match=message):
        HandWarehouseDataset(full.path, **{"split": "all"} | options)


def test_roots_that_are_refused(tmp_path):
    with pytest.raises(WarehouseError, match="no view under"):
        HandWarehouseDataset(tmp_path)
    with pytest.raises(WarehouseError, match="cannot be listed"):
        HandWarehouseDataset(tmp_path / "absent")
    with pytest.raises(ValueError, match="empty list"):
        HandWarehouseDataset([])
    first, _ = (write_labelled(tmp_path, "Set", {"a/b": [{}]}, release) for release in ("v1", "v2"))
    with pytest.raises(WarehouseError, match=r"Set has several releases here \(v1, v2\)"):
        HandWarehouseDataset(tmp_path)
    shutil.copytree(first / "data/a", first / "data/a copy")
    with pytest.raises(WarehouseError, match="both call themselves Set/v1/a/b"):
        HandWarehouseDataset(first)


def test_frame_rows(tmp_path):
    frames = [
        {"timestamp_ns": 1700000000000000001, "source_frame_id": "000123", "sample_id": "手/0"},
        {"split": "val", "source_frame_id": "a.jpg"},
        {"timestamp_ns": 0, "source_frame_id": 0, "sample_id": "x"},
    ]
    write_labelled(tmp_path, "Set", {"a/b": frames})
    with pytest.raises(WarehouseError, match="several splits"):
        HandWarehouseDataset(tmp_path)
    assert whole(tmp_path, split="train")["frame_index"].tolist() == [0, 2]
    assert whole(tmp_path, split="val")["frame_index"].tolist() == [1]
    batch = whole(tmp_path, split="all")
    assert batch["sample_id"] == ["手/0", "Set/a/b/1", "x"]
    assert batch["timestamp_ns"].tolist() == [1700000000000000001, 0, 0]
    assert batch["source_frame_id"].tolist() == [123, 0, 0]
    assert batch["timestamp_ns_valid"].tolist() == batch["source_frame_id_valid"].tolist() == [True, False, True]


def test_repr_counts_what_each_filter_removed(full):
    text = repr(HandWarehouseDataset(full.path, split="val", view_type="exo", require="keypoints"))
    assert "4 samples (Full 4)" in text and "require=('keypoints',)" in text
    assert (
        "18 frames by view_type, 6 frames by split, 1 frames with placeholder RGB, 1 frames without keypoints" in text
    )
    assert "removed: nothing" in repr(HandWarehouseDataset(full.view(POLYGON), modalities="keypoints"))


def test_unlike_releases_share_a_batch(full, tmp_path):
    bare = write_labelled(tmp_path, "Bare", {"a/b": [{}, {}]})
    dataset = HandWarehouseDataset([full.path, bare], split="all", modalities=EVERYTHING)
    batch = whole(dataset)
    assert len(dataset) == 2 + 5 * T - 1
    for key, values in batch.items():
        if key not in ("frame_index", "image_size", "object_index") and not isinstance(values, list):
            assert not values[:2].any(), key
    for name in full.sources:
        rows = [row for row, camera in enumerate(batch["camera_id"]) if name.endswith(f"/{camera}")]
        for key, alone in whole(full.view(name), modalities=EVERYTHING).items():
            if key != "object_index" and not isinstance(alone, list):
                padded = np.zeros_like(batch[key][rows])
                padded[tuple(map(slice, alone.shape))] = alone
                assert same_bits(batch[key][rows], padded), (name, key)
    empty = whole(bare, modalities=EVERYTHING)
    assert empty.keys() == batch.keys() and empty["object_mask"].shape == (2, 0, H, W)


@pytest.mark.parametrize("modality", EVERYTHING)
@pytest.mark.parametrize("loaded", [False, True])
def test_require_keeps_the_samples_with_something_valid(full, tmp_path, modality, loaded):
    keys = {
        "camera": ["intrinsic", "extrinsic"],
        "keypoints": ["keypoints_uv", "keypoints_xyz"],
        "masks": ["hand_mask", "object_mask", "foreground"],
        "objects": ["object_pose", "part_pose", "joint_state"],
        "contact": ["contact_status", "grasp_status", "hand_contact_status"],
    }.get(modality, [modality])
    batch = whole(full.path, split="all", modalities=modality)
    expected = [
        name for row, name in enumerate(batch["sample_id"]) if any(batch[f"{k}_valid"][row].any() for k in keys)
    ]
    found = whole(full.path, split="all", modalities=EVERYTHING[1:] if loaded else (), require=modality)
    assert found["sample_id"] == expected and len(expected) < 5 * T


def test_visible_only(tmp_path):
    points = np.ones((4, 2, 21), bool)
    points[2, 1, :5] = points[3, 1] = False
    with ReleaseWriter(tmp_path, "Set") as release, release.view("a", "b", image_size=(W, H)) as view:
        view.write("mano", np.full((4, 2, 61), 0.1))
        view.write("keypoints_uv", np.ones((4, 2, 21, 2)))
        view.write("hand_visibility", [[0, 0], [np.nan, 1e-6], [0, 1], [0, 1]])
        view.write("keypoints_visibility", points, np.ones_like(points))
        cup = view.add_object("cup")
        cup.write("pose", [np.eye(4)] * 4)
        cup.write("visibility", [0, np.nan, 0.01, 0])
    options = {"modalities": ("mano", "keypoints", "objects")}
    plain = whole(tmp_path, **options)
    assert all(plain[f"{key}_valid"].all() for key in ("mano", "keypoints_uv", "object_pose"))
    options["visible_only"] = True
    batch, hands = whole(tmp_path, **options), np.array([[0, 0], [1, 1], [0, 1], [0, 1]], bool)
    assert_masked(batch, "mano", (plain["mano"], hands))
    assert_masked(batch, "keypoints_uv", (plain["keypoints_uv"], hands[..., None] & points))
    assert_masked(batch, "object_pose", (plain["object_pose"], np.array([[0], [1], [1], [0]], bool)))
    assert same_bits(batch["hand_visibility_valid"], plain["hand_visibility_valid"])
    for modality, frames in {"mano": [1, 2, 3], "keypoints": [1, 2], "objects": [1, 2]}.items():
        assert whole(tmp_path, require=modality, **options)["frame_index"].tolist() == frames


def test_invalid_depth_is_filled_or_keeps_its_payload(tmp_path):
    depth = np.full((2, 8, 37), 1.2345678, np.float32)
    depth.view(np.uint32)[:, 0, :3] = 0x7FC00001, 0xFFC12345, 0x7F800001
    depth[1, 1, :3] = np.inf, -1, 0  # Against the contract, but another writer's mistake must not reach a loss.
    video = encode(tmp_path / "depth.mkv", split_bits(depth), "ffv1", "gray16le")
    view = foreign_view(tmp_path / "view", 2, (37, 8), depth=(video, DEPTH))
    valid = depth.view(np.uint32) == np.float32(1.2345678).view(np.uint32)
    for fill in (0.0, -1.5, math.nan):
        assert_masked(whole(view, modalities="depth", fill=fill), "depth", (depth, valid), fill)
    assert same_bits(whole(view, modalities="depth", fill=math.nan)["depth"][0], depth[0])


def test_size_fits_frames_into_the_middle(full):
    batch, source = whole(full.view(), modalities=("rgb", "keypoints", "camera"), size=(24, 24)), full.sources[FULL]
    halved = resize(torch.from_numpy(source["rgb"][0][0]).permute(2, 0, 1), [16, 24]).permute(1, 2, 0).numpy()
    assert same_bits(batch["rgb"][0], np.pad(halved, ((4, 4), (0, 0), (0, 0))).transpose(2, 0, 1))
    np.testing.assert_allclose(batch["keypoints_uv"][0], (source["keypoints_uv"][0][0] - 0.5) / 2 + [0, 4], atol=1e-4)
    np.testing.assert_allclose(batch["intrinsic"][0, :2, 2], (K[:2, 2] - 0.5) / 2 + [0, 4])


def test_a_later_version_fails_only_for_what_is_unknown(full, tmp_path):
    view = full.copy(tmp_path).view()

    def upgrade(meta):
        meta["schema_version"] = "hand-warehouse/1.7"
        meta["components"]["touch"] = {"available": True, "schema_id": "tactile/grid/v1", "data_ref": ["a", "b"]}
        meta["components"]["mano"]["schema_id"] = "mano/axis_angle61/v2"

    edit_meta(view, upgrade)
    batch = whole(view, modalities=set(EVERYTHING) - {"mano"})
    assert_masked(batch, "keypoints_uv", full.sources[FULL]["keypoints_uv"])
    with pytest.raises(UnsupportedError, match=r"desk/full, component mano.*axis_angle61/v2' is unsupported"):
        HandWarehouseDataset(view)
    edit_meta(view, lambda meta: meta.update(schema_version="hand-warehouse/2.0"))
    with pytest.raises(UnsupportedError, match=r"desk/full.*hand-warehouse/2\.0"):
        HandWarehouseDataset(view, modalities=())


@pytest.mark.parametrize(
    ("ref", "needed_by"),
    [
        ("observation/rgb.mkv", ["rgb"]),
        ("observation/depth.mkv", ["depth"]),
        ("observation", ["rgb", "depth"]),
        ("camera/extrinsic_valid.pt", ["camera"]),
        ("annotation/mano/motion.pt", ["mano"]),
        ("annotation/keypoints", ["keypoints"]),
        ("annotation/segment/mask.mkv", ["masks"]),
        ("annotation/segment", ["masks"]),
        ("annotation/contact", ["contact"]),
        ("annotation/object/box/pose.pt", ["objects"]),
        ("annotation/object/box/assets", []),
        ("annotation/object", ["masks", "objects", "contact"]),
    ],
)
@pytest.mark.parametrize("pointers", [False, True])
def test_a_partial_download_loads_what_is_there(full, tmp_path, ref, needed_by, pointers):
    view = shutil.copytree(full.view(), tmp_path / "desk/full")
    for path in [path for path in [view / ref, *(view / ref).rglob("*")] if path.is_file()]:
        path.write_text(LFS_POINTER) if pointers else path.unlink()
    if not pointers:
        shutil.rmtree(view / ref, ignore_errors=True)
    for modality in needed_by:
        with pytest.raises(NotDownloadedError, match=f"desk/full.*{ref}.*not downloaded{'.*LFS' * pointers}"):
            HandWarehouseDataset(view, modalities=modality)
    assert len(whole(view, modalities=set(EVERYTHING) - set(needed_by))["sample_id"]) == T


def test_keypoints_load_without_the_mano_folder(full, tmp_path):
    view = full.copy(tmp_path).view()
    shutil.rmtree(view / "annotation/mano")
    with pytest.warns(UserWarning, match="hand_visibility is invalid throughout.*not downloaded"):
        assert_masked(whole(view, modalities="keypoints"), "keypoints_xyz", full.sources[FULL]["keypoints_xyz"])
    with pytest.raises(NotDownloadedError, match="visibility"):
        HandWarehouseDataset(view, modalities="keypoints", visible_only=True)


def test_only_the_selected_views_need_to_be_downloaded(full, tmp_path):
    release = full.copy(tmp_path)
    for name in (POLYGON, IMAGES):
        shutil.rmtree(release.view(name) / "observation")
    options = {"split": "train", "modalities": EVERYTHING}
    assert_same(whole(release.path, **options), whole(full.path, **options))
    with pytest.raises(NotDownloadedError, match=r"desk/side, component rgb.*1 more views fail too.*stills/any"):
        HandWarehouseDataset(release.path, split="all")
    (release.view(VIDEO) / "metainfo.json").unlink()
    with pytest.raises(NotDownloadedError, match=r"clip/head.*metainfo\.json"):
        HandWarehouseDataset(release.path, **options)


WITHOUT_CODECS = """
import sys, hwdata
opened = []
sys.addaudithook(lambda event, arguments: opened.append(str(arguments[0])) if event == "open" else None)
dataset = hwdata.HandWarehouseDataset(sys.argv[1], modalities=("camera", "mano", "keypoints", "objects", "contact"))
print(dataset[0]["mano"].shape, [path for path in opened if path.endswith(".mkv")])
for options in ({"modalities": "rgb"}, {"require": "depth"}):
    try:
        hwdata.HandWarehouseDataset(sys.argv[1], **options)[0]
    except hwdata.WarehouseError as error:
        print(error)
"""


def test_labels_need_no_video_and_no_codec(full, tmp_path):
    for name in ("av", "simplejpeg"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libavcodec.so: cannot open')")
    view = full.copy(tmp_path).view()
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_CODECS, view], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    first, *errors = run.stdout.splitlines() or [run.stderr]
    assert first == "torch.Size([2, 61]) []" and len(errors) == 2, run.stderr
    assert all("libavcodec.so: cannot open" in error and "pip install" in error for error in errors)
    assert len(HandWarehouseDataset(view, require="depth")) == T - 1


def test_another_writers_release(samples):
    root, kitchen = samples / "foreign_release", samples / "kitchen_jpeg"
    before, view = snapshot(root), root / "Kitchen/shared-v1.0/data/seq01/kinect"
    dataset, order = HandWarehouseDataset(root, modalities=EVERYTHING), [13, 0, 11, 12, 5, 5]
    batch = next(iter(DataLoader(dataset, len(order), sampler=order)))
    for row, frame in enumerate(order):
        picture = cv2.imread(str(kitchen / f"frame-{frame:06}.color.jpg"), cv2.IMREAD_COLOR_RGB)
        millimetres = cv2.imread(str(kitchen / f"frame-{frame:06}.depth.png"), cv2.IMREAD_UNCHANGED)
        valid = (millimetres > 0) & (millimetres < 65535)
        assert same_bits(batch["rgb"][row].permute(1, 2, 0), picture) and same_bits(batch["depth_valid"][row], valid)
        np.testing.assert_allclose(batch["depth"][row], millimetres / 1000 * valid, rtol=2e-7)
    files = {
        "intrinsic": "camera/intrinsic",
        "extrinsic": "camera/extrinsic",
        "mano": "annotation/mano/motion",
        "hand_visibility": "annotation/mano/visibility",
        "keypoints_uv": "annotation/keypoints/uv",
        "keypoints_xyz": "annotation/keypoints/xyz",
    }
    for key, stem in files.items():
        source = [torch.load(view / f"{stem}{end}.pt")[order].numpy() for end in ("", "_valid")]
        assert_masked({name: batch[name].numpy() for name in (key, f"{key}_valid")}, key, source)
    rows = [json.loads(line) for line in (view / "camera/frames.jsonl").read_text().splitlines()]
    assert batch["timestamp_ns"].tolist() == [rows[frame]["timestamp_ns"] or 0 for frame in order]
    assert batch["mano_left_fixed"].all() and snapshot(root) == before
