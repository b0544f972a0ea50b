"""Which samples a dataset has, and which frames make up each one."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.reading import columns
from hwdata.reading.boxes import BOXES, box_sides
from hwdata.reading.catalog import Catalog, Survey
from hwdata.reading.entities import entity_group
from hwdata.training.options import Clip, HandCrop, Options

_CHUNK = 2**16


class NoSampleError(WarehouseError):
    """The options leave no sample of this data."""


class NoSuchSplitError(NoSampleError):
    """The data has no frame in the split that was asked for."""


class Items(NamedTuple):
    """The frames of some samples, flat, in the order sample, camera, time. An absent frame's row and view are -1.

    `hands` is the hand that each is cropped to, if it is.
    """

    rows: np.ndarray
    views: np.ndarray
    frames: np.ndarray
    hands: np.ndarray


def sample_ids(catalog: Catalog, views: np.ndarray, frames: np.ndarray, stored: np.ndarray) -> list[str]:
    """The stored id of each frame, or `<dataset>/<sequence>/<camera>/<frame>` if it has none."""
    entries = [catalog.views[view] for view in views.tolist()]
    return [
        name.decode() if name else f"{view.dataset_id}/{view.sequence_id}/{view.camera_id}/{frame}"
        for view, frame, name in zip(entries, frames.tolist(), stored.tolist(), strict=True)
    ]


def choose_views(
    survey: Survey, view_types: Collection[str] | None, cameras: Collection[str] | None, removed: dict[str, int]
) -> list[int]:
    chosen = list(range(len(survey.views)))
    for name, field, wanted in (("cameras", "camera_id", cameras), ("view_type", "view_type", view_types)):
        if wanted is not None:
            found = {getattr(survey.views[view], field) for view in chosen}
            if not found & set(wanted) or (name == "cameras" and set(wanted) - found):
                missing = ", ".join(map(repr, sorted(set(wanted) - found, key=str)))
                raise WarehouseError(f"no view has the {field} {missing}; there are {', '.join(sorted(found)[:30])}.")
            kept = [view for view in chosen if getattr(survey.views[view], field) in wanted]
            removed[f"frames by {name}"] = sum(survey.views[view].num_frames for view in set(chosen) - set(kept))
            chosen = kept
    return chosen


def _checked_boxes(key: Any, given: Any) -> np.ndarray:
    """One frame's entry of `HandCrop.boxes`, as float32 `[2,4]`."""
    boxes = np.empty(0, np.float32)
    with suppress(TypeError, ValueError):
        boxes = np.asarray(given, np.float32)
    if boxes.shape != (2, 4):
        raise ValueError(f"boxes[{key!r}] must be [2,4], the left and the right hand's, with NaN for none")
    if np.isinf(boxes).any() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError(f"boxes[{key!r}] is {boxes.tolist()}; each must be finite corners (x0, y0, x1, y1), or NaN")
    return boxes


class Selection:
    """Attributes:
    samples: In order, each sample's first row times `sides`, plus its hand.
    sides: 2 if samples are hands, and 1 if they are frames.
    shape: The camera and time axes that a sample has.
    removed: How much each filter removed.
    """

    def __init__(
        self, catalog: Catalog, splits: Collection[str] | None, options: Options, removed: dict[str, int]
    ) -> None:
        self.catalog, self.removed, self._clip = catalog, removed, options.clip
        self.sides = 2 if options.crop else 1
        self.shape: tuple[int, ...] = ()
        self._user_boxes: tuple[np.ndarray, np.ndarray] | None = None
        self._members: np.ndarray | None = None
        self._present = np.zeros((0, self.sides), bool)

        wanted = self._usable_frames(splits, options)
        if options.crop:
            wanted = self._croppable(wanted, options.crop)
        if options.clip or options.multiview:
            self._present = wanted.copy()
        for modality in options.require:
            self._keep(wanted, self._has(modality, options), f"without {modality}")
        starts = wanted
        if options.multiview:
            wanted, starts = self._group_cameras(wanted)
        if options.clip:
            starts = self._clip_starts(starts, wanted, options.clip)
        self.samples = np.flatnonzero(starts).astype(np.uint32 if starts.size < 2**32 else np.int64)
        if not len(self.samples):
            raise NoSampleError(f"no sample is left after removing {self.describe_removed()}. Loosen those options.")

    def describe_removed(self) -> str:
        return ", ".join(f"{count:,} {why}" for why, count in self.removed.items() if count) or "nothing"

    def _keep(self, wanted: np.ndarray, keep: np.ndarray, why: str) -> None:
        """Narrow `wanted` `[rows, 1 or 2]` in place, and count the loss."""
        before = np.count_nonzero(wanted)
        keep = keep.reshape(len(wanted), -1)
        wanted &= keep if keep.shape[1] <= wanted.shape[1] else keep[:, :1] | keep[:, 1:]
        unit = "frames" if wanted.shape[1] == 1 else "hands"
        self.removed[f"{unit} {why}"] = int(before - np.count_nonzero(wanted))

    def _usable_frames(self, splits: Collection[str] | None, options: Options) -> np.ndarray:
        codes = self.catalog.index(columns.FRAMES, "split")
        found = {name: mask for code, name in enumerate(columns.SPLITS) if (mask := codes == code).any()}
        if splits is None and len(found.keys() - {"unknown"}) > 1:
            raise WarehouseError(
                f"this data has several splits ({', '.join(found)}), and training on them together would leak. "
                'Choose with split=, or pass split="all".'
            )
        usable = np.ones((len(codes), 1), bool)
        if splits is not None and "all" not in splits:
            if not found.keys() & set(splits):
                raise NoSuchSplitError(
                    f"no frame is in the split {', '.join(splits)}; this data has {', '.join(found)}."
                )
            self._keep(usable, np.logical_or.reduce([found[name] for name in splits if name in found]), "by split")
            kept = np.logical_or.reduceat(usable[:, 0], self.catalog.starts[:-1])
            usable = usable[np.repeat(kept, self.catalog.lengths)]
            self.catalog.narrow(kept)
        if "rgb" in (*options.modalities, *options.require):
            self._keep(usable, ~self.catalog.index(columns.RGB, "placeholder"), "with placeholder RGB")
        if options.clip:
            is_video = [view.sampling in ("dense", "sparse") for view in self.catalog.views]
            self._keep(usable, np.repeat(is_video, self.catalog.lengths), "that are independent images")
        return usable

    def _croppable(self, usable: np.ndarray, crop: HandCrop) -> np.ndarray:
        hands = np.repeat(usable, 2, axis=1)
        if crop.side:
            self._keep(hands, np.broadcast_to([crop.side == "left", crop.side == "right"], hands.shape), "by side")
        sides = self.catalog.index(BOXES, "side") if crop.boxes is None else self._take_boxes(crop.boxes)
        self._keep(hands, sides > 0, "without a box in the image")
        if crop.min_box:
            self._keep(hands, sides >= crop.min_box, "by min_box")
        if crop.min_keypoints:
            self._keep(hands, self.catalog.index(BOXES, "inside") >= crop.min_keypoints, "by min_keypoints")
        return hands

    def _take_boxes(self, given: Mapping[Any, Any]) -> np.ndarray:
        catalog, matches = self.catalog, dict[Any, int]()
        for start in range(0, len(catalog), _CHUNK):
            views, frames = catalog.locate(np.arange(start, min(start + _CHUNK, len(catalog))))
            names = sample_ids(catalog, views, frames, catalog.gather(columns.FRAMES, views, frames)["sample_id"])
            for row, (view, name) in enumerate(zip(views.tolist(), names, strict=True), start):
                key = full if (full := (catalog.views[view].dataset_id, name)) in given else name
                if key in given and matches.setdefault(key, row) != row:
                    raise ValueError(f"two frames have the sample_id {name!r}; key boxes by (dataset_id, sample_id)")
        if not matches:
            raise ValueError(f"no key of HandCrop.boxes is a sample_id of this data; those look like {names[0]!r}")
        boxes = np.stack([_checked_boxes(key, given[key]) for key in matches])
        rows = np.array(list(matches.values()))
        self._user_boxes = rows, np.nan_to_num(boxes)
        sizes = np.array([(view.width, view.height) for view in catalog.views])[catalog.locate(rows)[0]]
        sides = np.zeros((len(catalog), 2), np.float32)
        sides[rows] = box_sides(boxes, sizes[:, :1], sizes[:, 1:])
        return sides

    def _has(self, modality: str, options: Options) -> np.ndarray:
        catalog, visible = self.catalog, options.visible_only
        if modality == "rgb":
            return np.repeat([file is not None for file in catalog.notes(columns.RGB)], catalog.lengths)
        if modality in ("depth", "camera"):
            return catalog.index(columns.CAMERA if modality == "camera" else columns.DEPTH_PRESENCE, "has")
        if modality in ("mano", "keypoints"):
            has = catalog.index(
                columns.MANO if modality == "mano" else columns.KEYPOINTS, "has_visible" if visible else "has"
            )
            return has & ~catalog.index(columns.HAND_VISIBILITY, "hidden") if visible else has
        name = {
            "masks": "hand_masks" if options.crop else "masks",
            "objects": "visible_objects" if visible else "objects",
        }
        group = entity_group(options.modalities if modality in options.modalities else [modality])
        return catalog.index(group, f"has_{name.get(modality, modality)}")

    def _group_cameras(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Group each sequence's frames by `sync_id`; a frame without one is a group by itself.

        Returns whether each row's group is wanted, and the same only at the row that stands for the group.
        """
        catalog = self.catalog
        sync = catalog.index(columns.SYNC, "sync")
        if not sync.any():
            raise WarehouseError(
                "multiview groups cameras by the sync_id in frames.jsonl, and no frame has one; equal frame numbers do "
                "not prove that cameras were synchronised. Drop multiview, or write the data with sync_id."
            )
        sync = np.where(sync > 0, sync, 2 * np.arange(len(sync), dtype=np.uint64))  # Hashes are odd.
        self._group_of, camera_of, count = np.empty(len(sync), np.int64), np.empty(len(sync), np.int32), 0
        for _, members in groupby(range(len(catalog.views)), key=lambda view: catalog.views[view].ids[:3]):
            views = list(members)
            span = slice(catalog.starts[views[0]], catalog.starts[views[-1] + 1])
            distinct, inverse = np.unique(sync[span], return_inverse=True)
            self._group_of[span], count = count + inverse, count + len(distinct)
            camera_of[span] = np.repeat(np.arange(len(views)), catalog.lengths[views])
        rows = np.flatnonzero(self._present.any(1))
        self._members = np.full((count, camera_of.max() + 1), -1, np.int64)
        self._members[self._group_of[rows], camera_of[rows]] = rows
        self.shape = self._members.shape[1:]
        groups = np.zeros((count, self.sides), bool)
        for side in range(self.sides):
            groups[self._group_of[wanted[:, side]], side] = True
        leads = np.zeros(len(sync), bool)
        if self._clip:  # A clip follows its lead's camera: the longest of those that hold the most of it.
            owners, frames = catalog.locate(rows)
            room = np.minimum((catalog.lengths[owners] - frames - 1) // self._clip.stride, self._clip.length - 1)
            rows = rows[np.lexsort((-catalog.lengths[owners], -room))]
        leads[rows[np.unique(self._group_of[rows], return_index=True)[1]]] = True
        return groups[self._group_of], groups[self._group_of] & leads[:, None]

    def _clip_starts(self, starts: np.ndarray, wanted: np.ndarray, clip: Clip) -> np.ndarray:
        catalog, span = self.catalog, (clip.length - 1) * clip.stride
        self.shape = (*self.shape, clip.length)
        keep = np.zeros_like(starts)
        for first, length in zip(catalog.starts.tolist(), catalog.lengths.tolist(), strict=False):
            fitting = slice(first, first + max(length - span, 0), clip.step)
            keep[fitting] = starts[fitting]
            for offset in range(0, span + 1, clip.stride) if clip.complete and length > span else ():
                keep[fitting] &= wanted[fitting.start + offset : fitting.stop + offset : clip.step]
            for side in () if clip.complete else np.flatnonzero(~keep[fitting].any(0)):
                earliest = first + starts[first : first + length, side].argmax()
                keep[earliest, side] = starts[earliest, side]
        self._keep(starts := starts.copy(), keep, "that start no clip")
        return starts

    def leads(self, positions: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The row that stands for each of these samples, and its hand."""
        return np.divmod(self.samples[positions].astype(np.int64), self.sides)

    def items(self, positions: np.ndarray) -> Items:
        rows, hands = self.leads(positions)
        if self.shape:
            grid = rows[:, None]
            if self._clip:
                ends = self.catalog.starts[self.catalog.locate(rows)[0] + 1]
                grid = grid + self._clip.stride * np.arange(self._clip.length)
                grid[grid >= ends[:, None]] = -1
            if self._members is not None:
                grid = np.where(grid[..., None] < 0, -1, self._members[self._group_of[grid]]).swapaxes(1, 2)
            rows, hands = grid.ravel(), np.repeat(hands, grid[0].size)
            rows = np.where(self._present[rows, hands], rows, -1)
        return Items(rows, *self.catalog.locate(rows), hands)

    def boxes(self, items: Items) -> np.ndarray:
        """`[N,4]`: the box of each item's hand."""
        if self._user_boxes:
            rows, boxes = self._user_boxes
            return boxes[np.searchsorted(rows, items.rows), items.hands]
        return self.catalog.gather(BOXES, items.views, items.frames)["box"][np.arange(len(items.rows)), items.hands]
