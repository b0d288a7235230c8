"""Lists and reads files on a disk or, through fsspec, in an object store."""

import bisect
import errno
import glob
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
import tenacity
from fsspec.registry import known_implementations
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import merge_offset_ranges

from equipart_data.errors import DataError, MissingExtraError, describe
from equipart_data.sources.locations import (
    VARIABLE,
    hide_credentials,
    is_url,
    with_credentials,
)
from equipart_data.threads import in_threads

T = TypeVar("T")

FIRST_RETRY_SECONDS = 0.25  # The later waits are 1, 4 and 15 s.

_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub", "sftp": "paramiko", "ssh": "paramiko"}
_HASH_KEYS = ("ETag", "etag", "md5Hash", "blob_id")  # as fsspec's back ends call them
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "updated", "mtime", "created")
_LASTING_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_HASHING_STORES = ("s3", "gs", "gcs", "hf")  # Their versions are hashes of the content.
_SAMPLE_PIECES = 5
_PIECE_BYTES = 2**15
_MAX_GAP_BYTES = {"disk": 2**13, "store": 2**18}  # Reading over such a gap is quicker than another request.
_MAX_REQUEST_BYTES = 2**26


class StorageError(DataError):
    """The store fails, which says nothing about the file."""


class _PassingError(StorageError):
    """Another try may succeed."""


@dataclass(frozen=True)
class StoredFile:
    name: str  # relative to the storage's folder
    size: int
    version: str  # its times or its ETag and, after `with_sample`, a hash of some of its bytes


class Storage:
    """The files below `folder`, an absolute path or a URL. It holds no open file, so it can be forked and pickled."""

    def __init__(self, folder: str) -> None:
        self.folder = folder.rstrip("/")
        self.is_remote = is_url(folder)

    def location(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def stat(self, name: str) -> StoredFile:
        if self.is_remote:
            info = self._request(name, lambda filesystem, path: filesystem.info(path))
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
        found = self._request(pattern, lambda filesystem, path: filesystem.glob(path, detail=True), signed=False)
        files = {}
        for path, info in found.items():
            name = path.removeprefix(prefix).lstrip("/")
            if info["type"] == "file":
                files[name] = None if info["size"] is None else _stored_file(name, info)
        return files

    def open(self, file: StoredFile, *, read_ahead: int = 2**16) -> BinaryIO:
        """`read_ahead` is the least number of bytes that are asked of an object store."""
        if not self.is_remote:
            return Path(self.location(file.name)).open("rb")
        stream: BinaryIO = _RemoteFile(self, file.name, block_size=read_ahead, size=file.size)
        return stream

    def read_ranges(self, name: str, ranges: Sequence[Sequence[int]]) -> list[bytes]:
        """The bytes of each (offset, length). Neighbouring ranges are read as one."""
        starts, stops = zip(*sorted({(offset, offset + length) for offset, length in ranges}), strict=True)
        max_gap = _MAX_GAP_BYTES["store" if self.is_remote else "disk"]
        _, starts, stops = merge_offset_ranges(
            [name] * len(starts), list(starts), list(stops), max_gap, _MAX_REQUEST_BYTES, sort=False
        )
        contents = (self._read_remote if self.is_remote else self._read_local)(name, starts, stops)
        parts = []
        for offset, length in ranges:
            span = bisect.bisect_right(starts, offset) - 1
            parts.append(contents[span][offset - starts[span] : offset - starts[span] + length])
        return parts

    def _read_local(self, name: str, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        with open(self.location(name), "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is far slower)
            return [os.pread(file.fileno(), stop - start, start) for start, stop in zip(starts, stops, strict=True)]

    def _read_remote(self, name: str, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        """Not `cat_ranges`, which reads one by one from hf:// or sftp://, and a thousand at once from others."""

        def read(span: tuple[int, int]) -> bytes:
            start, stop = span
            if start >= stop:
                return b""
            content: bytes = self._request(name, lambda fs, path: fs.cat_file(path, start=start, end=stop))
            if len(content) > stop - start:
                raise StorageError(f"the server of {self.location(name)} does not send parts of files")
            return content

        return list(in_threads(read, list(zip(starts, stops, strict=True))))

    def _request(self, name: str, request: Callable[[Any, str], T], *, signed: bool = True) -> T:
        """Call `request` with fsspec's file system and path. Some back ends, such as HTTP's, never try again."""
        location = self.location(name)
        filesystem, path = _filesystem(with_credentials(location, signed=signed))

        def attempt() -> T:
            try:
                return request(filesystem, path)
            except Exception as error:
                raise _translate_error(error, location) from None

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingError),
            wait=tenacity.wait_exponential(FIRST_RETRY_SECONDS, exp_base=4, max=15),
            stop=tenacity.stop_after_attempt(5),
            reraise=True,
        )(attempt)


class _RemoteFile(AbstractBufferedFile):
    """A back end's own files would raise its own errors, which may hold the URL's secrets and look like damage."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        storage: Storage = self.fs
        return storage.read_ranges(self.path, [(start, min(end, self.size) - start)])[0]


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


def _translate_error(error: Exception, location: str) -> Exception:
    """Our error for a back end's, without the URL's secrets. Each has its own for time-outs and throttling."""
    # Over HTTP, fsspec turns any failure of `info` into "not found".
    is_web_error = isinstance(error, FileNotFoundError) and location.startswith(("http://", "https://"))
    cause = (error.__cause__ if is_web_error else None) or error
    status = getattr(cause, "status", None)
    if status in (404, 410) or isinstance(cause, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "file not found", location)
    if status in (401, 403) or "Authentication" in type(cause).__name__:
        return StorageError(_describe_refusal(location))
    if isinstance(cause, _LASTING_ERRORS):
        return type(cause)(hide_credentials(str(cause)))
    kind = StorageError if "Credentials" in type(cause).__name__ else _PassingError
    return kind(f"{location} cannot be reached: {hide_credentials(describe(cause))}")


def _describe_refusal(location: str) -> str:
    if with_credentials(location) != location:
        return f"{location} refuses the password or signature that was given. Type the URL again with a valid one"
    rest = location.partition("://")[2]
    return (
        f"{location} needs a password or a signature, and neither is ever stored. Type the URL again with "
        f"USER:PASSWORD@ before {rest.partition('/')[0]} or with its ?signature, or put that URL in {VARIABLE}"
    )


def _stored_file(name: str, info: dict[str, Any]) -> StoredFile:
    version = next((str(info[key]) for key in (*_HASH_KEYS, *_TIME_KEYS) if info.get(key)), "")
    return StoredFile(name, info["size"], version)
