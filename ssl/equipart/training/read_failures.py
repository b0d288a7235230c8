"""Counting the images that training could not read, and stopping when that is most of them."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.inputs import check_mostly_readable
from equipart_data import Blocks

_MIN_READS = 200  # before concluding that most images are unreadable
_WINDOW_READS = 2000  # Only the latest reads count, so that an outage late in a long run is noticed too.
_WINDOW_BLOCKS = 64  # In block order, one damaged shard's failures come together, and would look like an outage.
_MAX_LISTED = 100


class ReadFailures:
    """The same on all ranks. `ids` names the images, and `blocks` says that they come in the order of those blocks."""

    def __init__(self, ids: Sequence[str], blocks: Blocks | None = None) -> None:
        self.failed_reads = 0
        self.indices: set[int] = set()  # of the images that have failed at least once
        self.latest: str | None = None  # an id, and the reason
        self._ids = ids
        self._window: deque[tuple[int, dict[int, str]]] = deque()  # each batch's size and failures
        self._window_reads = 0
        self._window_failures = 0
        block_reads = 0 if blocks is None else _WINDOW_BLOCKS * int(np.diff(blocks.starts).max())
        self._min_reads = min(max(_MIN_READS, block_reads), len(ids))
        self._max_reads = max(_WINDOW_READS, block_reads)

    def record(self, batch_size: int, failures: dict[int, str]) -> None:
        """Add a batch, with the reason for each index that failed."""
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
        index = min(failures)
        self.latest = f"{self._ids[index]}: {failures[index]}"

        tried = min(self._window_reads, len(self._ids))
        if tried >= self._min_reads and 2 * self._window_failures > tried:
            recent = {index: reason for _, failed in self._window for index, reason in failed.items()}
            check_mostly_readable(self._ids, list(recent.items()), tried)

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
