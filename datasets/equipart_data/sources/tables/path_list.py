"""A list of image paths or ids, with optional labels and splits.

The separator and the path column are those under which the most listed files exist.
"""

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.ids import printable
from equipart_data.labels import ClassNames, fold_case, split_name
from equipart_data.progress import progress
from equipart_data.sources.folder import KNOWN_SUFFIXES, has_image_suffix
from equipart_data.sources.source import FoundFiles, LabelsBySplit
from equipart_data.sources.tables.columns import LABEL_TITLES, PATH_TITLES, TOTAL, choose_column, normalise_title
from equipart_data.sources.tables.finder import FileFinder, make_finders
from equipart_data.sources.tables.read import SEPARATORS, Row, Separator, cell_at, read_bytes, read_table, width_of

_ROOT_HINT = "say where the images are with --root or data.image_root"
_EXPECTED = "a folder, an image, an array, a zip, tar or Parquet file, or a list of paths"
_SEPARATORS: list[Separator] = [
    re.compile(r"(.*)"),  # The whole line comes first, so that it wins a tie and a comma may be part of a name.
    *SEPARATORS,
    re.compile(rf"(.*?(?:{'|'.join(map(re.escape, KNOWN_SUFFIXES))}))\"?\s+(.*)", re.IGNORECASE),  # my cat.jpg cat
    re.compile(r"(\S+)\s+(\S+)"),  # 0a1f cat
]
_NOT_A_NAME = re.compile(rf"# .*|sep=.?|{TOTAL.pattern}|\W*", re.IGNORECASE | re.DOTALL)


def read_path_list(path: Path, image_root: Path | None, image_column: str | None, labels: bool | None) -> FoundFiles:
    """Relative paths start from `image_root`, or else from the list's folder. A file listed twice counts once.

    With `labels`, a table's only other column holds the labels, whatever its title.
    """
    content = read_bytes(path)
    for finder in make_finders(path, image_root):
        score = partial(_count_files, finder)
        table = read_table(content, str(path), score, separators=_SEPARATORS, expected=_EXPECTED)
        columns = _survey_columns(table.head, finder)
        best = max(columns, key=lambda column: column.score)
        if best.existing:
            break
    if not best.rows:
        raise DataError(f"{path} lists no image files in {finder.folder}; if it holds their ids, {_ROOT_HINT}")

    column = _choose_path_column(path, table.head, best, columns, image_column)
    header, start = _find_header(table.head, column)
    rows = list(table.rows(start))
    for row in table.first_rows[:start] + rows:  # A stray quote can make the first rows look like titles.
        table.check_quotes(row, column.number, finder.matches)
    split_column = header.index("split") if "split" in header else None
    label_column = _find_label_column(path, header, rows, {column.number, split_column}, labels)
    checks_width = label_column is not None and _count_filled(header) > 1

    entries: dict[str, tuple[str, str | None]] = {}  # file name -> (split, class name)
    skipped: dict[str, str] = {}
    class_names = ClassNames()
    for row in progress(rows, "looking for images:"):
        listed = cell_at(row.cells, column.number)
        names = finder.matches(listed)
        if not names:
            if _is_missing_file(listed, cell_at(header, column.number)):
                skipped[printable(listed)] = "file not found"
            continue
        if len(names) > 1:
            raise table.error(row.line, f"{listed} may be {names[0]} or {names[1]}; {_ROOT_HINT}")
        if checks_width:
            table.check_width(row, width_of(header))
        split_cell = cell_at(row.cells, split_column)
        split = split_name(fold_case(split_cell)) if split_cell else "train"
        if split is None:
            raise table.error(row.line, f"the split is {split_cell!r}; it must be train, val, test or empty")
        entry = (split, class_names[cell_at(row.cells, label_column)])
        if entries.setdefault(names[0], entry) != entry:
            raise table.error(row.line, f"{listed} is listed again, with another label or split")
    if not entries:
        example = next(iter(skipped), "")
        raise DataError(f"none of the files in {path} exists in {finder.folder}, such as {example}; {_ROOT_HINT}")

    shared = ""
    if image_root is None and finder.searches:  # The ids are then the same as if the user had named the folder.
        shared = os.path.commonprefix(list(entries)).rpartition("/")[0]  # noqa: RUF071
        entries = {name.removeprefix(f"{shared}/"): entry for name, entry in entries.items()}
    return FoundFiles(finder.folder / shared, _group_by_split(entries), list(skipped.items()))


@dataclass(frozen=True)
class _Column:
    """What the first rows show of a column that may hold the paths."""

    number: int
    existing: set[int]  # the rows whose file exists
    with_suffix: set[int]  # the rows whose cell looks like an image's name
    files: set[str]
    score: tuple[int, ...]

    @property
    def rows(self) -> set[int]:
        return self.existing | self.with_suffix


def _count_files(finder: FileFinder, head: list[list[str]]) -> tuple[int, int]:
    """The number of rows that name an existing file, and the number that have a cell with an image's suffix."""
    names = [list(filter(has_image_suffix, cells)) for cells in head]
    num_existing = sum(any(map(finder.matches, own or cells)) for own, cells in zip(names, head, strict=True))
    return num_existing, sum(map(bool, names))


def _survey_columns(head: list[list[str]], finder: FileFinder) -> list[_Column]:
    columns = []
    for number in range(max([1, *map(len, head)])):
        cells = [cell_at(row, number) for row in head]
        matches = list(map(finder.matches, cells))
        existing = {row for row, names in enumerate(matches) if names}
        with_suffix = {row for row, cell in enumerate(cells) if _looks_like_image(cell)}
        # Where files are named by numbers, labels and row numbers name files too. Then the title decides.
        has_title = not with_suffix and any(normalise_title(cell) in PATH_TITLES for cell in cells)
        score = (bool(existing), bool(with_suffix), has_title, len({cells[row] for row in existing}), len(with_suffix))
        columns.append(_Column(number, existing, with_suffix, {name for names in matches for name in names}, score))
    return columns


def _choose_path_column(
    path: Path, head: list[list[str]], best: _Column, columns: list[_Column], wanted: str | None
) -> _Column:
    """`best`, unless one is `wanted`, or another column names other images, such as masks. The titles then decide."""
    rivals = [each for each in columns if each.existing & each.with_suffix and each.files.isdisjoint(best.files)]
    if not rivals and wanted is None:
        return best
    with_images = [best, *rivals]
    start = min(min(column.rows) for column in with_images)
    headers = [cells for cells in head[:start] if all(cell_at(cells, column.number) for column in with_images)]
    if not headers:
        raise DataError(f"{path} does not say which column names the images; add a header that titles it image")
    candidates = [column for column in columns if column.existing] if wanted else with_images
    by_title = {cell_at(headers[-1], column.number): column for column in candidates}
    return by_title[choose_column(str(path), sorted(by_title), wanted, PATH_TITLES)]


def _find_header(head: list[list[str]], column: _Column) -> tuple[list[str], int]:
    """The normalised titles, if any, and the first row of data.

    The header is the last row above the files that has a known title, or else the last that has several cells.
    """
    start = min(column.rows)
    above = [list(map(normalise_title, cells)) for cells in head[:start]]
    known = [
        row
        for row, titles in enumerate(above)
        if cell_at(titles, column.number) in PATH_TITLES or any(title in LABEL_TITLES for title in titles)
    ]
    # Bare ids do not look like files, so those of missing files may stand above the first one that exists.
    has_bare_ids = not column.existing <= column.with_suffix
    if known:
        return above[known[-1]], known[-1] + 1 if has_bare_ids else start
    while has_bare_ids and start > 0 and _looks_like_id_row(head[start - 1], column.number):
        start -= 1
    return next((titles for titles in reversed(above[:start]) if _count_filled(titles) > 1), []), start


def _looks_like_id_row(cells: list[str], path_column: int) -> bool:
    is_one_word = len(cell_at(cells, path_column).split()) == 1
    return is_one_word and (_count_filled(cells) == 1 or any(map(str.isdigit, "".join(cells))))


def _find_label_column(
    path: Path, header: list[str], rows: list[Row], taken: set[int | None], labels: bool | None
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
    others = {column for row in rows for column, cell in enumerate(row.cells) if cell and column not in taken}
    if len(others) > 1:
        raise DataError(f"{path} has {len(others) + 1} columns: add a header that names one path, and one label if any")
    return next(iter(others), None)


def _is_missing_file(cell: str, title: str) -> bool:
    """Whether a cell for which no file exists names one, and is not a comment, a total or a repeated header."""
    return _looks_like_image(cell) or not (_NOT_A_NAME.fullmatch(cell) or normalise_title(cell) == title)


def _group_by_split(entries: dict[str, tuple[str, str | None]]) -> LabelsBySplit:
    splits: LabelsBySplit = {}
    for name, (split, class_name) in entries.items():
        splits.setdefault(split, {})[name] = class_name
    if "train" in splits:
        return splits
    # As in a folder: without a train split, all images are training images.
    return {"train": {name: class_name for members in splits.values() for name, class_name in members.items()}}


def _looks_like_image(cell: str) -> bool:
    return has_image_suffix(cell) and not cell.startswith("# ")


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")
