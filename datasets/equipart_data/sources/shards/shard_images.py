"""The images of one split of a set of shards."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from equipart_data.loading.decoding import Decoder
from equipart_data.loading.fetching import FetchedImages, Fetcher, file_or_raise
from equipart_data.loading.ids import PackedIds
from equipart_data.loading.image_blocks import WINDOW_BLOCKS, WINDOW_BYTES, Blocks, Fetched
from equipart_data.loading.images import printable
from equipart_data.sources.shards.merged_index import SplitIndex
from equipart_data.sources.shards.shard_formats import read_shard, unreachable
from equipart_data.sources.shards.storage import Storage, StoredFile, in_threads

LOOSE_FILES = StoredFile("", 0, "")  # An object store's image files count as one shard. A location is (version, size).

_MIN_WINDOW_BLOCKS = 2
_SAMPLE_BYTES = 2**28  # of blocks that are read whole to look at a few images
_MIN_SAMPLE_BLOCKS = 2


@dataclass(frozen=True)
class Outline:
    """What is enough to recognise a split's shards later. It holds nothing for each image, and is fit for JSON."""

    shards: dict[str, list[int]]  # name -> [number of images, checksum]
    block_sizes: list[int]
    fingerprint: str


class ShardImages(FetchedImages):
    def __init__(self, storage: Storage, shards: Sequence[StoredFile], index: SplitIndex, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.ids = PackedIds(index.id_text, index.id_starts)
        self.num_bytes = int(index.num_bytes[0])
        self.is_remote = storage.is_remote
        self.is_packed = bool(index.shard_is_packed.any())
        if self.is_remote:
            self.num_probes = 16
        self._storage = storage
        self._shards = [shards[number] for number in index.shard_numbers]
        self._index = index
        self._fetchers: dict[int, Fetcher] = {}  # by process, as a fork must not inherit a lock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fetchers": {}}

    def content(self, index: int) -> bytes | Path:
        """Returns the file of image `index`."""
        index = range(len(self))[index]
        if not self.is_packed:
            return file_or_raise(self._read_part(self._part_of(index), [index])[0])
        if os.getpid() not in self._fetchers:
            self._fetchers = {os.getpid(): Fetcher(self, None, _SAMPLE_BYTES)}
        return file_or_raise(self._fetchers[os.getpid()].files([index])[0])

    def fetch(self, indices: np.ndarray) -> list[Fetched]:
        files: list[Fetched] = [""] * len(indices)
        parts = np.searchsorted(self._index.shard_starts, indices, side="right") - 1
        groups = [np.flatnonzero(parts == part) for part in np.unique(parts)]

        def read(positions: np.ndarray) -> list[Fetched]:
            return self._read_part(parts[positions[0]], indices[positions].tolist())

        results = in_threads(read, groups) if self.is_remote else map(read, groups)
        for positions, result in zip(groups, results, strict=True):
            for position, file in zip(positions.tolist(), result, strict=True):
                files[position] = file
        return files

    def stamp(self, index: int) -> str:
        """Returns the version of the image's shard, and the image's place in it."""
        shard = self._shards[self._part_of(index)]
        return (
            f"{self._storage.location(shard.name)} {shard.size} {shard.version} {self._index.locations[index].tolist()}"
        )

    def fingerprint(self) -> str:
        """Returns a hash of the ids."""
        return self._index.id_hash.tobytes().hex()[:16]

    def blocks(self) -> Blocks:
        """Returns the row groups, the compressed shards, or else runs of 100 images."""
        starts = self._index.block_starts
        fitting = WINDOW_BYTES * (len(starts) - 1) // max(self.num_bytes, 1)
        return Blocks(starts, max(min(fitting, WINDOW_BLOCKS), _MIN_WINDOW_BLOCKS))

    def outline(self) -> Outline:
        index = self._index
        contents = np.stack([np.diff(index.shard_starts), index.shard_checksums], axis=1).tolist()
        names = [printable(shard.name) for shard in self._shards]
        return Outline(
            dict(zip(names, contents, strict=True)), np.diff(index.block_starts).tolist(), self.fingerprint()
        )

    def sample_indices(self, size: int) -> list[int]:
        """Returns a fixed sample. From a large set of blocks that must be read whole, it draws on a few of them."""
        if not self.is_packed or self.num_bytes <= _SAMPLE_BYTES:
            return super().sample_indices(size)
        starts = self._index.block_starts
        num_blocks = len(starts) - 1
        wanted = max(_SAMPLE_BYTES * num_blocks // (2 * self.num_bytes), _MIN_SAMPLE_BLOCKS)
        generator = np.random.default_rng(0)
        blocks = generator.permutation(num_blocks)[:wanted]
        candidates = np.concatenate([np.arange(starts[block], starts[block + 1]) for block in blocks])
        return [int(index) for index in generator.permutation(candidates)[:size]]

    def _part_of(self, index: int) -> int:
        return int(self._index.shard_starts.searchsorted(index, side="right")) - 1

    def _read_part(self, part: int, indices: list[int]) -> list[Fetched]:
        shard = self._shards[part]
        if shard == LOOSE_FILES:
            return in_threads(self._read_loose, indices)
        locations = self._index.locations[indices].tolist()
        return read_shard(self._storage, shard, locations, is_packed=self._index.shard_is_packed[part])

    def _read_loose(self, index: int) -> Fetched:
        try:
            return self._storage.read_ranges(self.ids[index], [(0, int(self._index.locations[index, 1]))])[0]
        except (OSError, ValueError) as error:
            return unreachable(error)
