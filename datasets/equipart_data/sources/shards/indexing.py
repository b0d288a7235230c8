"""Builds the index of a set of shards. Each listing is stored as it comes, so an interrupted pass resumes.

The listings and the indexes are a cache in a folder of the user's. Any file there may be deleted.
"""

import hashlib
import json
import mmap
import os
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import SafetensorError

from equipart_data.errors import DataError, RefusalError
from equipart_data.identity import crc32
from equipart_data.loading.loader import default_workers
from equipart_data.loading.workers import Chunk, WorkerPool
from equipart_data.progress import Bar, progress_bar
from equipart_data.sources.shards.find import ShardSet
from equipart_data.sources.shards.formats import describe_unreachable, is_parquet, list_shard
from equipart_data.sources.shards.index import SourceIndex, merge_listings
from equipart_data.sources.shards.listing import WHOLE_SHARD, Listing, Members, Wanted
from equipart_data.sources.shards.storage import Storage, StoredFile
from equipart_data.sources.tables.columns import import_parquet
from equipart_data.sources.tables.metadata import METADATA_NAMES

FORMAT_VERSION = 2
FOLDER_VARIABLE = "EQUIPART_INDEX_DIR"

_MIN_BYTES_FOR_PROCESSES = 2**25
_REMOTE_THREADS = 8
_POLL_SECONDS = 0.5


def hash_key(*values: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values]).encode()).hexdigest()[:24]


class IndexStore:
    """The files for the shards below one folder. A `subject` has one file, which a new `version` replaces.

    With `fresh`, it finds only what it has saved itself.

    Attributes:
        problem: why something could not be stored, or None.
    """

    def __init__(self, source_folder: str, *, fresh: bool = False) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        root = Path(os.environ.get(FOLDER_VARIABLE) or cache / "equipart/index").expanduser()
        self.folder = root / hash_key(source_folder)
        self.problem: str | None = None
        self._fresh = fresh
        self._saved: Path | None = None

    def load_listing(self, subject: str, version: str) -> Listing | None:
        with suppress(OSError, EOFError, ValueError, zlib.error):
            stored_version, _, content = (self.folder / "shards" / subject).read_bytes().partition(b"\n")
            if stored_version == version.encode() and not self._fresh:
                return Listing.from_bytes(content)
        return None

    def save_listing(self, subject: str, version: str, content: bytes) -> None:
        stored = version.encode() + b"\n" + content
        self._write(self.folder / "shards", lambda path: path.write_bytes(stored), lambda _: subject)

    def load_index(self, subject: str, version: str) -> dict[str, np.ndarray] | None:
        """The arrays are memory-mapped, so the ranks of a node share them."""
        for path in self.folder.glob(f"{subject}.{version}.*"):
            if self._fresh and path != self._saved:
                continue
            with suppress(OSError, SafetensorError):
                if path.name == _index_name(subject, version, path):
                    return {name: tensor.numpy() for name, tensor in safetensors.torch.load_file(path).items()}
                path.unlink()
        return None

    def save_index(self, subject: str, version: str, arrays: dict[str, np.ndarray]) -> None:
        write = partial(safetensors.numpy.save_file, arrays)
        self._saved = self._write(self.folder, write, partial(_index_name, subject, version))
        for path in self.folder.glob(f"{subject}.*"):
            if path != self._saved:
                with suppress(OSError):
                    path.unlink()

    def _write(self, folder: Path, write: Callable[[Path], object], name: Callable[[Path], str]) -> Path | None:
        """Writes aside and renames. Checksums make up for the lack of a flush."""
        partial_file = folder / f"partial-{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write(partial_file)
            target = folder / name(partial_file)
            # An index with this name has the same bytes, and another node may have mapped it.
            if not (target.suffix == ".safetensors" and target.exists()):
                partial_file.replace(target)
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            self.problem = f"the index cannot be kept in {self.folder.parent} ({reason}); set {FOLDER_VARIABLE}"
            return None
        else:
            return target
        finally:
            with suppress(OSError):
                partial_file.unlink()


def _index_name(subject: str, version: str, path: Path) -> str:
    """It ends in the file's checksum. The file is read rather than mapped, to keep it out of this process's memory."""
    return f"{subject}.{version}.{crc32(path):08x}.safetensors"


@dataclass(frozen=True)
class IndexRequest:
    """All that decides an index. Ranks are sent this, so they use one list of shards and map one file."""

    found: ShardSet
    labels: bool | None
    wanted: Wanted

    def load(self, store: IndexStore) -> SourceIndex:
        """The stored index, or a new one."""
        found = self.found
        subject = hash_key(found.location, self.labels, vars(self.wanted))
        files = [(file.name, file.size, file.version) for file in found.loose_files or found.shards]
        version = hash_key(files, found.splits)
        arrays = store.load_index(subject, version)
        if arrays is not None:
            return SourceIndex.from_arrays(arrays)

        lister = ShardLister(found.storage, found.shards, store, self.wanted)
        with progress_bar("looking for images:") as bar:
            listings: Iterable[Listing] = lister.listings(bar)
            if found.loose_files:
                listings = [_list_loose_files(found, Members(found.location, self.wanted, bar.update))]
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

    def listings(self, bar: Bar) -> Iterator[Listing]:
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
                    yield self._finish(*pending.popleft(), bar)
            while pending:
                yield self._finish(*pending.popleft(), bar)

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
        return hash_key(shard.name, vars(self._wanted)), hash_key(shard.size, shard.version)

    def _list(self, number: int) -> np.ndarray:
        """The listing's bytes, as the uint8 [N, 1, 1] that workers send."""
        count = partial(self._counts.__setitem__, number)
        try:
            listing = list_shard(self._storage, self._shards[number], self._wanted, count)
        except OSError as error:
            raise DataError(describe_unreachable(error)) from error
        return np.frombuffer(listing.to_bytes(), np.uint8).reshape(-1, 1, 1)

    def _finish(self, number: int, work: Listing | Future[Chunk], bar: Bar) -> Listing:
        if isinstance(work, Future):
            while wait([work], _POLL_SECONDS).not_done:
                bar.update(int(self._counts.sum()))
            work = self._keep(number, work.result())
        if work.refusal:
            raise RefusalError(work.refusal)
        self._counts[number] = len(work.names)
        bar.update(int(self._counts.sum()))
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
