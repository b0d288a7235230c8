"""Lists and reads files on a disk or, through fsspec, in an object store."""

import bisect
import errno
import glob
import hashlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
import tenacity
from fsspec.asyn import reset_lock
from fsspec.registry import known_implementations
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import merge_offset_ranges

from equipart_data.errors import DataError, MissingExtraError, describe
from equipart_data.sources.locations import VARIABLE, hide_credentials, is_url, is_web, with_credentials
from equipart_data.threads import in_threads

T = TypeVar("T")

FIRST_RETRY_SECONDS = 0.25  # The later waits are 1, 4 and 15 s.

_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub", "sftp": "paramiko", "ssh": "paramiko"}
_HASH_KEYS = ("ETag", "etag", "md5Hash", "blob_id")  # as fsspec's back ends call them
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "updated", "mtime", "created")
_LASTING_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_S3_REFUSAL = re.compile(r"\((ExpiredToken|InvalidToken|InvalidAccessKeyId|SignatureDoesNotMatch)\)")
_HASHING_STORES = ("s3", "gs", "gcs", "hf")  # Their versions are hashes of the content.
_SAMPLE_PIECES = 5
_PIECE_BYTES = 2**15
_MAX_GAP_BYTES = {"disk": 2**13, "store": 2**18}  # Reading over such a gap is quicker than another request.
_MAX_REQUEST_BYTES = 2**26

os.register_at_fork(after_in_child=reset_lock)  # With an older fsspec, a child would wait for its parent's thread.


class StorageError(DataError):
    """The store fails, which says nothing about the file."""


class AccessError(StorageError):
    """The store refuses the password or the signature. That stops a command, since all later reads would fail too."""


class _PassingError(StorageError):
    """Another try may succeed."""


@dataclass(frozen=True)
class StoredFile:
    name: str  # relative to the storage's folder
    size: int
    version: str  # its times or its ETag and, after `with_sample`, a hash of some of its bytes


class Storage:
    """The files below `folder`, an absolute path or a URL. It can be forked and pickled."""

    def __init__(self, folder: str) -> None:
        self.folder = folder.rstrip("/")
        self.is_remote = is_url(folder)
        self._clients: dict[int, _Client] = {}  # by process. Dropping a parent's would close its connections.

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.folder,)

    def location(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def stat(self, name: str) -> StoredFile:
        if self.is_remote:
            info = self._request(name, _Client.info)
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
        prefix = self._request("", lambda _, path: path)
        found = self._request(pattern, lambda client, path: client.filesystem.glob(path, detail=True))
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
            content: bytes = self._request(name, lambda client, path: client.read(path, start, stop))
            if len(content) > stop - start:
                raise StorageError(f"the server of {self.location(name)} does not send parts of files")
            return content

        return list(in_threads(read, list(zip(starts, stops, strict=True))))

    def _request(self, name: str, request: Callable[["_Client", str], T]) -> T:
        """Call `request` with the client and its path for `name`. Some back ends, such as HTTP's, never try again."""
        location = self.location(name)
        client = self._clients.setdefault(os.getpid(), _Client(self.folder))

        def attempt() -> T:
            try:
                return request(client, client.path(location))
            except DataError:
                raise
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


class _Client:
    """fsspec's file system for all threads of a process. Its settings come from the environment.

    fsspec itself makes one for each thread, with its own connections, credentials and listings.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._protocol = folder.partition("://")[0]
        self._lock = threading.Lock()
        self._first: Any = None
        # hf:// lists a file's folder unless it has done so, and the Hub limits the number of such requests.
        self._listing_lock = threading.Lock() if self._protocol == "hf" else nullcontext()

    @property
    def filesystem(self) -> Any:
        with self._lock:
            if self._first is None:
                filesystem = self._make()
                filesystem.invalidate_cache()  # An earlier source may have used it.
                if self._protocol == "s3":  # An older s3fs connects for each request that comes meanwhile.
                    filesystem.connect()
                self._first = filesystem
        is_thread_safe = self._first.async_impl or self._protocol == "hf"  # ftp:// and sftp:// have one channel.
        return self._first if is_thread_safe else self._make()

    def path(self, location: str) -> str:
        url = location if is_web(location) else with_credentials(location, signed=False)
        try:
            return str(self.filesystem._strip_protocol(url))
        except ImportError:
            package = _PACKAGES.get(self._protocol) or known_implementations[self._protocol]["class"].partition(".")[0]
            raise MissingExtraError(f"{self._protocol}://", package) from None
        except ValueError as error:
            raise DataError(hide_credentials(f"{location} cannot be opened: {error}")) from None

    def info(self, path: str) -> dict[str, Any]:
        with self._listing_lock:
            return dict(self.filesystem.info(path))

    def read(self, path: str, start: int, stop: int) -> bytes:
        filesystem = self.filesystem
        if filesystem.async_impl or self._protocol == "memory":  # All users of a file in memory share its position.
            return bytes(filesystem.cat_file(path, start=start, end=stop))
        with self._listing_lock:
            file = filesystem.open(path)
        with file:
            if isinstance(file, AbstractBufferedFile):  # Its `read` would ask for 5 MiB more.
                return bytes(file.cache.fetcher(start, stop))
            file.seek(start)
            return bytes(file.read(stop - start))

    def _make(self) -> Any:
        """Not by `url_to_fs`, which takes a :: in a name for a chain of file systems."""
        if is_web(self._folder):
            from equipart_data.sources.shards.web import WebFileSystem

            return WebFileSystem()
        kind = fsspec.get_filesystem_class(self._protocol)
        return kind(**kind._get_kwargs_from_urls(with_credentials(self._folder, signed=False)))


def _translate_error(error: Exception, location: str) -> Exception:
    """Our error for a back end's, without the URL's secrets. Each has its own for time-outs and throttling."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    reason = hide_credentials(describe(error))
    has_expired = status in (400, 410) and "?" in with_credentials(location)  # as Google's store and nginx say it
    if (status in (401, 403) and not is_web(location)) or _S3_REFUSAL.search(str(error.__cause__)):
        return AccessError(f"{location} cannot be read: {reason}")
    if status == 403 and with_credentials(location) == location:  # A public server may withhold just this file.
        return StorageError(_describe_refusal(location))
    if status in (401, 403) or has_expired or "Authentication" in type(error).__name__:
        return AccessError(_describe_refusal(location))
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "file not found", location)
    if isinstance(error, _LASTING_ERRORS):
        return type(error)(hide_credentials(str(error)))
    kind = StorageError if "Credentials" in type(error).__name__ else _PassingError
    return kind(f"{location} cannot be reached: {reason}")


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
