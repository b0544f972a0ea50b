"""Grasp_both: a head camera, and a wrist camera on each of two hand-held grippers."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import (
    SIDES,
    Converter,
    Failure,
    Nearest,
    Option,
    Unit,
    UsageError,
    check_residual,
    invert,
    nan_where,
    provenance,
    quaternion_matrix,
    reading,
    repeat,
    rigid,
    say,
    valid_policy,
)

_INTRINSIC, _POSES = "calibration/rgb_intrinsic.json", "slam_poses.txt"
_TOLERANCE_NS = 4_000_000  # Two samples of the 500 Hz track.
_WRIST_STAMPS = ("header_stamp", "timestamp")
_NO_WRIST_CALIBRATION = {
    "intrinsic": "the source has only a sample unit's values, not this camera's",
    "extrinsic": "the source tracks the gripper's tip, and does not say where the camera sits on it",
}


def _nanoseconds(seconds: str) -> int:
    return int(Decimal(seconds) * 10**9)


def _leaves(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        yield from _leaves(value) if isinstance(value, dict) else [(key.lower(), value)]


class GraspBoth(Converter):
    """Grasp_both: the episode_NN folders, with or without the gripper recordings that their `umi` links lead to."""

    dataset_id = "Grasp_both"
    camera_pose = Option(
        "A text file with the head camera's 4x4 pose in the frame that slam_poses.txt tracks. It adds `extrinsic`.",
        Path,
        metavar="FILE",
    )

    notes = """
An episode is a sequence, with the views `ego`, `wrist_left` and `wrist_right`. The wrist views have the `view_type`
`unknown`. Head and grippers were recorded on two computers whose clocks agree to about a second, so there is no
`sync_id`.

| raw | shared |
|---|---|
| `video.mp4` | `rgb`, copied wherever that is exact |
| `timestamps.csv` | `timestamp_ns`: the head's `ros_stamp`, and each wrist's `header_stamp` |
| `rgb_intrinsic.json` | the head's `intrinsic`, `camera/eucm/v1`, centred on the optical axis |
| `slam_poses.txt` | the head's `extrinsic`, only with `--camera-pose`; invalid where the track froze |

The vendor's model has a second, distortion centre. It is kept in the provenance, and the report has its distance from
the first. The form and direction of `rgb2imu_extrinsic.json`, and the axes of the tracked body, are not documented, so
that file is not used: `--camera-pose` states the transform.

Left out: the hand joints (MediaPipe's, which the contract does not register), IMU, jaw opening and gripper trajectories
(no component; a closed gripper is not a contact label), the wrists' calibration (a sample unit's), `alignment.json` and
the measurements (no component) and `quality_report/` (it bears on no converted label).
"""

    def units(self) -> Iterator[Unit | Failure]:
        self._body_from_camera = self._read_camera_pose() if self.camera_pose else None
        episodes = [folder.removesuffix("ego/") for folder in self.raw.glob("**/ego/")]
        if episodes and not self.camera_pose and "camera" not in self.without:
            say("The views get no extrinsic. For the head camera's, pass --camera-pose.")
        for episode in episodes:
            name = (self.raw.root / episode).name
            if not name.startswith("episode_"):
                continue
            yield self._unit(name, "ego", f"{episode}ego/", _INTRINSIC, _POSES)
            for side in SIDES:
                grippers = self.raw.glob(f"umi/{side}_hand*/", episode)
                if len(grippers) > 1:
                    yield Failure(name, f"it holds both {grippers[0]} and {grippers[1]}; keep one {side} gripper.")
                elif grippers:
                    yield self._unit(name, f"wrist_{side}", f"{grippers[0]}RGB_Images/")
                else:
                    say(f"{name} has no umi/{side}_hand_* folder, so it gets no wrist_{side} view.")

    @staticmethod
    def _unit(name: str, camera: str, folder: str, *files: str) -> Unit:
        return Unit(name, [camera], [folder + file for file in ("video.mp4", "timestamps.csv", *files)], folder)

    def _read_camera_pose(self) -> np.ndarray:
        pose = rigid(self.open_other(self.camera_pose).numbers(self.camera_pose.name, 16).reshape(4, 4))
        rotation = pose[:3, :3]
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-4) or np.linalg.det(rotation) < 0:
            raise UsageError(f"--camera-pose is {self.camera_pose}, whose upper left 3x3 is not a rotation")
        return pose

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        folder, (camera,) = unit.data, unit.cameras
        is_head, video, table = camera == "ego", f"{folder}video.mp4", f"{folder}timestamps.csv"
        times, clock = self._times(table, is_head), f"{unit.sequence_id}/{'ego' if is_head else 'umi'}"
        calibrated = is_head and "camera" not in self.without
        calibration = self._calibration(folder + _INTRINSIC) if calibrated else {}
        with release.view(
            unit.sequence_id,
            camera,
            view_type="ego" if is_head else "unknown",
            source_fps=60,
            camera_model="eucm" if calibrated else "unknown",
            image_size=(int(calibration["width"]), int(calibration["height"])) if calibrated else None,
            clock_domain=clock,
            source=self.raw.locator(video),
        ) as view:
            poses = None
            if calibrated:
                self._write_intrinsic(view, folder + _INTRINSIC, calibration, len(times))
                poses = self._write_extrinsic(view, folder + _POSES, times)
            elif not is_head:
                for name, reason in _NO_WRIST_CALIBRATION.items():
                    view.unavailable(name, reason)
            with self.raw.path(video) as path:
                copied, encoded_anew = view.copy_video(path)
            if len(copied.times_ns) != len(times):
                raise WarehouseError(
                    f"{video} has {len(copied.times_ns)} frames, but {table} has {len(times)} rows; restore both."
                )
            method = f"video.mp4, {'encoded losslessly' if encoded_anew else 'copied'}"
            view.declare("rgb", provenance=provenance("format_conversion", method))
            for frame, time in enumerate(times):
                matches = poses.entry("extrinsic", frame, clock) if poses else None
                view.append(timestamp_ns=time, source_frame_id=frame, annotation_matches=matches or None)

    def _times(self, table: str, is_head: bool) -> list[int]:
        if is_head:
            rows = self.raw.csv(table, {"ros_stamp_secs": int, "ros_stamp_nsecs": int})
            return [row["ros_stamp_secs"] * 10**9 + row["ros_stamp_nsecs"] for row in rows]
        rows = self.raw.csv(table, dict.fromkeys(_WRIST_STAMPS, _nanoseconds), optional=_WRIST_STAMPS)
        return [next(row[column] for column in _WRIST_STAMPS if column in row) for row in rows]

    def _calibration(self, name: str) -> dict[str, float]:
        """By the vendor's names, at whatever depth. A name that occurs twice could be either, and is refused."""
        leaves = list(_leaves(self.raw.json(name, dict)))
        keys = [key for key, _ in leaves]
        centre = ("u0", "v0") if "u0" in keys else ("cx", "cy")
        wanted = ["width", "height", "fx", "fy", *centre, "alpha", "beta", *(("eu", "ev") if "eu" in keys else ())]
        if any(keys.count(key) != 1 for key in wanted):
            raise WarehouseError(
                f"{name} needs the keys {', '.join(wanted)}, once each, and has {', '.join(keys)}. Correct a copy of "
                "it, or go on with --without camera."
            )
        with reading(name):
            return {{"u0": "cx", "v0": "cy"}.get(key, key): float(value) for key, value in leaves if key in wanted}

    def _write_intrinsic(self, view: ViewWriter, name: str, values: dict[str, float], count: int) -> None:
        view.write("intrinsic", repeat([values[key] for key in ("fx", "fy", "cx", "cy", "alpha", "beta")], count))
        origin: dict[str, Any] = provenance("format_conversion", "EUCM about the optical axis")
        if "eu" in values:
            origin["unused_distortion_centre"] = other = [values["eu"], values["ev"]]
            axis = [values["cx"], values["cy"]]
            check_residual(view, "the optical axis against the distortion centre", [axis], [other], limit=5, unit="px")
        view.declare("intrinsic", provenance=origin, source_locator=self.raw.locator(name))

    def _write_extrinsic(self, view: ViewWriter, name: str, times: list[int]) -> Nearest | None:
        if self._body_from_camera is None:
            view.unavailable("extrinsic", "the camera's pose on the tracked body is unverified; see --camera-pose")
            return None
        rows = [row[:8] for row in self.raw.table(name)]
        if {len(row) for row in rows} != {8}:
            raise WarehouseError(f"{name} needs time x y z qx qy qz qw on every line; download it again.")
        track = np.array(rows)
        poses = Nearest(times, np.round(track[:, 0] * 1e9), _TOLERANCE_NS)
        if times and not poses.found.any():
            raise WarehouseError(
                f"{name} runs from {track[0, 0]:.3f} to {track[-1, 0]:.3f} s and the frames from {times[0] / 1e9:.3f} "
                f"to {times[-1] / 1e9:.3f} s, so they are not on one clock. Leave out --camera-pose."
            )
        body = poses.take(track[:, 1:])
        repeats = (body[1:] == body[:-1]).all(1)
        frozen = np.append(repeats, False) | np.insert(repeats, 0, False)
        world_from_camera = rigid(quaternion_matrix(body[:, 3:], "xyzw"), body[:, :3]) @ self._body_from_camera
        view.write("extrinsic", nan_where(frozen, invert(world_from_camera)))
        method = "the nearest SLAM pose times --camera-pose, inverted; the world is where the head unit was started"
        rule = "a SLAM pose lies within 4 ms, and the track is not frozen"
        policy = {
            **valid_policy(rule, "the dataset card says that the track froze at times; there is no QA"),
            "local_excluded_frame_indices": np.flatnonzero(frozen).tolist(),
            "local_exclusion_reason": "the pose is exactly a neighbouring frame's, which a worn camera's never is",
        }
        view.declare(
            "extrinsic",
            provenance=provenance("derived", method) | {"T_body_from_camera": self._body_from_camera.tolist()},
            source_locator=self.raw.locator(name),
            valid_policy=policy,
        )
        view.report["extrinsic"] = {"frozen_frames": int(frozen.sum()), "frames_without_pose": int(sum(~poses.found))}
        return poses
