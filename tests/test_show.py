import shutil

import av
import cv2
import numpy as np
import pytest

import hwdata
from hwdata.preview import paint, write_preview
from hwdata.preview.layout import GAP
from tests.full_view import write_full_release
from tests.synthetic_mano import PROFILE
from tests.test_demo import small_demo

LEFT, RIGHT = paint.HAND_COLOURS
K = np.array([[300.0, 0, 159.5], [0, 300, 119.5], [0, 0, 1]])
LENS = np.array([-0.3, 0.02, 0, 0])
GRAY = np.full((240, 320, 3), 90, np.uint8)
UV = np.array(
    [[[20 + 30 * (joint % 5) + 150 * hand, 30 + 40 * (joint // 5)] for joint in range(21)] for hand in (0, 1)]
)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return small_demo(tmp_path_factory)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("full"))


@pytest.fixture
def words(monkeypatch):
    """Everything that gets written on a picture."""
    written, text = [], paint.text

    def record(image, words, *arguments, **options):
        written.append(words)
        return text(image, words, *arguments, **options)

    monkeypatch.setattr(paint, "text", record)
    return written


@pytest.fixture
def draw(tmp_path):
    """The sheet, from the corner of its first picture on."""

    def run(root, **options):
        write_preview(root, tmp_path / "sheet.png", **options)
        return cv2.imread(tmp_path / "sheet.png", cv2.IMREAD_COLOR_RGB)[GAP + paint.LINE :, GAP:]

    return run


def one_frame(folder, fill=lambda view: None, camera_model="pinhole", **values):
    with (
        hwdata.ReleaseWriter(folder, "One") as release,
        release.view("s", "c", camera_model=camera_model, image_size=(320, 240)) as view,
    ):
        view.append(**{"rgb": GRAY} | values)
        fill(view)
    return release.path


def where(picture, colour):
    return (picture[:240, :320] == colour).all(-1)


def test_keypoints_are_where_they_belong_and_states_differ(tmp_path, draw):
    valid, visible = np.ones((2, 2, 21), bool)
    valid[0, 20], visible[1, 20] = False, False
    picture = draw(one_frame(tmp_path, keypoints_uv=UV * 1.0, keypoints_uv_valid=valid, keypoints_visibility=visible))
    centres = picture[UV[..., 1], UV[..., 0]]
    assert (centres[:, :20] == paint.INK).all()
    assert (centres[0, 20] == 90).all() and (centres[1, 20] == paint.PAPER).all()
    assert where(picture, LEFT)[:, :160].any() and not where(picture, LEFT)[:, 160:].any()
    red = picture[242 : 242 + 2 * paint.LINE].astype(int) @ [1, -2, 0] > 60
    assert red[: paint.LINE].any() and not red[paint.LINE :].any()


def test_xyz_and_outlines_go_through_the_lens(tmp_path, draw):
    corners = np.array([[-0.4, -0.3, 0], [0.4, -0.3, 0], [0.4, -0.2, 0], [-0.4, -0.2, 0]])
    pose = np.eye(4)
    pose[2, 3] = 1

    def fill(view):
        board = view.add_object("board")
        board.add_mesh("board", vertices=corners, faces=[[0, 1, 2], [0, 2, 3]])
        board.write("pose", [pose])

    def project(points):
        return cv2.fisheye.projectPoints(points.reshape(1, -1, 3), np.zeros(3), np.zeros(3), K, LENS)[0][0]

    xyz = np.dstack([(UV - [160, 40]) / 400, np.ones((2, 21))])
    picture = draw(one_frame(tmp_path, fill, "opencv_fisheye4", intrinsic=K, distortion=LENS, keypoints_xyz=xyz))
    x, y = np.rint(project(xyz)).astype(int).T
    assert (picture[y, x] > 180).all()
    edges = project(np.linspace(corners, np.roll(corners, 1, 0), 300) + pose[:3, 3])
    distances = np.linalg.norm(np.argwhere(where(picture, paint.object_colour(0)))[:, None, ::-1] - edges, axis=-1)
    assert distances.min(1).max() < 3 and distances.min(0).max() < 2


def test_mano_vertices_are_smplx_s(tmp_path, draw, mano_dir):
    import torch

    from tests.synthetic_mano import smplx_layer

    motion = np.random.default_rng(0).normal(0, 0.3, (2, 61)).astype(np.float32)
    motion[0, 58:], motion[1] = (0.1, 0, 0.6), np.nan
    root = one_frame(tmp_path, lambda view: view.declare("mano", model_profile=PROFILE), intrinsic=K, mano=motion)
    assert (draw(root)[:240, :320] == 90).all()
    orient, pose, betas, shift = torch.from_numpy(motion[:1]).split([3, 45, 10, 3], 1)
    posed = smplx_layer("left", left_shapedirs_fix=True)(betas, orient, pose, shift).vertices[0].detach().numpy()
    uv = (posed / posed[:, 2:] @ K.T)[:, :2]
    drawn = np.argwhere((draw(root, mano_dir=mano_dir)[:240, :320] != 90).any(-1))[:, ::-1]
    distances = np.linalg.norm(drawn[:, None] - uv, axis=-1)
    assert distances.min(1).max() < 3 and distances.min(0).max() < 1


def test_side_panels_hatch_what_is_invalid(tmp_path, draw, words):
    depth, mask = np.full((240, 320), 0.5), np.full((240, 320), 2)
    depth[:, :100], mask[:, :100], mask[:, 200:] = np.nan, 0, 1
    labels = [{"mask_value": 1, "entity_id": "hand_right"}, {"mask_value": 2, "category_id": "background"}]
    side = draw(one_frame(tmp_path, depth=depth, mask=mask, labels=labels))[:240, 320:480]
    hatched = paint.blank(120, 160)
    paint.hatch(hatched)
    for panel in (side[:120], side[120:]):
        assert ((panel == hatched).all(-1)[20:] == (np.arange(160) < 50)).all()
    assert (side[140:, 50:100] == paint.BACKGROUND).all() and (side[140:, 100:] == RIGHT).all()
    assert {"depth 0.50-0.50 m", "invalid pixels"} <= set(words)


def test_every_kind_of_view_and_status(full, draw, words):
    draw(full.path, count=40)
    assert sum(word.startswith("frame ") for word in words) == 29  # One of the 30 is a placeholder.
    assert {f"Full/{name}" for name in full.sources} <= set(words)
    contact = {"contact: box", "grasp: box", "no contact", "no contact: box", "contact unknown", "no contact record"}
    assert contact | {"contact, target unannotated", "MANO invalid", "box: pose invalid"} <= set(words)


@pytest.mark.parametrize(
    "options", [{}, {"crop": hwdata.HandCrop(mirror_left=True)}, {"augment": hwdata.Augment(flip=1)}]
)
def test_any_root_draws(full, demo, draw, mano_dir, words, options):
    draw([full.path, demo], mano_dir=mano_dir, count=8, **options)
    assert {word.split("/")[0] for word in words if "/" in word} == {"Full", "Demo"}


def test_foreign_release(samples, cli, tmp_path, words):
    assert cli("show", samples / "foreign_release", "-o", tmp_path / "a.png")[0] == 0
    assert words.count("Kitchen/seq01/kinect") == 12


def test_two_releases_and_no_rgb(tmp_path, draw, words):
    for name in ("a", "b"):
        with (
            hwdata.ReleaseWriter(tmp_path / "w", "手", name) as release,
            release.view("s" * 150, "c", image_size=(9, 900)) as view,
        ):
            view.append(keypoints_xyz=np.ones((2, 21, 3)))
    draw(tmp_path / "w")
    assert words.count("no RGB") == words.count("no valid camera, so 3D labels are not drawn") == 2


def test_crops_are_the_dataset_s(demo, draw, words):
    view, crop = next(demo.glob("*/*/data/take-1/ego")), hwdata.HandCrop(320, mirror_left=True)
    picture = draw(view, crop=crop, layers=(), start=3, count=1)
    expected = hwdata.HandWarehouseDataset(view, crop=crop)[6]
    assert np.array_equal(picture[:320, :320], expected["rgb"].permute(1, 2, 0)) and "frame 3, left mirrored" in words


def test_command_selects_and_seeds(demo, cli, tmp_path, words):
    def sheet(seed):
        options = ["--split", "val", "--camera", "exo", "--count", 2, "--crop", "--augment", "--seed", seed]
        status, printed = cli("show", demo, "-o", tmp_path / "new/a.PNG", "--layers", "Masks, keypoints", *options)
        assert status == 0 and "Drew 2 samples" in printed
        return (tmp_path / "new/a.PNG").read_bytes()

    assert sheet(1) == sheet(1) != sheet(2)
    assert {word for word in words if "/" in word} == {"Demo/take-3/exo"}
    assert "masks" in words and not any("depth" in word or "contact" in word for word in words)


def test_movie_shows_consecutive_frames_in_the_sheet_s_colours(demo, cli, tmp_path, draw, words):
    view = next(demo.glob("*/*/data/take-1/exo"))
    assert cli("show", view, "-o", tmp_path / "a: b.mp4", "--start", 13)[0] == 0
    assert [word for word in words if word.startswith("frame")] == ["frame 13", "frame 14", "frame 15"]
    with (tmp_path / "a: b.mp4").open("rb") as file, av.open(file) as container:
        assert container.streams.video[0].average_rate == 12
        frames = [frame.to_ndarray(format="rgb24")[GAP + paint.LINE :, GAP:] for frame in container.decode()]
    assert len(frames) == 3 and np.abs(frames[1].astype(int) - draw(view, start=14, count=1)).mean() < 5


def test_partial_download_is_named_and_damage_leaves_no_file(demo, cli, tmp_path, words):
    view = shutil.copytree(next(demo.glob("*/*/data/take-1/exo")), tmp_path / "Demo/r/data/take-1/exo")
    (view / "observation/depth.mkv").unlink()
    (view / "annotation/object/box/assets/lid.obj").unlink()
    assert cli("show", view, "-o", tmp_path / "a.png", "--count", 1)[0] == 0
    assert "not downloaded: depth, mesh of lid" in words
    status, printed = cli("show", view, "-o", tmp_path / "b.png", "--layers", "depth")
    assert status == 1 and "depth.mkv" in printed
    video = view / "observation/rgb.mkv"
    video.write_bytes(video.read_bytes()[:-20_000])
    status, printed = cli("show", view, "-o", tmp_path / "b.mp4")
    assert status == 1 and "rgb" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Demo", "a.png"]


@pytest.mark.parametrize(
    ("options", "expected", "message"),
    [
        (["-o", "a.gif"], 2, ".png or .mp4"),
        (["--layers", "bones"], 2, "the choices are keypoints"),
        (["--count", 0], 2, "count is 0"),
        (["--split", "dev"], 2, "the choices are train"),
        (["--mirror-left", "--layers", "objects"], 2, "mirrored object"),
        (["--split", "test"], 1, "no frame is in the split test"),
        (["--camera", "top"], 1, "there are ego, exo"),
        (["--start", 99, "--split", "train", "--camera", "exo", "--layers", "none"], 1, "no view has anything to show"),
        (["--mano-dir", "."], 1, "MANO_LEFT"),
    ],
)
def test_command_fails(demo, cli, tmp_path, monkeypatch, options, expected, message):
    monkeypatch.chdir(tmp_path)
    status, printed = cli("show", demo, "-o", "a.png", "--count", 1, *options)
    assert (status, message in printed, list(tmp_path.iterdir())) == (expected, True, []), printed
