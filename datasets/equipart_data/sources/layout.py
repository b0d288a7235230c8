"""Infers splits and classes from the paths of image files."""

import re
import warnings
from collections.abc import Mapping

from equipart_data.loading.images import printable
from equipart_data.sources.source import LabelsBySplit, split_in_name, split_name
from equipart_data.sources.split_names import LIKE_A_SPLIT, has_pair, unclear_train

_UNLABELLED_FOLDERS = ("unlabeled", "unlabelled")
_NEARLY_A_SPLIT = re.compile(r"(train|test|val(id(ation)?)?|trainval)(set|data)?[\W\d_]*|unlabel.*", re.IGNORECASE)
# Folders are classes if this fraction of the images lies directly in them, which allows for a few stray files.
_MIN_FRACTION_IN_CLASS_FOLDERS = 0.9


def infer_layout(names: list[str], labels: bool | None, counts: Mapping[str, int] | None = None) -> LabelsBySplit:
    """Infers splits and classes from the paths. Every image goes into a split.

    `counts` says for how many images each name stands, if not for one.
    """
    top_folders = {name.partition("/")[0] for name in names if "/" in name}
    if not _has_splits(names, top_folders, labels):
        folders = _folders_at(names, depth=0)
        # Without a train folder, "test" and "val" are neither splits nor classes.
        only_split_names = all(map(split_name, top_folders))
        labelled = labels or (_are_classes(names, folders, counts, depth=0) and not only_split_names)
        return {"train": folders if labelled else dict.fromkeys(names)}

    groups: dict[str, list[str]] = {}
    for name in names:
        top = name.partition("/")[0]
        group = split_name(top) or "other"
        if top.lower() in _UNLABELLED_FOLDERS:
            group = "unlabelled"
        groups.setdefault(group, []).append(name)

    train_folders = _folders_at(groups["train"], depth=1)
    classes: set[str | None] = set()
    if labels or _are_classes(groups["train"], train_folders, counts, depth=1):
        classes = set(train_folders.values()) - {None}

    splits: LabelsBySplit = {}
    for split, members in groups.items():
        folders = _folders_at(members, depth=1)
        # A test split whose folders match no class (test/images/) has no labels.
        labelled = split_name(split) is not None and not classes.isdisjoint(folders.values())
        splits[split] = folders if labelled else dict.fromkeys(members)
    splits["train"].update(splits.pop("unlabelled", {}))
    return splits


def _has_splits(names: list[str], top_folders: set[str], labels: bool | None) -> bool:
    """Whether a folder named "train" is a split, rather than a class beside "bus" and "car"."""
    train_folders = {top for top in top_folders if split_name(top) == "train"}
    if not train_folders:
        if not labels and has_pair(top_folders):
            folders = ", ".join(sorted(filter(split_in_name, top_folders)))
            warnings.warn(f"{folders} are all training images. For splits, name them train and test", stacklevel=1)
        return False
    others = sorted(top_folders - train_folders)
    unnamed = [top for top in others if not LIKE_A_SPLIT.match(top) and split_in_name(top) in (None, "train")]
    if not unnamed or any(split_name(top) or _NEARLY_A_SPLIT.fullmatch(top) for top in others):
        return True
    if any(name.count("/") > 1 for name in names if name.partition("/")[0] in train_folders):
        return True
    if not labels and unnamed != others:
        raise unclear_train(min(train_folders), unnamed[0], "name the folder of test images test")
    return False


def _folders_at(names: list[str], depth: int) -> dict[str, str | None]:
    """Maps each path to its folder at `depth`, or to None if the file lies above that depth."""
    folders: dict[str, str | None] = {}
    for name in names:
        parts = name.split("/", depth + 1)
        folders[name] = printable(parts[depth]) if len(parts) > depth + 1 else None
    return folders


def _are_classes(
    names: list[str], folders: dict[str, str | None], counts: Mapping[str, int] | None, depth: int
) -> bool:
    num_folders = len(set(folders.values()) - {None})
    directly_inside = [name for name in names if name.count("/") == depth + 1]
    num_inside, total = (
        sum(map(counts.__getitem__, each)) if counts else len(each) for each in (directly_inside, names)
    )
    return num_folders > 1 and num_inside >= _MIN_FRACTION_IN_CLASS_FOLDERS * total
