"""Finding HOT3D's sequences, clips and models in RAW."""

import re
from collections import defaultdict
from collections.abc import Iterator

from hwdata.contract.errors import WarehouseError
from hwdata.writing.release import ReleaseWriter

from ..toolkit import SIDES, Converter, Failure, Option, Unit, archive_stem, require, split_name
from . import clips, sequences
from .models import Models
from .views import Viewer
from .vrs import Recording

_SEQUENCE = re.compile(r".*(P\d{4}_[0-9a-f]{8})", re.DOTALL)
_CLIP = re.compile(r"(?:.*/)?(clip-\d+)(?:\.tar|/)")
_OWN_ZIP = re.compile(r".*(P\d{4}_[0-9a-f]{8})_(ground_truth|hand_data|mps_slam_calibration)\.zip")
_UNUSED = re.compile(
    r"(^|/)(object_ref_|vis_mano|vis_umetrack|umetrack_)|\.hand_crops\.json$|_mps_(?!slam_calibration)\w+\.zip$"
)


class HOT3D(Converter):
    """HOT3D: full sequences (VRS files, their zips and the assets), or HOT3D-Clips (tars and object_models)."""

    dataset_id = "HOT3D"
    mano_sides = SIDES
    left_shapedirs_fix = True
    allow_missing_qa = Option(
        "Keep the labels of a sequence that has no mask_qa_pass.csv, and record their QA as unknown.",
        bool,
        per_view=True,
    )

    notes = """
A recording or a clip is a sequence, and each image stream an `ego` view: `214-1` is Aria's colour camera, and `1201-1`
and `1201-2` are grey. The images stay sideways, as they are stored and calibrated. Times are the source's timecode.
The split is the official one, by participant; test data has no hand or object labels.

| raw | shared |
|---|---|
| image records, `*.image_*.jpg` | `rgb`, copied |
| `online_calibration.jsonl`, else `camera_models.json`; `*.cameras.json` | `intrinsic`, `camera/fisheye624/v1` |
| `headset_trajectory.csv`; `*.cameras.json` | `extrinsic`, also where QA fails. The world is the motion capture's |
| MANO poses | `mano`: PCA expanded, the mean pose added, in the camera's frame, with the left shapedirs fix |
| | keypoints, `mano21/v1`, derived from `mano`: the source has none |
| object poses, `*.glb` | each object's pose, and its mesh in metres with its colour texture |
| `visibility_ratio[%]`; `visibilities_modeled` | the hands' and objects' visibility, unchanged: it is 0 to 1 already |
| `mask_qa_pass.csv` | part of the validity of hands, objects and visibility. A frame without a row is invalid |
| `masks_modal` (clips) | `segment`, made by SAM2. Pixels that two objects claim are ignored and counted |

A recording's labels are joined to its frames by the nearest timecode within 1 ms. The source's 2D boxes only serve to
check the projected hands and meshes; the report has the distances.

Left out: UmeTrack hands, 2D boxes, crop cameras, gaze, IMU, point clouds and the meshes' other material maps (no
component), amodal masks (they overlap), `visibilities_predicted` (a component has one visibility), the other
`mask_*.csv` (they are not QA of the poses), the MPS trajectories (another world frame), previews and onboarding clips.
"""

    def skips(self, name: str) -> bool:
        return bool(_UNUSED.search(name))

    def belongs_to(self, name: str) -> str | None:
        match = _OWN_ZIP.fullmatch(name) or _CLIP.fullmatch(name)
        return match[1] if match else None

    def mount(self, archive: str) -> str:
        """Where the official downloader unpacks a sequence's zips."""
        folder = split_name(archive)[0]
        if match := _OWN_ZIP.fullmatch(archive):
            folder += "" if self._sequence_of(folder) == match[1] else f"{match[1]}/"
            return folder + ("mps/slam" if match[2].startswith("mps") else "")
        return archive_stem(archive) if _CLIP.fullmatch(archive) else folder

    def _sequence_of(self, name: str) -> str | None:
        match = _SEQUENCE.match(f"{self.raw.root.name}/{name}")
        return match[1] if match else None

    def units(self) -> Iterator[Unit | Failure]:
        self._viewer = Viewer(self.mano, Models(self.raw), self.without)
        recordings: dict[str, list[str]] = defaultdict(list)
        for ending in (f"*{sequences.RECORDING}", *sequences.FILES):
            for name in self.raw.glob(f"**/{ending}"):
                if sequence_id := self._sequence_of(name):
                    recordings[sequence_id].append(name)
        found = {name: match for name in self.raw.glob("**/clip-*/") if (match := _CLIP.fullmatch(name))}
        folders = {name: match[1] for name, match in found.items() if not self.skips(name)}
        if _CLIP.fullmatch(f"{self.given.name}/"):
            folders[""] = self.given.name
        if recordings:
            require("hot3d", "pyvrs")
        if "objects" not in self.without and self._viewer.models:
            require("hot3d", "trimesh", "PIL")
        for sequence_id, names in sorted(recordings.items()):
            try:
                yield sequences.unit(self.raw, sequence_id, names)
            except WarehouseError as error:
                yield Failure(sequence_id, str(error))
        for folder, clip in folders.items():
            try:
                yield clips.unit(self.raw, clip, folder)
            except WarehouseError as error:
                yield Failure(clip, str(error))

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        if isinstance(unit.data, str):
            clip = clips.Clip(self.raw, unit.sequence_id, unit.data, self.without)
            for stream in unit.cameras:
                self._viewer.write(release, unit.sequence_id, stream, clip.stream(stream))
            return
        sequence = sequences.Sequence(self.raw, unit.sequence_id, unit.data, self.without, self.allow_missing_qa)
        with self.raw.path(unit.data[sequences.RECORDING]) as path, Recording(path) as recording:
            for stream, content in sequence.streams(recording, unit.cameras):
                self._viewer.write(release, unit.sequence_id, stream, content)
