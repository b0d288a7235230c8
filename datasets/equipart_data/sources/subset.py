"""A table that names some of another source's training images by their ids, as `equipart select` writes it.

An id in an array or a shard is no path, so each row also says under `subset_of` which source it is from.
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import ArrayImages, DecodedArray, FileImages, Images, hash_array
from equipart_data.sources.locations import absolute, is_url
from equipart_data.sources.shards.images import ShardImages
from equipart_data.sources.source import Source, Split
from equipart_data.sources.tables.columns import LABEL_TITLES, normalise_title
from equipart_data.sources.tables.escapes import unescape
from equipart_data.sources.tables.read import read_columns

STANDARD_SET = re.compile(r"(digits|mnist|fashion_mnist|cifar10|cifar100|stl10):(/.*|)")  # NAME:FOLDER

FIRST_ROW = "train/0"  # the first id of a source without names

_MAX_HEADER_BYTES = 4096


@dataclass(frozen=True)
class Origin:
    """How to open a source again. The fields are the table's columns, of which all but the first may be absent."""

    subset_of: str  # a path, a pattern, a URL or a standard set; empty for what a program held in memory
    root: str = ""  # where the files are that a table or embeddings name
    image_column: str = ""
    suffixes: str = ""  # separated by spaces
    fingerprint: str = ""  # of an array, whose ids are only row numbers

    def moved_to(self, place: str | Path | None) -> "Origin":
        """With the images at `place`, if one is given."""
        if place is None:
            return self
        return replace(self, root=absolute(place)) if self.root else replace(self, subset_of=absolute(place))


@dataclass(frozen=True)
class SubsetTable:
    path: Path
    origin: Origin
    ids: list[str]

    def find(self, ids: Sequence[str], content: Images | np.ndarray) -> tuple[np.ndarray, list[tuple[str, str]]]:
        """The ascending indices [N] of its ids among the source's `ids`, and the (id, reason) of those not there.

        `content` is the source's images, or its embeddings [N, D].
        """
        if self.origin.fingerprint and self.origin.fingerprint != fingerprint_rows(content):
            raise DataError(
                f"{self.origin.subset_of} has changed since {self.path} was drawn from it, so its row numbers may mean "
                "other images. Select again, or if no row has moved, delete the column fingerprint"
            )
        missing = {name.removeprefix("./"): name for name in self.ids}  # A name such as =a.jpg is written ./=a.jpg.
        rows = [row for row, name in enumerate(ids) if missing.pop(name.removeprefix("./"), None)]
        where = f"among the training images of {self.origin.subset_of}"
        if not rows:
            raise DataError(f"none of the ids in {self.path} is {where}, such as {self.ids[0]}")
        return np.array(rows), [(name, f"it is not {where}") for name in missing.values()]

    def take(self, source: Source) -> Source:
        """Its images in `source`, which has no cache, with their labels and in the source's order."""
        train = source.splits["train"]
        rows, skipped = self.find(train.images.ids, train.images)
        labels = None if train.labels is None or train.labels[rows].max() < 0 else train.labels[rows]
        return Source({"train": Split(take_images(train.images, rows), labels)}, source.classes, skipped, source.notes)


def fingerprint_rows(content: Images | np.ndarray) -> str:
    """It begins with letters, so that no spreadsheet takes it for a number."""
    return "rows-" + (content.fingerprint() if isinstance(content, Images) else hash_array(content))


def read_subset(path: Path) -> SubsetTable | None:
    """None unless `path` is a CSV file whose first line has the title `subset_of`."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            lines = [file.readline(_MAX_HEADER_BYTES).decode("ascii", errors="ignore") for _ in range(2)]
    except OSError:  # The reader of tables gives the reason.
        return None
    line = lines[lines[0].startswith("sep=")]  # Excel's hint comes before the titles.
    header = list(map(normalise_title, re.split(r"[\t,;|\r]", line)))
    if "subsetof" not in header:
        return None
    if unread := next((title for title in header if title in ("split", *LABEL_TITLES)), None):
        raise DataError(f"{path} has a column {unread}, but a subset takes its labels and splits from its source")

    titles = {title: key for title in Origin.__annotations__ if (key := normalise_title(title)) in header}
    rows = [row for row in read_columns(path, ["id", *titles.values()]) if row[0]]
    origins = {row[1:] for row in rows if any(row[1:])} or {
        row[1:] for row in rows
    }  # An added row may have only an id.
    if len(origins) != 1:
        raise DataError(f"{path} must name the images of one source under subset_of, and it names {len(origins)}")
    cells = dict(zip(titles, map(unescape, origins.pop()), strict=True))
    for title in ("subset_of", "root"):
        if (cell := cells.get(title)) and not STANDARD_SET.fullmatch(cell):
            cells[title] = absolute(cell if is_url(cell) else path.parent / Path(cell).expanduser())
    return SubsetTable(path, Origin(**cells), [row[0] for row in rows])


def take_images(images: Images, rows: np.ndarray) -> Images:
    """The `images` at the ascending `rows` [N], under the ids that they have."""
    if isinstance(images, ShardImages):
        return images.take(rows)
    ids = [images.ids[row] for row in rows.tolist()]
    if isinstance(images, FileImages):
        return images.with_ids(ids)
    taken = copy.copy(images)
    taken.ids = ids
    if isinstance(taken, ArrayImages):
        taken.pixels = taken.pixels[rows]
    else:
        assert isinstance(taken, DecodedArray)
        taken.values = taken.values[rows]
    return taken
