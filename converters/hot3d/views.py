"""What recordings and clips have in common: one stream's labels in the world, and how they become a view."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from hwdata.contract.errors import WarehouseError
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from ..toolkit import (
    SIDES,
    SMPLX_TIPS,
    Mano,
    check_residual,
    invert,
    join_motion,
    move_points,
    nan_where,
    project,
    provenance,
    quaternion_matrix,
    rigid,
    two_slots,
    valid_policy,
    write_world_hands,
)
from .models import Models

MODEL = "fisheye624"
HAND_WIDTH = 31  # Root rotation, 15 PCA coefficients, 10 betas, translation.
SIGHT_WIDTH = 5  # The box's left, top, right and bottom, and the visible ratio.
Locator = dict[str, Any]

_TEST_PARTICIPANTS = ("P0004", "P0005", "P0006", "P0008", "P0016", "P0020")
_SPLIT_SOURCE = {"repository": "facebookresearch/hot3d", "file": "README.md"}
_CHECKED_FRAMES = 16


def split_of(participant: str) -> str:
    return "test" if participant in _TEST_PARTICIPANTS else "train"


class Pose(Struct):
    translation_xyz: tuple[float, float, float]
    quaternion_wxyz: tuple[float, float, float, float]

    def values(self) -> tuple[float, ...]:
        return self.translation_xyz + self.quaternion_wxyz


def pose_matrices(poses: Any) -> np.ndarray:
    """`[N,4,4]` from N times x, y, z and a quaternion w, x, y, z."""
    poses = np.array(poses, np.float64).reshape(-1, 7)
    return rigid(quaternion_matrix(poses[:, 3:], "wxyz"), poses[:, :3])


def fisheye(model: str, parameters: Sequence[float]) -> list[float]:
    """The contract's 15 values. A Quest stores its focal length twice."""
    values = list(parameters)
    if len(values) == 16 and values[0] == values[1]:
        del values[0]
    if model not in ("CameraModelType.FISHEYE624", "FisheyeRadTanThinPrism") or len(values) != 15:
        raise WarehouseError(f"expected FISHEYE624 with one focal length, found {model} {values}; restore the file.")
    return values


class Track(NamedTuple):
    """Hands `[T,2,HAND_WIDTH]` or an object's `[T,4,4]` in the world, and how the stream sees them. NaN is absent."""

    poses: np.ndarray
    source: Locator
    sights: np.ndarray
    sight_source: Locator


class Thing(NamedTuple):
    """`identity` is for `add_object`."""

    track: Track
    identity: dict[str, Any]


@dataclass
class Stream:
    """`frames` are the arguments of `append`. `passed` `[T]` is the official QA, which `qa` describes."""

    source: Locator
    clock: str
    split: str
    size: tuple[int, int]
    frames: Iterable[dict[str, Any]]
    intrinsic: np.ndarray
    intrinsic_source: Locator
    world_from_camera: np.ndarray
    extrinsic_source: Locator
    passed: np.ndarray
    qa: str
    hands: Track | None = None
    things: dict[str, Thing] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)

    def policy(self, needs: str) -> dict[str, str]:
        return valid_policy(f"{needs}, and finite", self.qa, "QA holds for a whole frame of a stream")

    def described(self, source: Locator, method: str, needs: str, kind: str = "format_conversion") -> dict[str, Any]:
        return {"provenance": provenance(kind, method), "source_locator": source, "valid_policy": self.policy(needs)}

    def described_visibility(self, track: Track) -> dict[str, Any]:
        return self.described(track.sight_source, "the modelled ratio, unchanged", "the source has a ratio", "source")


def _boxes(uv: np.ndarray) -> np.ndarray:
    return np.concatenate([uv.min(-2), uv.max(-2)], -1)


def _whole_boxes(sights: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """NaN unless a box is clear of the image's edges, and its subject mostly visible."""
    inside = (sights[..., :2] > 0).all(-1) & (sights[..., 2:4] < np.subtract(size, 1)).all(-1)
    return nan_where(~(inside & (sights[..., 4] > 0.5) & (sights[..., 2] > sights[..., 0])), sights[..., :4])


@dataclass
class Viewer:
    mano: Mano | None
    models: Models
    without: Collection[str]

    def write(self, release: ReleaseWriter, sequence_id: str, camera_id: str, stream: Stream) -> None:
        with release.view(
            sequence_id,
            camera_id,
            view_type="ego",
            split=stream.split,
            split_scheme="participants",
            split_source=_SPLIT_SOURCE,
            split_reason="the clip names no participant, and lies in no train_* or test_* folder",
            source_fps=30,
            camera_model=MODEL,
            image_size=stream.size,
            clock_domain=stream.clock,
            source=stream.source,
        ) as view:
            extrinsic = self._write_camera(view, stream)
            for_labels = nan_where(~stream.passed, extrinsic)
            if stream.hands and self.mano:
                self._write_hands(view, stream, stream.hands, self.mano, for_labels)
            else:
                reason = (
                    "left out with mano, from which they are derived" if stream.hands else "the source has no hands"
                )
                for name in ("keypoints_uv", "keypoints_xyz", *(() if stream.hands else ("mano",))):
                    view.unavailable(name, reason)
            for object_id, thing in stream.things.items():
                self._write_object(view, stream, object_id, thing, for_labels)
            for frame in stream.frames:
                view.append(**frame)
            view.declare("rgb", provenance=provenance("format_conversion", "the stream's images, as they are stored"))
            method = "masks_modal, which SAM2 made; pixels that two objects claim are set to ignore"
            view.declare(
                "segment",
                **stream.described(stream.source, method, "every object in view has a modal mask"),
                coverage={"kind": "selected_entities", "entities": list(stream.things)},
                source_lossy=False,
            )
            view.report |= stream.report

    @staticmethod
    def _write_camera(view: ViewWriter, stream: Stream) -> np.ndarray:
        extrinsic = invert(stream.world_from_camera)
        view.write("intrinsic", stream.intrinsic)
        view.declare("intrinsic", provenance=provenance("source", MODEL), source_locator=stream.intrinsic_source)
        if np.isfinite(extrinsic).all((1, 2)).any():
            view.write("extrinsic", extrinsic)
            method = "the camera's pose, inverted, whatever QA says; the world is the motion capture's"
            origin = provenance("format_conversion", method)
            view.declare("extrinsic", provenance=origin, source_locator=stream.extrinsic_source)
        else:
            view.unavailable("extrinsic", "the source has no headset pose")
        return extrinsic

    @staticmethod
    def _write_hands(view: ViewWriter, stream: Stream, track: Track, mano: Mano, extrinsic: np.ndarray) -> None:
        sides = []
        for slot, side in enumerate(SIDES):
            root, pca, betas, translation = np.split(track.poses[:, slot], [3, 18, 28], -1)
            sides.append(join_motion(mano.pose(side, root, pca, pca=True, flat_hand_mean=False), betas, translation))
        uv = write_world_hands(
            view,
            mano,
            two_slots(*sides),
            extrinsic,
            (stream.intrinsic, None, MODEL),
            SMPLX_TIPS,
            "15 PCA coefficients expanded, and the mean pose added",
            source_locator=track.source,
            valid_policy=stream.policy("hand and camera have a pose"),
        )
        view.write("hand_visibility", nan_where(~stream.passed, track.sights[..., 4]))
        view.declare("hand_visibility", **stream.described_visibility(track))
        theirs = _whole_boxes(track.sights, stream.size)
        diagonal = np.linalg.norm(theirs[..., 2:] - theirs[..., :2], axis=-1, keepdims=True)
        centres = (((box[..., :2] + box[..., 2:]) / 2 / diagonal)[:, :, None] for box in (_boxes(uv), theirs))
        check_residual(view, "the keypoints' centre against the hand's box", *centres, limit=0.5, unit="diagonals")

    def _write_object(
        self, view: ViewWriter, stream: Stream, object_id: str, thing: Thing, extrinsic: np.ndarray
    ) -> None:
        track = thing.track
        writer = view.add_object(object_id, source=track.source, **thing.identity)
        if "objects" in self.without:
            return
        poses, model = extrinsic @ track.poses, self.models[object_id]
        described = stream.described(track.source, "moved to the camera's frame", "object and camera have a pose")
        writer.write("pose", poses, **described)
        writer.write("visibility", nan_where(~stream.passed, track.sights[:, 4]), **stream.described_visibility(track))
        writer.add_mesh("model", **model.arguments)
        theirs = _whole_boxes(track.sights, stream.size)
        frames = np.flatnonzero(np.isfinite(theirs).all(1) & np.isfinite(poses).all((1, 2)))
        if len(frames := frames[:: 1 + len(frames) // _CHECKED_FRAMES]):
            ours = _boxes(project(move_points(poses[frames], model.vertices), stream.intrinsic[frames], model=MODEL))
            corners, name = (ours.reshape(-1, 2), theirs[frames].reshape(-1, 2)), f"{object_id}'s mesh against its box"
            check_residual(view, name, *corners, limit=0.03 * stream.size[0], unit="px")
