"""Reads a list of image paths or ids, with optional labels and splits."""

import os
from dataclasses import dataclass
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.loading.images import printable
from equipart_data.sources.class_names import ClassNames, fold_case
from equipart_data.sources.file_finder import ROOT_HINT, NameFinder
from equipart_data.sources.list_table import read_list_table
from equipart_data.sources.scan import PROGRESS_INTERVAL, Progress
from equipart_data.sources.source import FoundFiles, LabelsBySplit, split_name
from equipart_data.sources.tables import cell_at
from equipart_data.sources.text_files import check_width


@dataclass(frozen=True)
class _Entry:
    split: str
    class_name: str | None


def read_path_list(
    path: Path, image_root: Path | None, image_column: str | None, labels: bool | None, progress: Progress | None
) -> FoundFiles:
    """Relative paths start from `image_root`, or else from the list's folder. A file listed twice counts once."""
    table = read_list_table(path, image_root, image_column, labels, progress)
    folder = table.finder.folder
    entries: dict[str, _Entry] = {}  # by file name
    skipped: dict[str, str] = {}
    class_names = ClassNames()
    for count, (line, cells) in enumerate(table.rows, 1):
        if progress and count % PROGRESS_INTERVAL == 0:
            progress(len(entries))
        listed = cell_at(cells, table.path_column)
        try:
            name = table.finder.find(listed)
        except DataError as error:
            raise DataError(f"{path}, line {line}: {error}") from None
        if name is None:
            if table.names_a_file(listed):
                skipped[printable(listed)] = "file not found"
            continue

        if table.label_column is not None and sum(map(bool, table.header)) > 1:
            check_width(f"{path}, line {line}", cells, table.header)
        split_cell = cell_at(cells, table.split_column)
        split = split_name(fold_case(split_cell)) if split_cell else "train"
        if split is None:
            raise DataError(f"{path}, line {line}: the split is {split_cell!r}; it must be train, val, test or empty")
        entry = _Entry(split, class_names[cell_at(cells, table.label_column)])
        if entries.setdefault(name, entry) != entry:
            raise DataError(f"{path}, line {line}: {listed} is listed again, with another label or split")
    if progress:
        progress(len(entries))
    if not entries:
        example = next(iter(skipped), "")
        raise DataError(f"none of the files in {path} exists in {folder}, such as {example}; {ROOT_HINT}")

    if image_root is None and isinstance(table.finder, NameFinder):
        # The ids are then the same as if the user had named the folder.
        shared = os.path.commonprefix(list(entries)).rpartition("/")[0]  # noqa: RUF071
        entries = {name.removeprefix(f"{shared}/"): entry for name, entry in entries.items()}
        folder /= shared
    return FoundFiles(folder, _group_by_split(entries), list(skipped.items()))


def _group_by_split(entries: dict[str, _Entry]) -> LabelsBySplit:
    splits: LabelsBySplit = {}
    for name, entry in entries.items():
        splits.setdefault(entry.split, {})[name] = entry.class_name
    if "train" in splits:
        return splits
    # As in a folder: without a train split, all images are training images.
    train: dict[str, str | None] = {}
    for labels in splits.values():
        train.update(labels)
    return {"train": train}
