"""Infers splits and classes from the shards' names and from the folders in them."""

import os
from collections import Counter
from collections.abc import Mapping

from equipart_data.sources.layout import infer_layout
from equipart_data.sources.shards.shard_formats import SHARD_SUFFIXES
from equipart_data.sources.source import split_in_name, split_name
from equipart_data.sources.split_names import shard_splits

Place = tuple[str, str | None]  # (split, class name)


def place_folders(
    counts: Mapping[str, Mapping[str, int]], labels: bool | None, declared: Mapping[str, str], has_labels: bool
) -> dict[str, dict[str, Place]]:
    """The place of the images in each folder of each shard, from their `counts` by shard and folder.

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
