"""How training gets its images: global batches, cut into micro-batches and then into the ranks' shards."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.clusters.inputs import check_mostly_readable
from equipart.common.schema import TrainSettings
from equipart.distributed import generalized_all_gather, get_global_gloo_group, get_rank, get_world_size, share
from equipart.distributed.stop import Poll
from equipart.training.logging.profiling import Stopwatch
from equipart.training.optim.schedules import Schedule
from equipart_data import Blocks, ImageBatch, Images, Loader, epoch_batches

_MIN_READS = 200  # before concluding that most images are unreadable
_WINDOW_READS = 2000  # Only the latest reads count, so that an outage late in a long run is noticed too.
_WINDOW_BLOCKS = 64  # In block order, one damaged shard's failures come together, and would look like an outage.
_MAX_LISTED = 100

StartPoll = Callable[[np.ndarray], Poll]  # takes the flags


@dataclass(frozen=True)
class MicroBatch:
    """Usually the whole global batch."""

    images: ImageBatch  # this rank's shard
    indices: np.ndarray  # [B]: all ranks' readable images, in gathered order
    sizes: list[int]  # of each rank's shard


class BatchIterator:
    """The order follows from the seed and the epoch alone, and so is the same on any number of ranks."""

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

    def from_step(self, start: int, start_poll: StartPoll | None = None) -> Iterator[list[MicroBatch]]:
        """The batches from zero-based step `start` to the end of the run. `start_poll` is called just before each."""
        return self._load(self._order(start), is_counted=True, start_poll=start_poll)

    def preview(self, steps: int) -> Iterator[list[MicroBatch]]:
        """The run's first batches. Their failures are counted when training comes to them."""
        return self._load(islice(self._order(0), steps), is_counted=False)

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
        return self._load(iter(np.array_split(order, len(order) // self.schedule.batch_size)), is_counted=True)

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

    def _load(
        self, batches: Iterator[np.ndarray], *, is_counted: bool, start_poll: StartPoll | None = None
    ) -> Iterator[list[MicroBatch]]:
        """A batch is read one step early, so that the ranks learn during that step which of its images have failed."""
        can_fail = self.loader.images.can_fail
        start_poll = start_poll or partial(Poll, get_global_gloo_group() if can_fail else None)
        for (batch, local, reasons, poll), _ in pairwise(self._read(batches, start_poll)):
            failed = batch[poll.flags()].tolist() if can_fail else []
            if is_counted and can_fail:
                self.failures.record(len(batch), {index: reasons.get(index) for index in failed})

            micro_batches = []
            for images, shards in zip(local, self._split(batch), strict=True):
                if failed:
                    shards = [shard[~np.isin(shard, failed)] for shard in shards]
                sizes = [len(shard) for shard in shards]
                if any(sizes):
                    micro_batches.append(MicroBatch(images, np.concatenate(shards), sizes))
            yield micro_batches

    def _read(
        self, batches: Iterator[np.ndarray], start_poll: StartPoll
    ) -> Iterator[tuple[np.ndarray, list[ImageBatch], dict[int, str], Poll]]:
        """Each batch [B], this rank's shards and failures, and the poll of all failures. An empty batch is last."""
        rank = get_rank(self.group)
        ahead, batches = tee(batches)  # The loader reads ahead.
        loaded = self.loader.load(shards[rank] for batch in ahead for shards in self._split(batch))
        for batch in chain(batches, [np.empty(0, np.int64)]):
            with self.waiting.running():
                local = list(islice(loaded, math.ceil(len(batch) / self.micro_batch_size)))
            reasons = dict(failure for images in local for failure in images.failures)
            flags = np.isin(batch, list(reasons)) if self.loader.images.can_fail else np.empty(0, bool)
            yield batch, local, reasons, start_poll(flags)


class ReadFailures:
    """Counts the images that training could not read, and stops it when that is most of them. The same on all ranks.

    `ids` names the images, and `blocks` says that they come in the order of those blocks. The reason for a failure
    stays on the rank that met it, until a message needs it.
    """

    def __init__(self, ids: Sequence[str], blocks: Blocks | None = None) -> None:
        self.failed_reads = 0
        self.indices: set[int] = set()  # of the images that have failed at least once
        self._latest: dict[int, str | None] = {}  # the failures of the last batch that had any
        self._ids = ids
        self._window: deque[tuple[int, dict[int, str | None]]] = deque()  # each batch's size and failures
        self._window_reads = 0
        self._window_failures = 0
        block_reads = 0 if blocks is None else _WINDOW_BLOCKS * int(np.diff(blocks.starts).max())
        self._min_reads = min(max(_MIN_READS, block_reads), len(ids))
        self._max_reads = max(_WINDOW_READS, block_reads)

    def record(self, batch_size: int, failures: dict[int, str | None]) -> None:
        """Add a batch, with each index that failed, and the reason if it was on this rank. Collective if it raises."""
        self._window.append((batch_size, failures))
        self._window_reads += batch_size
        self._window_failures += len(failures)
        while self._window_reads - self._window[0][0] >= self._max_reads:
            oldest_size, oldest_failures = self._window.popleft()
            self._window_reads -= oldest_size
            self._window_failures -= len(oldest_failures)
        if not failures:
            return
        self.failed_reads += len(failures)
        self.indices |= failures.keys()
        self._latest = failures

        tried = min(self._window_reads, len(self._ids))
        if tried >= self._min_reads and 2 * self._window_failures > tried:
            recent = {index: reason for _, failed in self._window for index, reason in failed.items()}
            check_mostly_readable(self._ids, list(_gather_reasons(recent).items()), tried)

    def describe_latest(self) -> str:
        """An id that has failed in this attempt, and the reason. Collective."""
        index, reason = min(_gather_reasons(self._latest).items())
        return f"{self._ids[index]}: {reason}"

    def summary(self) -> dict[str, Any]:
        listed = [self._ids[index] for index in sorted(self.indices)[:_MAX_LISTED]]
        return {"files": len(self.indices), "failed_reads": self.failed_reads, "ids": listed}

    def state_dict(self) -> dict[str, Tensor]:
        if not self.indices:
            return {}
        return {"indices": torch.tensor(sorted(self.indices)), "failed_reads": torch.tensor(self.failed_reads)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state:
            self.indices = set(state["indices"].tolist())
            self.failed_reads = int(state["failed_reads"])


def _gather_reasons(failures: dict[int, str | None]) -> dict[int, str]:
    parts = generalized_all_gather({index: reason for index, reason in failures.items() if reason is not None})
    reasons = {index: reason for part in parts for index, reason in part.items()}
    return {index: reasons[index] for index in failures}


def shuffled_blocks(options: TrainSettings, images: Images) -> Blocks | None:
    """The blocks to shuffle, or None to shuffle all images."""
    if options.shuffle != "blocks":
        return None
    blocks = images.blocks()
    return replace(blocks, window=options.shuffle_window or blocks.window)
