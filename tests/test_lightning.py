"""Real Lightning runs on the data module."""

import json

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from hwdata import Augment, HandWarehouseDataModule, WarehouseError
from tests.scenes import keep_to_loopback, write_numbered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Recorder(lightning.LightningModule):
    """Notes each batch; with a `folder`, also in a file for each rank."""

    def __init__(self, folder=None):
        super().__init__()
        self.weight, self.folder = torch.nn.Parameter(torch.ones(())), folder
        self.seen = {"train": [], "val": [], "test": []}

    def note(self, stage, batch):
        self.seen[stage].append([batch["sample_id"], batch["keypoints_uv"][:, 1, 0].tolist()])

    def training_step(self, batch):
        self.note("train", batch)
        return self.weight * batch["keypoints_uv"].mean()

    def validation_step(self, batch):
        self.note("val", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def predict_step(self, batch):
        return batch["sample_id"]

    def on_train_end(self):
        if self.folder:
            (self.folder / f"{self.global_rank}.json").write_text(json.dumps(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class SaveEverywhere(lightning.Callback):
    """A checkpoint at each place where `ModelCheckpoint` can make one."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, place):
        path = self.folder / f"{place}-{trainer.global_step}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, trainer.global_step))

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    warehouse = tmp_path_factory.mktemp("splits")
    for split, count in (("train", 11), ("val", 5), ("test", 4)):
        write_numbered(warehouse, count, sequence=split, split=split)
    return warehouse


def module(root, **options):
    return HandWarehouseDataModule(root, batch_size=3, modalities="keypoints", augment=Augment(), **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet | options
    )


def fit(data, *callbacks, checkpoint=None, **options):
    model = Recorder()
    trainer(*callbacks, **options).fit(model, data, ckpt_path=checkpoint)
    return model.seen["train"]


def names(batches):
    return [name for batch in batches for name in batch[0]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"limit_val_batches": 0},
        {"limit_train_batches": 3},
        {"val_check_interval": 2},
        {"limit_train_batches": 3, "val_check_interval": 2},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_a_run_resumes_from_any_checkpoint(root, tmp_path, options):
    saver, data, steps = SaveEverywhere(tmp_path), module(root), options.get("limit_train_batches", 4)
    whole = fit(data, saver, max_epochs=3, **options)
    assert len(whole) == 3 * steps and len({str(batch) for batch in whole}) == len(whole)
    assert len(set(names(whole[:steps]))) == len(names(whole[:steps]))
    failed = [
        path.name
        for path, step in saver.saved
        if step in (1, 2, steps, steps + 2, 2 * steps)
        and fit(data, checkpoint=path, max_epochs=3, **options) != whole[step:]
    ]
    assert not failed


@pytest.mark.parametrize("options", [{}, {"limit_val_batches": 0}, {"limit_train_batches": 3}], ids=str)
@pytest.mark.parametrize("stops", [(2, 5), (4, 8), (3, 6, 7)], ids=str)
def test_a_run_that_max_steps_stopped_goes_on(root, tmp_path, stops, options):
    batches, checkpoint, data = [], None, module(root)
    for stop in (*stops, 13):
        saver = ModelCheckpoint(tmp_path / str(stop))
        batches += fit(data, saver, checkpoint=checkpoint, max_steps=stop, **options)
        checkpoint = saver.best_model_path
    assert batches == fit(data, max_steps=13, **options)


def test_an_epochs_end_after_max_steps_keeps_count_of_the_epochs(root, tmp_path):
    stopped, saver = ModelCheckpoint(tmp_path), SaveEverywhere(tmp_path)
    whole = fit(module(root), max_steps=12)
    fit(module(root), stopped, max_steps=2)
    fit(module(root), saver, checkpoint=stopped.best_model_path, max_steps=9)
    assert fit(module(root), checkpoint=tmp_path / "epoch-8.ckpt", max_epochs=5)[:4] == whole[8:]


def test_lightnings_debugging_flags(root):
    assert len(fit(module(root), fast_dev_run=2)) == 2
    assert names(fit(module(root), overfit_batches=1, max_epochs=2)) == [f"Scene/train/c/{i}" for i in range(3)] * 2


def test_resuming_twice_with_other_workers(root, tmp_path):
    saver = SaveEverywhere(tmp_path)
    whole = fit(module(root), saver, max_epochs=2)
    (tmp_path / "batch-3.ckpt").unlink()
    assert fit(module(root, num_workers=2), saver, checkpoint=tmp_path / "batch-1.ckpt", max_epochs=2) == whole[1:]
    assert fit(module(root), checkpoint=tmp_path / "batch-3.ckpt", max_epochs=2) == whole[3:]
    with pytest.raises(ValueError, match="seed: saved 0, now 1"):
        fit(module(root, seed=1), checkpoint=tmp_path / "batch-3.ckpt", max_epochs=2)


def test_two_ranks_are_sharded_once(root, tmp_path, monkeypatch):
    keep_to_loopback(monkeypatch)
    trainer(max_epochs=2, devices=2, strategy="ddp_fork").fit(Recorder(tmp_path), module(root))
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [len(names(seen["train"])) for seen in ranks] == [12, 12]
    first, second = (names(ranks[0]["train"][part] + ranks[1]["train"][part]) for part in (slice(2), slice(2, 4)))
    assert first != second and len(set(first)) == len(set(second)) == 11
    assert sorted(names(ranks[0]["val"] + ranks[1]["val"])) == sorted([f"Scene/val/c/{i}" for i in range(5)] * 2)


def test_evaluation_is_in_order_and_not_augmented(root):
    model, data = Recorder(), module(root)
    trainer().validate(model, data, verbose=False)
    trainer().test(model, data, verbose=False)
    assert names(model.seen["val"]) == [f"Scene/val/c/{i}" for i in range(5)]
    assert [uv for batch in model.seen["test"] for uv in batch[1]] == [[4 + i, 8] for i in range(4)]
    predicted = trainer().predict(model, data)
    assert [name for batch in predicted for name in batch] == [f"Scene/test/c/{i}" for i in range(4)]


def test_data_without_the_usual_splits(tmp_path):
    write_numbered(tmp_path, 4)
    with pytest.raises(WarehouseError, match=r'this data has unknown\. Choose one with splits=\{"train"'):
        fit(module(tmp_path), max_epochs=1)
    data = module(tmp_path, splits={"train": "unknown"})
    assert len(fit(data, max_epochs=2, num_sanity_val_steps=2)) == 4
    with pytest.raises(WarehouseError, match="no frame is in the split val"):
        trainer().validate(Recorder(), data)
    with pytest.raises(ValueError, match="each stage has its own split"):
        module(tmp_path, split="train")
