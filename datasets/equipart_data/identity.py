"""The checksums and hashes by which images and their files are known."""

import hashlib
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

UNKNOWN = -1  # in place of a size, a checksum or a stamp

_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Parts:
    """The files or the shards of a set, in its order. A run can go on when some of them are lost."""

    kind: Literal["file", "shard"]
    names: list[str]
    # Of shards only:
    counts: list[int] = field(default_factory=list)  # of the images in each
    checksums: list[int] = field(default_factory=list)  # of the ids and sizes in each
    block_sizes: list[int] = field(default_factory=list)  # of the set's `Blocks`


def crc32(content: Path | bytes | np.ndarray) -> int:
    """The CRC-32 of a file, of bytes, or of an array's values."""
    if not isinstance(content, Path):
        return zlib.crc32(content if isinstance(content, bytes) else content.tobytes())
    crc = 0
    with content.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return crc


def content_checksum(content: Path | bytes | np.ndarray) -> int:
    """The length above the CRC-32, in an int64. Among a million images, a CRC-32 alone would confuse a hundred."""
    if not isinstance(content, Path):
        length = len(content) if isinstance(content, bytes) else content.nbytes
    elif content.is_file():
        length = content.stat().st_size
    else:  # Reading a pipe would never end.
        return UNKNOWN
    return (length % 2**31) << 32 | crc32(content)


def hash64(content: str | bytes) -> int:
    """With a sign, to fit int64."""
    encoded = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little", signed=True)


def look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, default: int) -> np.ndarray:
    """The one of `values` [M] whose key [M] is each of `wanted` [N], or else `default`: [N]."""
    if not len(keys):
        return np.full(len(wanted), default)
    order = keys.argsort(kind="stable")
    nearest = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[nearest] == wanted, values[nearest], default)
