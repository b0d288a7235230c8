"""The shards that a folder, a pattern or a URL stands for."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.ids import printable
from equipart_data.sources.folder import IMAGE_SUFFIXES, in_hidden_folder, is_litter, looks_like_image, why_unused
from equipart_data.sources.locations import absolute, expand_ranges, is_pattern, is_url
from equipart_data.sources.shards.card import CARD_NAME, MAX_CARD_BYTES, find_default_subset
from equipart_data.sources.shards.formats import describe_unreachable, is_shard, tar_beside
from equipart_data.sources.shards.storage import AccessError, Storage, StoredFile
from equipart_data.sources.tables.metadata import METADATA_NAMES
from equipart_data.threads import in_threads

LOOSE_FILES = StoredFile("", 0, "")  # An object store's image files count as one shard. A location is (version, size).
MAX_STRAY_IMAGES = 20  # A folder of shards may have a few pictures, as for its README.
STRAY_REASON = "an image file among shards"

Found = Mapping[str, StoredFile | None]  # as `Storage.find` gives them


@dataclass(frozen=True)
class ShardSet:
    """The shards that `location` stands for, in order."""

    location: str
    storage: Storage
    shards: list[StoredFile]
    skipped: list[tuple[str, str]]
    is_one_file: bool = False
    loose_files: Sequence[StoredFile] = ()  # an object store's files, if they take the place of shards
    splits: Mapping[str, str] = field(default_factory=dict)  # of the shards, if a card declares them
    notes: Sequence[str] = ()


def find_shards(location: str | Path) -> ShardSet:
    """For one shard, a pattern or a URL."""
    location = absolute(location)
    try:
        if is_url(location) or not Path(location).exists():
            if is_pattern(location):
                return _find_by_pattern(location)
            if not is_shard(location):
                return _find_in_store(location)
        folder, _, name = location.rpartition("/")
        storage = Storage(folder)
        return ShardSet(location, storage, [storage.stat(name)], [], is_one_file=True)
    except FileNotFoundError:
        raise DataError(f"{location} does not exist") from None
    except OSError as error:
        raise DataError(f"{location} cannot be read: {describe_unreachable(error)}") from None


def shards_among(location: str, storage: Storage, files: Found) -> ShardSet:
    """The shards among `files`, with 2 before 10. Whatever else may hold images is skipped, and so is a lost shard."""
    names = []
    skipped = []
    has_pyarrow = importlib.util.find_spec("pyarrow") is not None
    for name in sorted(files, key=_natural_key):
        file_name = name.rpartition("/")[2].lower()
        if is_litter(name) or file_name in METADATA_NAMES:
            continue
        if not is_shard(name):
            if looks_like_image(file_name, None, lambda: False):
                skipped.append((printable(name), why_unused(file_name, None) or STRAY_REASON))
        elif in_hidden_folder(name):
            skipped.append((printable(name), "in a hidden folder"))
        elif tar_beside(name) in files and not has_pyarrow:
            skipped.append((printable(name), "if it holds images, pip install pyarrow"))
        else:
            names.append(name)
    shards, lost = _stat(storage, {name: files[name] for name in names})
    return ShardSet(location, storage, shards, lost + skipped)


def with_card(found: ShardSet) -> ShardSet:
    """A whole folder's shards, as its README.md declares them."""
    storage = found.storage
    try:
        (card,) = storage.read_ranges(CARD_NAME, [(0, min(storage.stat(CARD_NAME).size, MAX_CARD_BYTES))])
    except OSError:
        return found
    subset = find_default_subset(card, storage.folder, [shard.name for shard in found.shards])
    if subset is None:
        return found
    return replace(
        found,
        shards=[shard for shard in found.shards if shard.name in subset.splits],
        skipped=found.skipped + subset.skipped,
        splits={shard: split for shard, split in subset.splits.items() if split},
        notes=subset.notes,
    )


def outweigh(shards: Sequence[StoredFile], images: Sequence[StoredFile]) -> bool:
    return bool(shards) and sum(file.size for file in shards) >= 2 * sum(file.size for file in images)


def _find_by_pattern(location: str) -> ShardSet:
    parts = location.split("/")
    depth = next(number for number, part in enumerate(parts) if is_pattern(part))
    storage = Storage("/".join(parts[:depth]))
    names = expand_ranges("/".join(parts[depth:]))
    files: Found = dict.fromkeys(names)
    if is_pattern(names[0]):
        files = {name: file for pattern in names for name, file in storage.find(pattern).items()}
    found = shards_among(location, storage, files)
    if not found.shards:
        raise DataError(f"{location} does not exist, and as a pattern it matches no zip, tar or Parquet file")
    return found


def _find_in_store(location: str) -> ShardSet:
    storage = Storage(location)
    try:
        files = {name: file for name, file in sorted(storage.find().items()) if not is_litter(name)}
    except AccessError as error:  # A file's signature does not let it be listed.
        raise AccessError(f"{error}. It is listed as a folder, as its path names no zip, tar or Parquet file") from None
    if not files:
        raise DataError(f"{location} is neither a folder with files nor a zip, tar or Parquet file")
    images = {name: file for name, file in files.items() if name.lower().endswith(IMAGE_SUFFIXES)}
    if len(images) <= MAX_STRAY_IMAGES:
        found = shards_among(location, storage, files)
        if outweigh(found.shards, _stat(storage, images)[0]):
            return with_card(found) if CARD_NAME in files else found
    loose, lost = _stat(storage, files)
    tables = [name for name in files if tar_beside(name) and name.rpartition("/")[2] not in METADATA_NAMES]
    lost += [(name, "a Parquet file among image files; name it as the source to read it") for name in tables]
    return ShardSet(location, storage, [LOOSE_FILES], lost, loose_files=loose)


def _stat(storage: Storage, files: Found) -> tuple[list[StoredFile], list[tuple[str, str]]]:
    """The files that exist, and (id, reason) for the others."""

    def stat(name: str) -> StoredFile | None:
        try:
            return storage.stat(name)
        except FileNotFoundError:
            return None

    unknown = [name for name, file in files.items() if file is None]
    results = in_threads(stat, unknown) if storage.is_remote else map(stat, unknown)
    files = {**files, **dict(zip(unknown, results, strict=True))}
    lost = [(printable(name), "file not found") for name, file in files.items() if file is None]
    return [file for file in files.values() if file is not None], lost


def _natural_key(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name), name
