"""Builds the index of a set of shards. Each listing is stored as it comes, so an interrupted pass resumes."""

import mmap
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from equipart_data.errors import DataError
from equipart_data.loading.loader import default_workers
from equipart_data.loading.workers import Chunk, WorkerPool
from equipart_data.sources.metadata import METADATA_NAMES
from equipart_data.sources.refusal import RefusalError
from equipart_data.sources.scan import Progress
from equipart_data.sources.shards.index_store import IndexStore, key_of
from equipart_data.sources.shards.listing import WHOLE_SHARD, Listing, Members, Wanted
from equipart_data.sources.shards.merged_index import SourceIndex, merge_listings
from equipart_data.sources.shards.shard_formats import is_parquet, list_shard, unreachable
from equipart_data.sources.shards.shard_set import ShardSet
from equipart_data.sources.shards.storage import Storage, StoredFile
from equipart_data.sources.tables import import_parquet

_MIN_BYTES_FOR_PROCESSES = 2**25
_REMOTE_THREADS = 8
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class IndexRequest:
    """All that decides an index. Ranks are sent this, so they use one list of shards and map one file."""

    found: ShardSet
    labels: bool | None
    wanted: Wanted

    def load(self, store: IndexStore, progress: Progress) -> SourceIndex:
        """The stored index, or a new one."""
        found = self.found
        subject = key_of(found.location, self.labels, vars(self.wanted))
        files = [(file.name, file.size, file.version) for file in found.loose_files or found.shards]
        version = key_of(files, found.splits)
        arrays = store.load_index(subject, version)
        if arrays is not None:
            return SourceIndex.from_arrays(arrays)

        lister = ShardLister(found.storage, found.shards, store, self.wanted)
        listings: Iterable[Listing] = lister.listings(progress)
        if found.loose_files:
            listings = [_list_loose_files(found, Members(found.location, self.wanted, progress))]
        prefix_ids = not (found.is_one_file or found.loose_files)
        index = merge_listings(found.shards, listings, self.labels, found.splits, prefix_ids=prefix_ids)
        if lister.is_complete and index.splits:
            store.save_index(subject, version, index.to_arrays())
            arrays = store.load_index(subject, version)
        return index if arrays is None else SourceIndex.from_arrays(arrays)


def _list_loose_files(found: ShardSet, members: Members) -> Listing:
    def read(file: StoredFile, limit: int) -> bytes:
        # A request for each label file, or to look into each unknown file, would take too long.
        name = file.name.rpartition("/")[2]
        is_wanted = name in METADATA_NAMES or "." not in name
        return found.storage.read_ranges(file.name, [(0, min(limit, file.size))])[0] if is_wanted else b""

    for file in found.loose_files:
        if not file.name.endswith("/"):
            location = (zlib.crc32(file.version.encode()), file.size)
            members.add(file.name, file.size, file.size, location, partial(read, file))
    return members.finish(by_name=True)


class ShardLister:
    """`is_complete` says whether every shard could be opened. If not, the index is not worth keeping."""

    def __init__(self, storage: Storage, shards: Sequence[StoredFile], store: IndexStore, wanted: Wanted) -> None:
        if any(is_parquet(shard.name) for shard in shards):
            import_parquet()
        self.is_complete = True
        self._storage = storage
        self._shards = shards
        self._store = store
        self._wanted = wanted
        self._counts = np.frombuffer(mmap.mmap(-1, 8 * len(shards)), np.int64)  # of images; shared with the workers

    def listings(self, progress: Progress) -> Iterator[Listing]:
        """In the order of the shards. A few are made ahead."""
        with ExitStack() as stack:
            pools, num_ahead = self._start_pools()
            for pool in pools:
                stack.enter_context(closing(pool))
            pending: deque[tuple[int, Listing | Future[Chunk]]] = deque()
            for number in range(len(self._shards)):
                stored = self._store.load_listing(*self._keys(number))
                pending.append((number, stored or pools[number % len(pools)].submit([number])))
                if len(pending) > num_ahead:
                    yield self._finish(*pending.popleft(), progress)
            while pending:
                yield self._finish(*pending.popleft(), progress)

    def _start_pools(self) -> tuple[list[WorkerPool], int]:
        """tarfile needs a core for each shard, and an object store a thread. Also returns how many to list ahead."""
        pool = partial(WorkerPool, self._list, partial(torch.empty, dtype=torch.uint8), supervised=False)
        if self._storage.is_remote:
            return [pool(0) for _ in self._shards[:_REMOTE_THREADS]], 2 * _REMOTE_THREADS
        is_large = sum(shard.size for shard in self._shards) > _MIN_BYTES_FOR_PROCESSES
        num_processes = min(default_workers() + 1, len(self._shards)) if is_large else 0
        return [pool(num_processes)], 2 * num_processes

    def _keys(self, number: int) -> tuple[str, str]:
        shard = self._shards[number]
        return key_of(shard.name, vars(self._wanted)), key_of(shard.size, shard.version)

    def _list(self, number: int) -> np.ndarray:
        """The listing's bytes, as the uint8 [N, 1, 1] that workers send."""
        count = partial(self._counts.__setitem__, number)
        try:
            listing = list_shard(self._storage, self._shards[number], self._wanted, count)
        except OSError as error:
            raise DataError(unreachable(error)) from error
        return np.frombuffer(listing.to_bytes(), np.uint8).reshape(-1, 1, 1)

    def _finish(self, number: int, work: Listing | Future[Chunk], progress: Progress) -> Listing:
        if isinstance(work, Future):
            while wait([work], _POLL_SECONDS).not_done:
                progress(int(self._counts.sum()))
            work = self._keep(number, work.result())
        if work.refusal:
            raise RefusalError(work.refusal)
        self._counts[number] = len(work.names)
        progress(int(self._counts.sum()))
        return work

    def _keep(self, number: int, chunk: Chunk) -> Listing:
        (outcome,) = chunk.outcomes
        if not isinstance(outcome, str):
            content = chunk.pixels.numpy().tobytes()
            self._store.save_listing(*self._keys(number), content)
            return Listing.from_bytes(content)
        if self._storage.is_remote:  # A store that fails now may answer later, and the run would then change.
            location = self._storage.location(self._shards[number].name)
            raise DataError(outcome if location in outcome else f"{location} cannot be read: {outcome}")
        self.is_complete = False
        return Listing(skipped=[(WHOLE_SHARD, f"cannot be read: {outcome}")])
