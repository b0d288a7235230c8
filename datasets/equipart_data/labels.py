"""Turns labels, as people and programs write them, into class names."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from equipart_data.sources.source import order_classes

_NO_LABEL = ("", "-", "-1", "na", "n/a", "#n/a", "nan", "null")
_FLOAT_LABEL = re.compile(r"-?\d+([.,]0+|([.,]\d+)?[eE][+-]\d+)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")  # 1,000 is one or a thousand, depending on the country.


class ClassNames(dict[str, str | None]):
    """Maps a cell to its class name, or to None for no label. "Cat" and "cat" are one class, spelt as it first was."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def __missing__(self, cell: str) -> str | None:
        name = _parse_label(cell)
        if name is not None:
            name = self._spellings.setdefault(fold_case(name), name)
        self[cell] = name
        return name


def number_labels(cells: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each cell's class number [N], with -1 for no label, and the classes."""
    class_names = ClassNames()
    names = [class_names[cell] for cell in cells]
    classes = order_classes({name for name in names if name is not None})
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(name, -1) for name in names], np.int64), classes


def fold_case(word: str) -> str:
    """A key that is equal for two spellings of a word. Single letters keep their case: A and a are two classes."""
    word = unicodedata.normalize("NFKC", word).rstrip(".")
    return word.casefold() if len(word) > 1 else word


def _parse_label(cell: str) -> str | None:
    label = " ".join(unicodedata.normalize("NFC", cell).split())
    # pandas and NumPy write the class 3 as 3.0 or 3.0e+00.
    if _FLOAT_LABEL.fullmatch(label) and not _THOUSANDS.fullmatch(label):
        label = f"{float(label.replace(',', '.')):.15g}"
    return None if label.lower() in _NO_LABEL else label
