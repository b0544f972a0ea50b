"""Exact, fast loading of hand-object datasets in the hand-warehouse/1.0 format."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from hwdata import geometry
    from hwdata.contract.errors import NotDownloadedError, NotProvidedError, UnsupportedError, WarehouseError
    from hwdata.reading.view import View, open_view
    from hwdata.training.datamodule import HandWarehouseDataModule
    from hwdata.training.dataset import HandWarehouseDataset
    from hwdata.training.options import Augment, Clip, HandCrop
    from hwdata.training.sampler import WarehouseLoader, WarehouseSampler
    from hwdata.training.virtual_camera import to_source
    from hwdata.validation.run import validate
    from hwdata.writing.release import ReleaseWriter

# Names are imported on first use, so that `import hwdata` and `hwdata --help` do not wait for torch.
_HOMES = {
    "Augment": "training.options",
    "Clip": "training.options",
    "HandCrop": "training.options",
    "HandWarehouseDataModule": "training.datamodule",
    "HandWarehouseDataset": "training.dataset",
    "NotDownloadedError": "contract.errors",
    "NotProvidedError": "contract.errors",
    "ReleaseWriter": "writing.release",
    "UnsupportedError": "contract.errors",
    "View": "reading.view",
    "WarehouseError": "contract.errors",
    "WarehouseLoader": "training.sampler",
    "WarehouseSampler": "training.sampler",
    "open_view": "reading.view",
    "to_source": "training.virtual_camera",
    "validate": "validation.run",
}

__all__ = [
    "Augment",
    "Clip",
    "HandCrop",
    "HandWarehouseDataModule",
    "HandWarehouseDataset",
    "NotDownloadedError",
    "NotProvidedError",
    "ReleaseWriter",
    "UnsupportedError",
    "View",
    "WarehouseError",
    "WarehouseLoader",
    "WarehouseSampler",
    "geometry",
    "open_view",
    "to_source",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return import_module("hwdata.geometry")
    if name in _HOMES:
        return getattr(import_module(f"hwdata.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'hwdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
