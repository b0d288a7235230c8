"""The mean and std of images' bands, for an encoder whose weights were not made for those bands."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from equipart.common.console import say
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.models import Encoder
from equipart.models.layers import RGB_OR_GREY
from equipart_data import Images
from equipart_data.images import DecodedImages
from equipart_data.loading.loader import open_loader

_SAMPLE_SIZE = 256
_BATCH_SIZE = 16
_MIN_STD = 0.01  # for a band that is constant
_MAX_SHIFT = 1  # of the mean, in standard deviations
_MAX_STD_RATIO = 2


class BandStatistics(NamedTuple):
    """Of pixels in 0..1."""

    mean: list[float]
    std: list[float]

    def fits(self, mean: Sequence[float], std: Sequence[float]) -> bool:
        """Whether to normalise these bands with `mean` and `std` is good enough."""
        if len(self.mean) not in (1, len(mean)):
            return False
        shift = np.abs(np.subtract(self.mean, mean)) / std
        ratio = np.divide(self.std, std)
        return bool((shift <= _MAX_SHIFT).all() and (np.maximum(ratio, 1 / ratio) <= _MAX_STD_RATIO).all())


def measure_bands(encoder: Encoder, images: Images, workers: int | None = None) -> BandStatistics | None:
    """Measure a sample of `images`, unless they are grey or RGB. Collective."""
    if images.channels in RGB_OR_GREY:
        return None
    return on_rank0(_measure, images, encoder.preprocessing.size, workers)


def normalise_from_data(
    encoder: Encoder,
    images: Images,
    workers: int | None = None,
    *,
    earlier: Mapping[str, Any] | None = None,
    measured: BandStatistics | None = None,
) -> None:
    """Give `encoder` the mean and std of `images`, if they are bands and it has none of its own. Collective.

    Those of the `earlier` preprocessing stay if they fit, so that a few new files keep stored embeddings valid.
    """
    has_picked_bands = isinstance(images, DecodedImages) and images.decoder.bands is not None
    if encoder.has_own_normalisation or (images.channels in RGB_OR_GREY and not has_picked_bands):
        return
    measured = measured or on_rank0(_measure, images, encoder.preprocessing.size, workers)
    if earlier and "mean" in earlier and measured.fits(earlier["mean"], earlier["std"]):
        encoder.preprocessing = replace(encoder.preprocessing, mean=earlier["mean"], std=earlier["std"])
        return
    mean, std = measured
    say(f"normalisation, measured on a sample: mean {mean}, std {std}")
    repeats = len(encoder.preprocessing.mean) if images.channels == 1 else 1
    encoder.preprocessing = replace(encoder.preprocessing, mean=mean * repeats, std=std * repeats)


def check_bands(encoder: Encoder, images: Images) -> None:
    channels = len(encoder.preprocessing.mean)
    if channels != images.channels and not {channels, images.channels} <= set(RGB_OR_GREY):
        raise InputError(
            f"the stored encoder takes {channels} bands, and {images.channels} are read; "
            f"pick {channels} with --bands or data.bands, or use another encoder"
        )


def _measure(images: Images, view_size: int, workers: int | None) -> BandStatistics:
    """Every image counts the same, whatever its size."""
    indices = np.sort(images.sample_indices(_SAMPLE_SIZE))
    requests = [indices[start : start + _BATCH_SIZE] for start in range(0, len(indices), _BATCH_SIZE)]
    moments = []
    failures = []
    with open_loader(images, torch.device("cpu"), view_size, workers) as loader:
        for batch in loader.load(requests):
            failures += batch.failures
            for pixels in batch:
                values = pixels.numpy().reshape(-1, images.channels) / 255
                moments.append([values.mean(0), np.square(values).mean(0)])
    if not moments:
        index, reason = failures[0]
        raise InputError(f"none of {len(indices)} sampled images can be read; {images.ids[index]}: {reason}")
    mean, mean_square = np.mean(moments, axis=0)
    std = np.sqrt(np.maximum(mean_square - mean**2, _MIN_STD**2))
    return BandStatistics(mean.round(3).tolist(), std.round(3).tolist())
