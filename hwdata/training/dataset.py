"""The dataset."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import groupby
from typing import Any, NamedTuple

import cv2
import numpy as np
from torch.utils.data import Dataset, get_worker_info
from xxhash import xxh3_64_intdigest

from hwdata.contract.errors import NotProvidedError
from hwdata.contract.registry import MJPEG_COPY, MODALITIES, VOCABULARY
from hwdata.contract.wavefront import Mesh
from hwdata.reading.cache import Cache, digest
from hwdata.reading.catalog import Catalog, Survey
from hwdata.reading.discovery import Roots
from hwdata.reading.view import View
from hwdata.training.assembly import Assembler
from hwdata.training.buffers import Allocate, BufferPool, worker_pool
from hwdata.training.draws import draw_keys
from hwdata.training.options import Augment, Clip, HandCrop, Options, check_choices, check_integer
from hwdata.training.samples import Sample
from hwdata.training.selection import Selection, choose_views


class ObjectInfo(NamedTuple):
    """What an `object_index` stands for. `part_ids` and `joint_ids` name the part and joint axes of its slot."""

    view: View
    object_id: str
    part_ids: tuple[str, ...]
    joint_ids: tuple[str, ...]


class HandWarehouseDataset(Dataset[dict[str, Any]]):
    """Exact frames and masked labels, for a plain `DataLoader`. docs/loading.md lists every key of a sample.

    Samples are in order of dataset, release, sequence, camera, frame and hand. Each modality always gives its keys,
    marked invalid where a view lacks it. A file that is missing or damaged raises a `WarehouseError` instead.

    Args:
        root: A warehouse, dataset, release, sequence or view folder, or a list of them.
        split: One or several of `train`, `val`, `test`, `unknown`; or `all`. None is refused if there are several.
        view_type: One or several of `ego`, `exo`, `unknown`.
        cameras: The camera ids to keep.
        modalities: Any of `rgb`, `depth`, `camera`, `mano`, `keypoints`, `masks`, `objects`, `contact`.
        require: Keep only samples in which each of these modalities has something valid.
        size: `(H, W)`: resize and pad whole frames, with the camera and labels following.
        crop: Gives one sample for each hand.
        augment: Moves pixels and labels together, by a new draw each time a sample is read.
        clip: Adds a time axis.
        multiview: Adds a camera axis, before time, over the frames of a sequence that share a `sync_id`.
        visible_only: Labels whose visibility is false or exactly 0 become invalid; unknown visibility never does.
        fill: What invalid floats hold. With the default, `loss * mask` is never NaN.
        mano_dir: Your MANO files, to move MANO's translation when the camera turns.
        transform: Called on each sample, last.
        seed: Mixed into every random draw.
        cache_dir: Where indexes are kept; else `$HWDATA_CACHE`, else the user's cache folder.
    """

    def __init__(
        self,
        root: Roots,
        *,
        split: str | Iterable[str] | None = None,
        view_type: str | Iterable[str] | None = None,
        cameras: str | Iterable[str] | None = None,
        modalities: str | Iterable[str] = ("rgb", "camera", "mano", "keypoints"),
        require: str | Iterable[str] = (),
        size: tuple[int, int] | None = None,
        crop: HandCrop | None = None,
        augment: Augment | None = None,
        clip: Clip | None = None,
        multiview: bool = False,
        visible_only: bool = False,
        fill: float = 0.0,
        mano_dir: str | os.PathLike[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        seed: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.options = options = Options(
            modalities=check_choices("modalities", modalities, MODALITIES),
            require=check_choices("require", require, MODALITIES),
            size=size,
            crop=crop,
            augment=augment,
            clip=clip,
            multiview=multiview,
            visible_only=visible_only,
            fill=fill,
        )
        splits = None if split is None else check_choices("split", split, (*VOCABULARY["split"], "all"))
        view_types = None if view_type is None else check_choices("view_type", view_type, VOCABULARY["view_type"])
        camera_ids = None if cameras is None else {cameras} if isinstance(cameras, str) else set(cameras)
        for name, given in {"split": splits, "view_type": view_types, "cameras": camera_ids}.items():
            if given is not None and not (given and all(isinstance(word, str) for word in given)):
                raise ValueError(f"{name} is {list(given)}; it must be one or more strings, or None")
        check_integer("seed", seed, 0)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, found {transform!r}")
        self.transform, self.seed = transform, int(seed)

        survey = Survey(root, Cache(cache_dir))
        survey.check_unique()
        removed: dict[str, int] = {}
        self._catalog = Catalog(survey, choose_views(survey, view_types, camera_ids, removed))
        self._selection = Selection(self._catalog, splits, options, removed)
        self._assemble = Assembler(self._selection, options, mano_dir)
        self._buffers = BufferPool()
        if (crop or augment) and any(
            file and file.profile == MJPEG_COPY for file in self._assemble.videos.get("rgb", ())
        ):
            from hwdata.reading.checkpoints import load_compiled_code

            load_compiled_code()

    def __len__(self) -> int:
        return len(self._selection.samples)

    def __repr__(self) -> str:
        options = {field.name: getattr(self.options, field.name) for field in fields(self.options)}
        counts = ", ".join(f"{name} {len(span):,}" for name, span in self.dataset_ranges().items())
        return (
            f"{type(self).__name__}: {len(self):,} samples ({counts})\n"
            f"  options: {', '.join(f'{name}={value!r}' for name, value in options.items() if value)}\n"
            f"  removed: {self._selection.describe_removed()}"
        )

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples([index], np.empty)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A whole batch at once, as the `DataLoader` asks for it. The samples view one set of recycled buffers."""
        if type(self).__getitem__ is not HandWarehouseDataset.__getitem__:
            return [self[index] for index in indices]
        return self._samples(indices, (worker_pool() if get_worker_info() else self._buffers).allocate)

    def _samples(self, indices: Sequence[int], allocate: Allocate) -> list[Any]:
        if get_worker_info() and cv2.getNumThreads() > 1:
            cv2.setNumThreads(0)  # The loader's workers are the parallelism.
        numbers, count = list(map(operator.index, indices)), len(self)
        for extreme in (min(numbers, default=0), max(numbers, default=0)):
            if not -count <= extreme < count:
                raise IndexError(f"index {extreme} is outside this dataset of {count} samples")
        positions = np.array(numbers, np.int64) % count
        keys = draw_keys(indices, positions, self.seed) if self.options.augment else None
        samples: list[Any] = [None] * len(positions)
        for group in self._assemble.by_size(positions) if len(positions) else ():
            batch = self._assemble(positions[group], None if keys is None else keys[group], allocate)
            for row, place in enumerate(group.tolist()):
                samples[place] = Sample(batch, row)
        if self.transform:
            results = [self.transform(dict(sample)) for sample in samples]
            return [
                s.holding(result) if type(result) is dict else result
                for s, result in zip(samples, results, strict=True)
            ]
        return samples

    def object_info(self, object_index: int) -> ObjectInfo:
        """The object behind a sample's `object_index`. Each view has its own indices."""
        labels, index = self._assemble.labels, operator.index(object_index)
        if not 0 <= index < labels.first_objects[-1]:
            raise IndexError(f"object_index {index} is not one of the {labels.first_objects[-1]} objects; -1 only pads")
        view = int(np.searchsorted(labels.first_objects, index, "right")) - 1
        entry = labels.entities[view].objects[index - labels.first_objects[view]]
        opened = View(self._catalog.folders[view], self._catalog.cache)
        return ObjectInfo(opened, entry.object_id, entry.part_ids, entry.joint_ids)

    def mesh(self, object_index: int, part: str | None = None) -> Mesh:
        """Read the mesh of an object, or of one of its `part_ids`: metres, in the frame that its pose moves."""
        view, object_id, _, _ = self.object_info(object_index)
        ref = view.mesh_ref(object_id, part)
        if ref is None:
            raise NotProvidedError("it has no mesh.", view=view.folder, component=f"{object_id} {part or ''}".strip())
        return view.mesh(ref)

    # The rest is for `WarehouseSampler`.

    def dataset_ranges(self) -> Mapping[str, range]:
        """The indices of each `dataset_id`'s samples."""
        catalog, ranges = self._catalog, {}
        for name, views in groupby(range(len(catalog.views)), key=lambda view: catalog.views[view].dataset_id):
            members = list(views)
            rows = catalog.starts[[members[0], members[-1] + 1]] * self._selection.sides
            ranges[name] = range(*np.searchsorted(self._selection.samples, rows).tolist())
        return {name: span for name, span in ranges.items() if span}

    def gop_numbers(self) -> np.ndarray:
        """For each sample, a number that it shares with those that one pass through a GOP decodes along with it."""
        catalog = self._catalog
        numbers = np.arange(len(catalog))
        for files in reversed(self._assemble.videos.values()):  # RGB last, so that it decides.
            for view, file in enumerate(files):
                if file and file.profile != MJPEG_COPY and not (table := catalog.video(view, file).table).intra:
                    numbers[catalog.starts[view] : catalog.starts[view + 1]] = catalog.starts[view] + table.starts
        return numbers[self._selection.leads(slice(None))[0]]

    def fingerprint(self) -> str:
        """Equal for two datasets, on any machine, only if equal indices mean the same frames and hands."""
        views = [(*view.ids, view.num_frames) for view in self._catalog.views]
        return digest(
            views, self._selection.sides, self._selection.shape, xxh3_64_intdigest(self._selection.samples.data)
        )
