"""One shuffled order per (seed, epoch), split across ranks or into global batches."""

from collections.abc import Iterator, Sized

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from equipart_data.errors import DataError
from equipart_data.loading.blocks import Blocks, block_numbers
from equipart_data.randomness import BLOCK_STREAM, ORDER_STREAM, sample_keys

_CHUNK_IMAGES = 2**18  # Temporary arrays for a whole set of many millions would take most of a rank's memory.


def epoch_order(num_images: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation, int64 `[num_images]`, that does not depend on library versions."""
    keys = np.empty(num_images, np.uint64)
    for indices in _chunks(num_images):
        keys[indices] = sample_keys(ORDER_STREAM, seed, epoch, indices)
    # The keys are distinct, so every sorting algorithm gives the same order.
    return np.argsort(keys).astype(np.int64, copy=False)


def epoch_batches(
    num_images: int, batch_size: int, *, seed: int, epoch: int, drop_last: bool = False, blocks: Blocks | None = None
) -> list[np.ndarray]:
    """Splits an epoch's shuffled order into global batches.

    Args:
        num_images: the size of the data set.
        batch_size: images per batch, over all ranks.
        seed: the run's seed.
        epoch: the epoch's number. Each (seed, epoch) has its own order.
        drop_last: whether to drop a last batch that is incomplete.
        blocks: shuffle these blocks, and then the images within a sliding window of them, so that reading is nearly
            sequential. Give the same to the `Loader`. By default all images are shuffled.

    Returns:
        The batches of indices, each int64 `[batch_size]`. The last may be shorter.
    """
    if batch_size < 1:
        raise DataError(f"batch_size must be at least 1, not {batch_size}")
    order = epoch_order(num_images, seed, epoch) if blocks is None else _block_order(num_images, blocks, seed, epoch)
    end = num_images - num_images % batch_size if drop_last else num_images
    batches = [order[start : start + batch_size] for start in range(0, end, batch_size)]
    if blocks is not None:
        # The blocks of a window lie in different lanes. A rank takes a slice of each batch, so it needs only its lanes.
        lanes = _block_positions(blocks, seed, epoch) % blocks.window
        for batch in batches:
            batch[:] = batch[np.argsort(lanes[block_numbers(blocks, batch)], kind="stable")]
    return batches


def _block_positions(blocks: Blocks, seed: int, epoch: int) -> np.ndarray:
    """Each block's place `[M]` in the shuffled order of blocks."""
    return np.argsort(np.argsort(sample_keys(BLOCK_STREAM, seed, epoch, np.arange(len(blocks)))))


def _block_order(num_images: int, blocks: Blocks, seed: int, epoch: int) -> np.ndarray:
    """Each image is given a random time within half a window of its block's place, and they are sorted by it."""
    if blocks.starts[-1] != num_images:
        raise DataError(f"blocks cover {blocks.starts[-1]} images, and there are {num_images}")
    centres = _block_positions(blocks, seed, epoch) + 0.5
    earliest = np.maximum(centres - blocks.window / 2, 0)
    durations = np.minimum(centres + blocks.window / 2, len(blocks)) - earliest
    index_bits = max(num_images - 1, 1).bit_length()
    # The time is in the high bits of a key and the index in the low bits, so one sort in place gives the order.
    keys = np.empty(num_images, np.int64)
    for indices in _chunks(num_images):
        numbers = block_numbers(blocks, indices)
        fractions = (sample_keys(ORDER_STREAM, seed, epoch, indices) >> 11) * 2.0**-53
        times = (earliest[numbers] + fractions * durations[numbers]) / len(blocks)
        keys[indices] = (times * 2.0 ** (62 - index_bits)).astype(np.int64) << index_bits | indices
    keys.sort()
    keys &= 2**index_bits - 1
    return keys


def _chunks(num_images: int) -> Iterator[np.ndarray]:
    for start in range(0, num_images, _CHUNK_IMAGES):
        yield np.arange(start, min(start + _CHUNK_IMAGES, num_images))


class DistributedSampler(Sampler[int]):
    """A replacement for torch's `DistributedSampler` that never pads, so the ranks' lengths may differ by one.

    Args:
        dataset: the data set. Only its length is used.
        num_replicas: the number of ranks. By default the process group's size, or 1 without a group.
        rank: this rank. By default its rank in the process group, or 0 without a group.
        shuffle: whether to shuffle, in the order of `epoch_batches`.
        seed: the seed of the shuffle. It must be the same on all ranks.
        drop_last: whether to drop the tail, so that all ranks have the same length.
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
        has_group = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if has_group else 1
        if rank is None:
            if not has_group and num_replicas > 1:
                raise DataError(f"rank must be given: num_replicas is {num_replicas} and there is no process group")
            rank = dist.get_rank() if has_group else 0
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
        """Selects the shuffled order. Call it before each epoch.

        Args:
            epoch: the epoch's number.
        """
        self.epoch = epoch

    @property
    def total_size(self) -> int:
        """The number of indices that all ranks yield together."""
        size = len(self.dataset)
        return size - size % self.num_replicas if self.drop_last else size

    @property
    def num_samples(self) -> int:
        """The number of indices that this rank yields."""
        return len(range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        order = epoch_order(size, self.seed, self.epoch) if self.shuffle else np.arange(size)
        return iter(order[self.rank : self.total_size : self.num_replicas].tolist())
