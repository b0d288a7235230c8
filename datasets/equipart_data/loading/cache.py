"""A disk cache of decoded, downscaled images, for machines with few cores. It fills as images are first read.

Each image has a slot at a fixed offset, so ranks and workers need no lock: two that write one slot write the same
bytes. A slot is valid only if its checksum matches, so a kill, a full disk or a partial write costs one more decode.
The file is sparse, so empty slots take no disk space.
"""

import contextlib
import hashlib
import logging
import math
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError

FORMAT_VERSION = 2

_SIGNATURE = b"equipart image cache\n"  # It has the first page to itself.
_HEADER = struct.Struct("<III")  # height, width, and a CRC-32 of the slot's number, the stamp, the shape and the pixels
_PAGE_BYTES = 4096  # Slots share no page, because a network file system writes whole pages.


class ImageCache:
    """The cache of one list of images. Each `identity` and `side` has its own file in `folder`."""

    def __init__(self, folder: Path, side: int, channels: int, identity: str) -> None:
        if side < 1:
            raise DataError(f"cache_side must be at least 1, not {side}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"cache {folder} cannot be created: {error.strerror}") from None
        digest = hashlib.sha256(repr((identity, side)).encode()).hexdigest()[:16]
        self.path = folder.absolute() / f"images-v{FORMAT_VERSION}-{digest}.bin"
        self.side = side
        self.channels = channels
        max_entry_bytes = _HEADER.size + side * side * channels
        self._slot_bytes = math.ceil(max_entry_bytes / _PAGE_BYTES) * _PAGE_BYTES
        self._has_warned = False
        with self._warning_of_failure(), self._open_for_writing():  # Now, so that not each worker warns.
            pass

    def load(self, index: int, stamp: str) -> np.ndarray | None:
        """uint8 `[H, W, C]`, or None unless the slot holds a whole image that was stored with `stamp`."""
        start = self._start(index)
        try:
            with self.path.open("rb", buffering=0) as cache:
                header = os.pread(cache.fileno(), _HEADER.size, start)
                height, width, _ = _HEADER.unpack(header)
                if not 0 < min(height, width) <= max(height, width) <= self.side:
                    return None
                content = os.pread(cache.fileno(), height * width * self.channels, start + _HEADER.size)
            pixels = np.frombuffer(content, np.uint8).reshape(height, width, self.channels)
        except (OSError, ValueError, struct.error):
            return None
        return pixels if header == _pack_header(index, stamp, pixels) else None

    def store(self, index: int, stamp: str, pixels: np.ndarray) -> None:
        """`stamp` is a text that changes with the image's file."""
        pixels = np.ascontiguousarray(pixels)
        with self._warning_of_failure(), self._open_for_writing() as descriptor:
            os.pwrite(descriptor, _pack_header(index, stamp, pixels) + pixels.tobytes(), self._start(index))

    def _start(self, index: int) -> int:
        return _PAGE_BYTES + index * self._slot_bytes

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """A failure only costs speed."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                message = "the cache %s cannot be written, so images are decoded every time: %s"
                logging.getLogger("equipart").warning(message, self.path, error.strerror)
            self._has_warned = True

    @contextlib.contextmanager
    def _open_for_writing(self) -> Iterator[int]:
        self.path.parent.mkdir(parents=True, exist_ok=True)  # On node-local disks, each node needs the folder.
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            signature = os.pread(descriptor, len(_SIGNATURE), 0)
            if not signature:
                os.pwrite(descriptor, _SIGNATURE, 0)
            elif signature != _SIGNATURE:
                raise OSError(0, "it is damaged, or is not a cache")
            yield descriptor
        finally:
            os.close(descriptor)


def delete_caches(folder: Path) -> None:
    for path in folder.glob("images-*.bin"):
        path.unlink()


def _pack_header(index: int, stamp: str, pixels: np.ndarray) -> bytes:
    identity = f"{index} {stamp} {pixels.shape}".encode(errors="backslashreplace")
    return _HEADER.pack(*pixels.shape[:2], zlib.crc32(pixels.data, zlib.crc32(identity)))
