"""Embedding every image once, each rank its own contiguous share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.devices import Precision
from equipart.distributed import generalized_all_gather, get_rank, get_world_size, share
from equipart.errors import InputError
from equipart.models import Encoder, Head
from equipart_data import Images, Loader


@dataclass(frozen=True)
class Embedded:
    """This rank's readable images."""

    indices: np.ndarray  # [rows]
    features: Tensor  # [rows, encoder.dim]
    embeddings: Tensor  # [rows, dim]: the head's output, or the features again
    failures: list[tuple[int, str]]  # of all ranks


def open_loader(images: Images, device: torch.device, view_size: int, workers: int | None = None) -> Loader:
    """Larger images than this hold no detail that even a small crop of `view_size` pixels could show."""
    return Loader(images, device, workers=workers, max_side=max(4 * view_size, 256))


@torch.no_grad()
def embed(
    encoder: Encoder,
    head: Head | None,
    loader: Loader,
    precision: Precision,
    *,
    batch_size: int,
    group: ProcessGroup | None = None,
    after_batch: Callable[[], None] = lambda: None,
    indices: np.ndarray | None = None,
) -> Embedded:
    """Embed the images `indices` [n], or all.

    `batch_size` is global. `after_batch` runs equally often on all ranks, so it may hold a collective.
    """
    wanted = np.arange(len(loader.images)) if indices is None else indices
    total = len(wanted)
    mine = wanted[share(total, get_rank(group), get_world_size(group))]
    readable, features, embeddings, failures = [], [], [], []
    for batch in loader.load(np.array_split(mine, math.ceil(total / batch_size))):
        images = encoder.preprocessing(batch, dtype=precision.compute)
        with precision.autocast():
            features.append(encoder(images).to(precision.weights))
            if head is not None:
                embeddings.append(head(features[-1]))
        readable.append(batch.indices)
        failures += batch.failures
        after_batch()
    joined = torch.cat(features)
    everyone = [failure for theirs in generalized_all_gather(failures, group) for failure in theirs]
    return Embedded(np.concatenate(readable), joined, torch.cat(embeddings) if embeddings else joined, everyone)


def check_mostly_readable(ids: Sequence[str], failures: Sequence[tuple[int, str]], tried: int) -> None:
    """A few bad files are normal. A majority means a wrong folder or a failing disk."""
    if 2 * len(failures) > tried:
        index, reason = failures[0]
        raise InputError(f"{len(failures)} of {tried} images cannot be read; the first is {ids[index]}: {reason}")
