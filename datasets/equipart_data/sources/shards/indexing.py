"""Lists many shards at once. Each listing is stored as it comes, so an interrupted pass resumes."""

import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from equipart_data.errors import DataError
from equipart_data.loading.loader import default_workers
from equipart_data.loading.workers import Chunk, WorkerPool
from equipart_data.sources.scan import Progress
from equipart_data.sources.shards.index_store import IndexStore, key_of
from equipart_data.sources.shards.listing import WHOLE_SHARD, Listing
from equipart_data.sources.shards.shard_formats import check_readable_in_place, is_parquet, list_shard, unreachable
from equipart_data.sources.shards.storage import Storage, StoredFile
from equipart_data.sources.tables import import_parquet

_MIN_BYTES_FOR_PROCESSES = 2**25
_REMOTE_THREADS = 8
_POLL_SECONDS = 0.5


class ShardLister:
    """`is_complete` says whether every shard could be opened. If not, the index is not worth keeping."""

    def __init__(
        self, storage: Storage, shards: Sequence[StoredFile], store: IndexStore, suffixes: tuple[str, ...] | None
    ) -> None:
        for shard in shards:
            check_readable_in_place(storage, shard)
        if any(is_parquet(shard.name) for shard in shards):
            import_parquet()
        self.is_complete = True
        self._storage = storage
        self._shards = shards
        self._store = store
        self._suffixes = suffixes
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
        return key_of(shard.name, self._suffixes), key_of(shard.size, shard.version)

    def _list(self, number: int) -> np.ndarray:
        """The listing's bytes, as the uint8 [N, 1, 1] that workers send."""
        count = partial(self._counts.__setitem__, number)
        try:
            listing = list_shard(self._storage, self._shards[number], self._suffixes, count)
        except OSError as error:
            raise DataError(unreachable(error)) from error
        return np.frombuffer(listing.to_bytes(), np.uint8).reshape(-1, 1, 1)

    def _finish(self, number: int, work: Listing | Future[Chunk], progress: Progress) -> Listing:
        if isinstance(work, Future):
            while wait([work], _POLL_SECONDS).not_done:
                progress(int(self._counts.sum()))
            work = self._keep(number, work.result())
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
