"""Images whose files the rank fetches for its workers: from an object store, or from a block that is read whole.

A forked worker could not share the rank's connections, nor a block with the other workers.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.loading.image_blocks import WINDOW_BYTES, BlockCache, Blocks, Fetched, block_numbers
from equipart_data.loading.images import DecodedImages, Images
from equipart_data.loading.worker_process import Read
from equipart_data.loading.workers import Fetch

FetchedItem = tuple[int, bytes | Path]  # (index, file)

_MIN_CACHE_BYTES = 2**26


class FetchedImages(DecodedImages):
    """A subclass defines `fetch` and `blocks`.

    Attributes:
        num_bytes: the size of all the images' files.
        is_remote: whether they are in an object store.
        is_packed: whether a whole block must be read to get one image.
    """

    num_bytes: int
    is_remote: bool
    is_packed: bool

    @abstractmethod
    def fetch(self, indices: np.ndarray) -> list[Fetched]:
        """The files of the images `indices` [N]. Several threads may call it at once."""

    @property
    def needs_block_order(self) -> bool:
        return (self.is_packed or self.is_remote) and self.num_bytes > WINDOW_BYTES

    def read_fetched(self, item: FetchedItem, max_side: int | None) -> np.ndarray:
        index, file = item
        return self._decode(index, max_side, file)


class Fetcher:
    """Turns indices into the items of `read_fetched`. `blocks` says that they come in the order of those blocks."""

    def __init__(self, images: FetchedImages, blocks: Blocks | None, max_bytes: int = WINDOW_BYTES) -> None:
        self._images = images
        self._blocks = blocks or images.blocks()
        if blocks is not None:  # Two windows overlap where an epoch ends.
            max_bytes = max(2 * blocks.window * images.num_bytes // len(blocks), _MIN_CACHE_BYTES)
        fits_in_memory = images.num_bytes <= max_bytes
        self._cache = None
        if blocks is not None or images.is_packed or (images.is_remote and fits_in_memory):
            self._cache = BlockCache(self._load_block, max_bytes)

    def __call__(self, indices: Sequence[int]) -> list[FetchedItem | str]:
        files = self.files(indices)
        return [file if isinstance(file, str) else (index, file) for index, file in zip(indices, files, strict=True)]

    def files(self, indices: Sequence[int]) -> list[Fetched]:
        if self._cache is None:
            return self._images.fetch(np.array(indices, dtype=np.int64))
        by_block: dict[int, list[int]] = {}
        for index, block in zip(indices, block_numbers(self._blocks, indices).tolist(), strict=True):
            by_block.setdefault(block, []).append(index)
        files: dict[int, Fetched] = {}
        for block, members in by_block.items():
            first = int(self._blocks.starts[block])
            files.update(zip(members, self._cache.take(block, [index - first for index in members]), strict=True))
        return [files[index] for index in indices]

    def _load_block(self, block: int) -> list[Fetched]:
        return self._images.fetch(np.arange(*self._blocks.starts[block : block + 2]))


def reading_steps(images: Images, max_side: int | None, blocks: Blocks | None) -> tuple[Read, Fetch]:
    """What a worker does with an item, and how the rank turns indices into items."""
    if isinstance(images, FetchedImages) and (images.is_remote or images.is_packed or blocks is not None):
        return partial(images.read_fetched, max_side=max_side), Fetcher(images, blocks)
    return partial(images.read_reduced, max_side=max_side), list


def file_or_raise(fetched: Fetched) -> bytes | Path:
    if isinstance(fetched, str):
        raise DataError(fetched)
    return fetched
