"""The batches that HaMeR's and WiLoR's training steps read, from any mix of datasets.

    python examples/hamer_batch.py ROOT [ROOT ...]

To train, pass what `train_loaders` returns to Lightning's `trainer.fit(model, ...)`.
"""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

import hwdata

Samples = list[dict[str, Any]]

CROP = hwdata.HandCrop(size=256, padding=2.0, mirror_left=True, min_keypoints=5)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
MANO_PARTS = {"global_orient": slice(0, 3), "hand_pose": slice(3, 48), "betas": slice(48, 58)}


def hamer_batch(samples: Samples) -> dict[str, Any]:
    batch = default_collate(samples)
    has_2d, has_3d = batch["keypoints_uv_valid"][..., None], batch["keypoints_xyz_valid"][..., None]
    has_3d = has_3d & has_3d[:, :1]  # The loss subtracts the wrist.
    has_pose = batch["mano_valid"] & (batch["mano"][:, 48:58].abs() <= 3).all(1)
    has_mano = {"global_orient": has_pose, "hand_pose": has_pose, "betas": has_pose & batch["mano_betas_valid"]}
    return {
        "img": (batch["rgb"].contiguous() / 255 - MEAN) / STD,
        "keypoints_2d": torch.cat([batch["keypoints_uv"] / 256 - 0.5, has_2d], -1) * has_2d,
        "keypoints_3d": torch.cat([batch["keypoints_xyz"], has_3d], -1) * has_3d,
        "mano_params": {name: batch["mano"][:, part].contiguous() for name, part in MANO_PARTS.items()},
        "has_mano_params": {name: has.float() for name, has in has_mano.items()},
        "mano_params_is_axis_angle": {name: torch.full_like(has_pose, name != "betas") for name in MANO_PARTS},
    }


def mocap_batch(samples: Samples) -> dict[str, Any]:
    mano = default_collate(samples)["mano"]
    return {name: mano[:, MANO_PARTS[name]].contiguous() for name in ("hand_pose", "betas")}


def evaluation_batch(samples: Samples) -> dict[str, Any]:
    """With the 2D evaluator's keys, for samples that are not augmented.

    It maps crops back by a shift and a scale. That gives source pixels, except for a distorted camera, where it gives
    pixels of the same size in the picture undistorted about the hand.
    """
    batch, out = default_collate(samples), hamer_batch(samples)
    points = torch.tensor([[128.0, 128], [112, 128], [144, 128]]).expand(len(samples), 3, 2)
    center, west, east = hwdata.to_source(batch, points).transpose(0, 1).contiguous()
    size, right, original = 8 * (east - west).norm(dim=1), batch["is_right"].float(), out["keypoints_2d"].clone()
    original[..., 0] *= 2 * right[:, None] - 1
    original[..., :2] = (original[..., :2] * size[:, None, None] + center[:, None]) * original[..., 2:]
    box = {"box_center": center, "box_size": size, "bbox_expand_factor": torch.full_like(size, CROP.padding)}
    return out | box | {"right": right, "orig_keypoints_2d": original}


def train_loaders(
    roots: Sequence[str],
    batch_size: int,
    *,
    weights: Mapping[str, float] | None = None,
    epoch_length: int = 100_000,
    num_workers: int = 0,
) -> dict[str, DataLoader[Any]]:
    """Images, mixed by `weights`, and twice as many unpaired poses, for which no video is opened."""
    images = hwdata.HandWarehouseDataset(roots, split="train", crop=CROP, augment=hwdata.Augment())
    poses = hwdata.HandWarehouseDataset(roots, split="train", crop=CROP, modalities="mano", require="mano")
    image_order = hwdata.WarehouseSampler(images, weights=weights, epoch_length=epoch_length)
    pose_order = hwdata.WarehouseSampler(poses, epoch_length=2 * epoch_length, seed=1)
    loading: dict[str, Any] = {"num_workers": num_workers, "drop_last": True}
    return {
        "img": hwdata.WarehouseLoader(images, batch_size, sampler=image_order, collate_fn=hamer_batch, **loading),
        "mocap": hwdata.WarehouseLoader(poses, 2 * batch_size, sampler=pose_order, collate_fn=mocap_batch, **loading),
    }


def validation_loader(roots: Sequence[str], batch_size: int, *, num_workers: int = 0) -> DataLoader[Any]:
    images = hwdata.HandWarehouseDataset(roots, split="val", crop=CROP)
    order = hwdata.WarehouseSampler(images, shuffle=False)
    return DataLoader(images, batch_size, sampler=order, collate_fn=evaluation_batch, num_workers=num_workers)


def describe(batch: Mapping[str, Any], indent: str = "") -> None:
    for key, value in batch.items():
        if isinstance(value, Mapping):
            print(indent + key)
            describe(value, indent + "  ")
        else:
            print(f"{indent + key:<28}{value.dtype!s:<15}{list(value.shape)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the shapes of one HaMeR training batch.")
    parser.add_argument("roots", nargs="+", metavar="ROOT")
    describe({name: next(iter(loader)) for name, loader in train_loaders(parser.parse_args().roots, 8).items()})
