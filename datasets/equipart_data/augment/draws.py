"""Random numbers for a user's own augmentation, hashed on the device from each view's key."""

import math

import numpy as np
import torch
from torch import Tensor

from equipart_data.loading.batch import to_device
from equipart_data.randomness import GOLDEN_GAMMA, MULTIPLIER_1, MULTIPLIER_2, derive_keys

_FIRST_COUNTER = 1 << 62  # far from those of the built-in augmentations
_BITS = 23  # With a half added, still exact in float32.


class Draws:
    """Random numbers for N views. A view gets the same ones on any rank and device, and in any batch.

    Each call gives new numbers, so make the same calls in the same order for every batch.

    Args:
        keys: the views' uint64 keys, `[N]`.
        device: where the numbers are made.
        dtype: their type.
    """

    def __init__(self, keys: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._keys = keys
        self._device = device
        self._dtype = dtype
        self._calls = 0

    def uniform(self, *shape: int) -> Tensor:
        """Uniform draws in (0, 1).

        Args:
            shape: of each view's numbers.

        Returns:
            `[N, *shape]`.
        """
        keys = derive_keys(self._keys, np.array([_FIRST_COUNTER + self._calls]))
        self._calls += 1
        starts = to_device(keys.view(np.int64), self._device, torch.int64)
        counters = torch.arange(1, math.prod(shape) + 1, device=self._device)
        # `derive_keys` in int64, since torch has little arithmetic on uint64.
        mixed = starts[:, None] + counters * _signed(GOLDEN_GAMMA)
        mixed ^= _shift_right(mixed, 30)
        mixed *= _signed(MULTIPLIER_1)
        mixed ^= _shift_right(mixed, 27)
        mixed *= _signed(MULTIPLIER_2)
        top_bits = _shift_right(mixed, 64 - _BITS).to(self._dtype)
        return ((top_bits + 0.5) / 2**_BITS).view(len(keys), *shape)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal draws.

        Args:
            shape: of each view's numbers.

        Returns:
            `[N, *shape]`.
        """
        return torch.special.ndtri(self.uniform(*shape))


def _signed(value: np.uint64) -> int:
    return int(value.view(np.int64))


def _shift_right(values: Tensor, bits: int) -> Tensor:
    """A logical shift of int64 `values`: it brings in zeros, not the sign."""
    return (values >> bits) & ((1 << (64 - bits)) - 1)
