"""Rows of cells from CSV, JSON Lines or Parquet, and the column titles that have a meaning."""

import csv
import io
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from equipart_data.errors import DataError, describe, import_extra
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


# Text files and CSV tables, as editors, PowerShell and spreadsheets save them.

SEPARATORS = "\t,;|"
_SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".csv", ".tsv", ".txt")
_CODE_PAGES = {"cp1252": "Western", "cp1251": "Cyrillic", "cp932": "Japanese"}  # Excel's; the first wins a tie
# What text in one of them looks like when it is read in another. A few names are too short for statistics alone.
_GARBLED = re.compile(
    r"""
    [\xa1-\u02ff\u2013-\u2122]{3} | \B\u201d\w  # only accents and signs, or a closing quote before a word
    | [A-Za-z][\u0400-\u04ff\u4e00-\u9fff] | [\u0400-\u04ff\u4e00-\u9fff][A-Za-z]  # two scripts in a word
    | [\u0430-\u045f][\u0400-\u042f]  # a Cyrillic capital within a word
    | [\x80-\x9f\u0192\u02c6\u02dc\u0402\u0453\u201a\u2020\u2021\u2030\u2039\ue000-\ufaff\uff61-\uff9f]  # rare signs
    """,
    re.VERBOSE,
)


def read_text(path: Path, *, expected: str = "a text file") -> str:
    r"""The text of a file in Unicode or in one of Excel's code pages, with `\n` line ends.

    A binary file raises a `DataError` that says what was `expected`.
    """
    return decode_text(read_bytes(path), str(path), expected=expected)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None


def decode_text(content: bytes, name: str, *, expected: str = "a text file") -> str:
    """`read_text` for the `content` of the file `name`."""
    try:
        text = content.decode(json.detect_encoding(content))  # Valid Unicode is no matter of odds.
    except UnicodeDecodeError:
        matches = from_bytes(content, cp_isolation=list(_CODE_PAGES), threshold=math.inf)
        texts = {page: str(match) for page in _CODE_PAGES for match in matches if page in match.could_be_from_charset}
        page = min(texts, key=lambda page: len(_GARBLED.findall(texts[page])), default="")
        text = texts.get(page, "\0")
        if "\0" not in text:
            message = f"{name} is not Unicode, and was read as {_CODE_PAGES[page]} text ({page}). "
            message += "If its letters come out wrong, save it as UTF-8 (CSV UTF-8)"
            warnings.warn(message, stacklevel=1)
    if "\0" in text:
        advice = " (save sheets as CSV UTF-8)" if name.lower().endswith(_SHEET_SUFFIXES) else ""
        raise DataError(f"{name} is not {expected}{advice}")
    # Python's csv writes \r\r\n on Windows, joined files have byte-order marks inside, and `copy` appends Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "").rstrip("\x1a")


def read_columns(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """The cells of the named columns, for each row below the header in which any of them is filled.

    The header is the first row that has all of `columns`, in any case, under one of `SEPARATORS`. Raises `DataError`
    without one, and for a row that does not fit it.
    """
    lines = io.StringIO(read_text(path))
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            titles = [title.strip().strip('"').strip().lower() for title in line.split(separator)]
            if set(columns) <= set(titles):
                return _read_rows(path, [line, *lines], number, separator, columns)
    raise DataError(f"{path} has no header with the columns {', '.join(columns)}")


def check_width(place: str, cells: Sequence[str], header: Sequence[str]) -> None:
    """Refuses a row with a filled cell beyond the last title, which is mostly the rest of the cell before it."""
    width = max((number for number, title in enumerate(header, 1) if title), default=0)
    if extra := next((cell.strip() for cell in cells[width:] if cell.strip()), None):
        raise DataError(
            f"{place}: there are more cells than titles, so {extra!r} is in no column. "
            'Put a text that holds the separator in quotes, as "cats, black", or give the column a title'
        )


def _read_rows(
    path: Path, lines: list[str], first_line: int, separator: str, columns: Sequence[str]
) -> list[tuple[str, ...]]:
    """`lines` start with the header, which is line `first_line` of the file."""
    # An id may begin with a space, so spaces count unless the header is padded too.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=f"{separator} " in lines[0], strict=True)
    place = f"{path}, line {first_line}"
    rows = []
    try:
        header = [title.strip().lower() for title in next(reader)]
        for column in columns:
            if header.count(column) != 1:
                raise DataError(f"{place}: the header must have one column named {column}")
        numbers = [header.index(column) for column in columns]
        place = f"{path}, line {first_line + reader.line_num}"
        for cells in reader:
            if "\n" in "".join(cells) and any(holds_rows(cells, number, separator) for number in numbers):
                raise csv.Error
            check_width(place, cells, header)
            if len(cells) == 1 < len(header) and re.match(rf"\s*\d+\s*[{SEPARATORS}]", cells[0]):
                raise DataError(
                    f"{place}: {cells[0]!r} is one cell; separate cells by {separator!r}, as the header does"
                )
            row = tuple(cells[number] if number < len(cells) else "" for number in numbers)
            if any(row):
                rows.append(row)
            place = f"{path}, line {first_line + reader.line_num}"
    except csv.Error:
        raise DataError(
            f'{place}: a quote is left open, or text follows it. Close it at the end of its cell, and write "" within'
        ) from None
    return rows


def holds_rows(cells: Sequence[str], column: int, separator: str) -> bool:
    """Whether an open quote has joined rows into `cells`: several of their lines have a number in `column`."""
    lines = [line.rstrip(separator).split(separator) for line in separator.join(cells).split("\n")]
    return sum(max(column, 1) < len(line) and bool(re.fullmatch(r"\W*\d[\W\de]*", line[column])) for line in lines) > 1
