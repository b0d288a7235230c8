"""Infers splits and classes from the paths of image files."""

import os
import re
import warnings
from collections.abc import Collection, Mapping, Sequence

from equipart_data.errors import RefusalError
from equipart_data.images import printable
from equipart_data.sources.source import UNLABELLED, LabelsBySplit, split_in_name, split_name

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


# Tells from the names of folders or shards whether they are splits, as Hugging Face's `datasets` does.
#
# A name is compared with those beside it, since `bullet_train` may be a class and `test_tube` another.

LIKE_A_SPLIT = re.compile(r"train|test|val(?![lv])|unlabel", re.IGNORECASE)  # how testA begins, and valley does not
_WORD = re.compile(r"[^\W\d_]+")
_NUMBERED_PART = re.compile(r"(\w+)-\d{5}-of-\d{5}\b.*")  # as `datasets` writes them
_SYNONYMS = ("dev", "eval", "evaluation")  # They give way to a split that has the usual name.

Words = tuple[str, ...]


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
        level = set(names.values())
        if any(found.values()) and not has_pair(level):
            continue
        may_be_classes = not with_classes and depth == depths[-1]
        if splits := _declared(level) or _by_words(level, labels, may_be_classes):
            found |= {stem: splits[name] for stem, name in names.items() if splits[name] != "other" or not found[stem]}
    return found


def declared_splits(titles: Collection[str]) -> dict[str, str]:
    """Our name for each of a set's splits. They stay apart, but for unlabelled images."""
    taken = {split_name(title) for title in titles if title.lower() not in _SYNONYMS}
    splits = {}
    for title in titles:
        split = split_name(title)
        if "train" not in taken and _role(_words(title)) == "train":
            split = "train"
        gives_way = title.lower() in _SYNONYMS and split in taken
        splits[title] = "unlabelled" if UNLABELLED.fullmatch(title) else title if gives_way else split or title
    return splits


def has_pair(names: Collection[str]) -> bool:
    """Whether two names are the same but for a word for train and one for test or val."""
    series = set(map(_words, names))

    def rests(*roles: str) -> set[Words]:
        return {tuple(word for word in each if not split_name(word)) for each in series if _role(each) in roles}

    return not rests("train").isdisjoint(rests("test", "val"))


def unclear_train(train: str, other: str, remedy: str) -> RefusalError:
    return RefusalError(
        f"{train} may be the train split, or a class beside {other}. "
        f"For classes, add --labels or data.labels=true; for splits, {remedy}"
    )


def _declared(names: set[str]) -> dict[str, str] | None:
    """A name such as test_ood-00000-of-00002 gives its split exactly."""
    declared = {name: match[1] for name in names if (match := _NUMBERED_PART.fullmatch(name))}
    titles = set(declared.values())
    if len(declared) < len(names) or len(titles) < 2 or "train" not in map(split_name, titles):
        return None
    splits = declared_splits(titles)
    return {name: splits[title] for name, title in declared.items()}


def _by_words(names: set[str], labels: bool | None, may_be_classes: bool) -> dict[str, str] | None:
    words = _without_shared({name: _words(name) for name in names})
    roles = {name: _role(each) for name, each in words.items()}
    exact = {role for name, role in roles.items() if len(words[name]) == 1 and words[name] != ("dev",)}
    unnamed = sorted(name for name, role in roles.items() if role is None)
    train = sorted(name for name, role in roles.items() if role == "train")
    has_held_out = not {"test", "val"}.isdisjoint(roles.values())
    if not train:  # Beside a shard called test, the others are for training. Beside dev, they may be prod.
        if not unnamed or exact.isdisjoint(["test", "val"]) or (labels and may_be_classes):
            return None
        return {name: role if role and len(words[name]) == 1 else "train" for name, role in roles.items()}
    if not all(map(LIKE_A_SPLIT.match, unnamed)) and not has_pair(names):
        if not ("train" in exact or has_held_out) or (labels and may_be_classes):
            return None
        if may_be_classes:
            raise unclear_train(train[0], unnamed[0], "put the shards into folders named train and test")
    elif set(roles.values()) == {"train"}:
        return None
    splits = {name: role or "other" for name, role in roles.items()}
    for name, role in roles.items():
        if role in ("test", "val") and role in exact and len(words[name]) > 1:  # test_ood beside test
            splits[name] = "_".join(words[name])
    return splits


def _words(name: str) -> Words:
    """Without the numbers, which count a split's shards."""
    match = _NUMBERED_PART.fullmatch(name)
    return tuple(_WORD.findall((match[1] if match else name).lower()))


def _without_shared(words: Mapping[str, Words]) -> dict[str, Words]:
    """Without the words that begin or end all names, such as the set's own."""
    series = set(words.values())
    if len(series) < 2:
        return dict(words)
    start = _num_shared(list(series))
    end = _num_shared([each[start:][::-1] for each in series])
    return {name: each[start : len(each) - end] for name, each in words.items()}


def _num_shared(series: Sequence[Words]) -> int:
    return len(os.path.commonprefix(series))  # noqa: RUF071


def _role(words: Words) -> str | None:
    """What the last telling word stands for."""
    if any(map(UNLABELLED.fullmatch, words)):
        return "unlabelled"
    return next(filter(None, map(split_name, reversed(words))), None)
