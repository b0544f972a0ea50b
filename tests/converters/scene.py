"""A known 3D scene from which tests build miniature downloads. smplx, SciPy and OpenCV compute it, not hwdata."""

import functools
import io
import json
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

import hwdata
from tests.synthetic_mano import model_arrays, smplx_layer

SIDES = ("left", "right")
MANO21 = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]
SMPLX_TIPS = {side: [744, 320, 443, 554, 671] for side in SIDES}
MANOPTH_TIPS = {"left": [745, 317, 445, 556, 673], "right": [745, 317, 444, 556, 673]}
LEFT, RIGHT, BOX = 1, 2, 3  # In `Camera.regions`; 0 is the background.

_DISTORTION = {
    "pinhole": [],
    "rational8": [0.1, -0.05, 0.002, -0.001, 0.01, 0.02, -0.01, 0.005],
    "opencv_fisheye4": [0.1, -0.02, 0.004, -0.001],
    "fisheye624": [0.1, -0.02, 0.004, -0.001, 2e-4, -1e-5, 0.002, -0.001, 0.003, -4e-4, -0.002, 3e-4],
    "eucm": [0.68, 0.75],
}


def transform(rotation_vector, translation):
    rotation = Rotation.from_rotvec(rotation_vector).as_matrix()
    matrix = np.zeros((*rotation.shape[:-2], 4, 4))
    matrix[..., :3, :3], matrix[..., :3, 3], matrix[..., 3, 3] = rotation, translation, 1
    return matrix


def apply(transforms, points):
    """`[T,4,4]` on `[T,...,3]`."""
    return np.stack([p @ matrix[:3, :3].T + matrix[:3, 3] for matrix, p in zip(transforms, points, strict=True)])


@dataclass
class Hand:
    """In the world. `fingers` counts from the flat hand, `offsets` from the mean pose; `pca` gives `offsets`."""

    root: np.ndarray  # [T,3]
    pca: np.ndarray  # [T,n]
    offsets: np.ndarray  # [T,45]
    fingers: np.ndarray  # [T,45]
    betas: np.ndarray  # [10]
    translation: np.ndarray  # [T,3], smplx's `transl`
    joints: np.ndarray  # [T,16,3], in MANO's order
    vertices: np.ndarray  # [T,778,3]


@functools.cache
def _layer(side, fix):
    return smplx_layer(side, left_shapedirs_fix=fix)


class Scene:
    """Two hands and a box near the world's origin, in metres. `box_pose` `[T,4,4]` is `T_world_from_object`."""

    box_size = np.array([0.06, 0.1, 0.04])
    box_vertices = np.array([[x, y, z] for x in (-0.5, 0.5) for y in (-0.5, 0.5) for z in (-0.5, 0.5)]) * box_size
    box_faces = np.array(
        [
            [a, b, c]
            for w, x, y, z in [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
            for a, b, c in [(w, x, y), (w, y, z)]
        ]
    )

    def __init__(self, frames=3, *, left_shapedirs_fix=False, pca_components=45, seed=0):
        self.frames, self.seed, rng = frames, seed, np.random.default_rng(seed)
        self.left_shapedirs_fix, self.hands = left_shapedirs_fix, {}
        for side, x in zip(SIDES, (-0.05, 0.05), strict=True):
            model = model_arrays(side)
            root, betas = rng.normal(0, 1, 3) + rng.normal(0, 0.1, (frames, 3)), rng.normal(0, 1, 10)
            pca, translation = rng.normal(0, 0.3, (frames, pca_components)), rng.normal([x, 0, 0], 0.01, (frames, 3))
            offsets = pca @ model["hands_components"][:pca_components]
            fingers = offsets + model["hands_mean"]
            posed = self.pose(side, np.hstack([root, fingers, np.tile(betas, (frames, 1)), translation]))
            self.hands[side] = Hand(root, pca, offsets, fingers, betas, translation, *posed)
        self.box_pose = transform(rng.normal(0, 1, (frames, 3)), rng.normal([0, 0.1, 0], 0.01, (frames, 3)))

    def pose(self, side, motion):
        """smplx's joints and vertices for the contract's `[T,61]`."""
        root, fingers, betas, translation = torch.tensor(np.asarray(motion), dtype=torch.float32).split(
            [3, 45, 10, 3], 1
        )
        layer = _layer(side, self.left_shapedirs_fix)
        output = layer(betas=betas, global_orient=root, hand_pose=fingers, transl=translation)
        return output.joints.detach().double().numpy(), output.vertices.detach().double().numpy()

    def keypoints(self, tips=SMPLX_TIPS, regress=False):
        """`[T,2,21,3]` in the world, in mano21 order."""
        slots = []
        for side, hand in self.hands.items():
            joints = model_arrays(side)["J_regressor"] @ hand.vertices if regress else hand.joints
            slots.append(np.concatenate([joints, hand.vertices[:, tips[side]]], 1)[:, MANO21])
        return np.stack(slots, 1)

    def box_obj(self, scale=1.0, material=None):
        lines = [f"mtllib {material}"] if material else []
        lines += [f"v {x} {y} {z}" for x, y, z in self.box_vertices * scale]
        return "\n".join([*lines, *(f"f {a} {b} {c}" for a, b, c in self.box_faces + 1), ""])

    def camera(self, number=0, *, model="pinhole", size=(64, 48), moving=False):
        """Each `number` is another viewpoint, about 0.7 m from the origin and looking at it."""
        rng = np.random.default_rng([self.seed, number, 1])
        (width, height), focal = size, 0.9 * max(size) + number
        ratio = 1 if model == "fisheye624" else 1.02
        K = np.array([[focal, 0, width / 2 + 0.7], [0, focal * ratio, height / 2 - 1.2], [0, 0, 1]])
        shake = moving * rng.normal(0, 0.02, (2, self.frames, 3))
        extrinsic = transform(rng.normal(0, 1, 3) + shake[0], rng.normal([0, 0, 0.7], 0.02) + shake[1])
        return Camera(self, number, model, size, K, np.array(_DISTORTION[model]), extrinsic)


@dataclass
class Camera:
    """What one camera sees. `extrinsic` `[T,4,4]` is `T_camera_from_world`; `size` is (W, H)."""

    scene: Scene
    number: int
    model: str
    size: tuple
    K: np.ndarray
    distortion: np.ndarray
    extrinsic: np.ndarray

    @property
    def intrinsic(self):
        """As a view stores it."""
        (fx, _, cx), (_, fy, cy), _ = self.K
        head = {"fisheye624": [fx, cx, cy], "eucm": [fx, fy, cx, cy]}.get(self.model)
        return np.array([*head, *self.distortion]) if head else self.K

    def project(self, xyz):
        """Camera-frame `[...,3]` to pixels."""
        points, zero, d = np.asarray(xyz, float).reshape(-1, 1, 3), np.zeros(3), self.distortion
        X, Y, Z = points.reshape(-1, 3).T
        if self.model == "opencv_fisheye4":
            uv = cv2.fisheye.projectPoints(points, zero, zero, self.K, d)[0]
        elif self.model == "eucm":
            n = d[0] * np.sqrt(d[1] * (X**2 + Y**2) + Z**2) + (1 - d[0]) * Z
            uv = np.stack([X / n, Y / n, np.ones_like(n)], -1) @ self.K[:2].T
        elif self.model == "fisheye624":
            angle = np.arctan2(np.hypot(X, Y), Z)
            x, y = np.stack([X, Y]) / np.hypot(X, Y) * angle * np.polyval([*d[5::-1], 1], angle**2)
            q, (p0, p1, s0, s1, s2, s3) = x**2 + y**2, d[6:]
            u = x + p0 * (2 * x**2 + q) + 2 * p1 * x * y + s0 * q + s1 * q**2
            v = y + p1 * (2 * y**2 + q) + 2 * p0 * x * y + s2 * q + s3 * q**2
            uv = np.stack([u, v, np.ones_like(u)], -1) @ self.K[:2].T
        else:
            uv = cv2.projectPoints(points, zero, zero, self.K, d if len(d) else None)[0]
        return uv.reshape(*np.shape(xyz)[:-1], 2)

    def xyz(self, tips=SMPLX_TIPS, regress=False):
        """`[T,2,21,3]` in this camera's frame."""
        return apply(self.extrinsic, self.scene.keypoints(tips, regress))

    @property
    def motion(self):
        """`[T,2,61]` in this camera's frame: the root turned, and the translation that puts the wrist in its place."""
        slots = []
        for hand in self.scene.hands.values():
            root = (Rotation.from_matrix(self.extrinsic[:, :3, :3]) * Rotation.from_rotvec(hand.root)).as_rotvec()
            translation = apply(self.extrinsic, hand.joints[:, 0]) - (hand.joints[:, 0] - hand.translation)
            slots.append(np.hstack([root, hand.fingers, np.tile(hand.betas, (len(root), 1)), translation]))
        return np.stack(slots, 1)

    @property
    def box_pose(self):
        return self.extrinsic @ self.scene.box_pose

    def _render(self, frame):
        scene, shape = self.scene, self.size[::-1]
        box = apply(scene.box_pose[frame : frame + 1], [scene.box_vertices])[0]
        regions, depth = np.zeros(shape, np.uint8), np.full(shape, 1500, np.uint16)
        things = {BOX: box, LEFT: scene.hands["left"].joints[frame], RIGHT: scene.hands["right"].joints[frame]}
        for code, points in things.items():
            xyz = apply(self.extrinsic[frame : frame + 1], [points])[0]
            cv2.fillConvexPoly(regions, cv2.convexHull(self.project(xyz).round().astype(np.int32)), code)
            depth[regions == code] = round(1000 * xyz[:, 2].mean())
        depth[0, : frame + 1] = 0
        return regions, depth

    def regions(self, frame):
        """uint8 `[H,W]` of 0, LEFT, RIGHT and BOX."""
        return self._render(frame)[0]

    def depth_mm(self, frame):
        """uint16 `[H,W]`, with a few zeros."""
        return self._render(frame)[1]

    def depth(self, frame):
        millimetres = self.depth_mm(frame)
        return np.where(millimetres > 0, millimetres / 1000, np.nan).astype(np.float32)

    def rgb(self, frame):
        """uint8 `[H,W,3]`, different for every camera and frame."""
        noise = np.random.default_rng([self.scene.seed, self.number, frame]).integers(0, 50, (*self.size[::-1], 3))
        return (
            np.array([[20, 60, 100], [200, 140, 100], [180, 100, 60], [40, 200, 40]])[self.regions(frame)] + noise
        ).astype(np.uint8)

    def jpeg(self, frame):
        return encode(self.rgb(frame), ".jpg")

    def png(self, frame):
        return encode(self.rgb(frame))


# Files


def encode(pixels, suffix=".png"):
    """RGB or one channel, as an image file."""
    return cv2.imencode(suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def decode(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def video(*streams, container="mp4", codec="libx264", pixel_format="yuv420p", fps=30):
    """A video file with one stream for each list of RGB frames, or of uint16 ones for `gray16le`."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        sizes = [dict(zip(("height", "width"), frames[0].shape, strict=False)) for frames in streams]
        encoders = [output.add_stream(codec, fps, pix_fmt=pixel_format, **size) for size in sizes]
        for encoder, frames in zip(encoders, streams, strict=True):
            for pixels in frames:
                output.mux(
                    encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray16le"))
                )
            output.mux(encoder.encode(None))
    return file.getvalue()


def saved(save, *values, **named):
    """The bytes that `np.save`, `np.savez`, `np.savetxt` and their like write."""
    save(file := io.BytesIO(), *values, **named)
    return file.getvalue()


def as_bytes(content):
    """Bytes, text, or else JSON in which arrays are lists."""
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content, default=lambda array: array.tolist())).encode()


def write_tree(root, files):
    """Write `{name: content}` under `root`, and return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(as_bytes(content))
    return root


def pack(path, files, parts=()):
    """Write `{name: content}` as the zip or tar that `path` names, cut into one file for each suffix in `parts`."""
    buffer = io.BytesIO()
    if path.suffix == ".zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), as_bytes(content), zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{path.suffix[1:]}".removesuffix("tar")) as archive:
            for name, content in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(as_bytes(content))
                archive.addfile(info, io.BytesIO(as_bytes(content)))
    data, suffixes = buffer.getvalue(), parts or [""]
    step = -(-len(data) // len(suffixes))
    write_tree(path.parent, {path.name + suffix: data[i * step : (i + 1) * step] for i, suffix in enumerate(suffixes)})
    return path


def resaved(text):
    """The same text with a BOM, CRLF, blank rows and stray spaces."""
    return "\ufeff" + "".join(f"{line} \r\n\r\n" for line in as_bytes(text).decode().splitlines())


def contents(folder):
    """Every file's bytes, by relative name."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Comparing


def report_of(view):
    path = Path(view.path)
    return json.loads((path.parents[2] / "doc/verification" / path.parent.name / f"{path.name}.json").read_text())


def only(values, *, sides=SIDES, missing=()):
    """Two-slot `values` with NaN for the other hand, and on the frames `missing`."""
    values = np.array(values, float)
    values[:, [side not in sides for side in SIDES]] = values[list(missing)] = np.nan
    return values


def assert_component(view, name, expected, atol=1e-5):
    """The values are `expected`, and are valid exactly where it is not NaN. Integers must be equal."""
    values, valid = (tensor.numpy() for tensor in view.read(name))
    expected = np.asarray(expected, float)
    known = np.isfinite(expected).all(tuple(range(valid.ndim, expected.ndim)))
    np.testing.assert_array_equal(valid, known, err_msg=f"validity of {name}")
    np.testing.assert_allclose(values[known], expected[known], atol=atol, rtol=1e-6, err_msg=name)


def assert_camera(view, camera, frames=slice(None), extrinsic=True):
    """The view's calibration is the camera's, on the scene's `frames`."""
    assert (view.meta["camera"]["model"], view.meta["camera"]["image_size"]) == (camera.model, list(camera.size))
    assert_component(view, "intrinsic", [camera.intrinsic] * len(view))
    if camera.model in ("rational8", "opencv_fisheye4"):
        assert_component(view, "intrinsic.distortion", [camera.distortion] * len(view))
    if extrinsic:
        assert_component(view, "extrinsic", camera.extrinsic[frames])


def assert_images(view, files):
    """The view's RGB is exactly what OpenCV gives for these JPEG or PNG files."""
    values, valid = view.read("rgb")
    assert valid.all() and np.array_equal(values.numpy(), [decode(data) for data in files])


def assert_mano(view, camera, frames=slice(None), *, sides=SIDES, missing=()):
    """The view's MANO, posed by smplx, gives the scene's meshes. `missing` are the view's frames without hands."""
    scene = camera.scene
    motion, valid = (tensor.numpy() for tensor in view.read("mano"))
    assert view.meta["components"]["mano"]["model_profile"]["left_shapedirs_fix"] is scene.left_shapedirs_fix
    np.testing.assert_array_equal(valid, np.isfinite(only(np.zeros(valid.shape), sides=sides, missing=missing)))
    for slot, (side, hand) in enumerate(scene.hands.items()):
        if (known := valid[:, slot]).any():
            expected = apply(camera.extrinsic, hand.vertices)[frames]
            np.testing.assert_allclose(scene.pose(side, motion[known, slot])[1], expected[known], atol=2e-5)


def assert_valid(release):
    report = hwdata.validate(release)
    assert report.ok, report
