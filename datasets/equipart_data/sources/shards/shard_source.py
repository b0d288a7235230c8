"""Opens a shard, a folder of shards, a pattern or a URL as a source."""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from equipart_data.errors import DataError, MissingExtraError
from equipart_data.loading.decoding import Decoder
from equipart_data.loading.images import printable
from equipart_data.sources.metadata import METADATA_NAMES
from equipart_data.sources.scan import IMAGE_SUFFIXES, Progress, is_litter, parse_suffixes, scan
from equipart_data.sources.shards.index_store import IndexStore, key_of
from equipart_data.sources.shards.indexing import ShardLister
from equipart_data.sources.shards.listing import Listing, Members
from equipart_data.sources.shards.merged_index import SourceIndex, merge_listings
from equipart_data.sources.shards.shard_formats import SHARD_SUFFIXES, is_parquet, is_shard, unreachable
from equipart_data.sources.shards.shard_images import LOOSE_FILES, ShardImages
from equipart_data.sources.shards.storage import (
    Storage,
    StoredFile,
    absolute,
    expand_ranges,
    in_threads,
    is_pattern,
    is_url,
)
from equipart_data.sources.source import Source, Split, no_images, order_splits

_MAX_STRAY_IMAGES = 20  # A folder of shards may have a few pictures, as for its README.
_STRAY_REASON = "an image file among shards"


@dataclass(frozen=True)
class ShardSet:
    """The shards that `location` stands for, in order."""

    location: str
    storage: Storage
    shards: list[StoredFile]
    skipped: list[tuple[str, str]]
    is_one_file: bool = False
    loose_files: Sequence[StoredFile] = ()  # an object store's files, if they take the place of shards


def find_shards(location: str | Path) -> ShardSet:
    """For one shard, a pattern or a URL."""
    location = absolute(location)
    try:
        if not is_url(location) and Path(location).exists():
            folder, _, name = location.rpartition("/")
        elif is_pattern(location):
            return _find_by_pattern(location)
        elif is_shard(location):
            folder, _, name = location.rpartition("/")
        else:
            return _find_in_store(location)
        storage = Storage(folder)
        return ShardSet(location, storage, [storage.stat(name)], [], is_one_file=True)
    except FileNotFoundError:
        raise DataError(f"{location} does not exist") from None
    except OSError as error:
        raise DataError(f"{location} cannot be read: {unreachable(error)}") from None


def shards_in_folder(
    folder: Path, images: list[str], skipped: list[tuple[str, str]], load: Callable[[ShardSet], Source]
) -> Source | None:
    """The folder's shards as a source, unless its `images` are more than a few strays among them."""
    if len(images) > _MAX_STRAY_IMAGES:
        return None
    storage = Storage(str(folder.absolute()))
    names, unusable = scan(folder, None, SHARD_SUFFIXES)
    found = _named_shards(storage.folder, storage, [name for name in names if Path(name).name not in METADATA_NAMES])
    if not _outweigh(found.shards, [storage.stat(name) for name in images]):
        return None
    others = dict(skipped) | {name: reason for name, reason in unusable if is_shard(name)}
    for name in names:
        others.pop(printable(name), None)
    others |= dict.fromkeys(map(printable, images), _STRAY_REASON)
    try:
        source = load(replace(found, skipped=[*found.skipped, *others.items()]))
    except DataError as error:
        if isinstance(error, MissingExtraError) or not images:
            raise
        return None
    # The images may have been unpacked from the archive beside them.
    return source if sum(len(split.images) for split in source.splits.values()) > 2 * len(images) else None


def _outweigh(shards: Sequence[StoredFile], images: Sequence[StoredFile]) -> bool:
    return bool(shards) and sum(file.size for file in shards) >= 2 * sum(file.size for file in images)


def _named_shards(location: str, storage: Storage, names: Sequence[str]) -> ShardSet:
    """Those that cannot be found are skipped."""

    def stat(name: str) -> StoredFile | tuple[str, str]:
        try:
            return storage.stat(name)
        except FileNotFoundError as error:
            return printable(name), unreachable(error)

    results = in_threads(stat, names) if storage.is_remote else list(map(stat, names))
    shards = [result for result in results if isinstance(result, StoredFile)]
    return ShardSet(location, storage, _in_order(shards), [result for result in results if isinstance(result, tuple)])


def load_shards(
    found: ShardSet, decoder: Decoder, labels: bool | None, suffixes: Sequence[str] | None, progress: Progress | None
) -> Source:
    """Reads the index, or builds and stores it."""
    if not found.shards:
        raise no_images(found.location, found.skipped)
    wanted = None if suffixes is None else parse_suffixes(suffixes)
    store = IndexStore(found.storage.folder)
    index = _index(found, store, labels, wanted, progress or (lambda _: None))
    skipped = found.skipped + index.skipped
    if not index.splits:
        raise no_images(found.location, skipped)
    splits = {}
    for name, split_index in index.splits.items():
        images = ShardImages(found.storage, found.shards, split_index, decoder)
        splits[name] = Split(images, split_index.labels if len(split_index.labels) else None)
    return Source(order_splits(splits), index.classes, skipped, [store.problem] if store.problem else [])


def _index(
    found: ShardSet, store: IndexStore, labels: bool | None, suffixes: tuple[str, ...] | None, progress: Progress
) -> SourceIndex:
    subject = key_of(found.location, labels, suffixes)
    version = key_of([(file.name, file.size, file.version) for file in found.loose_files or found.shards])
    arrays = store.load_index(subject, version)
    if arrays is not None:
        return SourceIndex.from_arrays(arrays)

    lister = ShardLister(found.storage, found.shards, store, suffixes)
    listings: Iterable[Listing] = lister.listings(progress)
    if found.loose_files:
        listings = [_list_loose_files(found, Members(suffixes, progress))]
    index = merge_listings(found.shards, listings, labels, prefix_ids=not (found.is_one_file or found.loose_files))
    if lister.is_complete and index.splits:
        store.save_index(subject, version, index.to_arrays())
        arrays = store.load_index(subject, version)
    return index if arrays is None else SourceIndex.from_arrays(arrays)


def _find_by_pattern(location: str) -> ShardSet:
    parts = location.split("/")
    depth = next(number for number, part in enumerate(parts) if is_pattern(part))
    storage = Storage("/".join(parts[:depth]))
    names = expand_ranges("/".join(parts[depth:]))
    if not is_pattern(names[0]):
        found = _named_shards(location, storage, [name for name in names if is_shard(name)])
    else:
        files = {file for pattern in names for file in storage.find(pattern)}
        found = ShardSet(location, storage, _in_order(file for file in files if is_shard(file.name)), [])
    if not found.shards:
        raise DataError(f"{location} does not exist, and as a pattern it matches no zip, tar or Parquet file")
    return found


def _find_in_store(location: str) -> ShardSet:
    storage = Storage(location)
    files = sorted((file for file in storage.find() if not is_litter(file.name)), key=lambda file: file.name)
    if not files:
        raise DataError(f"{location} is neither a folder with files nor a zip, tar or Parquet file")
    shards = _in_order(file for file in files if is_shard(file.name))
    loose = [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)]
    if len(loose) <= _MAX_STRAY_IMAGES and _outweigh(shards, loose):
        return ShardSet(location, storage, shards, [(file.name, _STRAY_REASON) for file in loose])
    return ShardSet(location, storage, [LOOSE_FILES], [], loose_files=files)


def _list_loose_files(found: ShardSet, members: Members) -> Listing:
    def read(file: StoredFile, limit: int) -> bytes:
        # A request for each label file, or to look into each unknown file, would take too long.
        name = file.name.rpartition("/")[2]
        is_wanted = name in METADATA_NAMES or "." not in name
        return found.storage.read_ranges(file.name, [(0, min(limit, file.size))])[0] if is_wanted else b""

    for file in found.loose_files:
        if not file.name.endswith("/"):
            members.add(file.name, file.size, (zlib.crc32(file.version.encode()), file.size), partial(read, file))
    return members.finish(by_name=True)


def _in_order(files: Iterable[StoredFile]) -> list[StoredFile]:
    """Sorted with 2 before 10, and without the table that img2dataset writes beside each tar file."""
    by_name = {file.name: file for file in files if not is_litter(file.name)}
    names = [name for name in by_name if not (is_parquet(name) and f"{name.rpartition('.')[0]}.tar" in by_name)]
    return [by_name[name] for name in sorted(names, key=_natural_key)]


def _natural_key(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name), name
