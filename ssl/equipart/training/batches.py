"""Global batches, cut into micro-batches and then into the ranks' shards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np
from torch.distributed import ProcessGroup

from equipart.distributed import generalized_all_gather, get_rank, get_world_size, share
from equipart.training.optim.schedules import Schedule
from equipart.training.read_failures import ReadFailures
from equipart.training.stopwatch import Stopwatch
from equipart_data import ImageBatch, Loader, epoch_batches


@dataclass(frozen=True)
class MicroBatch:
    """Usually the whole global batch."""

    images: ImageBatch  # this rank's shard
    indices: np.ndarray  # [B]: all ranks' readable images, in gathered order
    sizes: list[int]  # of each rank's shard


class BatchIterator:
    def __init__(
        self, loader: Loader, schedule: Schedule, *, seed: int, micro_batch_size: int | None, group: ProcessGroup | None
    ) -> None:
        self.loader = loader
        self.schedule = schedule
        self.seed = seed
        self.group = group
        self.micro_batch_size = micro_batch_size or schedule.batch_size
        self.waiting = Stopwatch(loader.device)  # for images, and for their views
        self.failures = ReadFailures(loader.images.ids, loader.blocks)

    def from_step(self, start: int) -> Iterator[list[MicroBatch]]:
        """The batches from zero-based step `start` to the end of the run."""
        return self._load(self._order(start), self.failures)

    def preview(self, steps: int) -> Iterator[list[MicroBatch]]:
        """The run's first batches. Their failures are counted when training comes to them."""
        return self._load(islice(self._order(0), steps), None)

    def _order(self, start: int) -> Iterator[np.ndarray]:
        steps_per_epoch = self.schedule.steps_per_epoch
        first_epoch, offset = divmod(start, steps_per_epoch)

        def batches() -> Iterator[np.ndarray]:
            for epoch in range(first_epoch, self.schedule.epochs):
                yield from self._epoch(epoch)[:steps_per_epoch]

        return islice(batches(), offset, None)

    def whole_data(self) -> Iterator[list[MicroBatch]]:
        """Every image once, shuffled so that batch statistics are those of training."""
        order = np.concatenate(self._epoch(0))
        return self._load(iter(np.array_split(order, len(order) // self.schedule.batch_size)), self.failures)

    def _epoch(self, epoch: int) -> list[np.ndarray]:
        schedule = self.schedule
        return epoch_batches(
            schedule.num_images, schedule.batch_size, seed=self.seed, epoch=epoch, blocks=self.loader.blocks
        )

    def _split(self, batch: np.ndarray) -> list[list[np.ndarray]]:
        """Indices by micro-batch and rank. Micro-batches are even, as batch norm cannot take a remainder of one."""
        world_size = get_world_size(self.group)
        shards = []
        for indices in np.array_split(batch, math.ceil(len(batch) / self.micro_batch_size)):
            shards.append([indices[share(len(indices), rank, world_size)] for rank in range(world_size)])
        return shards

    def _load(self, batches: Iterator[np.ndarray], record: ReadFailures | None) -> Iterator[list[MicroBatch]]:
        rank = get_rank(self.group)
        ahead, batches = tee(batches)  # The loader reads ahead.
        loaded = self.loader.load(shards[rank] for batch in ahead for shards in self._split(batch))
        for batch in batches:
            all_shards = self._split(batch)
            with self.waiting.running():
                local = list(islice(loaded, len(all_shards)))
                failed = _gather_failures(local) if self.loader.images.can_fail else {}
            if record is not None and self.loader.images.can_fail:
                record.record(len(batch), failed)

            micro_batches = []
            for images, shards in zip(local, all_shards, strict=True):
                if failed:
                    shards = [shard[~np.isin(shard, list(failed))] for shard in shards]
                sizes = [len(shard) for shard in shards]
                if any(sizes):
                    micro_batches.append(MicroBatch(images, np.concatenate(shards), sizes))
            yield micro_batches


def _gather_failures(local: list[ImageBatch]) -> dict[int, str]:
    """The images of this batch that some rank could not read, with the reasons."""
    failures: dict[int, str] = {}
    for rank_failures in generalized_all_gather([failure for images in local for failure in images.failures]):
        failures.update(rank_failures)
    return failures
