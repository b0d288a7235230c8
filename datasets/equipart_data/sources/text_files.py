"""Text files and CSV tables, as editors, PowerShell and spreadsheets save them."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

from equipart_data.errors import DataError

SEPARATORS = "\t,;|"
_SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".csv", ".tsv", ".txt")


def read_text(path: Path, *, expected: str = "a text file") -> str:
    r"""The text of a Unicode or Windows-1252 file, with `\n` line ends.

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
    from bs4.dammit import UnicodeDammit  # Imported late: most runs read no text file.

    if not content:
        return ""
    # The first encoding that fits is used. Statistical detectors misread short files.
    encodings = [json.detect_encoding(content), "cp1252", "latin-1"]
    text = UnicodeDammit(content, user_encodings=encodings).unicode_markup
    if text is None or "\0" in text:
        advice = " (save sheets as CSV)" if name.lower().endswith(_SHEET_SUFFIXES) else ""
        raise DataError(f"{name} is not {expected}{advice}")
    # Python's csv writes \r\r\n on Windows, joined files have byte-order marks inside, and `copy` appends Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "").rstrip("\x1a")


def read_table(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """The cells of the named columns, for each row below the header in which any of them is filled.

    The header is the first row that has all of `columns`, in any case, under one of `SEPARATORS`. Raises `DataError`
    without one.
    """
    lines = io.StringIO(read_text(path))
    try:
        for line in lines:
            for separator in SEPARATORS:
                header = [title.strip().lower() for title in next(csv.reader([line], delimiter=separator))]
                if set(columns) <= set(header):
                    records = csv.DictReader(lines, header, restval="", delimiter=separator)
                    rows = (tuple(record[column] for column in columns) for record in records)
                    return [row for row in rows if any(row)]
    except csv.Error as error:
        raise DataError(f"{path} cannot be read as a table; is a quote left open? ({error})") from None
    raise DataError(f"{path} has no header with the columns {', '.join(columns)}")
