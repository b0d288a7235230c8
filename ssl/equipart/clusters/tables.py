"""`clusters.csv` and `skipped.csv`."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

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
