"""The one step from images to features, for `train`, `eval`, `cluster` and `predict`."""

import copy
import math
import time
from collections.abc import Generator

import numpy as np
import torch
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.clusters.features import Features
from equipart.clusters.inputs import Inputs
from equipart.common.console import ProgressDisplay, format_seconds
from equipart.common.precision import Precision, without_tf32
from equipart.distributed import get_rank, get_world_size, share
from equipart.models import Encoder
from equipart_data import Blocks, Images, Loader

_BATCH_PIXELS = {"cpu": 8 * 224**2, "cuda": 256 * 224**2}
_MAX_BATCH_SIZE = 2048


def embed(
    encoder: Encoder,
    inputs: Inputs,
    rows: np.ndarray,
    precision: Precision,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    group: ProcessGroup | None = None,
) -> Generator[Features, None, None]:
    """Stream the features of this rank's shard of the ascending `rows` [N], in at least float32.

    Each split is cut into one contiguous shard per rank of `group`. Every rank yields equally many batches, of at
    most `batch_size` images, so the consumer may call collectives. An image that cannot be read, or whose features
    are zero or not finite, is among its batch's failures. `encoder` must be in evaluation mode.
    """
    world_size = get_world_size(group)
    batch_size = batch_size or default_batch_size(encoder, precision.device)
    encoder = with_weights_in(encoder, precision.compute)
    done = 0
    began = time.monotonic()
    with ProgressDisplay("image", len(rows)) as progress:
        for images, first_row, part in inputs.by_split(rows):
            indices = rows[part] - first_row
            shard = indices[share(len(indices), get_rank(group), world_size)]
            starts = range(0, math.ceil(len(indices) / world_size), batch_size)
            requests = (shard[start : start + batch_size] for start in starts)

            with open_loader(images, precision.device, encoder.preprocessing.size, workers) as loader:
                for batch in loader.load(requests):
                    with torch.no_grad(), without_tf32(), precision.autocast():
                        values = encoder(encoder.preprocessing(batch, dtype=precision.compute))
                    unread = [(first_row + index, reason) for index, reason in batch.failures]
                    yield Features.usable(first_row + batch.indices, values.to(precision.weights), unread)

                    done = min(done + world_size * batch_size, part.stop)
                    speed = done / (time.monotonic() - began)
                    progress.update(done, f"{speed:,.1f} images/s, {format_seconds((len(rows) - done) / speed)} left")


def default_batch_size(encoder: Encoder, device: torch.device) -> int:
    """Images at a time on each rank."""
    fitting = _BATCH_PIXELS[device.type] // encoder.preprocessing.size**2
    return max(1, min(fitting, _MAX_BATCH_SIZE))


def open_loader(
    images: Images, device: torch.device, view_size: int, workers: int | None = None, blocks: Blocks | None = None
) -> Loader:
    """A loader that shrinks images with more detail than even a small crop of `view_size` pixels could show."""
    return Loader(images, device, workers=workers, max_side=max(4 * view_size, 256), blocks=blocks)


def with_weights_in(encoder: Encoder, dtype: torch.dtype) -> Encoder:
    """In bf16, a copy with such weights: autocast alone would convert them for each batch, and add in float32."""
    if dtype != torch.bfloat16:
        return encoder
    converted = copy.deepcopy(encoder)
    for layer in converted.modules():
        if isinstance(layer, _BatchNorm):  # Its running statistics need their precision.
            continue
        for weight in layer.parameters(recurse=False):
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)
    return converted
