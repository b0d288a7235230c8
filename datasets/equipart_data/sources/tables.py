"""Rows of cells from CSV, JSON Lines or Parquet, and the column titles that have a meaning."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from equipart_data.errors import DataError, describe, import_extra
from equipart_data.sources.text_files import decode_text
from equipart_data.sources.unpacking import check_parquet_columns

Table = list[tuple[int, list[str]]]  # (line number, cells) of each non-empty row

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
TOTAL = re.compile(r"(?:(?:sub|grand )?total|sum):?", re.IGNORECASE)  # all that the first cell of such a row holds
# Titles are in lower case, without spaces or punctuation, and in order of preference.
PATH_TITLES = (
    *("path", "paths", "filepath", "filepaths", "imagepath", "imagepaths", "imgpath", "file", "files"),
    *("filename", "filenames", "fname", "image", "images", "imagename", "img", "name", "names"),
    *("imageid", "imgid", "id", "ids"),
)
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "category", "target"),
    *("cls", "labelname", "classid", "categoryid", "finelabel", "species", "breed", "diagnosis"),
)


def normalise_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def find_title(titles: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The one of `titles` that comes first in `wanted`, however it is spelt."""
    spellings: dict[str, str] = {}
    for title in titles:
        spellings.setdefault(normalise_title(title), title)
    return next((spellings[key] for key in wanted if key in spellings), None)


def cell_at(cells: list[str], column: int | None) -> str:
    """The cell, or "" if the row has no such column."""
    if column is None or column >= len(cells):
        return ""
    return cells[column]


def csv_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The non-empty rows. May raise `csv.Error`."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield line, cells
        line = reader.line_num + 1  # A quoted cell may span lines.


def record_rows(content: bytes, name: str) -> Table:
    """A header and one row per record, for a file with one of `RECORD_SUFFIXES`."""
    if name.lower().endswith(".parquet"):
        records = _parquet_records(content, name)
    else:
        records = json_records(decode_text(content, name, expected="JSON"), name)
    titles = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [as_cell(record.get(title)) for title in titles]) for line, record in records]
    return [(0, titles), *rows]


def as_cell(value: Any) -> str:
    """A JSON or Parquet value as a spreadsheet would hold it. Empty unless it is a single value."""
    if isinstance(value, list) and len(value) == 1:
        return as_cell(value[0])
    if isinstance(value, str | int | float):
        return str(value).strip()
    return ""


def import_parquet() -> Any:
    return import_extra("pyarrow.parquet", needed_for="Parquet", packages="pyarrow")


def json_records(text: str, name: str) -> list[tuple[int, dict[str, Any]]]:
    """One object per line, or one list of objects."""
    records = []
    if text.lstrip().startswith("["):
        records = list(enumerate(_parse_json(text, name, first_line=1), 1))
    else:
        for line, content in enumerate(text.split("\n"), 1):
            if content.strip():
                records.append((line, _parse_json(content, name, first_line=line)))
    for line, record in records:
        if not isinstance(record, dict):
            raise DataError(f'{name}, record {line}: expected an object such as {{"file_name": "a.jpg"}}')
    return records


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{name}, line {line}: expected one JSON object per line ({error.msg})") from None


def _parquet_records(content: bytes, name: str) -> list[tuple[int, dict[str, Any]]]:
    parquet = import_parquet()
    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        flat_columns = [field.name for field in file.schema_arrow if not field.type.num_fields]
        check_parquet_columns(parquet, io.BytesIO(content), len(content), name, flat_columns)
        return list(enumerate(file.read(flat_columns).to_pylist(), 1))
    except DataError:
        raise
    except Exception as error:  # pyarrow raises many exception types for damaged files.
        raise DataError(f"{name} cannot be read as Parquet: {describe(error)}") from None
