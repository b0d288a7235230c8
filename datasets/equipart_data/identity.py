"""Which images these are: by their content, and never by a name, a size or a time alone.

`Images.manifest` and `Images.full_manifest` measure what is defined here, and `gaps.py` compares images with it.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np

UNKNOWN = -1  # in place of a size, a checksum or a stamp

_CHUNK_BYTES = 2**22
_ARRAYS = ("indices", "checksums", "sizes", "stamps")


@dataclass(frozen=True)
class Parts:
    """The files or the shards of a set, in its order. A run can go on when some of them are lost."""

    kind: Literal["file", "shard"]
    names: list[str]
    # Of shards only:
    counts: list[int] = field(default_factory=list)  # of the images in each
    checksums: list[int] = field(default_factory=list)  # of the ids and sizes in each
    block_sizes: list[int] = field(default_factory=list)  # of the set's `Blocks`


def _no_numbers() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Manifest:
    """What recognises a set of images later: their ids, and the content of some or all of them."""

    count: int
    fingerprint: str  # `Images.fingerprint`; empty in a full manifest, which knows each image by itself
    parts: Parts | None = None
    indices: np.ndarray = field(default_factory=_no_numbers)  # [S]: the images that the arrays below describe
    checksums: np.ndarray = field(default_factory=_no_numbers)  # [S]: `Images.checksum`
    sizes: np.ndarray = field(default_factory=_no_numbers)  # [S], or [0] in a full manifest: of the files, in bytes
    stamps: np.ndarray = field(default_factory=_no_numbers)  # [S] in a full manifest, else [0]: of `Images.stamp`
    is_of_pixels: bool = False  # Format 1 took checksums of decoded pixels, which cannot be converted.

    @property
    def contents(self) -> np.ndarray:
        """[N], of a full manifest: equal for images that are equal, and hardly ever for others."""
        return np.where(self.checksums == UNKNOWN, self.stamps, self.checksums)

    def look_up_checksums(self, stamps: np.ndarray) -> np.ndarray:
        """In a full manifest, the checksum [N] of the image that had each of `stamps` [N], or -1."""
        return np.where(stamps == UNKNOWN, UNKNOWN, look_up(self.stamps, self.checksums, stamps, UNKNOWN))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """For a file of tensors. What is not an array goes into one, as compressed JSON."""
        others = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        packed = bytearray(zlib.compress(json.dumps(others, default=vars).encode()))
        return {name: getattr(self, name) for name in _ARRAYS} | {"others": np.frombuffer(packed, np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        others = json.loads(zlib.decompress(arrays["others"].tobytes()))
        others["parts"] = others["parts"] and Parts(**others["parts"])
        return cls(**others | {name: arrays[name] for name in _ARRAYS})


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
