"""`clusters.csv`, `skipped.csv` and `duplicates.csv`."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from equipart.errors import InputError
from equipart.files import written_aside

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_clusters(path: Path, rows: Iterable[tuple[str, int, float]]) -> None:
    """Rows of (id, cluster, cosine to the cluster's centroid)."""
    _write(
        path, ("id", "cluster", "score"), ((_safe_id(name), cluster, f"{score:.6f}") for name, cluster, score in rows)
    )


def write_skipped(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    """Rows of (id, reason)."""
    _write(path, ("id", "reason"), ((_safe_id(name), reason) for name, reason in rows))


def write_duplicates(path: Path, groups: Iterable[Sequence[str]]) -> None:
    """Groups of ids that look alike."""
    _write(path, ("id", "group"), ((_safe_id(name), group) for group, names in enumerate(groups) for name in names))


def read_clusters(path: Path) -> list[tuple[str, int]]:
    """Rows of (id, cluster), also after a spreadsheet has saved the file."""
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    separator = max(",;\t", key=text.partition("\n")[0].count)
    try:
        rows = csv.DictReader(io.StringIO(text), delimiter=separator)
        return [(row["id"], int(row["cluster"])) for row in rows if row["id"]]
    except (KeyError, TypeError, ValueError, csv.Error):
        raise InputError(f"{path} must have a column id, and a column cluster of whole numbers") from None


def _safe_id(name: str) -> str:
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
        writer.writerows(rows)
