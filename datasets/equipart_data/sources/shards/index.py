"""Joins the shards' listings into a few arrays for each split, which can be stored and memory-mapped."""

import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from equipart_data.ids import printable
from equipart_data.labels import ClassNames, order_classes, row_splits, split_in_name, split_name
from equipart_data.loading.blocks import BLOCK_IMAGES
from equipart_data.sources.layout import infer_layout, shard_splits
from equipart_data.sources.shards.formats import SHARD_SUFFIXES, is_parquet, tar_beside
from equipart_data.sources.shards.listing import Listing
from equipart_data.sources.shards.storage import StoredFile

_NO_BLOCK = -1

Place = tuple[str, str | None]  # (split, class name)


@dataclass(frozen=True, eq=False)
class SplitIndex:
    """The N images of a split, which come from S shards and form M blocks."""

    id_text: np.ndarray  # as in `PackedIds`
    id_starts: np.ndarray
    locations: np.ndarray  # [N, 2 or 4], as in the listings
    labels: np.ndarray  # [N], or [0] if there is none
    shard_starts: np.ndarray  # [S + 1]
    shard_numbers: np.ndarray  # [S]
    shard_is_packed: np.ndarray  # [S]
    shard_checksums: np.ndarray  # [S], of the ids and sizes of its images
    block_starts: np.ndarray  # [M + 1]
    num_bytes: np.ndarray  # [1]
    id_hash: np.ndarray  # [32]

    def take(self, rows: np.ndarray) -> "SplitIndex":
        """The index of the images at the ascending `rows` [R]."""
        lengths = np.diff(self.id_starts)
        is_member = np.zeros(len(lengths), bool)
        is_member[rows] = True
        text = self.id_text[is_member.repeat(lengths)]
        id_starts = np.append(0, lengths[rows].cumsum())
        shard_of = self.shard_starts.searchsorted(rows, side="right") - 1
        shards, shard_starts = np.unique(shard_of, return_index=True)
        # Other images from the same shards must not pass for these when a run resumes.
        id_checksums = [zlib.crc32(part.data) for part in np.split(text, id_starts[shard_starts[1:]])]
        packed_blocks = self.block_starts.searchsorted(rows, side="right")
        blocks = np.where(self.shard_is_packed[shard_of], packed_blocks, -(np.arange(len(rows)) // BLOCK_IMAGES))
        return SplitIndex(
            id_text=text,
            id_starts=id_starts,
            locations=self.locations[rows],
            labels=self.labels[rows] if len(self.labels) else self.labels,
            shard_starts=np.append(shard_starts, len(rows)),
            shard_numbers=self.shard_numbers[shards],
            shard_is_packed=self.shard_is_packed[shards],
            shard_checksums=self.shard_checksums[shards] ^ np.array(id_checksums),
            block_starts=np.concatenate([[0], np.flatnonzero(np.diff(blocks)) + 1, [len(rows)]]),
            num_bytes=np.array([int(self.num_bytes[0]) * len(rows) // len(lengths)]),
            id_hash=np.frombuffer(hashlib.sha256(text[:-1].data).digest(), np.uint8),
        )


@dataclass(frozen=True)
class SourceIndex:
    splits: dict[str, SplitIndex]
    classes: list[str]
    skipped: list[tuple[str, str]]

    def to_arrays(self) -> dict[str, np.ndarray]:
        header = {"splits": list(self.splits), "classes": self.classes, "skipped": self.skipped}
        arrays = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        for split, index in self.splits.items():
            arrays |= {f"{split}.{name}": array for name, array in vars(index).items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "SourceIndex":
        header = json.loads(arrays["header"].tobytes())
        splits = {}
        for split in header["splits"]:
            splits[split] = SplitIndex(**{name: arrays[f"{split}.{name}"] for name in SplitIndex.__annotations__})
        return cls(splits, header["classes"], [(name, reason) for name, reason in header["skipped"]])


@dataclass(frozen=True, eq=False)
class _Part:
    """A listing with no Python object per image. Its N images may belong to several splits."""

    number: int  # of the shard
    id_text: bytes  # with a zero byte after each id
    locations: np.ndarray  # [N, 2 or 4]
    blocks: np.ndarray  # [N], each image's block in the shard, or `_NO_BLOCK`
    folders: dict[str, int]  # with the number of images in each
    folder_of: np.ndarray  # [N], into `folders`
    labels: list[str | None]
    label_of: np.ndarray  # [N], into `labels`
    splits: list[str]  # as written in a column
    split_of: np.ndarray  # [N], into `splits`
    num_bytes: int


class _Piece(NamedTuple):
    """What a part of N images gives to one split."""

    part: _Part
    is_member: np.ndarray  # [N]: whether each image is in the split
    names: list[str | None]  # of classes
    name_of: np.ndarray  # [N], into `names`


def merge_listings(
    shards: Sequence[StoredFile],
    listings: Iterable[Listing],
    labels: bool | None,
    declared: Mapping[str, str],
    *,
    prefix_ids: bool,
) -> SourceIndex:
    """`declared` has the shards' splits if a card gives them. With `prefix_ids`, an id starts with its shard's name."""
    shard_names = {shard.name for shard in shards}
    parts = []
    skipped = []
    named_classes: dict[str, None] = {}
    class_names = ClassNames()
    for number, (shard, listing) in enumerate(zip(shards, listings, strict=True)):
        if listing.is_table and tar_beside(shard.name) in shard_names:
            continue
        shard_name = printable(shard.name)
        prefix = f"{shard_name}/" if prefix_ids else ""
        skipped += [(prefix + name if name else shard_name, reason) for name, reason in listing.skipped]
        named_classes |= dict.fromkeys(listing.classes)
        class_names.update(zip(listing.classes, listing.classes, strict=True))  # These are taken as they are spelt.
        if listing.names:
            parts.append(_compact(number, listing, prefix, class_names, has_folders=not is_parquet(shard.name)))

    has_written_labels = any(label is not None for part in parts for label in part.labels)
    counts = {shards[part.number].name: part.folders for part in parts}
    places = _place_folders(counts, labels, declared, has_written_labels)
    # A column can hold images out of training, but cannot bring in those of a test shard.
    in_train = [
        part for part in parts if any(split == "train" for split, _ in places[shards[part.number].name].values())
    ]
    by_cell = row_splits({cell for part in in_train for cell in part.splits})
    pieces: dict[str, list[_Piece]] = {}
    found_classes: set[str | None] = set()
    for part in parts:
        folder_splits, folder_classes = zip(*places[shards[part.number].name].values(), strict=True)
        names, name_of = (part.labels, part.label_of) if has_written_labels else (list(folder_classes), part.folder_of)
        found_classes.update(names)
        pairs, pair_of = np.unique(
            part.folder_of.astype(np.int64) * len(part.splits) + part.split_of, return_inverse=True
        )
        pair_splits = []
        for folder, cell in (divmod(pair, len(part.splits)) for pair in pairs.tolist()):
            pair_splits.append(
                by_cell[part.splits[cell]] if folder_splits[folder] == "train" else folder_splits[folder]
            )
        for split in dict.fromkeys(pair_splits):
            is_member = (np.array(pair_splits) == split)[pair_of]
            pieces.setdefault(split, []).append(_Piece(part, is_member, names, name_of))

    found = [] if labels is False else [name for name in found_classes if name is not None]
    classes = order_classes(found, list(named_classes)) if found else []
    return SourceIndex({split: _join(members, classes) for split, members in pieces.items()}, classes, skipped)


def _compact(number: int, listing: Listing, prefix: str, class_names: ClassNames, *, has_folders: bool) -> _Part:
    num_images = len(listing.names)
    folders = [name.rpartition("/")[0] for name in listing.names] if has_folders else [""] * num_images
    cells, label_of = _factorise(listing.labels)
    splits, split_of = _factorise(listing.splits) if listing.splits else ([""], np.broadcast_to(0, num_images))
    blocks = np.broadcast_to(_NO_BLOCK, num_images)
    if listing.block_sizes:
        blocks = np.repeat(np.arange(len(listing.block_sizes), dtype=np.int32), listing.block_sizes)
    return _Part(
        number,
        id_text=(prefix + f"\0{prefix}".join(listing.names) + "\0").encode(),
        locations=np.array(listing.locations, dtype=np.int64),
        blocks=blocks,
        folders=Counter(folders),
        folder_of=_factorise(folders)[1],
        labels=[class_names[cell] for cell in cells],
        label_of=label_of,
        splits=splits,
        split_of=split_of,
        num_bytes=listing.num_bytes,
    )


def _checksum(part: _Part) -> int:
    """Not of the first number of a location, which differs when the same files are packed again."""
    return zlib.crc32(part.locations[:, 1:].tobytes() + str(part.num_bytes).encode(), zlib.crc32(part.id_text))


def _factorise(values: list[str]) -> tuple[list[str], np.ndarray]:
    """The distinct values in order of appearance, and each value's position [N] among them."""
    positions = {value: position for position, value in enumerate(dict.fromkeys(values))}
    return list(positions), np.fromiter(map(positions.__getitem__, values), np.int32, len(values))


def _join(pieces: list[_Piece], classes: list[str]) -> SplitIndex:
    """The index of one split."""
    shard_starts = np.cumsum([0, *(piece.is_member.sum() for piece in pieces)])
    width = max(part.locations.shape[1] for part, *_ in pieces)
    locations = np.zeros((shard_starts[-1], width), np.int64)
    labels = np.empty(shard_starts[-1], np.int64)
    id_starts = np.zeros(shard_starts[-1] + 1, np.int64)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    text = bytearray()
    block_starts = []
    num_bytes = 0
    follows_packed = False
    for start, stop, (part, is_member, names, name_of) in zip(shard_starts, shard_starts[1:], pieces, strict=False):
        locations[start:stop, : part.locations.shape[1]] = part.locations[is_member]
        labels[start:stop] = np.array([numbers.get(name, -1) for name in names])[name_of[is_member]]
        id_bytes = np.frombuffer(part.id_text, np.uint8)
        id_lengths = np.diff(np.flatnonzero(id_bytes == 0), prepend=-1)
        id_starts[start + 1 : stop + 1] = len(text) + np.cumsum(id_lengths[is_member])
        text += id_bytes[np.repeat(is_member, id_lengths)].tobytes()
        num_bytes += part.num_bytes * int(stop - start) // len(is_member)

        is_packed = part.blocks[0] != _NO_BLOCK
        if is_packed:
            starts_block = np.diff(part.blocks[is_member], prepend=_NO_BLOCK) != 0
        else:  # As in a folder, so that the same images come in the same order.
            starts_block = np.arange(start, stop) % BLOCK_IMAGES == 0
            starts_block[0] |= follows_packed
        block_starts.append(start + np.flatnonzero(starts_block))
        follows_packed = is_packed

    return SplitIndex(
        id_text=np.frombuffer(text, np.uint8),
        id_starts=id_starts,
        locations=locations,
        labels=labels if labels.max() >= 0 else labels[:0],
        shard_starts=shard_starts,
        shard_numbers=np.array([part.number for part, *_ in pieces]),
        shard_is_packed=np.array([part.blocks[0] != _NO_BLOCK for part, *_ in pieces]),
        shard_checksums=np.array([_checksum(part) for part, *_ in pieces]),
        block_starts=np.concatenate([*block_starts, shard_starts[-1:]]),
        num_bytes=np.array([num_bytes]),
        id_hash=np.frombuffer(hashlib.sha256(memoryview(text)[:-1]).digest(), np.uint8),
    )


def _place_folders(
    counts: Mapping[str, Mapping[str, int]], labels: bool | None, declared: Mapping[str, str], has_labels: bool
) -> dict[str, dict[str, Place]]:
    """Infer the split and class of each folder of each shard, from their names and their `counts` of images.

    `declared` has the shards' splits if a card gives them. With `has_labels`, the images come with their classes.
    """
    stems = {shard: _stem(shard) for shard in counts}
    splits: Mapping[str, str | None] = declared
    if not declared:
        with_classes = [stems[shard] for shard, folders in counts.items() if has_labels or len(folders) > 1]
        by_stem = shard_splits(set(stems.values()), labels, with_classes)
        splits = {shard: by_stem[stem] for shard, stem in stems.items()}
    are_classes = bool(labels) and not has_labels
    paths = {
        shard: _inner_paths(stems[shard], splits[shard], folders, are_classes) for shard, folders in counts.items()
    }
    # An archive of a folder usually has that folder's name on top.
    num_shared = len(os.path.commonprefix([path for folders in paths.values() for path in folders.values()]))  # noqa: RUF071
    stand_ins: dict[str, dict[str, str]] = {}  # one file for all that a folder holds
    weights: Counter[str] = Counter()
    own_splits = {}  # of the shards whose split has a name that folders do not know
    for shard, folders in paths.items():
        split = splits[shard]
        if split not in (None, "train", "test", "val", "unlabelled"):
            own_splits[shard], split = split, "test"
        stand_ins[shard] = {}
        for folder, path in folders.items():
            path = path[num_shared:]
            if split and not (path and split_name(path[0])):
                path = [split, *path]
            stand_ins[shard][folder] = "/".join([*path, "image"])
            weights[stand_ins[shard][folder]] += counts[shard][folder]

    layout = infer_layout(sorted(weights), labels, weights)
    places = {name: (split, class_name) for split, members in layout.items() for name, class_name in members.items()}
    if len(layout) == 1:  # No shard is for training, so all are.
        own_splits = {}
    return {
        shard: {folder: (own_splits.get(shard) or places[name][0], places[name][1]) for folder, name in names.items()}
        for shard, names in stand_ins.items()
    }


def _stem(shard: str) -> str:
    return next((shard[: -len(suffix)] for suffix in SHARD_SUFFIXES if shard.lower().endswith(suffix)), shard)


def _inner_paths(stem: str, split: str | None, folders: Mapping[str, int], are_classes: bool) -> dict[str, list[str]]:
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    tops = {path[0] if path else "" for path in paths.values()}
    if tops == {""} and are_classes:  # one shard, or one folder of shards, per class
        *above, name = stem.split("/")
        parts = [part for part in above if not split_name(part)]
        return {"": (parts if split and split_name(name) == split else [*parts, name])[:1]}
    if split and len(tops) == 1 and split_in_name(top := next(iter(tops))) == split:  # train_images/ in train.zip
        is_class = top == stem.rpartition("/")[2] and split_in_name(stem.rpartition("/")[0]) == split
        return paths if is_class else {folder: path[1:] for folder, path in paths.items()}
    return paths
