"""Global batches, cut into pieces and then into the ranks' shares."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch.distributed import ProcessGroup

from equipart.clusters.embed import check_mostly_readable
from equipart.distributed import generalized_all_gather, get_rank, get_world_size, share
from equipart.training.timeline import Timeline
from equipart_data import ImageBatch, Loader, epoch_batches

_FAIR_TRIAL = 200  # images to try before concluding that most are unreadable


@dataclass(frozen=True)
class Piece:
    """A global micro-batch; usually the whole batch."""

    images: ImageBatch  # this rank's share
    indices: np.ndarray  # [rows]: all ranks' readable images, in gathered order
    sizes: list[int]  # rows per rank


class Feed:
    def __init__(
        self, loader: Loader, timeline: Timeline, *, seed: int, piece_size: int | None, group: ProcessGroup | None
    ) -> None:
        self.loader, self.timeline, self.seed, self.group = loader, timeline, seed, group
        self.piece_size = piece_size or timeline.batch_size
        self.seconds_waited = 0.0
        self._failures: dict[int, str] = {}
        self._tried = 0

    def steps(self, start: int) -> Iterator[list[Piece]]:
        """The batches that follow `start` steps."""
        timeline = self.timeline
        first_epoch, position = divmod(start, timeline.steps_per_epoch)

        def batches() -> Iterator[np.ndarray]:
            for epoch in range(first_epoch, timeline.epochs):
                yield from self._epoch(epoch)[: timeline.steps_per_epoch]

        return self._load(lambda: islice(batches(), position, None))

    def whole_data(self) -> Iterator[list[Piece]]:
        """Every image once, shuffled so that batch statistics are those of training."""
        order = np.concatenate(self._epoch(0))
        return self._load(lambda: iter(np.array_split(order, len(order) // self.timeline.batch_size)))

    def _epoch(self, epoch: int) -> list[np.ndarray]:
        return epoch_batches(self.timeline.num_images, self.timeline.batch_size, seed=self.seed, epoch=epoch)

    def _cut(self, batch: np.ndarray) -> list[list[np.ndarray]]:
        """Indices by piece and rank. Pieces are even, because batch norm cannot work with a remainder of one."""
        ranks = get_world_size(self.group)
        pieces = np.array_split(batch, math.ceil(len(batch) / self.piece_size))
        return [[piece[share(len(piece), rank, ranks)] for rank in range(ranks)] for piece in pieces]

    def _load(self, batches: Callable[[], Iterator[np.ndarray]]) -> Iterator[list[Piece]]:
        """`batches` is run twice, because the loader reads ahead."""
        rank = get_rank(self.group)
        loaded = self.loader.load(shares[rank] for batch in batches() for shares in self._cut(batch))
        for batch in batches():
            pieces, start = self._cut(batch), time.perf_counter()
            mine = list(islice(loaded, len(pieces)))
            if self.loader.images.can_fail:
                failed = self._share_failures(mine, len(batch))
                pieces = [[indices[~np.isin(indices, failed)] for indices in shares] for shares in pieces]
            self.seconds_waited += time.perf_counter() - start
            yield [
                Piece(images, np.concatenate(shares), [len(indices) for indices in shares])
                for images, shares in zip(mine, pieces, strict=True)
                if any(map(len, shares))
            ]

    def _share_failures(self, mine: list[ImageBatch], rows: int) -> list[int]:
        """The images of this batch that some rank could not read."""
        everyone = generalized_all_gather([failure for images in mine for failure in images.failures])
        failures = dict(failure for theirs in everyone for failure in theirs)
        self._failures |= failures
        self._tried = min(self._tried + rows, self.timeline.num_images)
        if failures and self._tried >= min(_FAIR_TRIAL, self.timeline.num_images):
            check_mostly_readable(self.loader.images.ids, list(self._failures.items()), self._tried)
        return list(failures)
