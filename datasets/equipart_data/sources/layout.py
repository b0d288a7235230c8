"""Tells splits and classes from the names of folders and shards, as Hugging Face's `datasets` does.

A name is compared with those beside it, since `bullet_train` may be a class and `test_tube` another. Where it may be
either, the source is refused.
"""

import os
import re
import warnings
from collections.abc import Collection, Mapping

from equipart_data.errors import RefusalError
from equipart_data.ids import printable
from equipart_data.labels import UNLABELLED, split_in_name, split_name
from equipart_data.sources.source import LabelsBySplit

_Words = tuple[str, ...]

_LIKE_A_SPLIT = re.compile(r"train|test|val(?![lv])|unlabel", re.IGNORECASE)  # how testA begins, and valley does not
_NEARLY_A_SPLIT = re.compile(r"(train|test|val(id(ation)?)?|trainval)(set|data)?[\W\d_]*|unlabel.*", re.IGNORECASE)
_NUMBERED_PART = re.compile(r"(\w+)-\d{5}-of-\d{5}\b.*")  # as `datasets` names its shards
_SYNONYMS = ("dev", "eval", "evaluation")  # They give way to a split that has the usual name.
# Folders are classes if this fraction of the images lies directly in them, which allows for a few stray files.
_MIN_FRACTION_IN_CLASS_FOLDERS = 0.9


def infer_layout(names: list[str], labels: bool | None, counts: Mapping[str, int] | None = None) -> LabelsBySplit:
    """The split and the class of each image, from the folders in its path.

    Args:
        names: the images' paths.
        labels: True if the folders are classes at whatever depth the images lie in them.
        counts: for how many images each name stands, if not for one.
    """
    tops = {name.partition("/")[0] for name in names if "/" in name}
    if not _has_splits(names, tops, labels):
        # Without a train folder, "test" and "val" are neither splits nor classes.
        has_classes = labels or (_are_classes(names, 0, counts) and not all(map(split_name, tops)))
        return {"train": _folders_at(names, 0) if has_classes else dict.fromkeys(names)}

    groups: dict[str, list[str]] = {}
    for name in names:
        top = name.partition("/")[0]
        group = "unlabelled" if top.lower() in ("unlabeled", "unlabelled") else split_name(top) or "other"
        groups.setdefault(group, []).append(name)
    has_classes = labels or _are_classes(groups["train"], 1, counts)
    classes = set(_folders_at(groups["train"], 1).values()) - {None} if has_classes else set()

    splits: LabelsBySplit = {}
    for split, members in groups.items():
        folders = _folders_at(members, 1)
        # A test split whose folders match no class, as in test/images/, has no labels.
        is_labelled = split_name(split) and not classes.isdisjoint(folders.values())
        splits[split] = folders if is_labelled else dict.fromkeys(members)
    splits["train"].update(splits.pop("unlabelled", {}))
    return splits


def _has_splits(names: list[str], tops: set[str], labels: bool | None) -> bool:
    """Whether one of the top folders is the train split, rather than a class "train" beside "bus" and "car"."""
    train_folders = {top for top in tops if split_name(top) == "train"}
    if not train_folders:
        if not labels and _has_pair(tops):
            folders = ", ".join(sorted(filter(split_in_name, tops)))
            warnings.warn(f"{folders} are all training images. For splits, name them train and test", stacklevel=1)
        return False
    others = sorted(tops - train_folders)
    like_classes = [top for top in others if not _LIKE_A_SPLIT.match(top) and split_in_name(top) in (None, "train")]
    if not like_classes or any(split_name(top) or _NEARLY_A_SPLIT.fullmatch(top) for top in others):
        return True
    if any(name.count("/") > 1 for name in names if name.partition("/")[0] in train_folders):  # It holds classes.
        return True
    if not labels and like_classes != others:
        raise _unclear_train(min(train_folders), like_classes[0], "name the folder of test images test")
    return False


def _folders_at(names: list[str], depth: int) -> dict[str, str | None]:
    """Maps each path to its folder at `depth`, or to None if the file lies above that depth."""
    return {name: printable(name.split("/")[depth]) if name.count("/") > depth else None for name in names}


def _are_classes(names: list[str], depth: int, counts: Mapping[str, int] | None) -> bool:
    """Whether there are several folders at `depth`, and nearly all images lie directly in them."""
    weights = {name: counts[name] if counts else 1 for name in names}
    num_inside = sum(weight for name, weight in weights.items() if name.count("/") == depth + 1)
    folders = set(_folders_at(names, depth).values()) - {None}
    return len(folders) > 1 and num_inside >= _MIN_FRACTION_IN_CLASS_FOLDERS * sum(weights.values())


def shard_splits(stems: Collection[str], labels: bool | None, with_classes: Collection[str]) -> dict[str, str | None]:
    """The split of each shard, by its path without the suffix, or None for all if their names give none.

    The topmost folders that tell splits apart decide, and else the files' names; but a pair such as train-0 and test-0
    counts in any folder. The shards `with_classes` hold folders of classes, and so are not classes themselves.
    """
    paths = {stem: stem.split("/") for stem in stems}
    depths = range(max(map(len, paths.values()), default=0))
    found: dict[str, str | None] = dict.fromkeys(stems)
    for depth in depths:
        names = {stem: path[min(depth, len(path) - 1)] for stem, path in paths.items()}
        siblings = set(names.values())
        if any(found.values()) and not _has_pair(siblings):
            continue
        may_be_classes = not with_classes and depth == depths[-1]
        if splits := _splits_of_numbered_parts(siblings) or _splits_by_words(siblings, labels, may_be_classes):
            found |= {stem: splits[name] for stem, name in names.items() if splits[name] != "other" or not found[stem]}
    return found


def declared_splits(titles: Collection[str]) -> dict[str, str]:
    """Our name for each split that a data set declares. They stay apart, but for unlabelled images."""
    taken = {split_name(title) for title in titles if title.lower() not in _SYNONYMS}
    splits = {}
    for title in titles:
        split = "train" if "train" not in taken and _role(_words(title)) == "train" else split_name(title)
        gives_way = title.lower() in _SYNONYMS and split in taken
        splits[title] = "unlabelled" if UNLABELLED.fullmatch(title) else title if gives_way else split or title
    return splits


def _splits_of_numbered_parts(names: set[str]) -> dict[str, str] | None:
    """A name such as test_ood-00000-of-00002 declares its split."""
    declared = {name: match[1] for name in names if (match := _NUMBERED_PART.fullmatch(name))}
    titles = set(declared.values())
    if len(declared) < len(names) or len(titles) < 2 or "train" not in map(split_name, titles):
        return None
    splits = declared_splits(titles)
    return {name: splits[title] for name, title in declared.items()}


def _splits_by_words(names: set[str], labels: bool | None, may_be_classes: bool) -> dict[str, str] | None:
    """The splits that words such as train and test in the `names` stand for, or None if they stand for none."""
    words = _without_shared({name: _words(name) for name in names})
    roles = {name: _role(each) for name, each in words.items()}
    # The roles that a whole name has. Beside dev, the other names may be prod and the like.
    exact = {role for name, role in roles.items() if len(words[name]) == 1 and words[name] != ("dev",)}
    unnamed = sorted(name for name, role in roles.items() if role is None)
    train = sorted(name for name, role in roles.items() if role == "train")
    are_classes = labels and may_be_classes
    if not train:  # Beside a shard called test, the others are for training.
        if not unnamed or exact.isdisjoint(["test", "val"]) or are_classes:
            return None
        return {name: role if role and len(words[name]) == 1 else "train" for name, role in roles.items()}
    if set(roles.values()) == {"train"}:
        return None
    if not all(map(_LIKE_A_SPLIT.match, unnamed)) and not _has_pair(names):  # Some name may be a class.
        if are_classes or ("train" not in exact and {"test", "val"}.isdisjoint(roles.values())):
            return None
        if may_be_classes:
            raise _unclear_train(train[0], unnamed[0], "put the shards into folders named train and test")
    splits = {name: role or "other" for name, role in roles.items()}
    for name, role in roles.items():
        if role in ("test", "val") and role in exact and len(words[name]) > 1:  # test_ood beside test
            splits[name] = "_".join(words[name])
    return splits


def _has_pair(names: Collection[str]) -> bool:
    """Whether two names are the same but for a word for train and one for test or val."""
    rests = {(_role(each), tuple(word for word in each if not split_name(word))) for each in map(_words, names)}
    return any(("train", rest) in rests for role, rest in rests if role in ("test", "val"))


def _words(name: str) -> _Words:
    """Without the numbers, which count a split's shards."""
    match = _NUMBERED_PART.fullmatch(name)
    return tuple(re.findall(r"[^\W\d_]+", (match[1] if match else name).lower()))


def _without_shared(words: dict[str, _Words]) -> dict[str, _Words]:
    """Without the words that begin or end all names, such as the data set's own."""
    distinct = list(set(words.values()))
    if len(distinct) < 2:
        return words
    start = len(os.path.commonprefix(distinct))  # noqa: RUF071
    end = len(os.path.commonprefix([each[start:][::-1] for each in distinct]))  # noqa: RUF071
    return {name: each[start : len(each) - end] for name, each in words.items()}


def _role(words: _Words) -> str | None:
    """The split that the words of a name stand for, or "unlabelled"."""
    if any(map(UNLABELLED.fullmatch, words)):
        return "unlabelled"
    return next(filter(None, map(split_name, reversed(words))), None)


def _unclear_train(train: str, other: str, remedy: str) -> RefusalError:
    return RefusalError(
        f"{train} may be the train split, or a class beside {other}. "
        f"For classes, add --labels or data.labels=true; for splits, {remedy}"
    )
