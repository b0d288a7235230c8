"""Finds the image files under a folder. Only a file whose name does not say what it holds is opened."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from equipart_data.decoding.formats import SIGNATURE_BYTES, has_image_signature
from equipart_data.errors import DataError
from equipart_data.ids import printable
from equipart_data.progress import progress_bar
from equipart_data.sources.tables.columns import holds_image_column

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
    *(".heic", ".heif", ".hif", ".dcm", ".dicom", ".ima", ".btf", ".tf8", ".gtiff", ".geotiff", ".lsm", ".j2k", ".jpx"),
)
_UNSUPPORTED_SUFFIXES = (
    *(".jxl", ".svg", ".psd", ".exr", ".tga", ".ico", ".pcx", ".dds", ".qoi", ".xcf", ".eps"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
    *(".nii", ".nii.gz", ".nrrd", ".mha", ".mrc", ".fits", ".czi", ".lif", ".nd2", ".oib", ".svs", ".ndpi", ".mrxs"),
)
KNOWN_SUFFIXES = IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Files that may hold many images and are not read, with what to do.
_CONTAINERS = {
    **dict.fromkeys(ARCHIVE_SUFFIXES, "an archive among image files; name it as the source to read it"),
    ".arrow": "Arrow files are not read; write Parquet, with datasets.load_from_disk(FOLDER).to_parquet(FILE)",
    **dict.fromkeys((".7z", ".rar", ".tar.zst", ".tar.lz4"), "such an archive is not read; unpack it"),
    **dict.fromkeys((".tfrecord", ".tfrecords", ".mdb", ".lance"), "this format is not read; write tar or Parquet"),
}
_LISTED_SUFFIXES = (*KNOWN_SUFFIXES, *_CONTAINERS)
# Data sets keep one of these beside each image, so opening them would slow the scan.
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".xmp", ".csv", ".cls", ".npy", ".npz", ".mat", ".pt", ".tfw", ".prj")
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,9}$")  # not the end of a DICOM's number, or of photo.jpg?width=200
# Folders in which programs keep copies of files.
_IGNORED_NAMES = frozenset(
    ["__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", ".git", ".ipynb_checkpoints"]
)


def scan(root: Path, suffixes: Sequence[str] | None = None) -> tuple[list[str], list[tuple[str, str]]]:
    """The sorted paths of the images, relative to `root`, and (id, reason) for all else that may hold images."""
    wanted = parse_suffixes(suffixes)
    names: list[str] = []
    skipped: list[tuple[str, str]] = []
    with progress_bar("looking for images:") as bar:
        for name, entry in _walk(root, skipped):
            file_name = entry.name.lower()
            if looks_like_image(file_name, wanted, partial(holds_image, entry.path)):
                reason = why_unused(file_name, wanted) or _why_not_a_file(entry)
                if reason is None:
                    names.append(name)
            else:
                reason = _why_listed(entry)
            if reason is not None:
                skipped.append((printable(name), reason))
            bar.update(len(names))
    return sorted(names), sorted(skipped)


def _walk(root: Path, skipped: list[tuple[str, str]]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file below `root`, with its relative path. Folders that are left out are added to `skipped`.

    Symbolic links are followed last, so a folder is visited once, under its real name if it has one below `root`.
    """
    visited: set[tuple[int, int]] = set()
    prefixes = deque([""])
    while prefixes:
        prefix = prefixes.pop()
        try:
            status = (root / prefix).stat()
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            entries = sorted(os.scandir(root / prefix), key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise DataError(f"{root} cannot be listed: {error.strerror}") from None
            skipped.append((printable(prefix), f"folder cannot be listed: {error.strerror}"))
            continue

        for entry in entries:
            if entry.name.startswith("._") or entry.name in _IGNORED_NAMES:
                continue
            name = prefix + entry.name
            if not _false_on_error(entry.is_dir):
                yield name, entry
            elif entry.name.startswith("."):
                if any(file.lower().endswith(_LISTED_SUFFIXES) for _, _, files in os.walk(entry) for file in files):
                    skipped.append((printable(name + "/"), "hidden folder"))
            elif not entry.is_symlink():
                prefixes.append(name + "/")
            elif not root.resolve().is_relative_to(Path(entry).resolve()):  # A link to an ancestor is a loop.
                prefixes.appendleft(name + "/")


def has_image_suffix(name: str) -> bool:
    """Whether `name` ends as an image's does, in a format that is supported or not."""
    return name.lower().endswith(KNOWN_SUFFIXES)


def holds_image(location: str | Path) -> bool:
    """Whether `location` is a regular file that starts as an image does."""
    path = Path(location)
    try:
        if not path.is_file():  # Opening a pipe would block.
            return False
        with path.open("rb", buffering=0) as file:
            return has_image_signature(file.read(SIGNATURE_BYTES))
    except OSError:
        return False


def parse_suffixes(suffixes: Sequence[str] | None) -> tuple[str, ...] | None:
    """A user's `suffixes` in lower case. None stands for all images."""
    if suffixes is None:
        return None
    if isinstance(suffixes, str) or not suffixes or not all(isinstance(suffix, str) for suffix in suffixes):
        raise DataError(f"suffixes must be a list such as [.tif, .tiff], not {suffixes!r}")
    return tuple(suffix.lower() for suffix in suffixes)


def is_litter(path: str) -> bool:
    """Whether `scan` would pass over a file at this relative path without listing it."""
    *folders, name = path.split("/")
    return name.startswith("._") or not _IGNORED_NAMES.isdisjoint(folders)


def in_hidden_folder(path: str) -> bool:
    return any(folder.startswith(".") and folder != ".." for folder in path.split("/")[:-1])


def looks_like_image(name: str, wanted: tuple[str, ...] | None, has_signature: Callable[[], bool]) -> bool:
    """Whether a file is to be used, or else listed as skipped. `name` is in lower case."""
    if name.endswith(_LISTED_SUFFIXES) or (wanted and name.endswith(wanted)):
        return True
    return not name.endswith(_SIDECAR_SUFFIXES) and has_signature()


def why_unused(name: str, wanted: tuple[str, ...] | None) -> str | None:
    """Why a file that looks like an image is left out, or None if it is used."""
    if name.startswith("."):
        return "hidden file"
    if name.endswith(wanted or IMAGE_SUFFIXES):
        return None
    if name.endswith(_UNSUPPORTED_SUFFIXES):
        return f"{Path(name.removesuffix('.gz')).suffix} files are not supported"
    if remedy := next((remedy for suffix, remedy in _CONTAINERS.items() if name.endswith(suffix)), None):
        return remedy
    if wanted:
        return "its suffix is not among data.suffixes"
    if _SUFFIX.search(name):  # such as a backup, a partial download, or a raster's overviews
        return f"holds an image, but {Path(name).suffix} is not an image's suffix"
    return None


def _why_listed(entry: os.DirEntry[str]) -> str | None:
    """Why a file that is no image is listed as skipped all the same, or None."""
    if entry.is_symlink() and not _false_on_error(entry.is_file) and not entry.name.endswith(_SIDECAR_SUFFIXES):
        return "broken link"  # It may have led to a folder.
    if entry.name.lower().endswith(".parquet") and holds_image_column(Path(entry)):
        return "a Parquet file among image files; name it as the source to read it"
    return None


def _why_not_a_file(entry: os.DirEntry[str]) -> str | None:
    if not _false_on_error(entry.is_file):
        return "broken link" if entry.is_symlink() else "not a regular file"
    return None


def _false_on_error(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except OSError:  # A link to itself, or to a path without permission.
        return False
