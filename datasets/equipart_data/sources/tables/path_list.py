"""Finds the file that a table's cell names: by its path, or else by its bare name, as in Kaggle's tables."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.images import printable
from equipart_data.labels import ClassNames, fold_case
from equipart_data.sources.folder import KNOWN_SUFFIXES, PROGRESS_INTERVAL, Progress, scan
from equipart_data.sources.source import FoundFiles, LabelsBySplit, split_in_name, split_name
from equipart_data.sources.tables.columns import choose_column
from equipart_data.sources.tables.read import (
    LABEL_TITLES,
    PATH_TITLES,
    RECORD_SUFFIXES,
    SEPARATORS,
    TOTAL,
    Table,
    cell_at,
    check_width,
    csv_rows,
    normalise_title,
    read_bytes,
    read_text,
    record_rows,
)

_WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0)?")
_IMAGE_FOLDER = re.compile(r"train|test|^val|image|img|jpe?g|png|photos", re.IGNORECASE)
ROOT_HINT = "say where the images are with --root or data.image_root"


class PathFinder:
    """Takes a cell as a path that starts from `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def matches(self, listed: str) -> list[str]:
        """The names, relative to `folder`, of the files that `listed` may mean."""
        if not listed:
            return []
        for name in _spellings(listed):
            if os.path.isfile(os.path.join(self.folder, name)):  # noqa: PTH113, PTH118 (pathlib is far slower)
                return [name.removeprefix("./")]
        return []

    def find(self, listed: str) -> str | None:
        """The name of the one file that `listed` means, or None."""
        matches = self.matches(listed)
        if len(matches) > 1:
            raise DataError(f"{listed} may be {matches[0]} or {matches[1]}; {ROOT_HINT}")
        return matches[0] if matches else None


class NameFinder(PathFinder):
    """Also looks among the files `names`, for a cell that lacks its folder or suffix, or has a wrong folder.

    With `split`, it leaves out the folders of other splits: train.csv and test.csv may use the same ids.
    """

    def __init__(self, folder: Path, names: Iterable[str], split: str | None) -> None:
        super().__init__(folder)
        self._split = split
        self._by_stem: dict[str, list[str]] = {}
        for name in names:
            stem, _ = _split_suffix(name.rpartition("/")[2])
            self._by_stem.setdefault(_stem_key(stem), []).append(name)

    def matches(self, listed: str) -> list[str]:
        if exact := super().matches(listed):
            return exact
        *folders, file_name = listed.replace("\\", "/").split("/")
        stem, suffix = _split_suffix(file_name)
        scores = {}
        for name in self._by_stem.get(_stem_key(stem), []):
            *own_folders, own_file_name = name.split("/")
            own_stem, own_suffix = _split_suffix(own_file_name)
            split = split_in_name("/".join(own_folders))
            is_other_split = {split, self._split} == {"train", "test"}
            if suffix in ("", own_suffix) and not is_other_split:
                shared_folders = len(os.path.commonprefix([folders[::-1], own_folders[::-1]]))  # noqa: RUF071
                scores[name] = (shared_folders, own_stem == stem, split is not None and split == self._split)
        best = max(scores.values(), default=None)
        return [name for name, score in scores.items() if score == best]


def finders(table_path: Path, image_root: Path | None, progress: Progress | None) -> Iterator[PathFinder]:
    """The finders to try for a table, the quicker one first."""
    if image_root is not None and not image_root.is_dir():
        raise DataError(f"{image_root} is not a folder, so the paths in {table_path.name} cannot start from it")
    folder = image_root or table_path.parent
    yield PathFinder(folder)
    names = scan(folder, progress)[0] if image_root else _nearby_images(folder, progress)
    yield NameFinder(folder, names, split_in_name(table_path.stem))


def _nearby_images(folder: Path, progress: Progress | None) -> Iterator[str]:
    """Not all that lies below `folder`, which may be a home folder."""
    with suppress(OSError, DataError):
        for path in sorted(folder.iterdir()):
            if path.name.lower().endswith(KNOWN_SUFFIXES):
                yield path.name
            elif _IMAGE_FOLDER.search(path.name) and path.is_dir():
                yield from (f"{path.name}/{name}" for name in scan(path, progress)[0])


def _spellings(listed: str) -> Iterator[str]:
    """The name as listed, then allowing for backslashes, `~`, quotes, no-break spaces and Unicode normalisation."""
    yield listed
    name = os.path.expanduser(listed.replace("\\", "/"))  # noqa: PTH111
    variants = dict.fromkeys([name, name.strip("'"), name.replace("\xa0", " ")])
    forms = dict.fromkeys(unicodedata.normalize(form, variant) for variant in variants for form in ("NFC", "NFD"))
    for form in forms:
        yield os.fsdecode(form.encode(errors="surrogateescape"))  # Finds a UTF-8 file name in any locale.


def _split_suffix(file_name: str) -> tuple[str, str]:
    """The stem and the lower-case suffix. Only an image's suffix counts, since an id may hold dots."""
    stem, dot, suffix = file_name.rpartition(".")
    suffix = dot + suffix.lower()
    return (stem, suffix) if suffix in KNOWN_SUFFIXES else (file_name, "")


def _stem_key(stem: str) -> str:
    """Spreadsheets turn the id 007 into 7, and pandas into 7.0."""
    stem = stem.strip("'")
    if number := _WHOLE_NUMBER.fullmatch(stem):
        return number[1]
    return unicodedata.normalize("NFKC", stem).casefold()


# Splits a list of image paths into cells, and finds its path, label and split columns.
#
# File names may contain any separator, and a list may have one column, title rows or no header. `csv.Sniffer` cannot
# tell these apart, so the separator and the path column are those under which the most listed files exist.

_SAMPLE_ROWS = 200
_EXPECTED = "a folder, an image, an array, a zip, tar or Parquet file, or a list of paths"
_SUFFIX_PATTERN = "|".join(map(re.escape, KNOWN_SUFFIXES))
# Ways to split a line other than at a separator. A line that does not match is one cell.
_WHOLE_LINE = re.compile(r"(.*)")
_PATH_SPACE_LABEL = re.compile(rf"(.*?(?:{_SUFFIX_PATTERN}))\"?\s+(.*)", re.IGNORECASE)
_ID_SPACE_LABEL = re.compile(r"(\S+)\s+(\S+)")
# The whole line comes first, so that it wins a tie and a comma may be part of a name.
_SPLITTERS: list[str | re.Pattern[str]] = [_WHOLE_LINE, *SEPARATORS, _PATH_SPACE_LABEL, _ID_SPACE_LABEL]
_NOT_A_NAME = re.compile(rf"# .*|sep=.?|{TOTAL.pattern}|\W*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class ListTable:
    """The rows below a list's header, and the column numbers (None for a column that is absent)."""

    rows: Table
    header: list[str]  # normalised titles
    path_column: int
    label_column: int | None
    split_column: int | None
    finder: PathFinder

    def names_a_file(self, cell: str) -> bool:
        """Whether a cell for which no file exists is a missing file, and not a comment, a total or a header."""
        if _looks_like_image(cell):
            return True
        return not _NOT_A_NAME.fullmatch(cell) and normalise_title(cell) != cell_at(self.header, self.path_column)


def read_list_table(
    path: Path, image_root: Path | None, image_column: str | None, labels: bool | None, progress: Progress | None
) -> ListTable:
    """With `labels`, a table's only other column holds the labels, whatever its title."""
    is_records = path.name.lower().endswith(RECORD_SUFFIXES)
    text = "" if is_records else read_text(path, expected=_EXPECTED)
    table = record_rows(read_bytes(path), str(path)) if is_records else []
    for finder in finders(path, image_root, progress):
        if not is_records:
            table = _split_text(path, text, finder)
        columns = _path_columns(table, finder)
        column = max(columns, key=lambda column: column.score)
        if column.existing:
            break
    if not column.existing and not column.with_suffix:
        raise DataError(f"{path} lists no image files in {finder.folder}; if it holds their ids, {ROOT_HINT}")

    column = _choose_among_rivals(path, table, column, columns, image_column)
    has_bare_names = not column.existing <= column.with_suffix
    first_row = min(column.existing | column.with_suffix)
    if has_bare_names:
        first_row = _first_id_row(table[:first_row], column.number)
    header = _find_header(table[:first_row], column.number)
    rows = table[first_row:]
    split_column = header.index("split") if "split" in header else None
    label_column = _find_label_column(path, header, rows, column.number, split_column, labels)
    return ListTable(rows, header, column.number, label_column, split_column, finder)


@dataclass(frozen=True)
class _Column:
    number: int
    existing: set[int]  # the sampled rows whose file exists
    with_suffix: set[int]
    files: set[str]
    score: tuple[int, ...]


def _looks_like_image(cell: str) -> bool:
    """Whether the cell has an image suffix and is not a comment."""
    return cell.lower().endswith(KNOWN_SUFFIXES) and not cell.startswith("# ")


def _split_text(path: Path, text: str, finder: PathFinder) -> Table:
    sample = "\n".join(text.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS])
    try:
        table = _split_rows(text, max(_SPLITTERS, key=partial(_score_splitter, finder, sample)))
    except csv.Error as error:
        raise DataError(f"{path} cannot be read as a table; is a quote left open? ({error})") from None
    for line, cells in table:
        for cell in cells:
            later_lines = cell.partition("\n")[2]
            if later_lines and _names_files(later_lines, finder):
                raise DataError(f"{path}, line {line}: a quote is left open, and takes in the rows below it")
    return table


def _names_files(lines: str, finder: PathFinder) -> bool:
    if any(suffix in lines.lower() for suffix in KNOWN_SUFFIXES):
        return True
    return any(finder.matches(cell.strip()) for cell in re.split(f"[{SEPARATORS}\n]", lines))


def _score_splitter(finder: PathFinder, text: str, splitter: str | re.Pattern[str]) -> tuple[int, int]:
    """The number of rows that name an existing file, and the number that have a cell with an image suffix."""
    try:
        table = _split_rows(text, splitter)
    except csv.Error:
        return 0, 0
    num_existing = 0
    num_with_suffix = 0
    for _, cells in table:
        names = [cell for cell in cells if cell.lower().endswith(KNOWN_SUFFIXES)]
        if names:
            num_with_suffix += 1
        if any(finder.matches(cell) for cell in names or cells):
            num_existing += 1
    return num_existing, num_with_suffix


def _split_rows(text: str, splitter: str | re.Pattern[str]) -> Table:
    if isinstance(splitter, str):
        return list(csv_rows(text, splitter))
    table = []
    for line, content in enumerate(text.split("\n"), 1):
        match = splitter.fullmatch(content.strip())
        cells = [cell.strip().strip('"') for cell in (match.groups() if match else [content])]
        if any(cells):
            table.append((line, cells))
    return table


def _path_columns(table: Table, finder: PathFinder) -> list[_Column]:
    sample = [cells for _, cells in table[:_SAMPLE_ROWS]]
    columns = []
    for number in range(max([1, *map(len, sample)])):
        cells = [cell_at(row, number) for row in sample]
        matches = list(map(finder.matches, cells))
        existing = {index for index, names in enumerate(matches) if names}
        with_suffix = {index for index, cell in enumerate(cells) if _looks_like_image(cell)}
        # Where files are named by numbers, labels and row numbers name files too. Then the title decides.
        has_title = not with_suffix and any(normalise_title(cell) in PATH_TITLES for cell in cells)
        num_files = len({cells[index] for index in existing})
        score = (bool(existing), bool(with_suffix), has_title, num_files, len(with_suffix))
        columns.append(_Column(number, existing, with_suffix, {name for names in matches for name in names}, score))
    return columns


def _choose_among_rivals(
    path: Path, table: Table, best: _Column, columns: list[_Column], wanted: str | None
) -> _Column:
    """Another column may name other images, such as masks. Only the titles can then tell."""
    rivals = [
        column for column in columns if column.existing & column.with_suffix and column.files.isdisjoint(best.files)
    ]
    if not rivals and wanted is None:
        return best
    candidates = [column for column in columns if column.existing] if wanted else [best, *rivals]
    first_row = min((row for column in [best, *rivals] for row in column.existing | column.with_suffix), default=0)
    above = [
        cells for _, cells in table[:first_row] if all(cell_at(cells, column.number) for column in [best, *rivals])
    ]
    if not above:
        raise DataError(f"{path} does not say which column names the images; add a header that titles it image")
    titles = {cell_at(above[-1], column.number): column for column in candidates}
    return titles[choose_column(str(path), sorted(titles), wanted, PATH_TITLES)]


def _first_id_row(rows_above: Table, path_column: int) -> int:
    """The rows above the first existing file may end in the ids of missing files. Returns where those start."""
    for row, (_, cells) in reversed(list(enumerate(rows_above))):
        if _has_known_title(list(map(normalise_title, cells)), path_column):
            return row + 1
    row = len(rows_above)
    while row > 0 and _looks_like_id_row(rows_above[row - 1][1], path_column):
        row -= 1
    return row


def _looks_like_id_row(cells: list[str], path_column: int) -> bool:
    if len(cell_at(cells, path_column).split()) != 1:
        return False
    return _count_filled(cells) == 1 or any(character.isdigit() for character in "".join(cells))


def _find_header(rows_above: Table, path_column: int) -> list[str]:
    """The normalised column titles: the nearest row with a known title, or else the nearest with several cells."""
    candidates = [list(map(normalise_title, cells)) for _, cells in reversed(rows_above)]
    for titles in candidates:
        if _has_known_title(titles, path_column):
            return titles
    for titles in candidates:
        if _count_filled(titles) > 1:
            return titles
    return []


def _has_known_title(titles: list[str], path_column: int) -> bool:
    return cell_at(titles, path_column) in PATH_TITLES or any(title in LABEL_TITLES for title in titles)


def _find_label_column(
    path: Path, header: list[str], rows: Table, path_column: int, split_column: int | None, labels: bool | None
) -> int | None:
    if labels is False:
        return None
    for title in LABEL_TITLES:
        if header.count(title) > 1:
            raise DataError(f"{path} has two columns named {title}")
        if title in header:
            return header.index(title)
    if _count_filled(header) > 1 and not labels:
        return None  # A column with another title may hold anything.
    others = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    others -= {path_column, split_column}
    if len(others) > 1:
        raise DataError(f"{path} has {len(others) + 1} columns: add a header that names one path, and one label if any")
    return others.pop() if others else None


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


# Reads a list of image paths or ids, with optional labels and splits.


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
