"""The labels in a metadata.csv, metadata.jsonl or metadata.parquet beside the images, as Hugging Face keeps them."""

import csv
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from equipart_data.errors import DataError
from equipart_data.images import printable
from equipart_data.labels import ClassNames
from equipart_data.sources.folder import IMAGE_SUFFIXES
from equipart_data.sources.source import FoundFiles, LabelsBySplit, row_splits
from equipart_data.sources.tables.read import (
    LABEL_TITLES,
    SEPARATORS,
    cell_at,
    check_width,
    csv_rows,
    decode_text,
    find_title,
    read_bytes,
    record_rows,
)

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_NAME_TITLES = ("filename", "imagefilename")
_LATER_FILE = re.compile(rf"\n.*({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\"?[{SEPARATORS}]", re.IGNORECASE)
_MAX_DEPTH = 2  # as in data/train/metadata.csv


class Cells(NamedTuple):
    """What a table says of an image, as it is written."""

    label: str = ""
    split: str = ""


NO_CELLS = Cells()


def metadata_cells(content: bytes, name: str) -> dict[str, Cells]:
    """The cells of each image in the metadata file `name`, by `metadata_key`. Paths start where `name` does.

    Empty for a table without the column `file_name`, which is about something else.
    """
    try:
        for rows in _candidate_tables(content, name):
            for _, titles in rows:
                if find_title(titles, _NAME_TITLES):
                    return _cells_below(titles, rows, name)
    except csv.Error as error:
        raise DataError(f"{name} cannot be read as a table; is a quote left open? ({error})") from None
    return {}


def _cells_below(titles: list[str], rows: Iterator[tuple[int, list[str]]], name: str) -> dict[str, Cells]:
    found = (find_title(titles, wanted) for wanted in (_NAME_TITLES, LABEL_TITLES, ["split"]))
    name_column, label_column, split_column = (titles.index(title) if title else None for title in found)
    cells = {}
    for line, row in rows:
        listed = cell_at(row, name_column).replace("\\", "/")
        label = cell_at(row, label_column)
        if label_column is not None or split_column is not None:
            check_width(f"{name}, line {line}", row, titles)
        if name.lower().endswith(".csv") and any(_LATER_FILE.search(cell) for cell in row if "\n" in cell):
            raise DataError(f"{name}, line {line}: a quote is left open, and takes in the rows below it")
        if listed and row != titles:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(name), listed))
            cells[metadata_key(path)] = Cells(label, cell_at(row, split_column))
    return cells


def metadata_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def with_metadata(found: FoundFiles) -> FoundFiles:
    """A folder's files, with the labels and splits of its metadata files in place of those of its subfolders."""
    names = [name for labels in found.labels.values() for name in labels]
    cells: dict[str, Cells] = {}
    notes = []
    for name in _metadata_files(found.folder, names):
        try:
            cells |= metadata_cells(read_bytes(found.folder / name), name)
        except DataError as error:  # The images are of use without their labels.
            notes.append(f"some labels are left out: {error}")
    if not cells:
        return replace(found, notes=notes)

    has_labels = any(each.label for each in cells.values())
    class_names = ClassNames()
    by_cell = row_splits({cells.get(metadata_key(name), NO_CELLS).split for name in found.labels.get("train", {})})
    labels: LabelsBySplit = {}
    for split, members in found.labels.items():
        for name, class_name in members.items():
            own = cells.get(metadata_key(name), NO_CELLS)
            own_split = by_cell[own.split] if split == "train" else split
            labels.setdefault(own_split, {})[name] = class_names[own.label] if has_labels else class_name
    known = {metadata_key(name) for name in [*names, *dict(found.skipped)]}
    absent = [name for name in cells if name not in known and posixpath.splitext(name)[1]]  # Others are totals.
    missing = [name for name in absent if not (found.folder / name).exists()]
    skipped = found.skipped + [(printable(name), "file not found") for name in missing]
    return FoundFiles(found.folder, labels, skipped, notes)


def _metadata_files(root: Path, image_names: list[str]) -> list[str]:
    folders = {""}
    for folder in {name.rpartition("/")[0] for name in image_names}:
        parts = folder.split("/")
        folders.update("/".join(parts[:depth]) for depth in range(1, _MAX_DEPTH + 1))
    candidates = (posixpath.join(folder, name) for folder in sorted(folders) for name in METADATA_NAMES)
    return [name for name in candidates if (root / name).is_file()]


def _candidate_tables(content: bytes, name: str) -> list[Iterator[tuple[int, list[str]]]]:
    if not name.lower().endswith(".csv"):
        return [iter(record_rows(content, name))]
    text = decode_text(content, name)
    header_lines = text.split("\n", 20)[:20]
    return [
        csv_rows(text, separator)
        for separator in SEPARATORS
        if any(find_title(line.split(separator), _NAME_TITLES) for line in header_lines)
    ]
