"""Finds the image files under a folder. Only a file whose name does not say what it holds is opened."""

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.loading.formats.opening import SIGNATURE_BYTES, has_image_signature
from equipart_data.loading.images import printable

# Runs that stored no `data.suffixes` were trained on these files alone.
BASIC_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
IMAGE_SUFFIXES = (
    *BASIC_SUFFIXES,
    *(".heic", ".heif", ".hif", ".dcm", ".dicom", ".ima", ".btf", ".tf8", ".gtiff", ".geotiff", ".lsm", ".j2k", ".jpx"),
)
_UNSUPPORTED_SUFFIXES = (
    *(".jxl", ".svg", ".psd", ".exr", ".tga", ".ico", ".pcx", ".dds", ".qoi", ".xcf", ".eps"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
    *(".nii", ".nii.gz", ".nrrd", ".mha", ".mrc", ".fits", ".czi", ".lif", ".nd2", ".oib", ".svs", ".ndpi", ".mrxs"),
)
KNOWN_SUFFIXES = IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Data sets keep one of these beside each image, so opening them would slow the scan.
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".xmp", ".csv", ".cls", ".npy", ".npz", ".mat", ".pt", ".tfw", ".prj")
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,9}$")  # not the end of a DICOM's number, or of photo.jpg?width=200
# Folders that archivers, network drives and Windows create. Hidden folders are ignored too.
_IGNORED_NAMES = frozenset(["__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"])
PROGRESS_INTERVAL = 1000  # images

Progress = Callable[[int], None]


def scan(
    root: Path, progress: Progress | None = None, suffixes: Sequence[str] | None = None
) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns the sorted image paths, relative to `root`, and (id, reason) for unusable images.

    Symbolic links are followed last, so a folder is visited once, under its real name if it has one below `root`.
    """
    wanted = None if suffixes is None else parse_suffixes(suffixes)
    names: list[str] = []
    skipped: list[tuple[str, str]] = []
    visited: set[tuple[int, int]] = set()
    folders = [""]
    links: deque[str] = deque()
    while folders or links:
        prefix = folders.pop() if folders else links.popleft()
        try:
            status = (root / prefix).stat()
            inode = (status.st_dev, status.st_ino)
            if inode in visited:
                continue
            visited.add(inode)
            with os.scandir(root / prefix) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise DataError(f"{root} cannot be listed: {error.strerror}") from None
            skipped.append((printable(prefix), f"folder cannot be listed: {error.strerror}"))
            continue

        for entry in entries:
            if entry.name.startswith("._") or entry.name in _IGNORED_NAMES:
                continue
            name = prefix + entry.name
            if _false_on_error(entry.is_dir):
                if entry.name.startswith("."):
                    continue
                if not entry.is_symlink():
                    folders.append(name + "/")
                elif not root.resolve().is_relative_to(Path(entry.path).resolve()):  # A link to an ancestor is a loop.
                    links.append(name + "/")
            elif looks_like_image(entry.name.lower(), wanted, partial(holds_image, entry.path)):
                if reason := why_unused(entry.name.lower(), wanted) or _why_not_a_file(entry):
                    skipped.append((printable(name), reason))
                    continue
                names.append(name)
                if progress and len(names) % PROGRESS_INTERVAL == 0:
                    progress(len(names))
    if progress:
        progress(len(names))
    return sorted(names), sorted(skipped)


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


def parse_suffixes(suffixes: Sequence[str]) -> tuple[str, ...]:
    if isinstance(suffixes, str) or not suffixes or not all(isinstance(suffix, str) for suffix in suffixes):
        raise DataError(f"suffixes must be a list such as [.tif, .tiff], not {suffixes!r}")
    return tuple(suffix.lower() for suffix in suffixes)


def is_litter(path: str) -> bool:
    """Whether `scan` would pass over a file at this relative path."""
    *folders, name = path.split("/")
    return name.startswith("._") or any(folder.startswith(".") or folder in _IGNORED_NAMES for folder in folders)


def looks_like_image(name: str, wanted: tuple[str, ...] | None, has_signature: Callable[[], bool]) -> bool:
    """Whether a file is to be used, or else listed as skipped. `name` is in lower case."""
    if name.endswith(KNOWN_SUFFIXES) or name.endswith(ARCHIVE_SUFFIXES) or (wanted and name.endswith(wanted)):
        return True
    return not name.endswith(_SIDECAR_SUFFIXES) and has_signature()


def why_unused(name: str, wanted: tuple[str, ...] | None) -> str | None:
    """Why a file that looks like an image is left out, or None if it is used."""
    if name.startswith("."):
        return "hidden file"
    if not name.endswith(wanted or IMAGE_SUFFIXES):
        if name.endswith(_UNSUPPORTED_SUFFIXES):
            return f"{Path(name.removesuffix('.gz')).suffix} files are not supported"
        if name.endswith(ARCHIVE_SUFFIXES):
            return "an archive among image files; name it as the source to read it"
        if wanted:
            return "its suffix is not among data.suffixes"
        if _SUFFIX.search(name):  # such as a backup, a partial download, or a raster's overviews
            return f"holds an image, but {Path(name).suffix} is not an image's suffix"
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
