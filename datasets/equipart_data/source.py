"""A data set: its splits, their labels, and what was left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import Images

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
}


@dataclass(frozen=True, eq=False)
class Split:
    """Images and, if any is labelled, int64 `[images]` indices into `Source.classes`, with -1 for no label."""

    images: Images
    labels: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and self.labels.shape != (len(self.images),):
            raise DataError(f"there are {len(self.images)} images, but labels of shape {list(self.labels.shape)}")


@dataclass(frozen=True, eq=False)
class Source:
    """Splits by name, with "train" first. `skipped` lists the (id, reason) of images that are in none of them."""

    splits: dict[str, Split]
    classes: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if "train" not in self.splits or not len(self.splits["train"].images):
            raise DataError("a source needs a split named train, with at least one image")
        object.__setattr__(self, "splits", {"train": self.splits["train"], **self.splits})


def split_name(name: str) -> str | None:
    """Which of train, test and val a folder or file of this name holds, if any."""
    return _SPLIT_NAMES.get(name.lower())


def arrange(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Drops empty splits and orders the rest. Without a test split, the validation split takes its name."""
    kept = {name: split for name, split in splits.items() if len(split.images)}
    if "test" not in kept and "val" in kept:
        kept["test"] = kept.pop("val")
    return {name: kept[name] for name in dict.fromkeys(["train", "test", "val", *kept]) if name in kept}


def source_from_names(
    parts: Mapping[str, tuple[Images, Sequence[str | None]]],
    *,
    skipped: Sequence[tuple[str, str]] = (),
    order: Sequence[str] = (),
) -> Source:
    """Builds a source from each split's images and their class names (None for no label).

    The classes are those in `order`, then the others sorted, numbers by value.
    """
    found = {name for _, names in parts.values() for name in names if name is not None}
    others = sorted(found, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name))
    classes = list(dict.fromkeys([*order, *others])) if found else []
    number: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    splits = {}
    for split, (images, names) in parts.items():
        labels = np.array([number.get(name, -1) for name in names], dtype=np.int64)
        splits[split] = Split(images, labels if (labels >= 0).any() else None)
    return Source(arrange(splits), classes, list(skipped))
