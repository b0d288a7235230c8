"""A file of decoded, reduced images that fills as they are first read, for machines with few cores.

Each image has a slot at a fixed place, so ranks and workers need no lock: two that write one slot write the same
bytes. A slot counts only if its checksum holds, so a kill, a full disk or a half-finished write costs one more decode.
The file is sparse, and takes only the room of what was written.
"""

import contextlib
import hashlib
import mmap
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from equipart_data.decoding import Decoder, shrink_pixels
from equipart_data.errors import DataError

FORMAT_VERSION = 1

_FACTS = struct.Struct("<qqII")  # the image file's size and modification time; the height and width of what is stored
_HEADER_BYTES = _FACTS.size + 4  # Then comes a CRC-32 of those and the pixels.
_PAGE = 4096  # Slots share no page, because a network file system writes whole pages.


class ImageCache:
    """The cache of one list of files. Another list, decoder or `side` gets another file in `folder`."""

    def __init__(self, folder: Path, side: int, decoder: Decoder, identity: str) -> None:
        if side < 1:
            raise DataError(f"cache_side must be at least 1, not {side}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"cache {folder} cannot be created: {error.strerror}") from None
        digest = hashlib.sha256(repr((identity, side, decoder)).encode()).hexdigest()[:16]
        self.path = folder.absolute() / f"images-v{FORMAT_VERSION}-{digest}.bin"
        self.side = side
        self.decoder = decoder
        self._slot_bytes = -(-(_HEADER_BYTES + side * side * decoder.channels) // _PAGE) * _PAGE

    def read(self, index: int, file: Path, max_side: int | None) -> np.ndarray:
        """The image in `file` as uint8 `[height, width, channels]`, reduced to `side` and then to `max_side`."""
        try:
            status = file.stat()
        except OSError:
            return shrink_pixels(self.decoder(file, self.side), max_side)  # The decoder words the reason.
        stamp = status.st_size, status.st_mtime_ns
        pixels = self._load(index, stamp)
        if pixels is None:
            pixels = self.decoder(file, self.side)
            with contextlib.suppress(OSError):  # A cache that cannot be written only makes reading slower.
                self._store(index, stamp, pixels)
        return shrink_pixels(pixels, max_side)

    def _load(self, index: int, stamp: tuple[int, int]) -> np.ndarray | None:
        start = index * self._slot_bytes
        try:
            with self.path.open("rb", buffering=0) as cache:
                header = os.pread(cache.fileno(), _HEADER_BYTES, start)
                size, modified, height, width = _FACTS.unpack_from(header)
                if (size, modified) != stamp or not 0 < min(height, width) <= max(height, width) <= self.side:
                    return None
                lead = start % mmap.ALLOCATIONGRANULARITY
                length = lead + _HEADER_BYTES + height * width * self.decoder.channels
                slot = mmap.mmap(cache.fileno(), length, access=mmap.ACCESS_READ, offset=start - lead)
        except (OSError, ValueError, struct.error):
            return None
        with slot:
            pixels = np.frombuffer(slot[lead + _HEADER_BYTES :], np.uint8).reshape(height, width, -1)
        return pixels if header == _header(stamp, pixels) else None

    def _store(self, index: int, stamp: tuple[int, int], pixels: np.ndarray) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)  # On a node's own disk, each node needs the folder.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, _header(stamp, pixels) + pixels.tobytes(), index * self._slot_bytes)
        finally:
            os.close(descriptor)


def _header(stamp: tuple[int, int], pixels: np.ndarray) -> bytes:
    facts = _FACTS.pack(*stamp, *pixels.shape[:2])
    return facts + zlib.crc32(pixels.data, zlib.crc32(facts)).to_bytes(4, "little")
