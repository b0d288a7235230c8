"""A command replaces only what it wrote itself and nobody has changed since. Anything else is kept beside the new file.

`.equipart/NAME.crc32`, beside each file that we wrote, lists its checksum. It is written first, and also lists the
version that is being replaced, so that a kill in between does not make our own file look foreign.
"""

import itertools
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from equipart.common.console import warn
from equipart.storage.files import atomic, write_text

RECORDS_FOLDER = ".equipart"
_CHUNK_BYTES = 2**22


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Like `atomic`, but a file at `path` that is not our own is kept."""
    with atomic(path) as partial:
        yield partial
        claim(path, partial)
        keep_unless_own(path)


def replace_json(path: Path, content: Any) -> None:
    replace_text(path, json.dumps(content, indent=2) + "\n")


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def is_own(path: Path) -> bool:
    """Whether `path` is a file just as we wrote it."""
    return path.is_file() and checksum(path) in _recorded(path)


def was_written(path: Path) -> bool:
    """Whether we ever wrote `path`. Folders of format 1 may have no records."""
    return _record_path(path).exists()


def claim(path: Path, content: Path) -> None:
    """Record that the file `content` is about to be moved to `path`."""
    checksums = [checksum(content)]
    if path.is_file() and (current := checksum(path)) in _recorded(path):
        checksums.append(current)
    record = _record_path(path)
    record.parent.mkdir(exist_ok=True)
    write_text(record, " ".join(checksums))


def adopt(path: Path) -> None:
    """Take a file that has no record as our own. The caller must know by other means that it is."""
    if path.is_file() and not was_written(path):
        claim(path, path)


def keep_unless_own(path: Path) -> None:
    if (path.exists() or path.is_symlink()) and not is_own(path):
        keep_aside(path)


def keep_aside(path: Path) -> Path:
    """Rename `NAME.EXT` to the first free `NAME.kept-N.EXT`, with a warning. Returns the new path."""
    candidates = (path.with_name(f"{path.stem}.kept-{number}{path.suffix}") for number in itertools.count(1))
    kept = next(candidate for candidate in candidates if not candidate.exists() and not candidate.is_symlink())
    path.rename(kept)
    warn(f"{path} is not known to be as equipart wrote it, so it is kept as {kept.name}")
    return kept


def checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def _recorded(path: Path) -> list[str]:
    try:
        return _record_path(path).read_text(encoding="ascii", errors="replace").split()
    except FileNotFoundError:
        return []


def _record_path(path: Path) -> Path:
    return path.parent / RECORDS_FOLDER / f"{path.name}.crc32"
