"""Atomic writes, so that a kill or a full disk leaves the earlier version whole, and locks on folders."""

import errno
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

from safetensors import SafetensorError

from equipart.common.console import warn
from equipart.errors import InputError

_ALREADY_LOCKED = (errno.EACCES, errno.EAGAIN)  # Any other error means a file system without locks.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EBADF)
_CHUNK_BYTES = 2**22
_locks: WeakValueDictionary[Path, IO[str]] = WeakValueDictionary()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and flush and rename it to `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing_to(path):
            yield partial
            sync_file(partial)
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name `path` if a write fails. A full disk's error names no file, and that of safetensors is no OSError."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    except OSError as error:
        if error.errno not in _NO_SPACE or error.filename:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def append_whole(path: Path, content: bytes) -> None:
    """Append all of `content`, or on a full disk none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with writing_to(path), path.open("ab") as file:
            file.write(content)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def keep_aside(path: Path, reason: str = "may hold your own changes") -> None:
    """Rename `NAME.EXT` to the first free `NAME.kept-N.EXT`, with a warning."""
    candidates = (path.with_name(f"{path.stem}.kept-{number}{path.suffix}") for number in itertools.count(1))
    kept = next(candidate for candidate in candidates if not candidate.exists() and not candidate.is_symlink())
    path.rename(kept)
    warn(f"{path} {reason}, so it is kept as {kept.name}")


def checksum(path: Path) -> str:
    """The file's CRC-32. The data package has one too, but `equipart status` should not wait for NumPy."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def share_like_folder(path: Path) -> None:
    """Give a file its folder's permissions, as safetensors makes its files private. SMB and FUSE mounts may refuse."""
    with suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)


def sync_file(path: Path) -> None:
    """Put the file on disk, where the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` survive a power cut, where the file system can."""
    with suppress(OSError):
        sync_file(folder)


def lock_folder(folder: Path) -> IO[str]:
    """Keep other jobs out until the returned file is closed, or this process dies."""
    refusal = InputError(f"{folder} is in use by another live job; stop it, or use another folder")
    if _is_locked_by_this_process(folder):
        raise refusal
    file = (folder / ".lock").open("a")
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)  # Unlike flock, loader workers do not inherit it.
    except OSError as error:
        if error.errno in _ALREADY_LOCKED:
            file.close()
            raise refusal from None
    _locks[folder.resolve()] = file
    return file


def is_locked(folder: Path) -> bool | None:
    """Whether a live job holds the folder; None if its file system cannot tell."""
    if _is_locked_by_this_process(folder):
        return True
    try:
        with (folder / ".lock").open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except OSError as error:
        return True if error.errno in _ALREADY_LOCKED else None
    return False


def _is_locked_by_this_process(folder: Path) -> bool:
    """POSIX locks cannot tell: a process may lock a file twice, and closing either descriptor drops the lock."""
    file = _locks.get(folder.resolve())
    return file is not None and not file.closed
