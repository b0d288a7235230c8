"""Writing files so that a kill or a full disk leaves the earlier version whole."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

from equipart.errors import InputError

_REFUSED = errno.EACCES, errno.EAGAIN  # Any other error means a file system without locks.
_locks: WeakValueDictionary[Path, IO[str]] = WeakValueDictionary()


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and flush and rename it to `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with written_aside(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def lock_folder(folder: Path) -> IO[str]:
    """Keep other jobs out until the returned file is closed, or this process dies."""
    refusal = InputError(f"{folder} is in use by another live job; stop it, or use another folder")
    if _is_mine(folder):
        raise refusal
    file = (folder / ".lock").open("a")
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)  # Unlike flock, loader workers do not inherit it.
    except OSError as error:
        if error.errno in _REFUSED:
            file.close()
            raise refusal from None
    _locks[folder.resolve()] = file
    return file


def is_locked(folder: Path) -> bool | None:
    """Whether a live job holds the folder; None if its file system cannot tell."""
    if _is_mine(folder):
        return True
    try:
        with (folder / ".lock").open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except OSError as error:
        return error.errno in _REFUSED or None
    return False


def _is_mine(folder: Path) -> bool:
    """The system lets a process lock a file twice, and drops the lock when it closes either descriptor."""
    file = _locks.get(folder.resolve())
    return file is not None and not file.closed


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
