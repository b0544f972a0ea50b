"""Every way of reading a view, each reduced to a digest of its values or to the WarehouseError that it raised."""

import hashlib
import json
from functools import partial

import numpy as np

import hwdata
from hwdata.contract.registry import LABELS, MODALITIES, POLYGONS


def _plain(value):
    if hasattr(value, "keys"):
        return {key: _plain(value[key]) for key in value}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "shape"):
        array = np.asarray(value)
        array = np.where(np.isnan(array), array.dtype.type("nan"), array) if array.dtype.kind == "f" else array
        return [array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    return value


def digest(value):
    """Of dtypes, shapes and bits. All NaNs count as one."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()[:16]


def attempt(call):
    try:
        return call()
    except hwdata.WarehouseError as error:
        return error


def view_reads(view):
    """By name, calls that take the same view, opened anew, and together read all that it holds."""
    reads = {"meta": lambda v: v.meta, "frames": lambda v: v.frames, "objects": lambda v: v.objects}

    def add(name, method, argument=None, *more, **options):
        reads[name] = lambda v: getattr(v, method)(argument or name, *more, **options)

    width, height = view.info.camera.image_size
    for key, component in view.components.items():
        form = component.schema.form
        if form == "document":
            add(key, "document", component.ref())
        else:
            add(key, {"video": "read", "tensor": "read"}.get(form, form))
        if form == "video":
            add(f"{key} region", "read", key, [len(view) - 1, 1], region=(3, 2, width // 2, height - 5))
        if form == "records":
            add(f"{key}.valid", "read")
        if component.schema_id in (LABELS, POLYGONS):
            add(f"{key}.instances", "records")
        for attribute in [*component.attributes, *(["distortion"] if "distortion_ref" in component.entry else [])]:
            add(f"{key}.{attribute}", "read")
    return reads


def _samples(dataset):
    return dataset.__getitems__(range(len(dataset)))


class Reader:
    """Learns from a sound view what can be read of it."""

    def __init__(self, folder, cache):
        self.folder = folder
        dataset = partial(hwdata.HandWarehouseDataset, folder, split="all", modalities=MODALITIES)
        self._ways = {
            "view": (partial(hwdata.open_view, folder), view_reads(hwdata.open_view(folder, cache_dir=cache))),
            "dataset": (dataset, {"samples": _samples}),
        }
        view = hwdata.open_view(folder, cache_dir=cache)
        if view.find("keypoints_uv"):
            self._ways["crops"] = partial(dataset, crop=hwdata.HandCrop(16, 1.0)), {"samples": _samples}
        if "object/box/mesh/box" in view.components:
            self._ways["dataset"][1]["mesh"] = lambda dataset: dataset.mesh(0)
        self.expected = self.read(self.open(cache))
        assert all(isinstance(value, str) for value in self.expected.values()), self.expected

    def open(self, cache):
        return {way: attempt(partial(opener, cache_dir=cache)) for way, (opener, _) in self._ways.items()}

    def read(self, opened):
        def result(source, read):
            return source if isinstance(source, Exception) else attempt(lambda: digest(read(source)))

        return {
            (way, name): result(opened[way], read)
            for way, (_, reads) in self._ways.items()
            for name, read in reads.items()
        }
