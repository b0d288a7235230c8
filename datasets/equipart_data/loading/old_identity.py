"""Which images these are: by their content, and never by a name, a size or a time alone."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from equipart_data.identity import crc32
from equipart_data.images import Images

UNKNOWN = -1
SAMPLE_SIZE = 64
_MAX_SIZES = 100_000
_MAX_CHECKSUMS = 10_000
_MAX_CHECKSUM_BYTES = 2**28
_THREADS = 16  # A network file system answers slowly, but many requests at once.
_CHUNK = 256

Progress = Callable[[int], object]  # Is told how many images of a pass are done.


@dataclass(frozen=True, eq=False)
class Manifest:
    """The content of some or all images of a set."""

    sample: np.ndarray  # [S]: their indices
    sizes: np.ndarray  # [S]: of their files in bytes, or -1
    checksums: np.ndarray  # [S], or -1
    stamps: np.ndarray | None = None  # [S]: hashes of `Images.stamp`, or -1. Without them, all but files are decoded.

    @classmethod
    def of_sample(cls, images: Images, progress: Progress) -> "Manifest":
        """Of as many as are quick to read."""
        are_files = images.path(0) is not None
        sample = np.array(images.sample_indices(_MAX_SIZES if are_files else SAMPLE_SIZE), np.int64)
        manifest = cls._unread(images, sample, progress)
        is_affordable = manifest.sizes.cumsum()[:_MAX_CHECKSUMS] <= _MAX_CHECKSUM_BYTES
        return manifest._read(images, np.flatnonzero(is_affordable), progress)

    @classmethod
    def of_all(cls, images: Images, earlier: "Manifest | None", progress: Progress) -> "Manifest":
        """An image that has the stamp that it had in `earlier` is not read again, unless a sample proves that wrong."""
        manifest = cls._unread(images, np.arange(len(images)), progress)
        if earlier is not None:
            manifest = replace(manifest, checksums=earlier._checksums_by(manifest.stamps))
            sample = np.array(images.sample_indices(SAMPLE_SIZE), np.int64)
            sample = sample[manifest.checksums[sample] != UNKNOWN]
            if (_measure(_content(images), images, sample, progress) != manifest.checksums[sample]).any():
                manifest.checksums[:] = UNKNOWN
        return manifest._read(images, np.flatnonzero(manifest.checksums == UNKNOWN), progress)

    def changed(self, images: Images, progress: Progress) -> list[int]:
        """The indices at which `images`, which have the same ids as before, hold something else or nothing."""
        is_read = self.checksums != UNKNOWN
        by_pixels = self.stamps is None and (self.sizes == UNKNOWN).all()
        differs = (self.sizes > 0) & (self._unread(images, self.sample, progress).sizes != self.sizes)
        now = _measure(_pixels(images) if by_pixels else _content(images), images, self.sample[is_read], progress)
        differs[is_read] |= now != self.checksums[is_read]
        return sorted(self.sample[differs & (self.sizes != 0)].tolist())

    @property
    def contents(self) -> np.ndarray:
        """[S]: equal for images that are equal, and hardly ever for others."""
        assert self.stamps is not None
        return np.where(self.checksums == UNKNOWN, self.stamps, self.sizes.clip(0) << 32 | self.checksums)

    @classmethod
    def _unread(cls, images: Images, sample: np.ndarray, progress: Progress) -> "Manifest":
        def size(index: int) -> int:
            return path.stat().st_size if (path := images.path(index)) else UNKNOWN

        def stamp(index: int) -> int:
            text = images.stamp(index)
            return UNKNOWN if text is None else hash64(f"{images.path(index) or images.ids[index]} {text}")

        sizes, stamps = (_measure(each, images, sample, progress) for each in (size, stamp))
        return cls(sample, sizes, np.full(len(sample), UNKNOWN), stamps)

    def _read(self, images: Images, positions: np.ndarray, progress: Progress) -> "Manifest":
        """With the checksums at these `positions` [N] of the sample."""
        checksums = self.checksums.copy()
        checksums[positions] = _measure(_content(images), images, self.sample[positions], progress)
        return replace(self, checksums=checksums)

    def _checksums_by(self, stamps: np.ndarray | None) -> np.ndarray:
        """[N], or -1 where none of its images has that of `stamps` [N]."""
        assert self.stamps is not None and stamps is not None
        return np.where(stamps == UNKNOWN, UNKNOWN, look_up(self.stamps, self.checksums, stamps, UNKNOWN))


def look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, default: int) -> np.ndarray:
    """The one of `values` [M] whose key [M] is each of `wanted` [N], or else `default`: [N]."""
    if not len(keys):
        return np.full(len(wanted), default)
    order = keys.argsort(kind="stable")
    nearest = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[nearest] == wanted, values[nearest], default)


def hash64(content: str | bytes) -> int:
    """With a sign, to fit int64."""
    encoded = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little", signed=True)


def sample_checksums(images: Images) -> np.ndarray:
    """[S], of a fixed sample as it is stored."""
    return _measure(_content(images), images, np.array(images.sample_indices(SAMPLE_SIZE)), lambda _: None)


def pixel_checksums(images: Images) -> np.ndarray:
    """[S], of a fixed sample as it is decoded."""
    return _measure(_pixels(images), images, np.array(images.sample_indices(SAMPLE_SIZE)), lambda _: None)


def _measure(measure: Callable[[int], int], images: Images, indices: np.ndarray, progress: Progress) -> np.ndarray:
    """A number [N] for each of `indices` [N], or -1 if the image cannot be read."""

    def measure_all(chunk: list[int]) -> list[int]:
        values = [UNKNOWN] * len(chunk)
        for position, index in enumerate(chunk):
            with suppress(Exception):  # As in the loader, any failure means an unreadable image.
                values[position] = measure(index)
        return values

    chunks = [indices[start : start + _CHUNK].tolist() for start in range(0, len(indices), _CHUNK)]
    values: list[int] = []
    pool = ThreadPoolExecutor(_THREADS)
    try:
        # Only files are safe to read side by side.
        for part in (pool.map if images.path(0) else map)(measure_all, chunks):
            values += part
            progress(len(values))
    finally:
        pool.shutdown(cancel_futures=True)
    return np.array(values, np.int64)


def _pixels(images: Images) -> Callable[[int], int]:
    return lambda index: crc32(images.read_reduced(index, None))


def _content(images: Images) -> Callable[[int], int]:
    return lambda index: UNKNOWN if (checksum := images.checksum(index)) == UNKNOWN else checksum % 2**32
