"""Sets of images. They hold no labels, so that labels cannot reach training."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from equipart_data.cache import ImageCache
from equipart_data.decoding import Decoder, shrink_pixels
from equipart_data.errors import DataError


class Images(ABC):
    """A numbered set of images. A subclass sets `ids` and defines `read`."""

    ids: Sequence[str]
    channels: int = 3
    size: tuple[int, int] | None = None  # (height, width), if all are alike and in memory
    can_fail: bool = True  # whether an unreadable image is skipped; if not, it stops the run

    @abstractmethod
    def read(self, index: int) -> np.ndarray:
        """Returns uint8 `[height, width, channels]`, or raises with the reason why not."""

    def read_reduced(self, index: int, max_side: int | None) -> np.ndarray:
        """`read`, with the longer side at most `max_side`."""
        pixels = np.asarray(self.read(index))
        if pixels.ndim == 2:
            pixels = pixels[:, :, None]
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (self.channels,) or not pixels.size:
            found = f"{pixels.dtype} {list(pixels.shape)}"
            raise DataError(f"read() must give uint8 [height, width, {self.channels}], not {found}")
        return shrink_pixels(pixels, max_side)

    def path(self, index: int) -> Path | None:
        """The image's file, if it has one."""
        return None

    def fingerprint(self) -> str:
        """Tells this set from another, wherever either is stored."""
        return hashlib.sha256("\0".join(self.ids).encode(errors="backslashreplace")).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.ids)


class ArrayImages(Images):
    """Images of one size: uint8 `[images, height, width, 1 or 3]` or `[images, height, width]`, or a map of such.

    Their ids are `name/0`, `name/1` and so on.
    """

    can_fail = False

    def __init__(self, pixels: np.ndarray, *, name: str = "train") -> None:
        if pixels.ndim == 3:
            pixels = pixels[..., None]
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or 0 in pixels.shape[1:]:
            found = f"{pixels.dtype} {list(pixels.shape)}"
            raise DataError(f"images must be uint8 [images, height, width, 1 or 3], not {found}")
        self.pixels = pixels
        self.ids = [f"{name}/{row}" for row in range(len(pixels))]
        self.size = pixels.shape[1], pixels.shape[2]
        self.channels = pixels.shape[3]

    def read(self, index: int) -> np.ndarray:
        return np.asarray(self.pixels[index])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self.pixels.shape).encode())
        for start in range(0, len(self), 1024):
            digest.update(np.ascontiguousarray(self.pixels[start : start + 1024]).data)
        return digest.hexdigest()[:16]


class FileImages(Images):
    """Image files, named relative to `root` or absolutely. Their ids are those names."""

    def __init__(self, root: str | Path, names: Sequence[str], *, decoder: Decoder | None = None) -> None:
        self.root = Path(root).absolute()
        self.decoder = decoder or Decoder()
        self.cache: ImageCache | None = None
        self.channels = self.decoder.channels
        self._names = [os.fspath(name) for name in names]
        self.ids = [printable(name) for name in self._names]

    def read(self, index: int) -> np.ndarray:
        return self._decode(index, None)

    def read_reduced(self, index: int, max_side: int | None) -> np.ndarray:
        if type(self).read is not FileImages.read:  # A subclass reads in its own way.
            return super().read_reduced(index, max_side)
        return self._decode(index, max_side)

    def path(self, index: int) -> Path:
        return self.root / self._names[index]

    def _decode(self, index: int, max_side: int | None) -> np.ndarray:
        if self.cache is None:
            return self.decoder(self.path(index), max_side)
        return self.cache.read(range(len(self))[index], self.path(index), max_side)


def printable(name: str) -> str:
    r"""A file name that any text file can hold: bytes that are not UTF-8 become `\xe9`."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")
