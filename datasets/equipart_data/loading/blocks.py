"""Runs of images that are stored together, and the cache that keeps a run while its images are in use."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError

BLOCK_IMAGES = 100  # unless the storage has blocks of its own
WINDOW_BLOCKS = 128
WINDOW_BYTES = 2**30

Fetched = bytes | Path | str  # an image's file, or the reason why it cannot be had
Fetch = Callable[[np.ndarray], list[Fetched]]  # indices [N] -> their files


@dataclass(frozen=True, eq=False)
class Blocks:
    """A set's images cut into runs that are stored together, for an order that reads nearly sequentially.

    Args:
        starts: int64 `[M + 1]`, the first image of each of the M blocks, and then the number of images.
        window: how many blocks are in use at a time. Their images are mixed.
    """

    starts: np.ndarray
    window: int = WINDOW_BLOCKS

    def __post_init__(self) -> None:
        if self.window < 1:
            raise DataError(f"window must be at least 1 block, not {self.window}")
        if len(self.starts) < 2 or self.starts[0] != 0 or (np.diff(self.starts) < 1).any():
            raise DataError("starts must rise from 0 to the number of images")

    def __len__(self) -> int:
        return len(self.starts) - 1


def block_numbers(blocks: Blocks, indices: np.ndarray) -> np.ndarray:
    """The block `[N]` of each of the images `indices` `[N]`."""
    return np.searchsorted(blocks.starts, indices, side="right") - 1


@dataclass(eq=False)
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    files: list[Fetched] | None = None
    num_bytes: int = 0
    num_taken: int = 0


class BlockCache:
    """Fetches each of the `blocks` once and whole, whichever threads ask for its images.

    A block is dropped when as many images were taken from it as it holds, or when it is the one used longest ago
    and the cache is over `max_bytes`.
    """

    def __init__(self, fetch: Fetch, blocks: Blocks, max_bytes: int) -> None:
        self._fetch = fetch
        self._blocks = blocks
        self._max_bytes = max_bytes
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, indices: np.ndarray) -> list[Fetched]:
        """The files of the images `indices` [N]."""
        numbers = block_numbers(self._blocks, indices)
        files: dict[int, Fetched] = {}
        for block in dict.fromkeys(numbers.tolist()):
            wanted = indices[numbers == block].tolist()
            whole = self._take_block(block, len(wanted))
            files |= {index: whole[index - self._blocks.starts[block]] for index in wanted}
        return [files[index] for index in indices.tolist()]

    def _take_block(self, block: int, num_taken: int) -> list[Fetched]:
        with self._lock:
            entry = self._entries.setdefault(block, _Entry())
            self._entries.move_to_end(block)
        with entry.lock:
            if entry.files is None:
                entry.files = self._fetch(np.arange(*self._blocks.starts[block : block + 2]))
                entry.num_bytes = sum(len(file) for file in entry.files if isinstance(file, bytes))
                self._make_room(block)
        with self._lock:
            entry.num_taken += num_taken
            if entry.num_taken >= len(entry.files):
                self._entries.pop(block, None)
        return entry.files

    def _make_room(self, newest: int) -> None:
        with self._lock:
            excess = sum(entry.num_bytes for entry in self._entries.values()) - self._max_bytes
            for block, entry in list(self._entries.items()):
                if excess <= 0:
                    break
                if block != newest and entry.num_bytes:
                    excess -= entry.num_bytes
                    del self._entries[block]
