"""The tables of a result."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from equipart.clusters.names import escape_text
from equipart.common.files import written_aside
from equipart.errors import InputError
from equipart_data.sources.text_files import read_table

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
        return [(image_id, int(cluster)) for image_id, cluster in read_table(path, ["id", "cluster"]) if image_id]
    except ValueError:
        raise InputError(f"{path} must have a column id, and a column cluster of whole numbers") from None


def safe_id(name: str) -> str:
    """`./` keeps a spreadsheet from running the name as a formula, and it is still the same path."""
    return f"./{name}" if name.startswith(_FORMULA_STARTS) else name


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # File names need not be valid UTF-8; surrogateescape writes their bytes back.
    with (
        written_aside(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        # Quotes keep an id in one cell where spreadsheets split at these. They work only in the first column.
        quoting = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in rows:
            (quoting if _OTHER_SEPARATOR.search(str(row[0])) else writer).writerow(row)
