"""Infers splits and classes from the shards' names and from the folders in them."""

import os
import re
from collections import Counter
from collections.abc import Mapping

from equipart_data.sources.layout import infer_layout
from equipart_data.sources.shards.shard_formats import SHARD_SUFFIXES
from equipart_data.sources.source import split_in_name, split_name

Place = tuple[str, str | None]  # (split, class name)

_UNLABELLED = re.compile("unlabell?ed|unsupervised", re.IGNORECASE)


def place_folders(counts: Mapping[str, Mapping[str, int]], labels: bool | None) -> dict[str, dict[str, Place]]:
    """The place of the images in each folder of each shard, from their `counts` by shard and folder."""
    paths = {shard: _inner_paths(shard, folders, labels) for shard, folders in counts.items()}
    # An archive of a folder usually has that folder's name on top.
    num_shared = len(os.path.commonprefix([path for folders in paths.values() for path in folders.values()]))  # noqa: RUF071
    stand_ins: dict[str, dict[str, str]] = {}  # one file for all that a folder holds
    weights: Counter[str] = Counter()
    for shard, folders in paths.items():
        split = "unlabelled" if _UNLABELLED.search(shard) else split_in_name(shard)
        stand_ins[shard] = {}
        for folder, path in folders.items():
            path = path[num_shared:]
            if split and not (path and split_name(path[0])):
                path = [split, *path]
            stand_ins[shard][folder] = "/".join([*path, "image"])
            weights[stand_ins[shard][folder]] += counts[shard][folder]

    layout = infer_layout(sorted(weights), labels, weights)
    places = {name: (split, class_name) for split, members in layout.items() for name, class_name in members.items()}
    return {shard: {folder: places[name] for folder, name in names.items()} for shard, names in stand_ins.items()}


def _inner_paths(shard: str, folders: Mapping[str, int], labels: bool | None) -> dict[str, list[str]]:
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    tops = {path[0] if path else "" for path in paths.values()}
    if tops == {""} and labels:  # one shard, or one folder of shards, per class
        name = next((shard[: -len(suffix)] for suffix in SHARD_SUFFIXES if shard.lower().endswith(suffix)), shard)
        return {"": [part for part in name.split("/") if not split_name(part)][:1]}
    split = split_in_name(shard)
    if split and len(tops) == 1 and split_in_name(next(iter(tops))) == split:  # train_images/ in train.zip
        return {folder: path[1:] for folder, path in paths.items()}
    return paths
