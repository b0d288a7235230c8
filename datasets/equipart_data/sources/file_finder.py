"""Finds the file that a table's cell names: by its path, or else by its bare name, as in Kaggle's tables."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.sources.scan import KNOWN_SUFFIXES, Progress, scan
from equipart_data.sources.source import split_in_name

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
