"""Sets of images. They hold no labels, so labels cannot leak into training."""

import hashlib
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from equipart_data.decoding.decoder import Content, Decoder, downscale_pixels
from equipart_data.errors import DataError
from equipart_data.loading.blocks import BLOCK_IMAGES, WINDOW_BYTES, BlockCache, Blocks, Fetched, block_numbers
from equipart_data.loading.cache import ImageCache
from equipart_data.loading.workers import Fetch, Read

_HASH_CHUNK_IMAGES = 1024
_HASH_CHUNK_BYTES = 2**22


class Images(ABC):
    """An indexed set of images. A subclass sets `ids` and defines `read`.

    Attributes:
        ids: each image's name in results and messages.
        channels: 3 for colour, 1 for grey, or any other number of bands.
        size: (H, W), if the images are in memory and all of one size.
        can_fail: whether an unreadable image is skipped. If False, it stops the run.
    """

    ids: Sequence[str]
    channels: int = 3
    size: tuple[int, int] | None = None
    can_fail: bool = True

    @abstractmethod
    def read(self, index: int) -> np.ndarray:
        """Reads one image, or raises an exception that says why it cannot.

        Args:
            index: the image's position in `ids`.

        Returns:
            uint8 `[H, W, C]`.
        """

    def read_reduced(self, index: int, max_side: int | None) -> np.ndarray:
        """Reads one image, and downscales it if it is large.

        Args:
            index: the image's position in `ids`.
            max_side: the limit for the longer side, or None for no limit.

        Returns:
            uint8 `[H, W, C]`.
        """
        pixels = np.asarray(self.read(index))
        if pixels.ndim == 2:
            pixels = pixels[:, :, None]
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (self.channels,) or not pixels.size:
            found = f"{pixels.dtype} {list(pixels.shape)}"
            raise DataError(f"read() must give uint8 [height, width, {self.channels}], not {found}")
        return downscale_pixels(pixels, max_side)

    def path(self, index: int) -> Path | None:
        """Finds an image's file.

        Args:
            index: the image's position in `ids`.

        Returns:
            The path, or None if the image is not a file.
        """
        return None

    def fingerprint(self) -> str:
        """Returns a hash of the ids, which identifies the set wherever it is stored."""
        return hashlib.sha256("\0".join(self.ids).encode(errors="backslashreplace")).hexdigest()[:16]

    def stamp(self, index: int) -> str | None:
        """Returns a text that is quick to get and changes with the content of image `index`, or None."""
        return None

    def checksum(self, index: int) -> int:
        """Returns a CRC-32 of the content of image `index`, or -1 if each read gives another."""
        first = self.pixel_checksum(index)
        return first if first == self.pixel_checksum(index) else -1

    def pixel_checksum(self, index: int) -> int:
        """Returns a CRC-32 of image `index` as it is read."""
        return zlib.crc32(self.read_reduced(index, None).tobytes())

    def blocks(self) -> Blocks:
        """Returns the runs of images that are stored together. By default, they are 100 images long."""
        return Blocks(np.append(np.arange(0, len(self), BLOCK_IMAGES), len(self)))

    def sample_indices(self, size: int) -> list[int]:
        """Draws a fixed sample that is quick to read. A stride would fall in step with files that come in groups.

        Args:
            size: the most images to draw.

        Returns:
            Their indices, in random order.
        """
        return [int(index) for index in np.random.default_rng(0).choice(len(self), min(size, len(self)), replace=False)]

    def __len__(self) -> int:
        return len(self.ids)


class ArrayImages(Images):
    """Images of one size, in an array or a memory map.

    Args:
        pixels: uint8 `[N, H, W, C]`, or `[N, H, W]`.
        name: the prefix of the ids, which are `name/0`, `name/1` and so on.
    """

    can_fail = False

    def __init__(self, pixels: np.ndarray, *, name: str = "train") -> None:
        if pixels.ndim == 3:
            pixels = pixels[..., None]
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or 0 in pixels.shape[1:]:
            found = f"{pixels.dtype} {list(pixels.shape)}"
            raise DataError(f"images must be uint8 [images, height, width, channels], not {found}")
        self.pixels = pixels
        self.ids = [f"{name}/{index}" for index in range(len(pixels))]
        self.size = (pixels.shape[1], pixels.shape[2])
        self.channels = pixels.shape[3]

    def read(self, index: int) -> np.ndarray:
        """Returns image `index` as uint8 `[H, W, C]`."""
        return np.asarray(self.pixels[index])

    def fingerprint(self) -> str:
        """Returns a hash of the shape and the pixels."""
        return _hash_array(self.pixels)


class DecodedImages(Images):
    """Images that are decoded when they are read. A subclass sets `ids` and defines `content`.

    Attributes:
        num_probes: how many images are opened to learn whether the set has any with more than 8 bits.
    """

    num_probes = 64

    def __init__(self, decoder: Decoder | None = None) -> None:
        self.cache: ImageCache | None = None
        self.set_decoder(decoder or Decoder())

    @abstractmethod
    def content(self, index: int) -> Content:
        """Returns the file, the file's bytes or the values of image `index`."""

    def checksum(self, index: int) -> int:
        """Returns a CRC-32 of the file or the values of image `index`, or -1 if each read gives another."""
        if type(self).read is not DecodedImages.read:  # A subclass overrides `read`.
            return super().checksum(index)
        first = _crc32(self.content(index))
        return first if self.stamp(index) or first == _crc32(self.content(index)) else -1

    def set_decoder(self, decoder: Decoder) -> None:
        """Decodes with `decoder` from now on."""
        self.decoder = decoder
        self.channels = decoder.channels

    def read(self, index: int) -> np.ndarray:
        """Decodes image `index` to uint8 `[H, W, C]`, or raises a `DataError` with the reason."""
        return self._decode(index, None)

    def read_reduced(self, index: int, max_side: int | None) -> np.ndarray:
        """Decodes image `index` to uint8 `[H, W, C]`, with the longer side at most `max_side`."""
        if type(self).read is not DecodedImages.read:  # A subclass overrides `read`.
            return super().read_reduced(index, max_side)
        return self._decode(index, max_side)

    def _decode(self, index: int, max_side: int | None, fetched: bytes | Path | None = None) -> np.ndarray:
        if self.cache is None:
            return self.decoder(self.content(index) if fetched is None else fetched, max_side)
        slot = range(len(self))[index]  # Resolves a negative index.
        stamp = self.stamp(index)
        pixels = None if stamp is None else self.cache.load(slot, stamp)
        if pixels is None:
            pixels = self.decoder(self.content(index) if fetched is None else fetched, self.cache.side)
            if stamp is not None:
                self.cache.store(slot, stamp, pixels)
        return downscale_pixels(pixels, max_side)


class DecodedArray(DecodedImages):
    """Values `[N, H, W, C]` or `[N, H, W]` of any real type, whose bands are picked and scaled as they are read."""

    can_fail = False

    def __init__(self, values: np.ndarray, decoder: Decoder, *, name: str) -> None:
        if values.ndim == 3:
            values = values[..., None]
        if values.dtype.kind not in "iuf" or values.ndim != 4 or 0 in values.shape[1:]:
            found = f"{values.dtype} {list(values.shape)}"
            raise DataError(f"images must be real numbers [images, height, width, channels], not {found}")
        if values.size and np.isnan(np.fmax.reduce(values, axis=None)):
            raise DataError("the images hold only NaN")
        super().__init__(decoder)
        self.values = values
        self.size = (values.shape[1], values.shape[2])
        self.ids = [f"{name}/{index}" for index in range(len(values))]

    def content(self, index: int) -> np.ndarray:
        return np.asarray(self.values[index])

    def fingerprint(self) -> str:
        return _hash_array(self.values)


class FileImages(DecodedImages):
    """Image files, decoded when they are read.

    Args:
        root: the folder that relative names start from.
        names: the files' relative or absolute paths, which are also their ids.
        decoder: the decoding settings. By default RGB, over the full range of each file's type.
    """

    def __init__(self, root: str | Path, names: Sequence[str], *, decoder: Decoder | None = None) -> None:
        super().__init__(decoder)
        self.root = Path(root).absolute()
        self._names = [os.fspath(name) for name in names]
        self.ids = [printable(name) for name in self._names]

    def path(self, index: int) -> Path:
        """Returns the path of file `index`."""
        return self.root / self._names[index]

    def content(self, index: int) -> Path:
        """Returns the path of file `index`."""
        return self.path(index)

    def stamp(self, index: int) -> str | None:
        """Returns the size and the times of file `index`."""
        try:
            status = self.path(index).stat()
        except OSError:  # The decoder raises with the reason.
            return None
        # Unlike the modification time, the change time also reveals a copy that keeps the times.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _crc32(content: Content) -> int:
    if not isinstance(content, Path):
        return zlib.crc32(content if isinstance(content, bytes) else content.tobytes())
    if not content.is_file():  # A pipe would never end.
        return -1
    checksum = 0
    with content.open("rb") as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _hash_array(values: np.ndarray) -> str:
    digest = hashlib.sha256(str(values.shape).encode())
    for start in range(0, len(values), _HASH_CHUNK_IMAGES):
        digest.update(np.ascontiguousarray(values[start : start + _HASH_CHUNK_IMAGES]).data)
    return digest.hexdigest()[:16]


def printable(name: str) -> str:
    r"""Escapes the bytes of a file name that are not UTF-8, as in `caf\xe9.png`."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


# Images whose files the rank fetches for its workers: from an object store, or from a block that is read whole.
#
# A forked worker could not share the rank's connections, nor a block with the other workers.

FetchedItem = tuple[int, bytes | Path]  # (index, file)

_MIN_CACHE_BYTES = 2**26


class FetchedImages(DecodedImages):
    """A subclass defines `fetch` and `blocks`.

    Attributes:
        num_bytes: the size of all the images' files.
        is_remote: whether they are in an object store.
        is_packed: whether a whole block must be read to get one image.
    """

    num_bytes: int
    is_remote: bool
    is_packed: bool

    @abstractmethod
    def fetch(self, indices: np.ndarray) -> list[Fetched]:
        """The files of the images `indices` [N]. Several threads may call it at once."""

    @property
    def needs_block_order(self) -> bool:
        return (self.is_packed or self.is_remote) and self.num_bytes > WINDOW_BYTES

    def read_fetched(self, item: FetchedItem, max_side: int | None) -> np.ndarray:
        index, file = item
        return self._decode(index, max_side, file)


class Fetcher:
    """Turns indices into the items of `read_fetched`. `blocks` says that they come in the order of those blocks."""

    def __init__(self, images: FetchedImages, blocks: Blocks | None, max_bytes: int = WINDOW_BYTES) -> None:
        self._images = images
        self._blocks = blocks or images.blocks()
        if blocks is not None:  # Two windows overlap where an epoch ends.
            max_bytes = max(2 * blocks.window * images.num_bytes // len(blocks), _MIN_CACHE_BYTES)
        fits_in_memory = images.num_bytes <= max_bytes
        self._cache = None
        if blocks is not None or images.is_packed or (images.is_remote and fits_in_memory):
            self._cache = BlockCache(self._load_block, max_bytes)

    def __call__(self, indices: Sequence[int]) -> list[FetchedItem | str]:
        files = self.files(indices)
        return [file if isinstance(file, str) else (index, file) for index, file in zip(indices, files, strict=True)]

    def files(self, indices: Sequence[int]) -> list[Fetched]:
        if self._cache is None:
            return self._images.fetch(np.array(indices, dtype=np.int64))
        by_block: dict[int, list[int]] = {}
        for index, block in zip(indices, block_numbers(self._blocks, indices).tolist(), strict=True):
            by_block.setdefault(block, []).append(index)
        files: dict[int, Fetched] = {}
        for block, members in by_block.items():
            first = int(self._blocks.starts[block])
            files.update(zip(members, self._cache.take(block, [index - first for index in members]), strict=True))
        return [files[index] for index in indices]

    def _load_block(self, block: int) -> list[Fetched]:
        return self._images.fetch(np.arange(*self._blocks.starts[block : block + 2]))


def reading_steps(images: Images, max_side: int | None, blocks: Blocks | None) -> tuple[Read, Fetch]:
    """What a worker does with an item, and how the rank turns indices into items."""
    if isinstance(images, FetchedImages) and (images.is_remote or images.is_packed or blocks is not None):
        return partial(images.read_fetched, max_side=max_side), Fetcher(images, blocks)
    return partial(images.read_reduced, max_side=max_side), list


def file_or_raise(fetched: Fetched) -> bytes | Path:
    if isinstance(fetched, str):
        raise DataError(fetched)
    return fetched
