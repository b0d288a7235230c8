"""Opens a set of shards as a source."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from equipart_data.decoding.decoder import Decoder
from equipart_data.errors import DataError, MissingExtraError, RefusalError
from equipart_data.ids import printable
from equipart_data.sources.folder import scan
from equipart_data.sources.shards.find import (
    MAX_STRAY_IMAGES,
    STRAY_REASON,
    ShardSet,
    outweigh,
    shards_among,
    with_card,
)
from equipart_data.sources.shards.formats import SHARD_SUFFIXES, is_shard
from equipart_data.sources.shards.images import ShardImages
from equipart_data.sources.shards.indexing import IndexRequest, IndexStore
from equipart_data.sources.shards.listing import Wanted
from equipart_data.sources.shards.storage import Storage
from equipart_data.sources.source import Source, Split, no_images, order_splits
from equipart_data.threads import in_threads


def load_shards_in_folder(
    folder: Path, images: list[str], skipped: list[tuple[str, str]], load: Callable[[ShardSet], Source]
) -> Source | None:
    """The folder's shards as a source, unless its `images` are more than a few strays among them."""
    if len(images) > MAX_STRAY_IMAGES:
        return None
    storage = Storage(str(folder.absolute()))
    names, unusable = scan(folder, suffixes=SHARD_SUFFIXES)
    found = shards_among(storage.folder, storage, dict.fromkeys(names))
    if not outweigh(found.shards, [storage.stat(name) for name in images]):
        return None
    others = dict(skipped) | {name: reason for name, reason in unusable if is_shard(name)}
    for name in names:
        others.pop(printable(name), None)
    others |= dict.fromkeys(map(printable, images), STRAY_REASON)
    try:
        source = load(with_card(replace(found, skipped=[*found.skipped, *others.items()])))
    except DataError as error:
        if isinstance(error, MissingExtraError | RefusalError) or not images:
            raise
        return None
    # The images may have been unpacked from the archive beside them.
    return source if sum(len(split.images) for split in source.splits.values()) > 2 * len(images) else None


def load_shards(found: ShardSet, decoder: Decoder, labels: bool | None, wanted: Wanted, fresh: bool) -> Source:
    """Reads the index, or builds and stores it. With `fresh`, it is built in any case."""
    if not found.shards:
        raise no_images(found.location, found.skipped)
    if not found.loose_files:
        found = replace(found, shards=list(in_threads(found.storage.with_sample, found.shards)))
    request = IndexRequest(found, labels, wanted)
    store = IndexStore(found.storage.folder, fresh=fresh)
    index = request.load(store)
    skipped = found.skipped + index.skipped
    if not index.splits:
        raise no_images(found.location, index.skipped + found.skipped)
    splits = {}
    for name, split_index in index.splits.items():
        images = ShardImages(request, name, split_index, decoder)
        splits[name] = Split(images, split_index.labels if len(split_index.labels) else None)
    notes = [*found.notes, *filter(None, [store.problem])]
    return Source(order_splits(splits), index.classes, skipped, notes)
