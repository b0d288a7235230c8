"""Finds the files that a table's cells name, also by a bare id or a path from another machine."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.labels import split_in_name
from equipart_data.sources.folder import KNOWN_SUFFIXES, has_image_suffix, scan

_WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0)?")
_IMAGE_FOLDER = re.compile(r"train|test|^val|image|img|jpe?g|png|photos", re.IGNORECASE)


class FileFinder:
    """Finds the file that a cell names: by its path from `folder`, or else among the files `names`.

    A cell may then lack its folder or suffix, as Kaggle's ids do, or have a wrong folder. That search leaves out the
    folders of other splits than `split`, since train.csv and test.csv may use the same ids.
    """

    def __init__(self, folder: Path, names: Iterable[str] = (), split: str | None = None) -> None:
        self.folder = folder
        self._split = split
        self._by_stem: dict[str, list[str]] = {}
        for name in names:
            stem, _ = _split_suffix(name.rpartition("/")[2])
            self._by_stem.setdefault(_stem_key(stem), []).append(name)
        self.searches = bool(self._by_stem)

    def matches(self, listed: str) -> list[str]:
        """The names, relative to `folder`, of the files that `listed` may mean."""
        for name in _spellings(listed):
            if os.path.isfile(os.path.join(self.folder, name)):  # noqa: PTH113, PTH118 (pathlib is far slower)
                return [name.removeprefix("./")]
        *folders, file_name = listed.replace("\\", "/").split("/")
        stem, suffix = _split_suffix(file_name)
        scores = {}
        for name in self._by_stem.get(_stem_key(stem), []):
            *own_folders, own_file_name = name.split("/")
            own_stem, own_suffix = _split_suffix(own_file_name)
            split = split_in_name("/".join(own_folders))
            if suffix in ("", own_suffix) and {split, self._split} != {"train", "test"}:
                shared_folders = len(os.path.commonprefix([folders[::-1], own_folders[::-1]]))  # noqa: RUF071
                scores[name] = (shared_folders, own_stem == stem, split is not None and split == self._split)
        best = max(scores.values(), default=None)
        return [name for name, score in scores.items() if score == best]


def make_finders(table_path: Path, image_root: Path | None) -> Iterator[FileFinder]:
    """The finders to try for a table: one for exact paths, and then one that has to scan for the files."""
    if image_root is not None and not image_root.is_dir():
        raise DataError(f"{image_root} is not a folder, so the paths in {table_path.name} cannot start from it")
    folder = image_root or table_path.parent
    yield FileFinder(folder)
    yield FileFinder(
        folder, scan(folder)[0] if image_root else _find_nearby_images(folder), split_in_name(table_path.stem)
    )


def _find_nearby_images(folder: Path) -> Iterator[str]:
    """Not all that lies below `folder`, which may be a home folder."""
    with suppress(OSError, DataError):
        for path in sorted(folder.iterdir()):
            if has_image_suffix(path.name):
                yield path.name
            elif _IMAGE_FOLDER.search(path.name) and path.is_dir():
                yield from (f"{path.name}/{name}" for name in scan(path)[0])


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
