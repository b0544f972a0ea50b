"""Train a small network to find a hand's 21 keypoints in its crop.

hwdata demo
python examples/train_keypoints.py hwdata-demo
"""

import argparse
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import lightning
import torch
from torch import Tensor, nn

import hwdata

CROP = 64


def block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class KeypointNet(lightning.LightningModule):
    """Each keypoint is the mean of its own heat map. The loss is the mean distance, in crop pixels."""

    def __init__(self) -> None:
        super().__init__()
        context = [block(32, 32, dilation=dilation) for dilation in (2, 4, 1)]
        self.heat = nn.Sequential(block(3, 16, 2), block(16, 32, 2), *context, nn.Conv2d(32, 21, 1))
        self.losses: list[float] = []

    def forward(self, rgb: Tensor) -> Tensor:
        heat = self.heat(rgb / 255).flatten(2).softmax(-1)
        centres = torch.arange(0, CROP, 4, dtype=heat.dtype, device=heat.device)
        return heat @ torch.cartesian_prod(centres, centres).flip(1)

    def loss(self, batch: dict[str, Any]) -> Tensor:
        valid = batch["keypoints_uv_valid"]  # Invalid labels hold zeros, so multiplying is enough.
        distances = (self(batch["rgb"]) - batch["keypoints_uv"]).norm(dim=-1)
        return (distances * valid).sum() / valid.sum().clamp(min=1)

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        loss = self.loss(batch)
        self.losses.append(loss.item())
        if len(self.losses) % 50 == 0:
            self.print(f"step {len(self.losses)}: {fmean(self.losses[-50:]):.2f} px")
        return loss

    def validation_step(self, batch: dict[str, Any]) -> None:
        self.log("val_loss", self.loss(batch), batch_size=len(batch["rgb"]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", metavar="ROOT", help="a warehouse with keypoints and a train split")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    data = hwdata.HandWarehouseDataModule(
        options.root,
        batch_size=options.batch_size,
        num_workers=options.workers,
        epoch_length=options.steps * options.batch_size,
        modalities=("rgb", "keypoints"),
        require="keypoints",
        crop=hwdata.HandCrop(size=CROP, padding=1.5, mirror_left=True),
        augment=hwdata.Augment(),
    )
    model = KeypointNet()
    trainer = lightning.Trainer(
        max_steps=options.steps,
        devices=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data)
    print(f"first loss: {model.losses[0]:.2f} px")
    print(f"last loss: {model.losses[-1]:.2f} px")
    if "val_loss" in trainer.callback_metrics:
        print(f"validation loss: {trainer.callback_metrics['val_loss']:.2f} px")


if __name__ == "__main__":
    torch.set_num_threads(1)  # On a busy machine, threads slow a network this small down many times over.
    main()
