"""Random draws that are pure functions of a key, so that no worker, batch or order can change them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hwdata.training.options import Augment


class KeyedIndex(int):
    """A sample's index that carries the key of its random draws, as `WarehouseSampler` yields them."""

    key: int

    def __new__(cls, index: int, key: int) -> "KeyedIndex":
        self = super().__new__(cls, index)
        self.key = key
        return self

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return KeyedIndex, (int(self), self.key)


def mix(*parts: np.ndarray | int) -> np.ndarray:
    """A 64-bit hash of the parts, element by element, with SplitMix64's finaliser. Their order matters."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        word = np.uint64(part % 2**64) if isinstance(part, int) else part.astype(np.uint64)
        state = (state + np.uint64(0x9E3779B97F4A7C15)) ^ word
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state


def draw_keys(indices: Sequence[int], positions: np.ndarray, seed: int) -> np.ndarray:
    """A plain loader tells the dataset no epoch, so a plain index takes fresh entropy from torch's generator."""
    keys = [getattr(index, "key", None) for index in indices]
    fresh = iter(torch.randint(2**62, (keys.count(None),)).tolist())
    return mix(seed, positions, np.array([next(fresh) if key is None else key for key in keys], np.uint64))


class Draws(NamedTuple):
    """For each of N frames: `scale` `[N]`, `shift` `[N,2]`, `roll` `[N]` in radians, `gain` `[N,3]`, `flip` `[N]`."""

    scale: np.ndarray
    shift: np.ndarray
    roll: np.ndarray
    gain: np.ndarray
    flip: np.ndarray

    @classmethod
    def neutral(cls, count: int) -> "Draws":
        return cls(np.ones(count), np.zeros((count, 2)), np.zeros(count), np.ones((count, 3)), np.zeros(count, bool))

    @classmethod
    def of(cls, augment: Augment, keys: np.ndarray) -> "Draws":
        uniform = ((mix(keys[:, None], np.arange(13)) >> np.uint64(11)) + 0.5) / 2**53
        normal = np.sqrt(-2 * np.log(uniform[:, :4])) * np.cos(2 * np.pi * uniform[:, 4:8])
        rolled = uniform[:, 8] < augment.roll_probability
        return cls(
            1 + augment.scale * normal[:, 0].clip(-1, 1),
            augment.shift * normal[:, 1:3].clip(-1, 1),
            np.radians(augment.roll_degrees) * normal[:, 3].clip(-2, 2) * rolled,
            1 + augment.color * (2 * uniform[:, 9:12] - 1),
            uniform[:, 12] < augment.flip,
        )
