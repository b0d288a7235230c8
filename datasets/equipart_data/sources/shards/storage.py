"""Lists and reads files on a disk or, through fsspec, in an object store."""

import errno
import glob
import hashlib
import io
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
from fsspec.registry import known_implementations

from equipart_data.errors import DataError, MissingExtraError, describe
from equipart_data.sources.credentials import VARIABLE, hide_credentials, with_credentials, without_credentials

T = TypeVar("T")

RETRY_SECONDS = (0.25, 1, 4, 15)  # between tries

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_NUMBER_RANGE = re.compile(r"\{(\d{1,99})\.\.(\d{1,99})\}")
_MAX_NAMES = 10**6  # that the ranges of a pattern stand for
_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub", "sftp": "paramiko", "ssh": "paramiko"}
_VERSION_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "blob_id",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "updated",
    "mtime",
    "created",
)
_LASTING_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_MAX_REQUESTS = 16  # at once, for each caller
_HASHING_STORES = ("s3", "gs", "gcs", "hf")  # Their versions are hashes of the content.
_MAX_QUEUED = 2**12
_SAMPLE_PIECES = 5
_PIECE_BYTES = 2**15
_MAX_GAP_BYTES = {"disk": 2**13, "store": 2**18}  # Reading over such a gap is quicker than another request.


class StorageError(DataError):
    """The store keeps failing, which says nothing about the file."""


@dataclass(frozen=True)
class StoredFile:
    name: str  # relative to the storage's folder
    size: int
    version: str  # its times or its ETag and, after `with_sample`, a hash of some of its bytes


def is_url(location: object) -> bool:
    """Whether `location` is a text such as s3://bucket/folder."""
    return isinstance(location, str) and _URL.match(location) is not None


def locate(location: str | Path) -> str | Path:
    """A URL without its secrets, as text since a `Path` would drop one of its slashes, and anything else as a path."""
    return without_credentials(str(location)) if is_url(location) else Path(location).expanduser()


def absolute(location: str | Path) -> str:
    """A text that means the same in any working folder, and that may be stored."""
    return without_credentials(str(location)) if is_url(location) else str(Path(location).expanduser().absolute())


def is_pattern(location: str) -> bool:
    """Whether `location` has a wildcard or a range such as {000..099}."""
    return glob.has_magic(location) or _NUMBER_RANGE.search(location) is not None


def expand_ranges(pattern: str) -> list[str]:
    """`a-{08..10}.tar` gives a-08.tar, a-09.tar and a-10.tar."""
    ranges = [(match[1], range(int(match[1]), int(match[2]) + 1)) for match in _NUMBER_RANGE.finditer(pattern)]
    counts = [numbers.stop - numbers.start for _, numbers in ranges]
    if min(counts, default=1) < 1 or math.prod(counts) > _MAX_NAMES:
        raise DataError(f"the ranges in {pattern} must rise, and stand for at most {_MAX_NAMES:,} names; or type a *")
    start, *texts = _NUMBER_RANGE.split(pattern)[::3]
    names = [start]
    for (first, numbers), text in zip(ranges, texts, strict=True):
        names = [f"{name}{number:0{len(first)}}{text}" for name in names for number in numbers]
    return names


class Storage:
    """The files below `folder`, an absolute path or a URL. It holds no open file, so it can be forked and pickled."""

    def __init__(self, folder: str) -> None:
        self.folder = folder.rstrip("/")
        self.is_remote = is_url(folder)

    def location(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def stat(self, name: str) -> StoredFile:
        if self.is_remote:
            info = self._call("info", name)
            if info["size"] is None:
                raise StorageError(f"the server of {self.location(name)} does not tell the sizes of files")
            return _stored_file(name, info)
        status = Path(self.location(name)).stat()
        # Unlike the modification time, the change time also reveals a copy that keeps the times.
        return StoredFile(name, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    def with_sample(self, file: StoredFile) -> StoredFile:
        """`file` with a version that also follows its bytes. Times can be set, and a web server's ETag is a time."""
        if file.version and self.folder.partition("://")[0] in _HASHING_STORES:
            return file
        last = max(file.size - _PIECE_BYTES, 0)
        starts = {last * number // (_SAMPLE_PIECES - 1) for number in range(_SAMPLE_PIECES)}
        try:
            pieces = self.read_ranges(file.name, [(start, min(_PIECE_BYTES, file.size)) for start in sorted(starts)])
        except OSError:  # Listing it gives the reason.
            pieces = []
        return replace(file, version=f"{file.version} {hashlib.sha256(b''.join(pieces)).hexdigest()[:16]}")

    def find(self, pattern: str = "**") -> dict[str, StoredFile | None]:
        """The files whose names match `pattern`, with None for those of which the listing gives only the name."""
        if not self.is_remote:
            names = glob.glob(pattern, root_dir=self.location(""), recursive=True)  # noqa: PTH207 (gives strings)
            return dict.fromkeys(name for name in names if not Path(self.location(name)).is_dir())
        filesystem, prefix = _filesystem(with_credentials(self.location(""), signed=False))
        filesystem.invalidate_cache()
        files = {}
        for path, info in self._call("glob", pattern, detail=True).items():
            name = path.removeprefix(prefix).lstrip("/")
            if info["type"] == "file":
                files[name] = None if info["size"] is None else _stored_file(name, info)
        return files

    def open(self, file: StoredFile, *, read_ahead: int = 2**16) -> BinaryIO:
        """`read_ahead` is the least number of bytes that are asked of an object store."""
        if not self.is_remote:
            return Path(self.location(file.name)).open("rb")
        return io.BufferedReader(_RemoteFile(partial(self._read_remote, file.name), file.size), read_ahead)

    def read_ranges(self, name: str, ranges: Sequence[Sequence[int]]) -> list[bytes]:
        """The bytes of each (offset, length). Neighbouring ranges are read as one."""
        spans = _merge_ranges(ranges, _MAX_GAP_BYTES["store" if self.is_remote else "disk"])
        if self.is_remote:
            contents = in_threads(lambda span: self._read_remote(name, span.start, span.stop), spans)
        else:
            contents = []
            with open(self.location(name), "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is far slower)
                for span in spans:
                    file.seek(span.start)
                    contents.append(file.read(span.stop - span.start))
        parts = [b""] * len(ranges)
        for span, content in zip(spans, contents, strict=True):
            for number in span.numbers:
                offset, length = ranges[number]
                parts[number] = content[offset - span.start : offset - span.start + length]
        return parts

    def _read_remote(self, name: str, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        content: bytes = self._call("cat_file", name, start=start, end=stop)
        if len(content) > stop - start:
            raise StorageError(f"the server of {self.location(name)} does not send parts of files")
        return content

    def _call(self, method: str, name: str, **options: Any) -> Any:
        location = self.location(name)
        filesystem, path = _filesystem(with_credentials(location, signed=method != "glob"))
        return _with_retries(partial(getattr(filesystem, method), path, **options), location)


def in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """For requests to an object store, whose time is mostly latency."""
    if len(items) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(_MAX_REQUESTS) as threads:
        starts = range(0, len(items), _MAX_QUEUED)
        return [result for start in starts for result in threads.map(function, items[start : start + _MAX_QUEUED])]


@dataclass
class _Span:
    start: int
    stop: int
    numbers: list[int]  # of the ranges in it


def _merge_ranges(ranges: Sequence[Sequence[int]], max_gap: int) -> list[_Span]:
    spans: list[_Span] = []
    for number in sorted(range(len(ranges)), key=ranges.__getitem__):  # type: ignore[arg-type]
        offset, length = ranges[number]
        # One read gives at most 2 GiB.
        if spans and offset - spans[-1].stop <= max_gap and offset + length - spans[-1].start <= 2**26:
            spans[-1].stop = max(spans[-1].stop, offset + length)
            spans[-1].numbers.append(number)
        else:
            spans.append(_Span(offset, offset + length, [number]))
    return spans


class _RemoteFile(io.RawIOBase):
    """fsspec's own files would not repeat a request that fails."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._read(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _filesystem(url: str) -> tuple[Any, str]:
    """fsspec keeps one file system for each process, and its settings come from the environment."""
    protocol = url.partition("://")[0]
    is_signed = protocol in ("http", "https") and "?" in url
    try:
        filesystem, path = fsspec.url_to_fs(url, **({"encoded": True} if is_signed else {}))  # A signature is of bytes.
    except ImportError:
        package = _PACKAGES.get(protocol) or known_implementations[protocol]["class"].partition(".")[0]
        raise MissingExtraError(f"{protocol}://", package) from None
    except ValueError as error:
        raise DataError(hide_credentials(f"{url} cannot be opened: {error}")) from None
    return filesystem, path


def _with_retries(request: Callable[[], T], location: str) -> T:
    """Back ends have their own exceptions for time-outs, throttling and lost connections, so all others count.

    Their messages may hold the URL's secrets, so none is passed on as it is.
    """
    delays = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except Exception as error:
            # Over HTTP, fsspec turns any failure of `info` into "not found".
            is_web_error = isinstance(error, FileNotFoundError) and location.startswith(("http://", "https://"))
            cause = (error.__cause__ if is_web_error else None) or error
            status = getattr(cause, "status", None)
            if status in (404, 410) or isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, "file not found", location) from None
            if status in (401, 403) or "Authentication" in type(cause).__name__:
                raise StorageError(_refusal(location)) from None
            reason = hide_credentials(describe(cause))
            if isinstance(cause, _LASTING_ERRORS):
                raise type(cause)(hide_credentials(str(cause))) from None
            delay = next(delays, None)
            if delay is None or "Credentials" in type(cause).__name__:
                raise StorageError(f"{location} cannot be reached: {reason}") from None
            time.sleep(delay)


def _refusal(location: str) -> str:
    if with_credentials(location) != location:
        return f"{location} refuses the password or signature that was given. Type the URL again with a valid one"
    rest = location.partition("://")[2]
    return (
        f"{location} needs a password or a signature, and neither is ever stored. Type the URL again with "
        f"USER:PASSWORD@ before {rest.partition('/')[0]} or with its ?signature, or put that URL in {VARIABLE}"
    )


def _stored_file(name: str, info: dict[str, Any]) -> StoredFile:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return StoredFile(name, info["size"], version)
