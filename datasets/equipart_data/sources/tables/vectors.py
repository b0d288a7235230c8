"""Finds the vectors in a table: one column of lists, or numbered columns such as embedding_0, embedding_1."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from equipart_data.errors import DataError, describe
from equipart_data.sources.tables.columns import (
    TOTAL,
    VECTOR_TITLES,
    binary_columns,
    find_column,
    find_title,
    import_parquet,
)
from equipart_data.sources.tables.read import Row, cell_at, read_bytes, read_records, read_table
from equipart_data.sources.unpacking import check_parquet_columns, describe_growth, too_large_parquet, unpack_limit

_SAMPLE_ROWS = 50  # fewer than for other tables, since a row may have thousands of cells
_MIN_UNTITLED_DIMENSIONS = 8  # With fewer, a table without a telling title may hold boxes or sizes.
_MIN_SURE_DIMENSIONS = 64  # With fewer, it may hold ratings or measurements.
_PROJECTION_TITLES = ("pc", "pca", "umap", "tsne", "latent", "clip", "dino")
_BARE_TITLES = ("", "d", "e", "f", "v", "x")  # as in 0, 1, 2 or f0, f1, f2
_NUMBERED = re.compile(r"(.*?)[\W_]*(\d+)\W*")
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_NOT_A_VALUE = ("", "na", "n/a", "#n/a", "null", "none", "-")
_LIST_TYPE = re.compile(r".*list<\w+: (halffloat|float|double|u?int\d+)[^<]*")  # as pyarrow prints it


@dataclass(frozen=True)
class Columns:
    """A file's arrays or a table's columns, by their titles. A table's matrix is under "embeddings"."""

    values: dict[str, Any]
    doubtful_title: str | None = None  # of the matrix's first column, if nothing says that it holds embeddings
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (id, reason)


class _Layout(NamedTuple):
    start: int  # the first row of data
    titles: list[str]
    vector_columns: list[int]


def read_parquet_columns(path: Path) -> Columns | None:
    """The matrix, and the columns of single values. None without vectors, or with images."""
    parquet = import_parquet()
    try:
        file = parquet.ParquetFile(path)
    except (OSError, ValueError):  # It is reported as a damaged shard.
        return None
    types = {each.name: str(each.type) for each in file.schema_arrow}
    lists = [name for name, kind in types.items() if _LIST_TYPE.fullmatch(kind)]
    titled = find_title(lists, VECTOR_TITLES)
    floats = [name for name, kind in types.items() if kind in ("halffloat", "float", "double")]
    numbered = [floats[number] for number in _numbered_columns(floats)]
    untitled = [name for name in lists if "int" not in types[name]]
    if binary_columns(file.schema_arrow) or not (titled or numbered or len(untitled) == 1):
        return None
    vector_columns = [titled] if titled else numbered or untitled
    single = [each.name for each in file.schema_arrow if not each.type.num_fields and each.name not in numbered]
    try:
        check_parquet_columns(path, path.stat().st_size, str(path), [*single, *vector_columns])
        columns: dict[str, Any] = file.read(single).to_pydict()
        if len(vector_columns) > 1:
            matrix = np.stack([column.to_numpy() for column in file.read(vector_columns).columns], axis=1)
        else:
            matrix = _stack_lists(path, file, vector_columns[0])
    except DataError:
        raise
    except Exception as error:  # pyarrow raises many exception types for damaged files.
        raise DataError(f"{path} cannot be read: {describe(error)}") from None
    if not titled and not numbered and matrix.shape[1] < _MIN_UNTITLED_DIMENSIONS:
        return None
    return Columns(columns | {"embeddings": matrix}, _title_if_doubtful(vector_columns[0], matrix))


def read_json_columns(path: Path) -> Columns | None:
    """The matrix, and the other columns. None without vectors."""
    records = read_records(read_bytes(path), str(path))
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    title = find_title(keys, VECTOR_TITLES)
    if title is None or not any(isinstance(record.get(title), list) for _, record in records):
        return None
    matrix = _stack(path, (Row(line, _list_items(str(record.get(title) or ""))) for line, record in records))
    columns = {key: [record.get(key) for _, record in records] for key in keys if key != title}
    return Columns(columns | {"embeddings": matrix})


def read_csv_columns(path: Path) -> Columns | None:
    """The matrix, and the other columns. None without vectors."""
    table = read_table(read_bytes(path), str(path), lambda head: _find_layout(head) is not None)
    if (layout := _find_layout(table.head)) is None:
        return None
    start, titles, vector_columns = layout
    others: dict[int, list[str]] = {column: [] for column in sorted(set(range(len(titles))) - set(vector_columns))}
    skipped = []

    def vectors() -> Iterator[Row]:
        """One at a time, since a vector takes far more memory as text."""
        for row in table.rows(start):
            if row.cells == titles:  # Joined files repeat their header.
                continue
            values = [cell_at(row.cells, column) for column in vector_columns]
            if TOTAL.fullmatch(row.cells[0]) or (row.cells[0].startswith("# ") and not any(values)):
                skipped.append((row.cells[0], f"line {row.line} is a total or a comment"))
                continue
            table.check_width(row, len(titles))
            for column, cells in others.items():
                cells.append(cell_at(row.cells, column))
            yield Row(row.line, _list_items(values[0]) if len(values) == 1 else values)

    matrix = _stack(path, vectors())
    columns: dict[str, Any] = {titles[column] or f"column {column}": cells for column, cells in others.items()}
    return Columns(columns | {"embeddings": matrix}, _title_if_doubtful(titles[vector_columns[0]], matrix), skipped)


def _find_layout(head: list[list[str]]) -> _Layout | None:
    """By the first row that titles vectors, or else by the numbers alone."""
    head = head[:_SAMPLE_ROWS]
    for start, titles in enumerate(head[:-1], 1):
        column = find_column(titles, VECTOR_TITLES)
        if column is not None and any(_is_list(cell_at(cells, column)) for cells in head[start:]):
            return _Layout(start, titles, [column])
        columns = _numbered_columns(titles)
        values = (cell_at(cells, column) for cells in head[start:] for column in columns)
        is_titled = columns and find_title([_prefix(titles[columns[0]])], VECTOR_TITLES)
        if any(map(_NUMBER.fullmatch if is_titled else _is_fraction, values)):  # Whole numbers may be one-hot labels.
            return _Layout(start, titles, columns)
    return _find_untitled_layout(head)


def _find_untitled_layout(head: list[list[str]]) -> _Layout | None:
    """The vector runs from the first column that has a fraction to the last."""
    width = max(map(len, head), default=0)
    fractions = [column for column in range(width) if any(_is_fraction(cell_at(cells, column)) for cells in head)]
    if len(fractions) < _MIN_UNTITLED_DIMENSIONS:
        return None
    columns = list(range(fractions[0], fractions[-1] + 1))
    start = next(row for row, cells in enumerate(head) if any(map(_is_fraction, cells[columns[0] :])))
    while start and len(above := head[start - 1]) == width:  # A vector may hold no fraction.
        if not all(_NUMBER.fullmatch(above[column]) or above[column].lower() in _NOT_A_VALUE for column in columns):
            return None  # Columns with names of their own are measurements about the images.
        start -= 1
    return _Layout(start, [""] * width, columns)


def _numbered_columns(titles: Sequence[str]) -> list[int]:
    """The largest group of columns whose titles count up, in the order of their numbers."""
    groups: dict[str, dict[int, int]] = {}
    for column, title in enumerate(titles):
        if match := _NUMBERED.fullmatch(title):
            groups.setdefault(match[1].lower(), {})[int(match[2])] = column
    best: list[int] = []
    for prefix, columns in groups.items():
        least = 2 if find_title([prefix], VECTOR_TITLES) else 3
        counts_up = min(columns) in (0, 1) and max(columns) - min(columns) + 1 == len(columns)
        if counts_up and len(columns) >= max(least, len(best) + 1):
            best = [columns[number] for number in sorted(columns)]
    return best


def _title_if_doubtful(title: str, matrix: np.ndarray) -> str | None:
    """`title`, unless it or the size of `matrix` [N, D] shows that these are embeddings."""
    prefix = _prefix(title).lower()
    least = _MIN_UNTITLED_DIMENSIONS if prefix in _BARE_TITLES else _MIN_SURE_DIMENSIONS
    return None if find_title([prefix], (*VECTOR_TITLES, *_PROJECTION_TITLES)) or matrix.shape[1] >= least else title


def _prefix(title: str) -> str:
    return _NUMBERED.sub(r"\1", title)


def _is_fraction(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None and re.search(r"[.,]\d*[1-9]|e-", cell, re.IGNORECASE) is not None


def _is_list(cell: str) -> bool:
    items = _list_items(cell)
    return len(items) > 1 and _NUMBER.fullmatch(items[0]) is not None


def _list_items(cell: str) -> list[str]:
    """The items of a list as Python, NumPy or torch prints it."""
    return re.findall(r"[^\s,;\[\]()]+", re.sub(r"np\.float\d+|tensor|array|dtype=[\w.]+", "", cell))


def _stack(path: Path, vectors: Iterable[Row]) -> np.ndarray:
    """float32 [N, D] from cells of text, with NaN for what is missing."""
    rows = []
    dimensions = 0
    for line, cells in vectors:
        place = f"{path}, line {line}"
        try:
            values = list(map(float, cells))
        except ValueError:
            values = [_parse_number(place, cell) for cell in cells]
        dimensions = dimensions or len(values)
        if len(values) not in (0, dimensions):
            raise _wrong_length(place, len(values), dimensions)
        with np.errstate(over="ignore"):
            rows.append(np.array(values, np.float32))
    missing = np.full(dimensions, np.nan, np.float32)
    return np.array([row if len(row) else missing for row in rows], np.float32)


def _parse_number(place: str, cell: str) -> float:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if cell.lower() in _NOT_A_VALUE:
        return np.nan
    if cell == "...":
        raise DataError(f"{place}: the vector was cut short with ... when it was printed; save it with .tolist()")
    if not _NUMBER.fullmatch(cell):
        raise DataError(f"{place}: {cell!r} is not a number")
    return float(cell.replace(",", "."))


def _stack_lists(path: Path, file: Any, column: str) -> np.ndarray:
    """float32 [N, D] from a Parquet column of lists, with NaN for a row that has none."""
    matrix = np.empty((file.metadata.num_rows, 0), np.float32)
    start = 0
    for batch in file.iter_batches(2**13, columns=[column]):
        lists = batch.column(0)
        lengths = lists.value_lengths().fill_null(0).to_numpy()
        if not matrix.size and lengths.any():
            size = path.stat().st_size
            if (num_bytes := 4 * len(matrix) * int(lengths.max())) > unpack_limit(size):  # Most rows may be empty.
                raise too_large_parquet(str(path), describe_growth(size, num_bytes))
            matrix = np.full((len(matrix), lengths[lengths > 0][0]), np.nan, np.float32)
        if (wrong := np.flatnonzero((lengths > 0) & (lengths != matrix.shape[1]))).size:
            raise _wrong_length(f"{path}, row {start + wrong[0]}", lengths[wrong[0]], matrix.shape[1])
        if lengths.any():
            values = lists.flatten().to_numpy(zero_copy_only=False)
            matrix[start + np.flatnonzero(lengths)] = values.reshape(-1, matrix.shape[1])
        start += len(lists)
    return matrix


def _wrong_length(place: str, length: int, expected: int) -> DataError:
    return DataError(f"{place}: the vector has {length} values, and those before it have {expected}")
