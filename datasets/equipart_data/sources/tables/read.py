"""Text and tables, as editors, PowerShell, spreadsheets and pandas save them."""

import csv
import io
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from equipart_data.errors import DataError, describe
from equipart_data.sources.tables.columns import (
    as_cell,
    import_parquet,
    normalise_title,
)
from equipart_data.sources.unpacking import check_parquet_columns

# A character, or for a table without one, a pattern whose groups are a line's cells.
Separator = str | re.Pattern[str]

SEPARATORS = ("\t", ",", ";", "|")
SAMPLE_SIZE = 200  # A table's layout is found from this many lines or records.

# Excel's code pages for Western, Cyrillic and Japanese text, each with a handicap that is added to charset-normalizer's
# measure of noise. A few names are too little for that measure alone, so Western text wins a close call.
_CODE_PAGES = {"cp1252": 0.0, "cp1251": 0.005, "cp932": 0.06}
_SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".csv", ".tsv", ".txt")
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_KINDS_OF_CELL = (re.compile(r"\W*\d[\W\de]*"), re.compile(r"(?s).+\.[A-Za-z]\w{1,6}\W*"))  # a number, a file name
_OPEN_QUOTE = 'a quote is left open, or text follows it. Close it at the end of its cell, and write "" within'


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A file that is split into cells. Empty rows are left out. Nothing says yet which row is the header."""

    name: str
    first_rows: list[Row]  # of text, a sample; of JSON and Parquet, the titles and all records
    separator: Separator | None = None  # None for JSON and Parquet
    lines: Sequence[str] = ()

    @property
    def head(self) -> list[list[str]]:
        """The cells of the first rows."""
        return [row.cells for row in self.first_rows[:SAMPLE_SIZE]]

    def rows(self, start: int, *, exact: bool = False) -> Iterator[Row]:
        """The rows below the first `start` of `head`. Raises `DataError` where a quote would take in other rows.

        With `exact`, cells keep their spaces unless the header is padded too, and no text may follow a closing quote.
        """
        if self.separator is None:
            yield from self.first_rows[start:]
            return
        above = self.first_rows[start - 1].line if start else 0
        is_padded = not exact or f"{self.separator} " in self.lines[above - 1]
        next_line = 1
        try:
            for line, next_line, cells in _split(self.lines, self.separator, is_padded=is_padded, strict=exact):
                if next_line > line + 1 and _joins_rows(self.lines[line - 1 : next_line - 1], str(self.separator)):
                    raise self.error(line, _OPEN_QUOTE)
                stripped = [cell.strip() for cell in cells]
                if line > above and any(stripped):
                    yield Row(line, cells if exact else stripped)
        except csv.Error:
            raise self.error(next_line, _OPEN_QUOTE) from None

    def check_width(self, row: Row, width: int) -> None:
        """Refuses a filled cell beyond the first `width`, which is mostly the rest of the cell before it."""
        if extra := next((cell.strip() for cell in row.cells[width:] if cell.strip()), None):
            raise self.error(
                row.line,
                f"there are more cells than titles, so {extra!r} is in no column. "
                'Put a text that holds the separator in quotes, as "cats, black", or give the column a title',
            )

    def check_quotes(self, row: Row, column: int, names_image: Callable[[str], object]) -> None:
        """Refuses a cell of several lines if one of them is the row of an image, whose name is in `column`.

        A second stray quote has then closed the first, which `rows` cannot always tell from the cells' form alone.
        """
        if isinstance(self.separator, str):
            for line in (line for cell in row.cells for line in cell.split("\n")[1:]):
                if names_image(cell_at(line.split(self.separator), column).strip()):
                    raise self.error(row.line, _OPEN_QUOTE)

    def error(self, line: int, reason: str) -> DataError:
        return DataError(f"{self.name}, line {line}: {reason}")


def read_table(
    content: bytes,
    name: str,
    score: Callable[[list[list[str]]], Any],
    *,
    separators: Iterable[Separator] = SEPARATORS,
    expected: str = "a text file",
) -> Table:
    """Splits the `content` of the file `name` into cells. JSON and Parquet are known by their suffixes.

    A name or a label may hold any separator, and a table may have one column, title rows or no header, so
    `csv.Sniffer` cannot find the separator. It is the first one under which the caller best recognises the table.

    Args:
        content: the file's bytes.
        name: the file's name, for its suffix and for messages.
        score: says how well the first rows, split at one separator, fit what the caller looks for. More is better.
        separators: those to try, in order of preference.
        expected: what the file should have been, for the message that refuses a binary one.
    """
    if name.lower().endswith(_RECORD_SUFFIXES):
        records = read_records(content, name)
        titles = list(dict.fromkeys(key for _, record in records for key in record))
        rows = [Row(line, [as_cell(record.get(title)) for title in titles]) for line, record in records]
        return Table(name, [Row(0, titles), *rows])
    lines = decode_text(content, name, expected=expected).split("\n")
    tables = (Table(name, _first_rows(lines, separator), separator, lines) for separator in separators)
    return max(tables, key=lambda table: score(table.head))


def read_columns(path: Path, titles: Sequence[str]) -> list[tuple[str, ...]]:
    """The cells under `titles` as they were typed, for each row in which any of them is filled.

    The header is the first row that has all the titles, in any case. Raises `DataError` without one, and for a row
    that does not fit it.
    """

    def header_rows(head: list[list[str]]) -> list[int]:
        return [number for number, cells in enumerate(head) if set(titles) <= set(map(normalise_title, cells))]

    table = read_table(read_bytes(path), str(path), lambda head: bool(header_rows(head)))
    if not (found := header_rows(table.head)):
        raise DataError(f"{path} has no header with the columns {', '.join(titles)}")
    line, header = table.first_rows[found[0]]
    keys = list(map(normalise_title, header))
    if repeated := [title for title in titles if keys.count(title) > 1]:
        raise table.error(line, f"the header must have one column named {repeated[0]}")

    columns = list(map(keys.index, titles))
    width = width_of(header)
    rows = []
    for row in table.rows(found[0] + 1, exact=True):
        table.check_width(row, width)
        if len(row.cells) == 1 < len(header) and re.match(r"\s*\d+\s*[\t,;|]", row.cells[0]):
            remedy = f"separate cells by {table.separator!r}, as the header does"
            raise table.error(row.line, f"{row.cells[0]!r} is one cell; {remedy}")
        rows.append(tuple(cell_at(row.cells, column) for column in columns))
    return [row for row in rows if any(row)]


def cell_at(cells: list[str], column: int | None) -> str:
    """The cell, or "" if the row has no such column."""
    if column is None or column >= len(cells):
        return ""
    return cells[column]


def width_of(header: list[str]) -> int:
    """The number of columns up to the last one that has a title."""
    return max((number for number, title in enumerate(header, 1) if title), default=0)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None


def decode_text(content: bytes, name: str, *, expected: str = "a text file") -> str:
    r"""The text of the file `name`, with `\n` line ends. Warns if the encoding is a guess. Refuses a binary file."""
    text: str | None
    try:
        text = content.decode(json.detect_encoding(content))  # It knows every form of Unicode.
    except UnicodeDecodeError:
        text = None if b"\0" in content else _decode_code_page(content, name)
    if text is None or "\0" in text:
        advice = " (save sheets as CSV UTF-8)" if name.lower().endswith(_SHEET_SUFFIXES) else ""
        raise DataError(f"{name} is not {expected}{advice}")
    # Python's csv writes \r\r\n on Windows, joined files have byte-order marks inside, and `copy` appends Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _decode_code_page(content: bytes, name: str) -> str | None:
    """The text in the likeliest of `_CODE_PAGES`, with a warning. None if it is in none of them."""
    header, *lines = content.splitlines()
    # ASCII lines are the same in each code page, and in a long table they would drown the few that tell.
    telling = b"\n".join([header, *(line for line in lines if not line.isascii())])
    matches = from_bytes(telling, cp_isolation=list(_CODE_PAGES), threshold=math.inf, preemptive_behaviour=False)
    doubts = {
        page: _CODE_PAGES[page] + match.chaos - match.multi_byte_usage
        for match in matches
        for page in match.could_be_from_charset
    }
    if not doubts:
        return None
    page = min(doubts, key=doubts.__getitem__)
    remedy = "If its letters come out wrong, save it as UTF-8 (CSV UTF-8)"
    warnings.warn(f"{name} is not UTF-8, and was read as {page} text. {remedy}", stacklevel=1)
    return content.decode(page)


def _split(
    lines: Iterable[str], separator: Separator, *, is_padded: bool = True, strict: bool = False
) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's line number, that of the next row, and its cells. May raise `csv.Error`."""
    if isinstance(separator, re.Pattern):
        for line, text in enumerate(lines, 1):
            match = separator.fullmatch(text.strip())
            yield line, line + 1, [cell.strip().strip('"') for cell in (match.groups() if match else [text])]
        return
    reader = csv.reader((f"{text}\n" for text in lines), delimiter=separator, skipinitialspace=is_padded, strict=strict)
    line = 1
    for cells in reader:
        yield line, reader.line_num + 1, cells
        line = reader.line_num + 1  # A quoted cell may span lines.


def _first_rows(lines: list[str], separator: Separator) -> list[Row]:
    """Refuses nothing, since the separator may be the wrong one. `Table.rows` reports the faults."""
    rows = []
    with suppress(csv.Error):
        for line, _, cells in _split(lines[:SAMPLE_SIZE], separator):
            rows.append(Row(line, [cell.strip() for cell in cells]))
    return [row for row in rows if any(row.cells)]


def _joins_rows(lines: Sequence[str], separator: str) -> bool:
    """Whether the `lines` of one row are rows that an open quote has joined, and not a cell of several lines."""
    filled = [line for line in lines if line.strip()]
    if len(filled) < 2:
        return False
    try:
        _, _, cells = next(_split(filled, separator, strict=True))
    except csv.Error:
        return True
    if any("\n" in cell and cell.rstrip().endswith(("]", ")")) for cell in cells):  # NumPy wraps a long vector.
        return False
    # A later cell, such as 2", may have closed the quote. The first line and a later one then both look like the row.
    kinds = [(column, kind) for column, cell in enumerate(cells) for kind in _KINDS_OF_CELL if kind.fullmatch(cell)]

    def is_alike(row: list[str]) -> bool:
        return bool(kinds) and all(kind.fullmatch(cell_at(row, column)) for column, kind in kinds)

    padding = f"{separator} "  # Prose has it, and rows only in a padded table.
    later = [line.split(separator) for line in filled[1:] if padding not in line or padding in filled[0]]
    return is_alike(filled[0].split(separator)) and any(len(row) == len(cells) and is_alike(row) for row in later)


def read_records(content: bytes, name: str) -> list[tuple[int, dict[str, Any]]]:
    """The numbered records of Parquet, of JSON with one object per line, or of one JSON list of objects."""
    if name.lower().endswith(".parquet"):
        return list(enumerate(_read_parquet_records(content, name), 1))
    text = decode_text(content, name, expected="JSON")
    if text.lstrip().startswith("["):
        records = list(enumerate(_parse_json(text, name, first_line=1), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        records = [(line, _parse_json(each, name, first_line=line)) for line, each in lines if each.strip()]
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


def _read_parquet_records(content: bytes, name: str) -> list[dict[str, Any]]:
    """Only the columns of single values."""
    parquet = import_parquet()
    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        flat_columns = [field.name for field in file.schema_arrow if not field.type.num_fields]
        check_parquet_columns(io.BytesIO(content), len(content), name, flat_columns)
        return list(file.read(flat_columns).to_pylist())
    except DataError:
        raise
    except Exception as error:  # pyarrow raises many exception types for damaged files.
        raise DataError(f"{name} cannot be read as Parquet: {describe(error)}") from None
