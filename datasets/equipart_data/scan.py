"""Finds the image files under a folder, without opening any."""

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

from equipart_data.errors import DataError
from equipart_data.images import printable

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
# Pictures that cannot be read are reported, not passed over like other files.
UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".svg", ".psd", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
# What archivers, network drives and Windows leave behind. Names that start with a dot are passed over too.
_LITTER = frozenset(["__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"])
REPORT_EVERY = 1000

Progress = Callable[[int], None]


def scan(root: Path, progress: Progress | None = None) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns the images' sorted paths relative to `root`, and (id, reason) for what looks like one but is unusable.

    Links are followed, and a folder is entered once: by its real name if it has one under `root`.
    """
    names: list[str] = []
    skipped: list[tuple[str, str]] = []
    entered: set[tuple[int, int]] = set()
    folders, links = [""], deque[str]()
    while folders or links:
        prefix = folders.pop() if folders else links.popleft()
        try:
            status = (root / prefix).stat()
            if (status.st_dev, status.st_ino) in entered:
                continue
            entered.add((status.st_dev, status.st_ino))
            with os.scandir(root / prefix) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise DataError(f"{root} cannot be listed: {error.strerror}") from None
            skipped.append((printable(prefix), f"folder cannot be listed: {error.strerror}"))
            continue

        for entry in entries:
            if entry.name.startswith(".") or entry.name in _LITTER:
                continue
            name, lower = prefix + entry.name, entry.name.lower()
            if _holds(entry.is_dir):
                if not entry.is_symlink():
                    folders.append(name + "/")
                elif not root.resolve().is_relative_to(Path(entry.path).resolve()):  # Upwards is a loop too.
                    links.append(name + "/")
            elif lower.endswith(UNSUPPORTED_SUFFIXES):
                skipped.append((printable(name), f"{Path(lower).suffix} files are not supported"))
            elif lower.endswith(IMAGE_SUFFIXES):
                if not _holds(entry.is_file):
                    skipped.append((printable(name), "broken link" if entry.is_symlink() else "not a regular file"))
                    continue
                names.append(name)
                if progress and len(names) % REPORT_EVERY == 0:
                    progress(len(names))
    if progress:
        progress(len(names))
    return sorted(names), sorted(skipped)


def _holds(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except OSError:  # A link to itself, or to somewhere forbidden.
        return False
