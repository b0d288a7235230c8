"""Sets of images. They hold no labels, so labels cannot leak into training."""

import copy
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from equipart_data.decoding.decoder import Content, Decoder, downscale_pixels
from equipart_data.errors import DataError
from equipart_data.identity import UNKNOWN, Parts, content_checksum
from equipart_data.ids import printable
from equipart_data.loading.blocks import BLOCK_IMAGES, WINDOW_BYTES, BlockCache, Blocks, Fetch, Fetched
from equipart_data.loading.cache import ImageCache

_HASH_CHUNK_IMAGES = 1024
_MIN_CACHE_BYTES = 2**26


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
        """Returns a checksum of the content of image `index`, or -1 if each read gives another."""
        first, second = (content_checksum(self.read_reduced(index, None)) for _ in range(2))
        return first if first == second else UNKNOWN

    def parts(self) -> Parts | None:
        """Returns the files or shards that hold the images, or None if these cannot be lost one by one."""
        return None

    def with_cache(self, folder: Path, side: int) -> Self:
        """Returns these images with a cache of their decoded pixels, or as they are if they are not decoded.

        Args:
            folder: where to keep the cache.
            side: the limit for the longer side, to which the images are downscaled.
        """
        return self

    def without_cache(self) -> Self:
        """Returns these images in their full size, with no cache."""
        return self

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
        pixels = _check_batch(pixels, pixels.dtype == np.uint8, "uint8")
        self.pixels = pixels
        self.ids = [f"{name}/{index}" for index in range(len(pixels))]
        self.size = (pixels.shape[1], pixels.shape[2])
        self.channels = pixels.shape[3]

    def read(self, index: int) -> np.ndarray:
        """Returns image `index` as uint8 `[H, W, C]`."""
        return np.asarray(self.pixels[index])

    def fingerprint(self) -> str:
        """Returns a hash of the shape and the pixels."""
        return hash_array(self.pixels)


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

    @property
    def overrides_read(self) -> bool:
        """Whether a subclass makes the pixels in a `read` of its own, so that `content` does not tell them."""
        return type(self).read is not DecodedImages.read

    def checksum(self, index: int) -> int:
        """Returns a checksum of the file or the values of image `index`, or -1 if each read gives another."""
        if self.overrides_read:
            return super().checksum(index)
        first = content_checksum(self.content(index))
        # What has a stamp is stored. A dataset's item may be random.
        return first if self.stamp(index) or first == content_checksum(self.content(index)) else UNKNOWN

    def with_cache(self, folder: Path, side: int) -> Self:
        """Returns a copy with a cache in `folder` of the pixels, downscaled to `side`."""
        images = copy.copy(self)
        images.set_cache(folder, side)
        return images

    def set_cache(self, folder: Path, side: int, location: str = "") -> None:
        """As `with_cache`, in place. `location` tells this cache from that of another source with the same ids."""
        self.cache = ImageCache(folder, side, self.channels, f"{location} {self.fingerprint()} {self.decoder}")

    def without_cache(self) -> Self:
        """Returns these images, or a copy of them, with no cache."""
        if self.cache is None:
            return self
        images = copy.copy(self)
        images.cache = None
        return images

    def set_decoder(self, decoder: Decoder) -> None:
        """Decodes with `decoder` from now on."""
        self.decoder = decoder
        self.channels = decoder.channels

    def read(self, index: int) -> np.ndarray:
        """Decodes image `index` to uint8 `[H, W, C]`, or raises a `DataError` with the reason."""
        return self._decode(index, None)

    def read_reduced(self, index: int, max_side: int | None) -> np.ndarray:
        """Decodes image `index` to uint8 `[H, W, C]`, with the longer side at most `max_side`."""
        if self.overrides_read:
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
        values = _check_batch(values, values.dtype.kind in "iuf", "real numbers")
        if values.size and np.isnan(np.fmax.reduce(values, axis=None)):
            raise DataError("the images hold only NaN")
        super().__init__(decoder)
        self.values = values
        self.size = (values.shape[1], values.shape[2])
        self.ids = [f"{name}/{index}" for index in range(len(values))]

    def content(self, index: int) -> np.ndarray:
        return np.asarray(self.values[index])

    def fingerprint(self) -> str:
        return hash_array(self.values)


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
        self._unlisted: set[int] = set()

    def path(self, index: int) -> Path:
        """Returns the path of file `index`."""
        return self.root / self._names[index]

    def content(self, index: int) -> Path:
        """Returns the path of file `index`."""
        if index in self._unlisted:
            raise DataError("no longer in the source")
        return self.path(index)

    def stamp(self, index: int) -> str | None:
        """Returns the size and the times of file `index`."""
        if index in self._unlisted:
            return None
        try:
            status = self.path(index).stat()
        except OSError:  # Reading it gives the reason.
            return None
        # Unlike the modification time, the change time also reveals a copy that keeps the times.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def parts(self) -> Parts | None:
        """Returns the files. A subclass has none, since it may hold more for each image than `with_ids` would move."""
        return Parts("file", list(self.ids)) if type(self) is FileImages else None

    def with_ids(self, ids: list[str]) -> Self:
        """Returns the files `ids` in this order, including any that are gone, which then fail when they are read."""
        names = dict(zip(self.ids, self._names, strict=True))
        images = copy.copy(self)
        images.ids = ids
        images._names = [names.get(name, name) for name in ids]
        # A file that is away may come back, but one that was struck from a list must stay out.
        lost = (index for index, name in enumerate(ids) if name not in names)
        images._unlisted = {index for index in lost if images.path(index).exists()}
        return images


class FetchedImages(DecodedImages):
    """Images whose files the rank may fetch for its workers: from an object store, or from a block that is read whole.

    A forked worker could share neither the rank's connections, nor a block with the other workers. A subclass defines
    `fetch` and `blocks`.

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

    def fetcher(self, order: Blocks | None, max_bytes: int = WINDOW_BYTES) -> Fetch:
        """`fetch`, through a cache of whole blocks where that pays. `order` says that images are asked for in it."""
        if order is not None:  # Two windows overlap where an epoch ends.
            window_bytes = order.window * self.num_bytes // len(order)
            return BlockCache(self.fetch, order, max(2 * window_bytes, _MIN_CACHE_BYTES)).take
        if self.is_packed or (self.is_remote and self.num_bytes <= max_bytes):
            return BlockCache(self.fetch, self.blocks(), max_bytes).take
        return self.fetch

    def read_fetched(self, index: int, file: bytes | Path, max_side: int | None) -> np.ndarray:
        """As `read_reduced`, from the `file` that was fetched for image `index`."""
        return self._decode(index, max_side, file)


def _check_batch(values: np.ndarray, has_right_type: bool, right_type: str) -> np.ndarray:
    """`values` as `[N, H, W, C]`."""
    if values.ndim == 3:
        values = values[..., None]
    if not has_right_type or values.ndim != 4 or 0 in values.shape[1:]:
        found = f"{values.dtype} {list(values.shape)}"
        raise DataError(f"images must be {right_type} [images, height, width, channels], not {found}")
    return values


def hash_array(values: np.ndarray) -> str:
    digest = hashlib.sha256(str(values.shape).encode())
    for start in range(0, len(values), _HASH_CHUNK_IMAGES):
        digest.update(np.ascontiguousarray(values[start : start + _HASH_CHUNK_IMAGES]).data)
    return digest.hexdigest()[:16]
