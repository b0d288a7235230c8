"""The images of one split of a set of shards."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from equipart_data.loading.decoding import Decoder
from equipart_data.loading.fetching import FetchedImages, Fetcher, file_or_raise
from equipart_data.loading.ids import PackedIds
from equipart_data.loading.image_blocks import WINDOW_BLOCKS, WINDOW_BYTES, Blocks, Fetched
from equipart_data.loading.images import printable
from equipart_data.sources.shards.index_store import IndexStore
from equipart_data.sources.shards.indexing import IndexRequest
from equipart_data.sources.shards.merged_index import SplitIndex
from equipart_data.sources.shards.parquet_shards import named_file, named_files
from equipart_data.sources.shards.shard_formats import is_parquet, read_shard, unreachable
from equipart_data.sources.shards.shard_set import LOOSE_FILES
from equipart_data.sources.shards.storage import in_threads
from equipart_data.sources.source import no_images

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
    """`index` is that of `split` in what `request` gives. A pickle leaves it out, and loads it again."""

    def __init__(self, request: IndexRequest, split: str, index: SplitIndex, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._request = request
        self._split = split
        self._storage = request.found.storage
        self.is_remote = self._storage.is_remote
        if self.is_remote:
            self.num_probes = 16
        self._use(index)

    def _use(self, index: SplitIndex) -> None:
        self.ids = PackedIds(index.id_text, index.id_starts)
        self.num_bytes = int(index.num_bytes[0])
        self.is_packed = bool(index.shard_is_packed.any())
        self._shards = [self._request.found.shards[number] for number in index.shard_numbers]
        self._index = index
        self._fetchers: dict[int, Fetcher] = {}  # by process, as a fork must not inherit a lock
        self._named_files: dict[int, dict[int, list[str]]] = {}  # by shard and row group

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["ids", "_index", "_fetchers", "_named_files"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        index = self._request.load(IndexStore(self._storage.folder), lambda _: None)
        if self._split not in index.splits:
            raise no_images(self._request.found.location, index.skipped)
        self._use(index.splits[self._split])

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
        """Returns the version of the image's shard, its place in it, and the times of any file that it names."""
        part = self._part_of(index)
        shard = self._shards[part]
        location = self._index.locations[index].tolist()
        stamp = f"{self._storage.location(shard.name)} {shard.size} {shard.version} {location}"
        if not is_parquet(shard.name):
            return stamp
        column = self._request.wanted.image_column
        stamp += f" {column}"
        with suppress(OSError, ValueError):  # Reading the image gives the reason.
            if not self.is_remote and part not in self._named_files:
                self._named_files[part] = {}  # A damaged shard is tried once.
                self._named_files[part] = named_files(self._storage, shard, column)
            if (paths := self._named_files.get(part, {}).get(location[0])) and paths[location[1]]:
                status = named_file(self._storage, shard, paths[location[1]]).stat()
                stamp += f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return stamp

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
        is_packed = self._index.shard_is_packed[part]
        return read_shard(self._storage, shard, locations, self._request.wanted, is_packed=is_packed)

    def _read_loose(self, index: int) -> Fetched:
        try:
            return self._storage.read_ranges(self.ids[index], [(0, int(self._index.locations[index, 1]))])[0]
        except (OSError, ValueError) as error:
            return unreachable(error)
