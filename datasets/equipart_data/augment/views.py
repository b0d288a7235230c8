"""Turns 8-bit images into an encoder's input: random views for training, one fixed view for evaluation."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipart_data.augment.parameters import Crop, ViewParameters, draw_parameters, identity_colour
from equipart_data.augment.render import render
from equipart_data.errors import DataError
from equipart_data.loading.batch import ImageBatch, to_device
from equipart_data.randomness import GOLDEN_GAMMA, MULTIPLIER_1, MULTIPLIER_2, VIEW_STREAM, derive_keys, sample_keys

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


Augmentation = Callable[[Tensor, Draws], Tensor]


class MultiCrop:
    """Multi-crop augmentation (Caron et al. 2020), applied to a whole batch on its device.

    A view depends only on the seed, the epoch, the image's index and the view's number.

    Args:
        crops: the kinds of view to make.
        mean: the normalisation mean, in 0..1. Its length sets the number of output channels.
        std: the normalisation standard deviation, one value per channel.
        augment: your own augmentation, applied last, before normalising. It gets N views of one size, `[N, C, H, W]`
            in 0..1, and their `Draws`, and returns the same shape.
        squash: cut the views from each image as if it were resized to a square, which is how `Preprocessing` shows
            it. With False they are torchvision's, which seldom or never reach the ends of a long image.
    """

    def __init__(
        self,
        crops: Sequence[Crop],
        mean: Sequence[float],
        std: Sequence[float],
        augment: Augmentation | None = None,
        *,
        squash: bool = True,
    ) -> None:
        self.augment = augment
        self.squash = squash
        self.crops = tuple(crop for crop in crops if crop.count)
        if not self.crops:
            raise DataError("crops must ask for at least one view")
        self.mean, self.std = _check_normalisation(mean, std)

    def __call__(self, batch: ImageBatch, *, seed: int, epoch: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Makes the views.

        Args:
            batch: B images.
            seed: the run's seed.
            epoch: the epoch's number.
            dtype: the type of the result.

        Returns:
            One `[V, B, C, H, W]` tensor for each group of consecutive crops of equal size and role. Its
            `flatten(0, 1)` is channels-last without a copy.
        """
        view_numbers = np.arange(sum(crop.count for crop in self.crops))
        image_keys = sample_keys(VIEW_STREAM, seed, epoch, batch.indices)
        keys = derive_keys(image_keys, view_numbers[:, None])  # [all views, B]
        tensors = []
        start = 0
        for _, group in itertools.groupby(self.crops, key=lambda crop: (crop.size, crop.role)):
            crops = list(group)
            num_views = sum(crop.count for crop in crops)
            view_keys = keys[start : start + num_views]
            params = draw_parameters(crops, view_keys, batch.shapes, squash=self.squash)
            if self.augment is None or len(batch) == 0:
                views = render(batch, params, self.mean, self.std, dtype)
            else:
                views = self._render_augmented(self.augment, batch, params, view_keys.reshape(-1), dtype)
            tensors.append(views.unflatten(0, (num_views, len(batch))))
            start += num_views
        return tensors

    def global_views_for(self, preprocessing: "Preprocessing") -> "MultiCrop":
        """The same crops and colours for another network.

        Args:
            preprocessing: that network's size and normalisation.

        Returns:
            A `MultiCrop` of the first group of views alone.
        """
        size = preprocessing.size
        _, group = next(itertools.groupby(self.crops, key=lambda crop: (crop.size, crop.role)))
        # Sigma is in pixels of the view.
        crops = [
            replace(crop, size=size, blur_sigma=[each * size / crop.size for each in crop.blur_sigma]) for crop in group
        ]
        return MultiCrop(crops, preprocessing.mean, preprocessing.std, self.augment, squash=self.squash)

    def _render_augmented(
        self, augment: Augmentation, batch: ImageBatch, params: ViewParameters, keys: np.ndarray, dtype: torch.dtype
    ) -> Tensor:
        """Normalised views `[N, C, H, W]`, for the views' random `keys` `[N]`."""
        channels = len(self.mean)
        plain = render(batch, params, [0.0] * channels, [1.0] * channels, torch.promote_types(dtype, torch.float32))
        views = augment(plain, Draws(keys, plain.device, plain.dtype))
        if not isinstance(views, Tensor) or views.shape != plain.shape:
            found = list(views.shape) if isinstance(views, Tensor) else type(views).__name__
            raise DataError(f"augment must return a tensor of its input's shape, {list(plain.shape)}, not {found}")
        mean, std = to_device(np.array([self.mean, self.std]), plain.device, plain.dtype)[..., None, None]
        return ((views - mean) / std).to(dtype).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class Preprocessing:
    """The evaluation transform: resize the whole image to a square, and normalise.

    `dataclasses.asdict` gives fields that JSON can store, and `Preprocessing(**fields)` restores them.

    Args:
        size: the side of the square, in pixels.
        mean: the normalisation mean, in 0..1. Its length sets the number of output channels.
        std: the normalisation standard deviation, one value per channel.
        crop_fraction: a number takes a centre crop instead, after the shorter side is resized to
            `size / crop_fraction`.
        interpolation: "bilinear" or "bicubic". Both antialias.
    """

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    crop_fraction: float | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise DataError(f"size must be a whole number of at least 1, not {self.size!r}")
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= 1:
            raise DataError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction!r}")
        if self.interpolation not in ("bilinear", "bicubic"):
            raise DataError(f"interpolation must be bilinear or bicubic, not {self.interpolation!r}")
        mean, std = _check_normalisation(self.mean, self.std)
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def __call__(self, batch: ImageBatch, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Applies the transform.

        Args:
            batch: B images.
            dtype: the type of the result.

        Returns:
            `[B, C, size, size]` in channels-last format.
        """
        shapes = batch.shapes.T  # [2, B]
        if self.crop_fraction is None:
            resized = np.full_like(shapes, self.size)
        else:
            shorter_side = math.floor(self.size / self.crop_fraction + 1e-6)  # 224 / (224 / 232) must not become 231.
            resized = shapes * shorter_side // shapes.min(axis=0)
        scale = shapes / resized  # source pixels per output pixel
        starts = np.round((resized - self.size) / 2) * scale
        boxes = np.concatenate([starts, self.size * scale])
        params = ViewParameters(self.size, boxes, identity_colour(len(batch)), bicubic=self.interpolation == "bicubic")
        return render(batch, params, self.mean, self.std, dtype)


def _check_normalisation(mean: Sequence[float], std: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if len(mean) == 0 or not all(map(math.isfinite, mean)):
        raise DataError(f"mean must hold one finite number per channel, not {list(mean)}")
    if len(std) != len(mean) or not all(0 < value < math.inf for value in std):
        raise DataError(f"std must hold {len(mean)} positive numbers, as many as mean, not {list(std)}")
    return tuple(map(float, mean)), tuple(map(float, std))
