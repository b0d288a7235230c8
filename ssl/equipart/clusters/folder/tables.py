"""A result's CSV files: writing them so that no cell is a formula, and reading back the three that users edit.

`names.csv` holds the user's names for the clusters. Clusters that share a name are merged.
`labels.csv` holds their names for single images.
"""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from equipart.errors import InputError
from equipart.storage.records import read_summary
from equipart.storage.result_folder import ResultFolder
from equipart_data import DataError
from equipart_data.identity import hash64, look_up
from equipart_data.sources.tables.escapes import escape, unescape
from equipart_data.sources.tables.read import read_columns

CLUSTERS_FILE = "clusters.csv"
NAMES_FILE = "names.csv"
LABELS_FILE = "labels.csv"

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_OTHER_SEPARATOR = re.compile("[;\t]")
_WHOLE_NUMBER = re.compile(r"'?(\d{1,9})(?:[.,]0{1,2})?")  # Spreadsheets and pandas may write 3 as 3.0.


def safe_id(name: str) -> str:
    """`./` keeps a spreadsheet from running the name as a formula, and it is still the same path."""
    return f"./{name}" if name.startswith(_FORMULA_STARTS) else name


def plain_id(cell: str) -> str:
    """The inverse of `safe_id`."""
    return cell[2:] if safe_id(cell[2:]) == cell else cell


def find_ids(cells: Sequence[str], hashes: np.ndarray) -> np.ndarray:
    """Where [N] each id in the `cells` of a table is among the `hashes` [M] of ids, or -1."""
    wanted = np.fromiter(map(hash64, map(plain_id, cells)), np.int64, len(cells))
    return look_up(hashes, np.arange(len(hashes)), wanted, -1)


_CELL_FORMATS: dict[str, Callable[[Any], object]] = {  # by the column's title
    "id": safe_id,
    "other_id": lambda name: escape(safe_id(name)),
    "name": escape,
    "from_name": escape,
    "to_name": escape,
    "reason": escape,
    "subset_of": escape,
    "root": escape,
    "image_column": escape,
    "suffixes": escape,
    "fingerprint": str,
    "cluster": int,
    "from_cluster": int,
    "to_cluster": int,
    "group": int,
    "is_outlier": int,
    "score": "{:.6f}".format,
    "outlier_score": "{:.6f}".format,
    "similarity": "{:.6f}".format,
}


def write_table(path: Path, titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    # File names need not be valid UTF-8; surrogateescape writes their bytes back.
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        write_rows(file, titles, rows, line_end="\r\n")


def write_rows(file: TextIO, titles: Sequence[str], rows: Iterable[Sequence[Any]], line_end: str = "\n") -> None:
    """Each cell is formatted and escaped as its column's title calls for."""
    formats = [_CELL_FORMATS[title] for title in titles]
    writer = csv.writer(file, lineterminator=line_end)
    writer.writerow(titles)
    # Quotes keep an id in one cell where spreadsheets split at ; or a tab. They work only in the first column.
    quoting = csv.writer(file, lineterminator=line_end, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = [format_cell(value) for format_cell, value in zip(formats, row, strict=True)]
        (quoting if _OTHER_SEPARATOR.search(str(cells[0])) else writer).writerow(cells)


def read_ids(folder: Path) -> list[str]:
    """Those in a result's clusters.csv."""
    return [name for (name,) in _read_first_columns(folder / CLUSTERS_FILE, ["id"])]


def _read_first_columns(path: Path, titles: list[str]) -> Iterator[Sequence[str]]:
    """A table that nobody has saved again is read many times as fast."""
    if not ResultFolder(path.parent).is_own(path.name):
        yield from read_columns(path, titles)
        return
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        yield from (row[: len(titles)] for row in islice(csv.reader(file), 1, None))


def read_clusters(path: Path) -> list[tuple[str, int]]:
    """Rows of (id, cluster), also after a spreadsheet has saved the file."""
    try:
        return [(name, int(cluster)) for name, cluster in _read_first_columns(path, ["id", "cluster"]) if name]
    except ValueError:
        raise InputError(f"{path} must have a column id, and a column cluster of whole numbers") from None


def parse_cluster(cell: str) -> int | None:
    match = _WHOLE_NUMBER.fullmatch(cell.strip())
    return int(match[1]) if match else None


class Names(dict[int, str]):
    """By cluster. Those without a name are left out."""

    def clusters_of(self, name: str) -> list[int]:
        return sorted(cluster for cluster, own in self.items() if own == _tidy(name))

    def merged(self, k: int) -> np.ndarray:
        """For each of `k` clusters, the lowest number that has its name: [k]."""
        numbers = np.arange(k)
        first: dict[str, int] = {}
        for cluster, name in sorted(self.items()):
            numbers[cluster] = first.setdefault(name, cluster)
        return numbers


def read_names(folder: Path, k: int | None = None) -> Names:
    """The names in a result's `folder`, if any. With `k`, a number that the result lacks is refused."""
    path = folder / NAMES_FILE
    names = Names()
    for number, name in _read_named(path, "cluster"):
        cluster = parse_cluster(number)
        if cluster is None and (name or number.strip()):
            raise InputError(f"{path} gives the name {name!r} to {number!r}, which is not a cluster's number")
        if cluster is None or not name:
            continue
        if k is not None and cluster >= k:
            raise InputError(f"{path} names cluster {cluster}, and the clusters are 0 to {k - 1}")
        if names.setdefault(cluster, name) != name:
            raise InputError(f"{path} names cluster {cluster} twice: {names[cluster]!r} and {name!r}")
    return names


def read_labels(folder: Path, file: str = LABELS_FILE) -> dict[str, str]:
    """The user's name for each id in a result's `folder`, if any."""
    path = folder / file
    labels: dict[str, str] = {}
    for typed, name in _read_named(path, "id"):
        if name and not typed.strip():
            raise InputError(f"{path} gives the name {name!r} to no id")
        if name and labels.setdefault(image_id := safe_id(typed), name) != name:
            raise InputError(f"{path} names {image_id} twice: {labels[image_id]!r} and {name!r}")
    return labels


def _read_named(path: Path, title: str) -> list[tuple[str, str]]:
    """The columns `title` and `name`. Nothing if the file is missing, or is the result's source."""
    if not path.exists() or read_summary(path.parent, strict=False).get("source") == str(path.absolute()):
        return []
    try:
        return [(cell, unescape(_tidy(text))) for cell, text in read_columns(path, [title, "name"])]
    except DataError as error:
        raise InputError(f"{error}; mend the file, or move it away") from None


def read_named_table(folder: Path) -> tuple[list[tuple[str, int]], Names, int]:
    """The rows of (id, cluster), the names, and K, which counts any clusters that the user has added."""
    ResultFolder(folder).finish_move()
    if not (folder / CLUSTERS_FILE).is_file():
        raise InputError(f"{folder} is not a finished run or the output of `cluster`: it has no {CLUSTERS_FILE}")
    rows = read_clusters(folder / CLUSTERS_FILE)
    highest = max((cluster for _, cluster in rows), default=0)
    k = max(highest + 1, read_summary(folder, strict=False).get("clusters", 0))
    return rows, read_names(folder, k), k


def _tidy(text: str) -> str:
    """Names that look alike are alike. The report's script does the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())
