"""`names.csv`: the user's names for a result's clusters. Clusters that share a name are merged."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from equipart.errors import InputError
from equipart.storage.files import atomic
from equipart.storage.records import read_summary
from equipart.storage.staging import settle
from equipart_data import DataError
from equipart_data.sources.tables.read import read_columns

NAMES_FILE = "names.csv"
_WHOLE_NUMBER = re.compile(r"'?(\d{1,9})(?:[.,]0{1,2})?")  # Spreadsheets and pandas may write 3 as 3.0.
# A spreadsheet may also start a cell after a semicolon or a tab, whatever is quoted.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA = r"""(?=['"]*[=+\-@])"""


@dataclass(frozen=True)
class Names:
    by_cluster: dict[int, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.by_cluster)

    def clusters_of(self, name: str) -> list[int]:
        return sorted(cluster for cluster, own in self.by_cluster.items() if own == _tidy(name))

    def merged(self, k: int) -> np.ndarray:
        """For each of `k` clusters, the lowest number that has its name: [k]."""
        numbers = np.arange(k)
        first: dict[str, int] = {}
        for cluster, name in sorted(self.by_cluster.items()):
            numbers[cluster] = first.setdefault(name, cluster)
        return numbers


def read_names(folder: Path, k: int | None = None) -> Names:
    """The names in a result's `folder`, if any. With `k`, a number that the result lacks is refused."""
    path = folder / NAMES_FILE
    is_source = read_summary(folder, strict=False).get("source") == str(path.absolute())
    if not path.exists() or is_source:
        return Names()
    try:
        rows = read_columns(path, ["cluster", "name"])
    except DataError as error:
        raise InputError(f"{error}; mend the file, or move it away") from None

    names: dict[int, str] = {}
    for number, text in rows:
        name = _unescape(_tidy(text))
        match = _WHOLE_NUMBER.fullmatch(number.strip())
        if match is None and (name or number.strip()):
            raise InputError(f"{path} gives the name {name!r} to {number!r}, which is not a cluster's number")
        if match is None or not name:
            continue
        cluster = int(match[1])
        if k is not None and cluster >= k:
            raise InputError(f"{path} names cluster {cluster}, and the clusters are 0 to {k - 1}")
        if names.setdefault(cluster, name) != name:
            raise InputError(f"{path} names cluster {cluster} twice: {names[cluster]!r} and {name!r}")
    return Names(names)


def escape_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running any of it as a formula. The report's script does the same."""
    return re.sub(_CELL_START + _FORMULA, "'", text)


def _unescape(cell: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", cell)


def _tidy(text: str) -> str:
    """Names that look alike are alike. The report's script does the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


# The tables of a result.

CLUSTERS_FILE = "clusters.csv"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_OTHER_SEPARATOR = re.compile("[;\t]")


def write_clusters(path: Path, rows: Iterable[tuple[str, int, float]]) -> None:
    """Rows of (id, cluster, cosine to the cluster's centroid)."""
    cells = ((safe_id(name), cluster, f"{score:.6f}") for name, cluster, score in rows)
    _write(path, ("id", "cluster", "score"), cells)


def write_skipped(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    """Rows of (id, reason)."""
    cells = ((safe_id(name), escape_text(reason)) for name, reason in rows)
    _write(path, ("id", "reason"), cells)


def write_duplicates(path: Path, groups: Iterable[Sequence[str]]) -> None:
    """Groups of ids that look alike."""
    cells = ((safe_id(name), group) for group, names in enumerate(groups) for name in names)
    _write(path, ("id", "group"), cells)


def write_duplicate_pairs(path: Path, rows: Iterable[tuple[str, str, float]]) -> None:
    """Rows of (id, the other's id, similarity)."""
    cells = ((safe_id(name), escape_text(safe_id(other)), f"{similarity:.3f}") for name, other, similarity in rows)
    _write(path, ("id", "other_id", "similarity"), cells)


def write_outliers(path: Path, rows: Iterable[tuple[str, float, bool]]) -> None:
    """Rows of (id, outlier score, whether it is an outlier)."""
    cells = ((safe_id(name), f"{score:.6f}", int(is_outlier)) for name, score, is_outlier in rows)
    _write(path, ("id", "outlier_score", "is_outlier"), cells)


def write_names(path: Path, rows: Iterable[tuple[int, str]]) -> None:
    """Rows of (cluster, name)."""
    _write(path, ("cluster", "name"), ((cluster, escape_text(name)) for cluster, name in rows))


def write_named(path: Path, rows: Iterable[tuple[str, int, str]]) -> None:
    """Rows of (id, cluster, the cluster's name)."""
    cells = ((safe_id(image_id), cluster, escape_text(name)) for image_id, cluster, name in rows)
    _write(path, ("id", "cluster", "name"), cells)


def read_clusters(path: Path) -> list[tuple[str, int]]:
    """Rows of (id, cluster), also after a spreadsheet has saved the file."""
    try:
        return [(image_id, int(cluster)) for image_id, cluster in read_columns(path, ["id", "cluster"]) if image_id]
    except ValueError:
        raise InputError(f"{path} must have a column id, and a column cluster of whole numbers") from None


def safe_id(name: str) -> str:
    """`./` keeps a spreadsheet from running the name as a formula, and it is still the same path."""
    return f"./{name}" if name.startswith(_FORMULA_STARTS) else name


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # File names need not be valid UTF-8; surrogateescape writes their bytes back.
    with (
        atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        # Quotes keep an id in one cell where spreadsheets split at these. They work only in the first column.
        quoting = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in rows:
            (quoting if _OTHER_SEPARATOR.search(str(row[0])) else writer).writerow(row)


# A result's clusters as its user has left them: `clusters.csv`, which may be corrected, and `names.csv`.


def read_named_table(folder: Path) -> tuple[list[tuple[str, int]], Names, int]:
    """The rows of (id, cluster), the names, and K, which counts any clusters that the user has added."""
    settle(folder)
    if not (folder / CLUSTERS_FILE).is_file():
        raise InputError(f"{folder} is not a finished run or the output of `cluster`: it has no {CLUSTERS_FILE}")
    rows = read_clusters(folder / CLUSTERS_FILE)
    highest = max((cluster for _, cluster in rows), default=0)
    k = max(highest + 1, read_summary(folder, strict=False).get("clusters", 0))
    return rows, read_names(folder, k), k
