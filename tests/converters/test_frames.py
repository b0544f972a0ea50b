import cv2
import numpy as np
import pytest

import hwdata
from hwdata.converters import ConversionError, convert
from tests.converters import scene as s

CAMERA = s.Scene().camera(moving=True)
NUMBERS = (2, 9, 10)
RGBD = {"depth": "depth/*.png", "depth_scale": 1000, "poses": "pose/*.txt", "intrinsic": "K.txt", "rgb": "color/*.jpg"}


def recording(folder=""):
    files = {f"{folder}K.txt": s.saved(np.savetxt, CAMERA.K)}
    for t, number in enumerate(NUMBERS):
        files[f"{folder}color/cam1_{number}.JPG"] = CAMERA.jpeg(t)
        files[f"{folder}depth/depth16-{number:04d}.png"] = s.encode(CAMERA.depth_mm(t))
        files[f"{folder}pose/{number}.txt"] = s.saved(np.savetxt, np.linalg.inv(CAMERA.extrinsic[t]))
    return files


def views(warehouse):
    return {path.parent.name: hwdata.open_view(path) for path in warehouse.glob("*/*/data/*/*")}


def test_folders_become_sequences(tmp_path):
    files = recording("day 1/a/") | recording("b/") | {"backup.zip": b"ignored"}
    files |= {name: s.resaved(data) for name, data in files.items() if name.startswith("b/") and name.endswith(".txt")}
    release = convert(
        "frames", s.write_tree(tmp_path / "lab", files), tmp_path / "out", fps=30, split="val", **RGBD
    ).path
    assert (release.parent.name, sorted(views(tmp_path / "out"))) == ("lab", ["b", "day 1_a"])
    for view in views(tmp_path / "out").values():
        s.assert_images(view, map(CAMERA.jpeg, range(3)))
        s.assert_camera(view, CAMERA)
        s.assert_component(view, "depth", [CAMERA.depth(t) for t in range(3)], atol=0)
        assert (view.meta["split"], view.meta["sampling"]["source_fps"]) == ("val", 30)
    s.assert_valid(release)


def test_lost_poses_and_missing_depth_are_invalid(tmp_path):
    depth = np.full(CAMERA.size[::-1], 65535, np.uint16)
    files = recording() | {"pose/9.txt": "-inf " * 16, "depth/depth16-0009.png": s.encode(depth)}
    outside = s.write_tree(tmp_path, {"calibration.txt": files.pop("K.txt")}) / "calibration.txt"
    convert(
        "frames", s.pack(tmp_path / "take.zip", files), tmp_path, **RGBD | {"intrinsic": outside, "depth_scale": 0.001}
    )
    view = views(tmp_path)["take"]
    assert view.read("extrinsic")[1].tolist() == [True, False, True]
    s.assert_component(view, "depth", [CAMERA.depth(0), depth * np.nan, CAMERA.depth(2)], atol=0)
    s.assert_camera(view, CAMERA, extrinsic=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pose/9.txt": None}, "cam1_9.JPG has no partner .3 images, 2 --poses"),
        ({"pose/9.txt": None, "pose/11.txt": "0"}, "cam1_9.JPG has no partner"),
        ({"pose/09.txt": "0"}, "carry the same number"),
        ({"pose/9.txt": s.saved(np.savetxt, CAMERA.extrinsic[0].T)}, "9.txt ends in .* not 0 0 0 1"),
        ({"K.txt": s.saved(np.savetxt, CAMERA.K.T)}, "K.txt is not a pinhole K"),
        ({"K.txt": None}, "--intrinsic K.txt is neither"),
        ({"color/cam1_9.JPG": CAMERA.jpeg(0)[:900]}, "cam1_9.JPG.*cut short"),
        ({"color/cam1_9.JPG": s.encode(CAMERA.rgb(0)[:8], ".jpg")}, "several sizes"),
        ({"color/cam1_9.JPG": s.encode(CAMERA.rgb(0).astype(np.uint16))}, "16 bits"),
        ({"depth/depth16-0009.png": s.encode(CAMERA.depth_mm(0)[:8])}, "depth16-0009.png.*64x8"),
    ],
)
def test_what_cannot_be_paired_or_kept_is_refused(tmp_path, changes, message):
    raw = s.write_tree(tmp_path / "take", {name: data for name, data in (recording() | changes).items() if data})
    with pytest.raises(ConversionError, match=message):
        convert("frames", raw, tmp_path / "out", **RGBD)
    assert not (tmp_path / "out").exists()


def test_without_rgb_the_images_must_be_of_one_kind(cli, tmp_path):
    files = {f"{t}.{kind}.png": CAMERA.png(t) for t in range(2) for kind in ("left", "right")}
    status, text = cli("convert", "frames", s.write_tree(tmp_path / "take", files), tmp_path / "out")
    assert (status, "*.left.png, *.right.png" in text) == (2, True)
    for camera in ("left", "right"):
        arguments = "--rgb", f"*.{camera}.png", "--camera", camera, "--release", camera
        assert cli("convert", "frames", tmp_path / "take", tmp_path / "out", *arguments)[0] == 0


def test_splits_share_a_release_but_a_view_keeps_its_own(cli, tmp_path):
    def run(folder, split):
        raw = s.write_tree(tmp_path / folder, {"a.png": CAMERA.png(0), "b.png": CAMERA.png(1)})
        return cli("convert", "frames", raw, raw / "../out", "--dataset", "mine", "--independent", "--split", split)

    assert (run("one", "train")[0], run("two", "test")[0]) == (0, 0)
    assert views(tmp_path / "out")["two"].meta["sampling"]["type"] == "independent"
    status, text = run("two", "val")
    assert (status, "split was 'test' and is now 'val'" in text) == (1, True)


def test_a_warehouse_inside_raw_is_not_read(tmp_path):
    raw = s.write_tree(tmp_path, {"0.png": CAMERA.png(0), "out/sheet.png": CAMERA.png(1)})
    assert convert("frames", raw, raw / "out").written == 1


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_real_kitchen(samples, cli, tmp_path, kind):
    raw = samples / f"kitchen_{kind}"
    options = "--depth", "*.depth.png", "--depth-scale", 1000, "--poses", "*.pose.txt"
    status, text = cli("convert", "frames", raw, tmp_path, *options, "--intrinsic", raw / "camera-intrinsics.txt")
    assert status == 0, text
    view = views(tmp_path)[raw.name]
    s.assert_images(view, [path.read_bytes() for path in sorted(raw.glob("*.color.*"))])
    depth = np.array([cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted(raw.glob("*.depth.png"))])
    expected = np.where((depth == 0) | (depth == 65535), np.float32("nan"), depth.astype(np.float32) / np.float32(1000))
    assert view.read("depth")[0].numpy().tobytes() == expected.tobytes()
    s.assert_component(view, "extrinsic", np.linalg.inv([np.loadtxt(path) for path in sorted(raw.glob("*.pose.txt"))]))


def test_real_photos_keep_their_stored_pixels(samples, cli, tmp_path):
    photos = sorted((samples / "photos").iterdir())
    status, text = cli("convert", "frames", samples / "photos", tmp_path / "all")
    assert (status, "EXIF orientation 3, 8 is not applied" in text) == (0, True), text
    for photo, name in zip(photos, ("photos_1707x1280", "photos_1280x1707"), strict=True):
        assert cli("convert", "frames", photo, tmp_path / "alone")[0] == 0
        for view in (views(tmp_path / "all")[name], views(tmp_path / "alone")[photo.stem]):
            s.assert_images(view, [photo.read_bytes()])
