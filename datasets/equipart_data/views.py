"""From a batch of 8-bit images to an encoder's input: random views for training, one fixed view for evaluation."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equipart_data.batch import ImageBatch
from equipart_data.crop import Crop
from equipart_data.errors import DataError
from equipart_data.plan import UNCHANGED, Plan, draw_plan
from equipart_data.randomness import VIEWS, derive, sample_keys
from equipart_data.render import render


class MultiCrop:
    """Makes each crop's views of a whole batch at once, normalised by `mean` and `std` (one value per channel).

    A view depends on (seed, epoch, the image's index, the view's number) and on nothing else.
    """

    def __init__(self, crops: Sequence[Crop], mean: Sequence[float], std: Sequence[float]) -> None:
        self.crops = tuple(crop for crop in crops if crop.count)
        if not self.crops:
            raise DataError("crops must ask for at least one view")
        self.mean, self.std = _checked_statistics(mean, std)

    def __call__(self, batch: ImageBatch, *, seed: int, epoch: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """One `[views, rows, len(mean), size, size]` for each run of crops of equal size and role.

        Its `flatten(0, 1)` is channels-last, without a copy.
        """
        numbers = np.arange(sum(crop.count for crop in self.crops))
        keys = derive(sample_keys(VIEWS, seed, epoch, batch.indices), numbers[:, None])
        tensors = []
        for _, run in itertools.groupby(self.crops, key=lambda crop: (crop.size, crop.role)):
            crops = list(run)
            views = sum(crop.count for crop in crops)
            plan, keys = draw_plan(crops, keys[:views], batch.shapes), keys[views:]
            tensors.append(render(batch, plan, self.mean, self.std, dtype).unflatten(0, (views, len(batch))))
        return tensors


@dataclass(frozen=True)
class Preprocessing:
    """Resizes the shorter side to `size / crop_fraction`, takes the central `size` x `size` and normalises it.

    `dataclasses.asdict` gives JSON, and `Preprocessing(**fields)` reads it back.
    """

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise DataError(f"size must be a whole number of at least 1, not {self.size!r}")
        if not 0 < self.crop_fraction <= 1:
            raise DataError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction!r}")
        if self.interpolation not in ("bilinear", "bicubic"):
            raise DataError(f"interpolation must be bilinear or bicubic, not {self.interpolation!r}")
        for name, values in zip(("mean", "std"), _checked_statistics(self.mean, self.std), strict=True):
            object.__setattr__(self, name, values)

    def __call__(self, batch: ImageBatch, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns `[rows, len(mean), size, size]`, channels last."""
        shorter = math.floor(self.size / self.crop_fraction + 1e-6)  # 224 / (224 / 232) must not become 231.
        sides = batch.shapes.T
        resized = sides * shorter // sides.min(axis=0)
        step = sides / resized
        boxes = np.concatenate([np.round((resized - self.size) / 2) * step, self.size * step])
        colour = np.repeat(UNCHANGED[:, None], len(batch), axis=1)
        plan = Plan(self.size, boxes, colour, bicubic=self.interpolation == "bicubic")
        return render(batch, plan, self.mean, self.std, dtype)


def _checked_statistics(mean: Sequence[float], std: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if len(mean) not in (1, 3) or not all(map(math.isfinite, mean)):
        raise DataError(f"mean must hold 1 or 3 numbers, one per channel, not {list(mean)}")
    if len(std) != len(mean) or not all(0 < value < math.inf for value in std):
        raise DataError(f"std must hold {len(mean)} positive numbers, as many as mean, not {list(std)}")
    return tuple(map(float, mean)), tuple(map(float, std))
