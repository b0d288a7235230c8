"""A data set: its splits, their labels and the skipped images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import Images
from equipart_data.labels import class_numbers, order_classes

LabelsBySplit = dict[str, dict[str, str | None]]  # split -> file name -> class name

_MAX_CLASSES = 10**7


@dataclass(frozen=True, eq=False)
class Split:
    """One split of a data set.

    Args:
        images: its N images.
        labels: int64 `[N]` indices into `Source.classes`, with -1 for no label. None if no image has a label.
    """

    images: Images
    labels: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.labels is None:
            return
        labels = np.asarray(self.labels)
        if labels.shape != (len(self.images),):
            raise DataError(f"there are {len(self.images)} images, but labels of shape {list(labels.shape)}")
        if labels.dtype.kind not in "biuf" or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
            raise DataError(f"labels must be whole numbers (-1 for none), not {labels.dtype} such as {labels[0]}")
        object.__setattr__(self, "labels", labels.astype(np.int64, copy=False))


@dataclass(frozen=True, eq=False)
class Source:
    """A data set.

    Args:
        splits: the splits by name. "train" is required, must not be empty, and is moved to the front.
        classes: the class names that the labels index. Classes beyond them are named by their numbers.
        skipped: (id, reason) for each image that was found but is in no split.
        notes: lines for the user on how the images are read, such as the measured ranges.
    """

    splits: dict[str, Split]
    classes: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if "train" not in self.splits or not len(self.splits["train"].images):
            raise DataError("a source needs a split named train, with at least one image")
        object.__setattr__(self, "splits", {"train": self.splits["train"], **self.splits})
        labels = [split.labels for split in self.splits.values() if split.labels is not None]
        num_classes = max((int(each.max(initial=-1)) + 1 for each in labels), default=0)
        if num_classes > _MAX_CLASSES:
            raise DataError(f"labels must number the classes from 0, and one of them is {num_classes - 1}")
        unnamed = map(str, range(len(self.classes), num_classes))
        object.__setattr__(self, "classes", [*self.classes, *unnamed])


@dataclass(frozen=True)
class FoundFiles:
    """The image files of a folder or a list."""

    folder: Path  # that relative names start from
    labels: LabelsBySplit
    skipped: list[tuple[str, str]]  # (id, reason)
    notes: list[str] = field(default_factory=list)


def no_images(location: object, skipped: Sequence[tuple[str, str]]) -> DataError:
    message = f"{location} holds no images"
    if skipped:
        name, reason = skipped[0]
        message += f" that can be used ({len(skipped)} cannot; {name}: {reason})"
    return DataError(message)


def order_splits(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Drops empty splits and orders the rest. Without a test split, "val" is renamed to "test"."""
    kept = {name: split for name, split in splits.items() if len(split.images)}
    if "test" not in kept and "val" in kept:
        kept["test"] = kept.pop("val")
    standard = {name: kept[name] for name in ("train", "test", "val") if name in kept}
    return standard | kept


def build_source(
    named_splits: Mapping[str, tuple[Images, Sequence[str | None]]],
    *,
    skipped: Sequence[tuple[str, str]] = (),
    class_order: Sequence[str] = (),
) -> Source:
    """Builds a source from each split's images and their class names (None for no label).

    The classes in `class_order` come first. The others are sorted, numbers by value.
    """
    found = {name for _, names in named_splits.values() for name in names if name is not None}
    classes = order_classes(found, class_order) if found else []
    splits = {}
    for split, (images, names) in named_splits.items():
        labels = class_numbers(names, classes)
        splits[split] = Split(images, labels if (labels >= 0).any() else None)
    return Source(order_splits(splits), classes, list(skipped))
