"""The labels in a metadata.csv, metadata.jsonl or metadata.parquet beside the images, as Hugging Face keeps them."""

import posixpath
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from equipart_data.errors import DataError
from equipart_data.ids import printable
from equipart_data.labels import ClassNames, row_splits
from equipart_data.sources.folder import has_image_suffix
from equipart_data.sources.source import FoundFiles, LabelsBySplit
from equipart_data.sources.tables.columns import LABEL_TITLES, find_column, find_title
from equipart_data.sources.tables.read import cell_at, read_bytes, read_table, width_of

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_NAME_TITLES = ("filename", "imagefilename")
_MAX_DEPTH = 2  # as in data/train/metadata.csv


class Cells(NamedTuple):
    """What a table says of an image, as it is written."""

    label: str = ""
    split: str = ""


NO_CELLS = Cells()


def read_metadata_cells(content: bytes, name: str) -> dict[str, Cells]:
    """The cells of each image in the metadata file `name`, by `metadata_key`. Paths start where `name` does.

    Empty for a table without the column `file_name`, which is about something else.
    """
    table = read_table(content, name, lambda head: _header_row(head) is not None)
    if (header_row := _header_row(table.head)) is None:
        return {}
    header = table.head[header_row]
    name_column, label_column, split_column = (
        find_column(header, titles) for titles in (_NAME_TITLES, LABEL_TITLES, ["split"])
    )
    assert name_column is not None
    found = {}
    for row in table.rows(header_row + 1):
        table.check_quotes(row, name_column, has_image_suffix)
        if label_column is not None or split_column is not None:
            table.check_width(row, width_of(header))
        listed = cell_at(row.cells, name_column).replace("\\", "/")
        if listed and row.cells != header:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(name), listed))
            found[metadata_key(path)] = Cells(cell_at(row.cells, label_column), cell_at(row.cells, split_column))
    return found


def metadata_key(name: str) -> str:
    """Equal for the two ways in which systems store an accent."""
    return unicodedata.normalize("NFC", name)


def with_metadata(found: FoundFiles) -> FoundFiles:
    """A folder's files, with the labels and splits of its metadata files in place of those of its subfolders."""
    names = [name for labels in found.labels.values() for name in labels]
    cells: dict[str, Cells] = {}
    notes = []
    for name in _find_metadata_files(found.folder, names):
        try:
            cells |= read_metadata_cells(read_bytes(found.folder / name), name)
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
    absent = [name for name in cells if name not in known and posixpath.splitext(name)[1]]  # A total has no suffix.
    missing = [(printable(name), "file not found") for name in absent if not (found.folder / name).exists()]
    return FoundFiles(found.folder, labels, found.skipped + missing, notes)


def _header_row(head: list[list[str]]) -> int | None:
    return next((number for number, cells in enumerate(head) if find_title(cells, _NAME_TITLES)), None)


def _find_metadata_files(root: Path, image_names: list[str]) -> list[str]:
    folders = {""}
    for folder in {name.rpartition("/")[0] for name in image_names}:
        parts = folder.split("/")
        folders.update("/".join(parts[:depth]) for depth in range(1, _MAX_DEPTH + 1))
    candidates = (posixpath.join(folder, name) for folder in sorted(folders) for name in METADATA_NAMES)
    return [name for name in candidates if (root / name).is_file()]
