"""A list of image paths, as plain text or as a table, in the forms that people, Windows and spreadsheets save."""

import codecs
import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.images import printable
from equipart_data.scan import IMAGE_SUFFIXES, REPORT_EVERY, UNSUPPORTED_SUFFIXES, Progress
from equipart_data.source import split_name

Rows = dict[str, dict[str, str | None]]  # split -> file name -> class name
Table = list[tuple[int, list[str]]]  # line number, cells

_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
_SEPARATORS = "\t,;|"
_SPACE_BEFORE_LABEL = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, _SUFFIXES))}))\"?\s+(.*)", re.IGNORECASE)
# Column titles, in lower case and without spaces or punctuation; the first that a header has is used.
_PATH_TITLES = (
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "file",
    "filename",
    "image",
    "imagename",
    "img",
    "name",
    "id",
)
_LABEL_TITLES = ("label", "labels", "class", "classname", "category", "target")
_NO_LABEL = ("", "-", "-1", "na", "n/a", "#n/a", "nan", "null")
_DECIMAL = re.compile(r"-?\d+([.,]0+|([.,]\d+)?[eE][+-]\d+)")
_SAMPLE_LINES = 200


def read_path_list(path: Path, progress: Progress | None = None) -> tuple[Rows, list[tuple[str, str]]]:
    """Returns the files that exist with their labels, by split, and (id, reason) for the others.

    Relative paths start from the list's folder. A file that is listed again counts once.
    """
    table = _read_table(path)
    first, path_column = _first_image(path, table)
    header = _header(table[:first], path_column)
    label_column = _label_column(path, header, table[first:], path_column)
    split_column = header.index("split") if "split" in header else None

    entries: dict[str, tuple[str, str | None]] = {}
    skipped: dict[str, str] = {}
    spellings: dict[str, str] = {}  # Cat and cat are one class, under the spelling that comes first.
    for count, (line, cells) in enumerate(table[first:], 1):
        written, label, split = (_cell(cells, column) for column in (path_column, label_column, split_column))
        if progress and count % REPORT_EVERY == 0:
            progress(len(entries))
        name = _locate(path.parent, written)
        if name is None:
            if written.lower().endswith(_SUFFIXES) and not written.startswith("# "):
                skipped[printable(written)] = "file not found"
            continue  # Otherwise a comment, a total or a repeated header.
        known_split = split_name(_folded(split)) if split else "train"
        if known_split is None:
            raise DataError(f"{path}, line {line}: the split is {split!r}; it must be train, val, test or empty")
        class_name = _class_name(label)
        entry = known_split, class_name and spellings.setdefault(_folded(class_name), class_name)
        if entries.setdefault(name, entry) != entry:
            raise DataError(f"{path}, line {line}: {written} is listed again, with another label or split")
    if progress:
        progress(len(entries))
    if not entries:
        example = next(iter(skipped), "")
        raise DataError(f"none of the files in {path} exists, such as {example}; paths start from {path.parent}")

    rows: Rows = {}
    for name, (split, class_name) in entries.items():
        rows.setdefault(split, {})[name] = class_name
    if "train" not in rows:  # As in a folder, there are no splits without a train split.
        rows = {"train": {name: label for part in rows.values() for name, label in part.items()}}
    return rows, list(skipped.items())


def _read_table(path: Path) -> Table:
    text = _decode(path).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    text = text.rstrip("\x1a")
    sample = "\n".join(text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES])
    # The right separator is the one that sets most paths free. With none, a comma is part of a name.
    separator = max(("", *_SEPARATORS, " "), key=lambda separator: _score(path, _split(sample, separator)))
    try:
        table = list(_split(text, separator))
    except csv.Error as error:
        raise DataError(f"{path} cannot be read as a table; is a quote left open? ({error})") from None
    for line, cells in table:
        swallowed = [cell for cell in cells if "\n" in cell]
        if any(suffix in cell.partition("\n")[2].lower() for cell in swallowed for suffix in _SUFFIXES):
            raise DataError(f"{path}, line {line}: a quote is left open, and takes in the rows below it")
    return table


def _decode(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 0 in content[:2]:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8", "cp1252", "latin-1"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise DataError(f"{path} is not a folder, an image, an array file or a text list of paths (save sheets as CSV)")


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty."""
    if separator in ("", " "):
        matches = ((line, separator and _SPACE_BEFORE_LABEL.fullmatch(line.strip())) for line in text.split("\n"))
        numbered = enumerate(([*match.groups()] if match else [line] for line, match in matches), 1)
        rows = ((line, [cell.strip().strip('"') for cell in cells]) for line, cells in numbered)
    else:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        starts = (reader.line_num + 1 for _ in itertools.count())
        rows = ((line, [cell.strip() for cell in cells]) for line, cells in zip(starts, reader, strict=False))
    return ((line, cells) for line, cells in rows if any(cells))


def _score(path: Path, rows: Iterator[tuple[int, list[str]]]) -> tuple[int, int]:
    """How many rows name a file that exists, and how many look as if they did."""
    try:
        table = [cells for _, cells in rows]
    except csv.Error:
        return 0, 0
    named = [[cell for cell in cells if cell.lower().endswith(_SUFFIXES)] for cells in table]
    existing = (
        any(_locate(path.parent, cell) for cell in names or cells) for names, cells in zip(named, table, strict=True)
    )
    return sum(existing), sum(map(bool, named))


def _first_image(path: Path, table: Table) -> tuple[int, int]:
    """The first row of data, and the column of paths: the one in which most files exist."""
    sample = [cells for _, cells in table[:_SAMPLE_LINES]]
    best, found = (0, 0), None
    for column in range(max(map(len, sample), default=0)):
        cells = [_cell(row, column) for row in sample]
        exists = [_locate(path.parent, cell) is not None for cell in cells]
        named = [cell.lower().endswith(_SUFFIXES) and not cell.startswith("# ") for cell in cells]
        if (score := (sum(exists), sum(named))) > best:
            best, found = score, (list(map(max, exists, named)).index(True), column)
    if found is None:
        raise DataError(f"{path} lists no image files")
    return found


def _header(above: Table, path_column: int) -> list[str]:
    """The column titles, from the lowest line above the data that looks like them and not like a title."""
    lines = [[re.sub(r"[\W_]", "", cell.lower()) for cell in cells] for _, cells in reversed(above)]
    known = (titles for titles in lines if _cell(titles, path_column) in _PATH_TITLES or set(titles) & {*_LABEL_TITLES})
    return next(known, next((titles for titles in lines if sum(map(bool, titles)) > 1), []))


def _label_column(path: Path, header: list[str], data: Table, path_column: int) -> int | None:
    for title in _LABEL_TITLES:
        if header.count(title) > 1:
            raise DataError(f"{path} has two columns named {title}")
        if title in header:
            return header.index(title)
    if sum(map(bool, header)) > 1:
        return None  # Titled columns that are not called labels may be anything.
    others = {column for _, cells in data for column, cell in enumerate(cells) if cell} - {path_column}
    if len(others) > 1:
        raise DataError(f"{path} has {len(others) + 1} columns: add a header that names one path, and one label if any")
    return next(iter(others), None)


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _class_name(label: str) -> str | None:
    label = " ".join(unicodedata.normalize("NFC", label).split())
    if _DECIMAL.fullmatch(label):  # pandas and NumPy write the class 3 as 3.0 or 3.0e+00.
        label = f"{float(label.replace(',', '.')):.15g}"
    return None if label.lower() in _NO_LABEL else label


def _folded(word: str) -> str:
    """Equal for two ways to type one word. Single letters keep their case, as the classes A and a must."""
    word = unicodedata.normalize("NFKC", word).rstrip(".")
    return word.casefold() if len(word) > 1 else word


def _locate(folder: Path, written: str) -> str | None:
    """The name under which the file exists, trying Windows' backslashes and both ways to write an accent."""
    for name in _spellings(written) if written else ():
        if os.path.isfile(os.path.join(folder, name)):  # noqa: PTH113, PTH118 (pathlib would take most of the time)
            return name.removeprefix("./")
    return None


def _spellings(written: str) -> Iterator[str]:
    yield written
    name = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111
    for other in (name, name.strip("'"), name.replace("\xa0", " ")):
        for form in ("NFC", "NFD"):
            yield os.fsdecode(unicodedata.normalize(form, other).encode(errors="surrogateescape"))  # in any locale
