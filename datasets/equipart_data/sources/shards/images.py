"""The images of one split of a set of shards."""

import copy
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from equipart_data.decoding.decoder import Decoder
from equipart_data.errors import DataError
from equipart_data.identity import Parts
from equipart_data.ids import PackedIds, printable
from equipart_data.images import FetchedImages
from equipart_data.loading.blocks import WINDOW_BLOCKS, WINDOW_BYTES, Blocks, Fetch, Fetched
from equipart_data.sources.shards.find import LOOSE_FILES
from equipart_data.sources.shards.formats import describe_unreachable, is_parquet, read_shard
from equipart_data.sources.shards.index import SplitIndex
from equipart_data.sources.shards.indexing import IndexRequest, IndexStore
from equipart_data.sources.shards.parquet import list_named_files, named_file
from equipart_data.sources.shards.storage import AccessError
from equipart_data.sources.source import no_images
from equipart_data.threads import in_threads

_MIN_WINDOW_BLOCKS = 2
_SAMPLE_BYTES = 2**28  # of blocks that are read whole to look at a few images
_MIN_SAMPLE_BLOCKS = 2


class ShardImages(FetchedImages):
    """`index` is that of `split` in what `request` gives. A pickle leaves it out, and loads it again."""

    def __init__(self, request: IndexRequest, split: str, index: SplitIndex, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._request = request
        self._split = split
        self._rows: np.ndarray | None = None  # of the split, if these are only some of its images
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
        self._fetchers: dict[int, Fetch] = {}  # by process, as a fork must not inherit a lock
        self._named_files: dict[int, dict[int, list[str]]] = {}  # by shard and row group

    def __copy__(self) -> Self:
        """A copy shares the index. Without this it would load it again, or list the shards if it cannot be stored."""
        images = object.__new__(type(self))
        vars(images).update(vars(self))
        return images

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["ids", "_index", "_fetchers", "_named_files"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        index = self._request.load(IndexStore(self._storage.folder))
        if self._split not in index.splits:
            raise no_images(self._request.found.location, index.skipped)
        whole = index.splits[self._split]
        self._use(whole if self._rows is None else whole.take(self._rows))

    def take(self, rows: np.ndarray) -> Self:
        """Returns the images at the ascending `rows` [N]. They must have no cache yet."""
        images = copy.copy(self)
        images._rows = rows if self._rows is None else self._rows[rows]
        images._use(self._index.take(rows))
        return images

    def content(self, index: int) -> bytes | Path:
        """Returns the file of image `index`."""
        index = range(len(self))[index]
        if self.is_packed:
            if os.getpid() not in self._fetchers:
                self._fetchers = {os.getpid(): self.fetcher(None, _SAMPLE_BYTES)}
            (file,) = self._fetchers[os.getpid()](np.array([index]))
        else:
            (file,) = self._read_part(self._part_of(index), [index])
        if isinstance(file, str):
            raise DataError(file)
        return file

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
                self._named_files[part] = list_named_files(self._storage, shard, column)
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

    def parts(self) -> Parts:
        """Returns the shards, each of which may get lost by itself."""
        index = self._index
        names = [printable(shard.name) for shard in self._shards]
        counts = np.diff(index.shard_starts).tolist()
        return Parts("shard", names, counts, index.shard_checksums.tolist(), np.diff(index.block_starts).tolist())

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
            return list(in_threads(self._read_loose, indices))
        locations = self._index.locations[indices].tolist()
        is_packed = self._index.shard_is_packed[part]
        return read_shard(self._storage, shard, locations, self._request.wanted, is_packed=is_packed)

    def _read_loose(self, index: int) -> Fetched:
        try:
            return self._storage.read_ranges(self.ids[index], [(0, int(self._index.locations[index, 1]))])[0]
        except AccessError:
            raise
        except (OSError, ValueError) as error:
            return describe_unreachable(error)
