"""Small releases whose pixels and labels are known exactly, for the tests of crops, clips and sampling."""

import functools
import sys

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.utils.data import default_collate

from hwdata import ReleaseWriter
from hwdata.contract.registry import FFV1_RGB
from hwdata.geometry import project, unproject
from tests.synthetic_mano import PROFILE, smplx_layer

W, H = 320, 240
EVERYTHING = ("rgb", "depth", "camera", "mano", "keypoints", "masks")
BLUE = 200  # All of a scene's blue channel. Red has a dot on the left wrist, and green one on the right.
PLANE = np.array([-0.02, 0.01, 1]) / 0.6  # The depth shows the points p of the camera's frame with PLANE . p = 1.

# K, the coefficients, and how many degrees off the axis the hands of each frame are.
LENSES = {
    "pinhole": ([[230, 4, 163.2], [0, 205, 117.6]], [], (8, 18, 24)),
    "rational8": ([[190, 3, 157.4], [0, 178, 121.3]], [-0.2, 0.05, 0.01, -0.008, 0.002, 0.03, 0.01, 0], (10, 20, 30)),
    "opencv_fisheye4": ([[72, 1.5, 160.5], [0, 67, 118.2]], [0.05, -0.01, 0.002, -0.0004], (15, 50, 72)),
    "fisheye624": (
        [[70, 0, 158.3], [0, 70, 120.9]],
        [0.04, -0.01, 0.002, 0, 0, 0, 0.006, -0.004, 0.007, -0.001, -0.005, 0.002],
        (15, 50, 72),
    ),
    "eucm": ([[60, 0, 161.1], [0, 56, 119.4]], [0.6, 1.1], (15, 60, 98)),
}
CHAIN = [0, 5, 6, 7, 9, 10, 11, 17, 18, 19, 13, 14, 15, 1, 2, 3]  # Where MANO's 16 joints are among the 21 keypoints.


def release(warehouse, dataset="Scene"):
    return ReleaseWriter(warehouse, dataset, rgb_candidates=[FFV1_RGB], command=["scenes"])


def everything(dataset):
    """All samples as one batch."""
    return default_collate(dataset.__getitems__(range(len(dataset))))


@functools.cache
def _layer(right, fixed):
    return smplx_layer("right" if right else "left", left_shapedirs_fix=fixed)


@torch.no_grad()
def posed(motion, right, fixed=True):
    """smplx's vertices and joints for one hand's 61 values."""
    orient, pose, betas, translation = torch.as_tensor(motion).float()[None].split([3, 45, 10, 3], 1)
    hand = _layer(bool(right), fixed)(global_orient=orient, hand_pose=pose, betas=betas, transl=translation)
    return hand.vertices[0].numpy(), hand.joints[0].numpy()


def dot(centre, sigma=2.5, size=(W, H)):
    x, y = np.arange(size[0]) - centre[0], np.arange(size[1])[:, None] - centre[1]
    return np.rint(200 * np.exp(-(x**2 + y**2) / (2 * sigma**2))).astype(np.uint8)


def centroid(picture):
    weights = np.asarray(picture, float)
    rows, columns = np.indices(weights.shape)
    return np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()


def _poses(rng, count):
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.random(count, rng).as_matrix(), rng.uniform(-0.5, 0.5, (count, 3))
    return poses


def _hand(rng, right, degrees, around, fixed):
    """MANO's values and 21 keypoints, with the wrist 0.7 m away in that direction."""
    motion = np.concatenate([rng.normal(0, 1, 3), rng.normal(0, 0.2, 45), rng.normal(0, 1, 10), np.zeros(3)])
    off = np.radians(degrees)
    wrist = 0.7 * np.array([np.sin(off) * np.cos(around), np.sin(off) * np.sin(around), np.cos(off)])
    motion[58:] = wrist - posed(motion, right, fixed)[1][0]
    vertices, joints = posed(motion, right, fixed)
    keypoints = np.empty((21, 3))
    keypoints[CHAIN], keypoints[4::4] = joints, vertices[[744, 320, 443, 554, 671]]
    return motion, keypoints


def write_scene(warehouse, model, *, fixed=True, wrist_is_mano_root=False):
    """One view through the lens `model`, of three frames with every modality. Gives its folder."""
    rng, (top, coefficients, angles) = np.random.default_rng(0), LENSES[model]
    matrix = np.vstack([top, [0, 0, 1]])
    camera = torch.tensor(matrix), torch.tensor([*coefficients, 0.0][:12], dtype=torch.float64), model
    pixels = np.stack(np.meshgrid(np.arange(W), np.arange(H)), -1).astype(float)
    rays = unproject(torch.from_numpy(pixels.reshape(-1, 2)), *camera)[0].numpy().reshape(H, W, 3)
    plane = rays[..., 2] / np.where(rays[..., 2] > 0.3, rays @ PLANE, np.nan)
    (fx, _, cx), (_, fy, cy) = top
    stored = {
        "pinhole": {"intrinsic": matrix},
        "fisheye624": {"intrinsic": [fx, cx, cy, *coefficients]},
        "eucm": {"intrinsic": [fx, fy, cx, cy, *coefficients]},
    }.get(model, {"intrinsic": matrix, "distortion": coefficients})
    owners = {1: ("hand", "hand_left"), 2: ("hand", "hand_right"), 254: ("background", None)}
    labels = [{"mask_value": code, "category_id": kind, "entity_id": name} for code, (kind, name) in owners.items()]
    with release(warehouse) as writer, writer.view(model, "cam", camera_model=model, split="train") as view:
        for degrees, extrinsic in zip(angles, _poses(rng, len(angles)), strict=True):
            around = rng.uniform(-0.5, 0.5)
            hands = [_hand(rng, right, degrees, around + np.pi * right, fixed) for right in (0, 1)]
            mano, xyz = map(np.stack, zip(*hands, strict=True))
            uv, seen = (part.numpy() for part in project(torch.from_numpy(xyz), *camera))
            mask = np.full((H, W), 254, np.uint16)
            for hand in (0, 1):
                mask[np.linalg.norm(pixels - uv[hand, 0], axis=-1) < 5] = hand + 1
            view.append(
                rgb=np.dstack(
                    [*(dot(wrist, 2.5 if fx > 100 else 1) for wrist in uv[:, 0]), np.full((H, W), BLUE, np.uint8)]
                ),
                depth=np.where(mask == 254, plane, np.nan),
                extrinsic=extrinsic,
                mano=mano,
                keypoints_xyz=xyz,
                keypoints_uv=uv,
                keypoints_uv_valid=seen,
                mask=mask,
                labels=labels,
                **stored,
            )
        view.declare("mano", model_profile=PROFILE | {"left_shapedirs_fix": fixed})
        view.declare("keypoints_xyz", wrist_is_mano_root=wrist_is_mano_root)
        view.add_object("cup").write("pose", _poses(rng, len(angles)))
    return writer.path / "data" / model / "cam"


def spanning(left=None, right=None):
    """Keypoints `[2,21,2]` that span each hand's box `(x0, y0, x1, y1)`; NaN for a hand without one."""
    boxes = [np.full(4, np.nan) if box is None else np.array(box, float) for box in (left, right)]
    return np.stack([np.linspace(box[:2], box[2:], 21) for box in boxes])


def write_frames(warehouse, *frames, dataset="Scene", sequence="s", camera="c", **options):
    """One view of frames, each given as the arguments of `append`. Gives its folder."""
    with release(warehouse, dataset) as writer, writer.view(sequence, camera, **options) as view:
        for frame in frames:
            view.append(**frame)
    return writer.path / "data" / sequence / camera


def numbered(number, size=(32, 24), **more):
    """A frame whose red is `number`, with a right hand whose box moves with it and a ramp for draws to show on."""
    rgb = np.full((*size[::-1], 3), number % 256, np.uint8)
    rgb[..., 1] = np.arange(size[0]) * 5
    left = 4 + number % 10
    return {"rgb": rgb, "keypoints_uv": spanning(right=(left, 8, left + 8, 16)), **more}


def write_numbered(warehouse, count, **options):
    return write_frames(warehouse, *map(numbered, range(count)), **options)


def keep_to_loopback(monkeypatch):
    """Make ranks meet on this machine alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
