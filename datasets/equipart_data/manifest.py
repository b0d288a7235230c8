"""Which images these are: by their content, and never by a name, a size or a time alone."""

import hashlib
import json
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Self

import numpy as np

from equipart_data.errors import DataError
from equipart_data.identity import UNKNOWN, Parts, crc32, hash64, look_up
from equipart_data.images import FetchedImages, FileImages, Images
from equipart_data.progress import progress
from equipart_data.threads import in_threads

# Files are quick to look at, so a sample has the sizes of many, and the checksums of some of those.
_SAMPLE_SIZE = 64
_MAX_FILE_SIZES = 100_000
_MAX_CHECKSUMS = 10_000
_MAX_CHECKSUM_BYTES = 2**28

Spread = Callable[[Callable[[np.ndarray], np.ndarray], np.ndarray], np.ndarray]  # (work, indices [N]) -> its values [N]

_ARRAYS = ("indices", "checksums", "sizes", "stamps")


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

    @classmethod
    def of_sample(cls, images: Images) -> Self:
        """The ids, and the content of as many images as are quick to read."""
        indices = _sample(images, _MAX_FILE_SIZES if images.path(0) else _SAMPLE_SIZE)
        sizes = _file_sizes(images, indices)
        affordable = np.flatnonzero(sizes.cumsum()[:_MAX_CHECKSUMS] <= _MAX_CHECKSUM_BYTES)
        checksums = np.full(len(indices), UNKNOWN)
        checksums[affordable] = _measure(images.checksum, images, indices[affordable])
        return cls(len(images), images.fingerprint(), images.parts(), indices, checksums, sizes)

    @classmethod
    def of_all(cls, images: Images, earlier: Self | None = None, *, fresh: bool = False, spread: Spread = call) -> Self:
        """A full manifest, with the content of every image.

        An image that has kept its stamp since the full manifest `earlier` is not read again, unless a sample shows that
        the stamps cannot be trusted. Those in an object store are known by their stamps alone, which saves a download,
        unless they were read for `earlier`. With `fresh`, every image is read. `spread` may share out the reading.
        """
        read = partial(spread, partial(_measure, images.checksum, images))
        indices = np.arange(len(images))
        stamps = spread(partial(_measure, partial(_hash_stamp, images), images), indices)
        if earlier is not None and not fresh and (earlier.checksums != UNKNOWN).any():
            checksums = look_up(earlier.stamps, earlier.checksums, stamps, UNKNOWN)
            checksums[stamps == UNKNOWN] = UNKNOWN
            sample = _sample(images, _SAMPLE_SIZE)
            sample = sample[checksums[sample] != UNKNOWN]
            if (read(sample) != checksums[sample]).any():
                checksums[:] = UNKNOWN
            unread = np.flatnonzero(checksums == UNKNOWN)
        else:
            checksums = np.full(len(images), UNKNOWN)
            saves_download = isinstance(images, FetchedImages) and images.is_remote and not fresh
            unread = indices[:0] if saves_download else indices
        checksums[unread] = read(unread)
        return cls(len(images), "", indices=indices, checksums=checksums, stamps=stamps)

    @property
    def contents(self) -> np.ndarray:
        """[N], of a full manifest: equal for images that are equal, and hardly ever for others."""
        return np.where(self.checksums == UNKNOWN, self.stamps, self.checksums)

    def check_contents(self, images: Images, *, exempt: Collection[str] = ()) -> None:
        """Refuses aligned `images` if one in the sample can be read, and is not what it was. It names a remedy."""
        is_known = self.checksums != UNKNOWN
        indices = self.indices[is_known]
        now = _pixel_checksums(images, indices) if self.is_of_pixels else _measure(images.checksum, images, indices)
        sizes = _file_sizes(images, self.indices)
        differs = (sizes != self.sizes) & (sizes != UNKNOWN) & (self.sizes != UNKNOWN)
        differs[is_known] |= now != self.checksums[is_known]
        was_empty = self.sizes == 0  # as when a download had not finished
        for index in sorted(self.indices[differs & ~was_empty].tolist()):
            if images.ids[index] not in exempt and _is_readable(images, index):
                removal = ", remove it to go on without it" if isinstance(images, FileImages) else ""
                raise DataError(f"{images.ids[index]} has changed. Restore it{removal}")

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


def scores_digest(splits: Iterable[Images], labels: np.ndarray) -> str:
    """A hash of what scores depend on: the `labels` [N], the ids and a sample's pixels, but not where the data lies."""
    digest = hashlib.sha256(labels.tobytes())
    for images in splits:
        digest.update(images.fingerprint().encode())
        digest.update(_pixel_checksums(images, _sample(images, _SAMPLE_SIZE)).tobytes())
    return digest.hexdigest()[:16]


def _sample(images: Images, size: int) -> np.ndarray:
    return np.array(images.sample_indices(size), np.int64)


def _hash_stamp(images: Images, index: int) -> int:
    stamp = images.stamp(index)
    return UNKNOWN if stamp is None else hash64(f"{images.path(index) or images.ids[index]} {stamp}")


def _is_readable(images: Images, index: int) -> bool:
    with suppress(Exception):  # As in the loader, any failure means an unreadable image.
        images.read_reduced(index, None)
        return True
    return False


def _pixel_checksums(images: Images, indices: np.ndarray) -> np.ndarray:
    """The CRC-32 [N] of the pixels of each of `indices` [N], or -1 if it cannot be read or each read gives others."""

    def checksum(index: int) -> int:
        first = crc32(images.read_reduced(index, None))
        return first if images.stamp(index) or first == crc32(images.read_reduced(index, None)) else UNKNOWN

    return _measure(checksum, images, indices, may_use_threads=False)  # Decoding sets Pillow's global limits.


def _file_sizes(images: Images, indices: np.ndarray) -> np.ndarray:
    """The size [N] in bytes of the file of each of `indices` [N], or -1."""

    def size(index: int) -> int:
        return path.stat().st_size if (path := images.path(index)) else UNKNOWN

    return _measure(size, images, indices)


def _measure(
    measure: Callable[[int], int], images: Images, indices: np.ndarray, *, may_use_threads: bool = True
) -> np.ndarray:
    """`measure` [N] of each of `indices` [N], or -1 where it fails."""

    def try_to_measure(index: int) -> int:
        try:
            return measure(index)
        except Exception:  # As in the loader, any failure means an unreadable image.
            return UNKNOWN

    is_threaded = may_use_threads and type(images) is FileImages  # Other kinds may not bear being read side by side.
    values = in_threads(try_to_measure, indices.tolist()) if is_threaded else map(try_to_measure, indices.tolist())
    return np.fromiter(progress(values, "checking image", len(indices)), np.int64)
