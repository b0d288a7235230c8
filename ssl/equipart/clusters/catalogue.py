"""What is to be clustered: the images of all splits end to end, or the rows of an .npy of embeddings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from equipart.clusters.embed import check_mostly_readable
from equipart.errors import InputError
from equipart.rank0 import load_source
from equipart.terminal import ScanDisplay
from equipart_data import FileImages, Images, Source, open_source

Failures = list[tuple[int, str]]  # (row, reason)


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A row numbers an image among all splits. The train split comes first."""

    ids: list[str]
    splits: dict[str, range]
    labels: np.ndarray  # [rows], with -1 for none
    classes: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (id, reason) of files that have no row
    images: dict[str, Images] = field(default_factory=dict)  # by split
    matrix: np.ndarray | None = None  # [rows, dim], in place of images

    @classmethod
    def of(cls, source: Source) -> "Catalogue":
        ids: list[str] = []
        splits, labels = {}, []
        for name, split in source.splits.items():
            splits[name] = range(len(ids), len(ids) + len(split.images))
            ids += split.images.ids
            labels.append(np.full(len(split.images), -1) if split.labels is None else split.labels)
        images = {name: split.images for name, split in source.splits.items()}
        return cls(ids, splits, np.concatenate(labels), source.classes, source.skipped, images)

    @property
    def root(self) -> str | None:
        """The folder that the ids are relative to, if they name files."""
        train = self.images.get("train")
        return str(train.root) if isinstance(train, FileImages) else None

    def in_split(self, rows: np.ndarray, name: str) -> np.ndarray:
        """bool [n] for `rows` [n]."""
        return (rows >= self.splits[name].start) & (rows < self.splits[name].stop)

    def by_split(self, rows: np.ndarray) -> Iterator[tuple[Images, int, np.ndarray]]:
        """For each split that has some of `rows` [n]: its images, its first row, and where in `rows` they are."""
        for name, images in self.images.items():
            if len(places := np.flatnonzero(self.in_split(rows, name))):
                yield images, self.splits[name].start, places

    def scored_split(self) -> str:
        test = self.splits.get("test", range(0))
        return "test" if (self.labels[test.start : test.stop] >= 0).any() else "train"

    def check_mostly_usable(self, failures: Failures) -> None:
        check_mostly_readable(self.ids, failures, len(self.ids))

    def all_skipped(self, failures: Failures) -> list[tuple[str, str]]:
        return [*self.skipped, *((self.ids[row], reason) for row, reason in failures)]


def open_catalogue(path: Path, options: Mapping[str, Any]) -> Catalogue:
    """`options` are those of `open_source`. Collective."""
    if (matrix := _embeddings_at(path)) is not None:
        ids = [f"train/{row}" for row in range(len(matrix))]
        return Catalogue(ids, {"train": range(len(ids))}, np.full(len(ids), -1), matrix=matrix)
    with ScanDisplay() as display:
        return Catalogue.of(load_source(lambda: open_source(path, **options, progress=display.found)))


def _embeddings_at(path: Path) -> np.ndarray | None:
    """The mapped array [rows, dim], or None if `path` may hold images."""
    if path.suffix.lower() != ".npy" or not path.is_file():
        return None
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise InputError(f"{path} is not a whole NumPy array of numbers") from None
    if not isinstance(array, np.ndarray) or array.ndim > 2:
        return None
    if array.ndim < 2 or array.dtype.kind not in "biuf" or len(array) < 1 or array.shape[1] < 2:
        raise InputError(
            f"{path} must hold real numbers [rows, 2 or more dimensions], not {array.dtype} {list(array.shape)}"
        )
    return array
