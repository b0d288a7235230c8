"""The labels in a metadata.csv, metadata.jsonl or metadata.parquet beside the images, as Hugging Face keeps them."""

import csv
import posixpath
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.loading.images import printable
from equipart_data.sources.class_names import ClassNames
from equipart_data.sources.source import FoundFiles
from equipart_data.sources.tables import LABEL_TITLES, Table, cell_at, csv_rows, find_title, record_rows
from equipart_data.sources.text_files import SEPARATORS, decode_text, read_bytes

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_NAME_TITLES = ("filename", "imagefilename")
_MAX_DEPTH = 2  # as in data/train/metadata.csv


def metadata_cells(content: bytes, name: str) -> dict[str, str]:
    """The label cell of each image in the metadata file `name`, by `metadata_key`. Paths start where `name` does.

    Empty for a table without the column `file_name`, which is about something else.
    """
    for table in _candidate_tables(content, name):
        for position, (_, titles) in enumerate(table):
            name_title = find_title(titles, _NAME_TITLES)
            if name_title is None:
                continue
            label_title = find_title(titles, LABEL_TITLES)
            name_column = titles.index(name_title)
            label_column = titles.index(label_title) if label_title else None
            cells = {}
            for _, row in table[position + 1 :]:
                listed = cell_at(row, name_column).replace("\\", "/")
                if posixpath.splitext(listed)[1]:  # Other rows are totals or repeated headers.
                    path = posixpath.normpath(posixpath.join(posixpath.dirname(name), listed))
                    cells[metadata_key(path)] = cell_at(row, label_column)
            return cells
    return {}


def metadata_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def with_metadata(found: FoundFiles) -> FoundFiles:
    """A folder's files, with the labels of its metadata files in place of those that its subfolders gave."""
    names = [name for labels in found.labels.values() for name in labels]
    cells: dict[str, str] = {}
    notes = []
    for name in _metadata_files(found.folder, names):
        try:
            cells |= metadata_cells(read_bytes(found.folder / name), name)
        except DataError as error:  # The images are of use without their labels.
            notes.append(f"some labels are left out: {error}")
    if not cells:
        return replace(found, notes=notes)

    labels = found.labels
    if any(cells.values()):
        class_names = ClassNames()
        labels = {}
        for split, members in found.labels.items():
            labels[split] = {name: class_names[cells.get(metadata_key(name), "")] for name in members}
    known = {metadata_key(name) for name in [*names, *dict(found.skipped)]}
    missing = [name for name in cells if name not in known and not (found.folder / name).exists()]
    skipped = found.skipped + [(printable(name), "file not found") for name in missing]
    return FoundFiles(found.folder, labels, skipped, notes)


def _metadata_files(root: Path, image_names: list[str]) -> list[str]:
    folders = {""}
    for folder in {name.rpartition("/")[0] for name in image_names}:
        parts = folder.split("/")
        folders.update("/".join(parts[:depth]) for depth in range(1, _MAX_DEPTH + 1))
    candidates = (posixpath.join(folder, name) for folder in sorted(folders) for name in METADATA_NAMES)
    return [name for name in candidates if (root / name).is_file()]


def _candidate_tables(content: bytes, name: str) -> Iterable[Table]:
    if not name.lower().endswith(".csv"):
        return [record_rows(content, name)]
    text = decode_text(content, name)
    header_lines = text.split("\n", 20)[:20]
    try:
        return [
            list(csv_rows(text, separator))
            for separator in SEPARATORS
            if any(find_title(line.split(separator), _NAME_TITLES) for line in header_lines)
        ]
    except csv.Error as error:
        raise DataError(f"{name} cannot be read as a table; is a quote left open? ({error})") from None
