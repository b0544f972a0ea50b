"""HOT3D-Clips: a tar of JPEG and JSON files for every five seconds."""

import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from hwdata.contract.errors import WarehouseError
from hwdata.contract.registry import IGNORE

from ..toolkit import Raw, Unit, reading
from .models import clip_object_id
from .views import HAND_WIDTH, SIGHT_WIDTH, Pose, Stream, Thing, Track, fisheye, pose_matrices, split_of

_FRAMES = 150
_SHAPES = "__hand_shapes.json__"


class _Calibration(Struct):
    image_width: int
    image_height: int
    projection_model_type: str
    projection_params: list[float]


class _Camera(Struct):
    calibration: _Calibration
    T_world_from_camera: Pose


class _Info(Struct):
    image_timestamps_ns: dict[str, int]
    sequence_id: str | None = None
    participant_id: str | None = None


class _Seen(Struct, kw_only=True):
    boxes_amodal: dict[str, tuple[float, float, float, float] | None] = {}
    visibilities_modeled: dict[str, float | None] = {}

    def sight(self, stream: str) -> list[float | None]:
        return [*(self.boxes_amodal.get(stream) or [None] * 4), self.visibilities_modeled.get(stream)]


class _Mano(Struct):
    thetas: Annotated[list[float], Meta(min_length=15, max_length=15)]
    wrist_xform: tuple[float, float, float, float, float, float]


class _Hand(_Seen):
    mano_pose: _Mano | None = None


class _Hands(Struct):
    left: _Hand | None = None
    right: _Hand | None = None


class _Mask(Struct):
    height: int
    width: int
    rle: list[int]

    def pixels(self) -> np.ndarray:
        """The places, in the flat image, of runs that are given by their start, from 1, and their length."""
        starts, lengths = np.array(self.rle, np.int64).reshape(-1, 2).T
        if (starts < 1).any() or (lengths < 0).any() or (starts + lengths - 1 > self.height * self.width).any():
            raise WarehouseError("a mask's runs leave the image; download the clip again.")
        return np.repeat(starts - 1 - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


class _Object(_Seen):
    T_world_from_object: Pose
    object_name: str | None = None
    masks_modal: dict[str, _Mask] | None = None


def unit(raw: Raw, clip: str, folder: str) -> Unit:
    return Unit(clip, sorted(raw.json(f"{folder}000000.cameras.json", dict)), [folder], folder, _FRAMES)


class Clip:
    def __init__(self, raw: Raw, name: str, folder: str, without: Collection[str]) -> None:
        self._raw, self._name, self._folder, self._with_masks = raw, name, folder, "masks" not in without
        self._info: list[_Info] = self._read("info", _Info)
        self._cameras: list[dict[str, _Camera]] = self._read("cameras", dict[str, _Camera])
        place = re.search(r"/(train|test)_(aria|quest3)/[^/]+$", (raw.root / folder).as_posix())
        participant = self._info[0].participant_id
        self._split = split_of(participant) if participant else place[1] if place else "unknown"
        self._hands: list[_Hands] = self._read("hands", _Hands) if self._has("hands") else []
        objects = self._read("objects", dict[int, tuple[_Object]]) if self._has("objects") else []
        self._objects: list[dict[int, _Object]] = [{bop: one for bop, (one,) in frame.items()} for frame in objects]

    def _file(self, frame: int, kind: str) -> str:
        return f"{self._folder}{frame:06d}.{kind}"

    def _has(self, labels: str) -> bool:
        return self._split == "train" or bool(self._raw.glob(f"*.{labels}.json", self._folder))

    def _read(self, kind: str, content: Any) -> list[Any]:
        return [self._raw.json(self._file(frame, f"{kind}.json"), content) for frame in range(_FRAMES)]

    def _source(self, kind: str) -> dict[str, Any]:
        return self._raw.locator(self._folder, files=f"*.{kind}.json")

    def stream(self, stream: str) -> Stream:
        with reading(f"{self._folder}*.cameras.json"):
            cameras = [frame[stream] for frame in self._cameras]
            lenses = [camera.calibration for camera in cameras]
            intrinsic = np.array([fisheye(lens.projection_model_type, lens.projection_params) for lens in lenses])
        size, report = (lenses[0].image_width, lenses[0].image_height), dict[str, Any]()
        return Stream(
            source=self._raw.locator(self._folder),
            clock=f"{self._info[0].sequence_id or self._name}/timecode",
            split=self._split,
            size=size,
            frames=self._frames(stream, size, report),
            intrinsic=intrinsic,
            intrinsic_source=self._source("cameras"),
            world_from_camera=pose_matrices([camera.T_world_from_camera.values() for camera in cameras]),
            extrinsic_source=self._source("cameras"),
            passed=np.ones(_FRAMES, bool),
            qa="the clips' README: each clip passed visual inspection as a whole, and has no QA by frame",
            hands=self._hand_track(stream) if self._hands else None,
            things={clip_object_id(bop): self._thing(stream, bop) for bop in sorted(set().union(*self._objects))},
            report=report,
        )

    def _hand_track(self, stream: str) -> Track:
        poses, sights = np.full((_FRAMES, 2, HAND_WIDTH), np.nan), np.full((_FRAMES, 2, SIGHT_WIDTH), np.nan)
        with reading(self._folder + _SHAPES):
            betas = np.array(self._raw.json(self._folder + _SHAPES)["mano"], np.float64).reshape(10)
        for frame, hands in enumerate(self._hands):
            for slot, hand in enumerate((hands.left, hands.right)):
                if hand:
                    sights[frame, slot] = hand.sight(stream)
                if hand and (pose := hand.mano_pose):
                    poses[frame, slot] = *pose.wrist_xform[:3], *pose.thetas, *betas, *pose.wrist_xform[3:]
        return Track(poses, self._source("hands"), sights, self._source("hands"))

    def _thing(self, stream: str, bop: int) -> Thing:
        poses, sights = np.full((_FRAMES, 7), np.nan), np.full((_FRAMES, SIGHT_WIDTH), np.nan)
        present = {frame: objects[bop] for frame, objects in enumerate(self._objects) if bop in objects}
        for frame, one in present.items():
            poses[frame], sights[frame] = one.T_world_from_object.values(), one.sight(stream)
        source = self._source("objects") | {"key": str(bop)}
        identity = {"category_id": present[min(present)].object_name, "source_object_id": bop}
        return Thing(Track(pose_matrices(poses), source, sights, source), identity)

    def _frames(self, stream: str, size: tuple[int, int], report: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for frame, info in enumerate(self._info):
            image = self._file(frame, f"image_{stream}.jpg")
            with reading(self._file(frame, "info.json")):
                time = info.image_timestamps_ns[stream]
            with reading(self._file(frame, "objects.json")):
                masks = self._segment(frame, stream, size, report) if self._objects and self._with_masks else {}
            place = {"source": self._raw.locator(image), "source_frame_id": frame, "sync_id": f"{self._name}/{frame}"}
            yield {"rgb": self._raw.read(image), "timestamp_ns": time, **place, **masks}

    def _segment(self, frame: int, stream: str, size: tuple[int, int], report: dict[str, Any]) -> dict[str, Any]:
        """Nothing, if an object that is in view has no modal mask."""
        objects = self._objects[frame]
        if not objects or any(
            one.masks_modal is None or (one.visibilities_modeled.get(stream) and stream not in one.masks_modal)
            for one in objects.values()
        ):
            return {}
        codes, labels, shared = np.zeros(size[0] * size[1], np.uint16), [], 0
        for bop, one in objects.items():
            name = clip_object_id(bop)
            labels.append({"mask_value": bop, "category_id": one.object_name, "entity_id": name})
            if (mask := (one.masks_modal or {}).get(stream)) and mask.rle:
                if (mask.width, mask.height) != size:
                    raise WarehouseError(f"{name}'s mask is {mask.width}x{mask.height}, not the image's size.")
                before = codes[pixels := mask.pixels()]
                shared += int(((before > 0) & (before != IGNORE)).sum())
                codes[pixels] = np.where(before > 0, IGNORE, bop)
        report["pixels_in_several_masks"] = report.get("pixels_in_several_masks", 0) + shared
        return {"mask": codes.reshape(size[::-1]), "labels": labels}
