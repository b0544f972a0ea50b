"""Lightning's view of the dataset."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from hwdata.reading.discovery import Roots
from hwdata.training.dataset import HandWarehouseDataset
from hwdata.training.options import Augment
from hwdata.training.sampler import WarehouseLoader, WarehouseSampler
from hwdata.training.selection import NoSuchSplitError


class _TrainerLoader(WarehouseLoader):
    """Counts epochs itself: after `max_steps` has stopped a run, the trainer's `set_epoch` is one too far."""

    trainer: Trainer

    def _place(self) -> tuple[int, int]:
        return self._progress

    @property
    def next_epoch(self) -> int:
        epoch, done = self._progress
        return epoch + (done > 0)

    def _start(self) -> tuple[int, int]:
        # Only the trainer knows whether an epoch that `limit_train_batches` cuts short was over.
        if self._resuming and (trained := self.trainer.fit_loop.epoch_loop.batch_idx + 1):
            return self._progress[0], trained
        return self.next_epoch, 0


class HandWarehouseDataModule(LightningDataModule):
    """Trains on `train`, validates on `val`, tests and predicts on `test`, on any number of ranks.

    A checkpoint holds the place in the epoch, so a resumed run goes on with the very batches that it would have had.
    Evaluation is not augmented, and sees each sample once. Data without a `val` split is trained on without validation.

    Args:
        root: As for `HandWarehouseDataset`.
        batch_size: For each rank.
        num_workers: For each rank. They persist between epochs.
        augment: For training only.
        weights, epoch_length, frames_per_gop: For training, as for `WarehouseSampler`.
        seed: For the order and the augmentation.
        splits: Other splits for some stages, such as `{"train": "unknown"}`.
        options: Any other option of `HandWarehouseDataset`, for all stages.
    """

    def __init__(
        self,
        root: Roots,
        *,
        batch_size: int = 64,
        num_workers: int = 0,
        augment: Augment | None = None,
        weights: Mapping[str, float] | None = None,
        epoch_length: int | None = None,
        frames_per_gop: int = 1,
        seed: int = 0,
        splits: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if "split" in options or (splits or {}).keys() - {"train", "val", "test"}:
            raise ValueError('each stage has its own split; pass splits={"train": ..., "val": ..., "test": ...}')
        self.root, self.batch_size, self.num_workers = root, batch_size, num_workers
        self._augment, self._splits = augment, dict(splits or {})
        self._options: dict[str, Any] = {**options, "seed": seed}
        self._order: dict[str, Any] = {
            "weights": weights,
            "epoch_length": epoch_length,
            "frames_per_gop": frames_per_gop,
        }
        self._datasets: dict[str, HandWarehouseDataset] = {}
        self._saved: dict[str, Any] = {}

    def dataset(self, stage: str) -> HandWarehouseDataset:
        """The dataset of `train`, `val` or `test`."""
        if stage not in self._datasets:
            split, augment = self._splits.get(stage, stage), self._augment if stage == "train" else None
            try:
                self._datasets[stage] = HandWarehouseDataset(self.root, split=split, augment=augment, **self._options)
            except NoSuchSplitError as error:
                raise NoSuchSplitError(f'{error} Choose one with splits={{"{stage}": ...}}.') from None
        return self._datasets[stage]

    def _loading(self) -> dict[str, Any]:
        on_gpu = self.trainer.strategy.root_device.type == "cuda" if self.trainer else torch.cuda.is_available()
        return {
            "batch_size": self.batch_size,  # By name, since Lightning builds a loader again in order to predict.
            "num_workers": self.num_workers,
            "persistent_workers": self.num_workers > 0,
            "pin_memory": on_gpu,
        }

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.dataset("train")
        if getattr(self.trainer, "overfit_batches", 0):  # Lightning then insists on a sampler of its own.
            return DataLoader(dataset, **self._loading())
        sampler = WarehouseSampler(dataset, seed=dataset.seed, **self._order)
        if not self.trainer:
            return WarehouseLoader(dataset, sampler=sampler, **self._loading())
        progress: Any = self.trainer.fit_loop.epoch_progress.current  # `current_epoch` lags behind it on resuming.
        sampler.set_epoch(self._saved.pop("next_epoch", progress.processed))
        loader = _TrainerLoader(dataset, sampler=sampler, **self._loading())
        loader.trainer = self.trainer
        return loader

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint from between two epochs, whose loader state Lightning may not restore."""
        loader = self.trainer.train_dataloader if self.trainer else None
        return {"next_epoch": loader.next_epoch} if isinstance(loader, _TrainerLoader) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn == "fit":
            self._saved = dict(state_dict)

    def _in_order(self, stage: str) -> DataLoader[Any]:
        dataset = self.dataset(stage)
        return DataLoader(dataset, sampler=WarehouseSampler(dataset, shuffle=False), **self._loading())

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        try:
            return self._in_order("val")
        except NoSuchSplitError:
            if "val" in self._splits or (self.trainer and self.trainer.state.fn != "fit"):
                raise
            return []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._in_order("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._in_order("test")
