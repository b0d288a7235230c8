"""The names of classes and of splits, as people and programs write them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

UNLABELLED = re.compile("unlabell?ed|unsupervised", re.IGNORECASE)

_NO_LABEL = ("", "-", "-1", "na", "n/a", "#n/a", "nan", "null")
_FLOAT_LABEL = re.compile(r"-?\d+([.,]0+|([.,]\d+)?[eE][+-]\d+)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")  # 1,000 is one or a thousand, depending on the country.
_SPLIT_NAMES = {  # as in Hugging Face's `datasets`
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
}


class ClassNames(dict[str, str | None]):
    """Maps a cell to its class name, or to None for no label. "Cat" and "cat" are one class, spelt as it first was."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def __missing__(self, cell: str) -> str | None:
        name = " ".join(unicodedata.normalize("NFC", cell).split())
        if _FLOAT_LABEL.fullmatch(name) and not _THOUSANDS.fullmatch(name):  # pandas and NumPy write 3.0 or 3.0e+00.
            name = f"{float(name.replace(',', '.')):.15g}"
        self[cell] = None if name.lower() in _NO_LABEL else self._spellings.setdefault(fold_case(name), name)
        return self[cell]


def fold_case(word: str) -> str:
    """A key that is equal for two spellings of a word. Single letters keep their case: A and a are two classes."""
    word = unicodedata.normalize("NFKC", word).rstrip(".")
    return word.casefold() if len(word) > 1 else word


def order_classes(found: Iterable[str], first: Sequence[str] = ()) -> list[str]:
    """The classes in `first`, and then the others sorted, numbers by value and before words."""
    ordered = sorted(found, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name))
    return list(dict.fromkeys([*first, *ordered]))


def class_numbers(names: Iterable[str | None], classes: Sequence[str]) -> np.ndarray:
    """Each name's place in `classes`, int64 [N], with -1 for None."""
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(name, -1) for name in names], np.int64)


def number_labels(cells: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each cell's class number [N], with -1 for no label, and the classes."""
    names = list(map(ClassNames().__getitem__, cells))
    classes = order_classes({name for name in names if name is not None})
    return class_numbers(names, classes), classes


def split_name(name: str) -> str | None:
    """The split that a folder or file name stands for: "train", "test", "val" or None."""
    return _SPLIT_NAMES.get(name.lower())


def split_in_name(path: str) -> str | None:
    """The split that the last such word of a path stands for, as in `data/train-00001.parquet` or `test_images`."""
    return next(filter(None, map(split_name, reversed(re.findall("[A-Za-z]+", path)))), None)


def row_splits(cells: Collection[str]) -> dict[str, str]:
    """The split that each cell of a `split` column stands for. An unknown word names a split of its own.

    As in a folder, all images are training images if none is said to be.
    """
    splits = {
        cell: "train" if not cell or UNLABELLED.fullmatch(cell) else split_in_name(cell) or cell for cell in cells
    }
    named = {split for cell, split in splits.items() if cell}
    has_train = "train" in named or ("" in cells and named <= {"test", "val"})
    return splits if has_train else dict.fromkeys(cells, "train")
