"""One order of the images per (seed, epoch), cut by rank or into global batches."""

from collections.abc import Iterator, Sized

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from equipart_data.errors import DataError
from equipart_data.randomness import ORDER, sample_keys


def epoch_order(num_images: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation, int64 `[num_images]`, that no library's version can change."""
    # The keys are distinct, so every sorting algorithm gives the same answer.
    return np.argsort(sample_keys(ORDER, seed, epoch, np.arange(num_images))).astype(np.int64)


def epoch_batches(
    num_images: int, batch_size: int, *, seed: int, epoch: int, drop_last: bool = False
) -> list[np.ndarray]:
    """The epoch's global batches, each int64 `[batch_size]`. The last is shorter, or with `drop_last` left out."""
    if batch_size < 1:
        raise DataError(f"batch_size must be at least 1, not {batch_size}")
    order = epoch_order(num_images, seed, epoch)
    end = num_images - num_images % batch_size if drop_last else num_images
    return [order[start : start + batch_size] for start in range(0, end, batch_size)]


class DistributedSampler(Sampler[int]):
    """Stands in for torch's sampler, but repeats no image to even out the ranks, so their lengths may differ by one.

    `drop_last` evens them out by dropping the tail instead. Without a process group, it is rank 0 of 1.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        grouped = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if grouped else 1
        if rank is None:
            if not grouped and num_replicas > 1:
                raise DataError(f"rank must be given: num_replicas is {num_replicas} and there is no process group")
            rank = dist.get_rank() if grouped else 0
        if not 0 <= rank < num_replicas:
            raise DataError(f"rank must be at least 0 and below num_replicas ({num_replicas}), not {rank}")
        self.dataset = dataset
        self.num_replicas = num_replicas
        self.rank = rank
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def total_size(self) -> int:
        """How many indices all ranks yield together."""
        size = len(self.dataset)
        return size - size % self.num_replicas if self.drop_last else size

    @property
    def num_samples(self) -> int:
        """How many indices this rank yields."""
        return len(range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        order = epoch_order(size, self.seed, self.epoch) if self.shuffle else np.arange(size)
        return iter(order[self.rank : self.total_size : self.num_replicas].tolist())
