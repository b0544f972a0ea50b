"""Which samples to draw. Only the views that are drawn get opened, so a huge warehouse is as quick as a small one."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
import torch

from hwdata.contract.errors import NotDownloadedError
from hwdata.contract.wavefront import Mesh
from hwdata.geometry import ManoLayer
from hwdata.reading.cache import Cache
from hwdata.reading.catalog import Survey
from hwdata.reading.discovery import Roots
from hwdata.reading.view import open_view
from hwdata.training.dataset import HandWarehouseDataset, ObjectInfo
from hwdata.training.options import Augment, HandCrop
from hwdata.training.selection import NoSampleError, choose_views

LAYERS = ("keypoints", "mano", "objects", "contact", "masks", "depth")

_GOLDEN = (5**0.5 - 1) / 2

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """With `strict`, a layer that is not downloaded is an error, and not a note on the picture."""

    split: str
    layers: tuple[str, ...]
    strict: bool
    crop: HandCrop | None
    augment: Augment | None
    seed: int
    start: int | None
    mano_dir: str | os.PathLike[str] | None


class Track:
    """The samples of one view or, with a crop, of one hand in one view.

    Attributes:
        positions: Those that may be drawn.
        missing: What is not downloaded.
        panels: `depth` and `masks`, as far as they are wanted and the view has them.
    """

    def __init__(self, folder: str, request: Request, number: int) -> None:
        self.view, self.request, self.number = open_view(folder), request, number
        self.missing: list[str] = []
        wanted = ["rgb", "camera", *request.layers]
        try:
            self.dataset = self._open(wanted)
        except NotDownloadedError:
            if request.strict:
                raise
            self.missing = [modality for modality in wanted if not self._is_downloaded(modality)]
            if self.missing == wanted:
                raise
            wanted = [modality for modality in wanted if modality not in self.missing]
            self.dataset = self._open(wanted)
        roles = {"depth": "depth", "masks": "segment"}
        self.panels = {name for name, role in roles.items() if name in wanted and self.view.find(role)}
        self.positions = range(len(self.dataset))
        if request.start:
            first = bisect_left(self.positions, request.start, key=lambda at: self.sample(at)["frame_index"])
            self.positions = self.positions[first:]
            if not self.positions:
                raise NoSampleError(f"it has no sample at or after frame {request.start}.")
        self._objects: dict[int, ObjectInfo] = {}
        self._meshes: dict[tuple[str, str | None], Mesh | None] = {}
        self._mano: dict[int, ManoLayer] = {}

    def _open(self, modalities: Sequence[str]) -> HandWarehouseDataset:
        options = {name: getattr(self.request, name) for name in ("split", "crop", "augment", "seed", "mano_dir")}
        return HandWarehouseDataset(self.view.folder, modalities=modalities, **options)

    def _is_downloaded(self, modality: str) -> bool:
        try:
            self._open([modality])
        except NotDownloadedError:
            return False
        return True

    def sample(self, position: int) -> Arrays:
        """As NumPy arrays, with a hand axis even in a crop; `hands` gives the side that each slot looks like."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.number)
            sample = self.dataset[position]
        arrays = {key: value.numpy() if isinstance(value, torch.Tensor) else value for key, value in sample.items()}
        if not self.request.crop:
            return arrays | {"hands": [0, 1]}
        per_hand = [key for key in arrays if key.startswith(("keypoints_", "mano", "hand_", "contact_", "grasp_"))]
        side = int(arrays["is_right"] != arrays["flipped"])
        return arrays | {key: arrays[key][None] for key in per_hand} | {"hands": [side]}

    def objects(self, sample: Arrays) -> Iterator[tuple[int, ObjectInfo]]:
        """The slot of each object that a sample has, and what it is."""
        for slot, index in enumerate(sample["object_index"].tolist() if "object_index" in sample else ()):
            if index >= 0:
                if index not in self._objects:
                    self._objects[index] = self.dataset.object_info(index)
                yield slot, self._objects[index]

    def mesh(self, object_id: str, part: str | None = None) -> Mesh | None:
        if (object_id, part) not in self._meshes:
            ref, self._meshes[object_id, part] = self.view.mesh_ref(object_id, part), None
            try:
                self._meshes[object_id, part] = self.view.mesh(ref) if ref and self.view.mesh_is_valid(ref) else None
            except NotDownloadedError:
                if self.request.strict:
                    raise
                self.missing.append(f"mesh of {part or object_id}")
        return self._meshes[object_id, part]

    def mano_vertices(self, motion: np.ndarray, side: int) -> np.ndarray | None:
        """None without a MANO model."""
        if self.request.mano_dir is None:
            return None
        if side not in self._mano:
            profile = self.view.component("mano").entry.get("model_profile", {})
            self._mano[side] = ManoLayer.from_profile(self.request.mano_dir, "right" if side else "left", profile)
        return self._mano[side](torch.from_numpy(motion)).vertices.numpy()


def _spread(survey: Survey, views: list[int]) -> Iterator[int]:
    """An order whose every beginning is spread over the releases, and evenly over each one's views."""
    releases = [list(group) for _, group in groupby(views, key=lambda view: survey.views[view].ids[:2])]
    orders = [[group[at] for at in np.argsort(np.arange(len(group)) * _GOLDEN % 1)] for group in releases]
    return (view for row in zip_longest(*orders) for view in row if view is not None)


def open_tracks(root: Roots, cameras: Sequence[str] | None, request: Request, enough: int, count: int) -> list[Track]:
    """Open views until there are `enough` tracks that hold `count` samples between them, or no views are left."""
    survey = Survey(root, Cache(None))
    requests = [request]
    if request.crop:
        requests = [replace(request, crop=replace(request.crop, side=side)) for side in ("left", "right")]
    tracks: list[Track] = []
    for view in _spread(survey, choose_views(survey, None, cameras, {})):
        for side, each in enumerate(requests):
            try:
                tracks.append(Track(survey.folders[view], each, 2 * view + side))
            except NoSampleError as error:
                refusal = f"In {'/'.join(survey.views[view].ids)}, {error.problem}"
            if len(tracks) >= enough and sum(len(track.positions) for track in tracks) >= count:
                return sorted(tracks, key=lambda track: track.number)
    if not tracks:
        raise NoSampleError(f"no view has anything to show with these options. {refusal}")
    return sorted(tracks, key=lambda track: track.number)


def choose_samples(tracks: list[Track], count: int, consecutive: bool) -> list[tuple[Track, int]]:
    """Share `count` samples out as equally as the tracks' lengths allow."""
    shares = {}
    for done, track in enumerate(sorted(tracks, key=lambda track: len(track.positions))):
        shares[track] = min(len(track.positions), -(-count // (len(tracks) - done)))
        count -= shares[track]
    chosen = []
    for rank, track in enumerate(tracks):
        places = np.arange(shares[track])
        if shares[track] and not consecutive:  # Each track has its own phase, so that they show different moments.
            places = ((places + (0.4 + rank * _GOLDEN) % 1) * len(track.positions) / shares[track]).astype(int)
        chosen += [(track, track.positions[place]) for place in places]
    return chosen
