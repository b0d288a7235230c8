"""An image's values as its file holds them, before they become 8-bit pixels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from equipart_data.errors import DataError

# No-data values that files use without saying so.
_USUAL_NO_DATA = (-9999, -99999, -32768, -32767, -(2**31), 1 - 2**31)
_LARGEST_REAL_VALUE = 1e30


@dataclass(frozen=True, eq=False)
class Raster:
    values: np.ndarray  # [H, W, C] of any numeric type
    bits: int | None = None  # if fewer than the type has
    alpha_band: int | None = None
    no_data: float | None = None
    transparent: object = None  # the value, or values [C], of transparent pixels
    is_inverted: bool = False  # whether the lowest value is white
    orientation: int = 1  # as in EXIF
    has_unread_pages: bool = False  # or frames
    scale: str | None = None  # names the values' units, where their type does not tell them
    is_array: bool = False  # In a program, any type may hold an 8-bit picture.
    declared_white: int | None = None  # in a file that format 1 read as 8 bits, over this range
    in_format_1: "Raster | None" = None  # for results that stored a range of its kind

    @property
    def num_bands(self) -> int:
        return int(self.values.shape[2])

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def kind(self) -> str:
        """Such as `uint16x13`. The images of one kind share their black and white levels."""
        return f"{self.scale or self.values.dtype.name}x{self.num_bands}"

    def kind_among(self, kinds: Collection[str]) -> str:
        """The kind whose levels apply. An array's precision is an accident: float64 takes those of float32."""
        if self.kind in kinds or not self.is_array:
            return self.kind
        types = ("float",) if self.values.dtype.kind == "f" else ("int", "uint")
        return next((k for k in kinds if k.startswith(types) and k.endswith(f"x{self.num_bands}")), self.kind)

    @property
    def type_maximum(self) -> int:
        """The value of white if nothing else is known. Most floats hold 0..1, and most integers 16 bits."""
        if self.bits:
            return int(2**self.bits - 1)
        if not self.is_deep:
            return 255
        return 1 if self.values.dtype.kind == "f" else 65535

    @property
    def visible_bands(self) -> list[int]:
        return shown_bands([band for band in range(self.num_bands) if band != self.alpha_band])

    def without_pixels(self) -> "Raster":
        """A copy that is cheap to keep, and tells all but the picture."""
        return replace(self, values=self.values[:1, :1].copy(), in_format_1=None)

    def has_data(self, values: np.ndarray) -> np.ndarray:
        """Whether each of `values`, a part of this image, is a measurement."""
        valid = np.ones(values.shape, bool)
        if values.dtype.kind == "f":
            valid &= np.abs(values) < np.float32(_LARGEST_REAL_VALUE)  # Also false for NaN.
        if values.dtype.kind != "u":
            valid &= ~np.isin(values, _USUAL_NO_DATA)
        if self.no_data is not None:
            with np.errstate(over="ignore"):
                valid &= values != self.no_data
        return valid


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise DataError(f"{width} x {height} is more than max_pixels ({max_pixels:,})")


def shown_bands(bands: Sequence[int]) -> list[int]:
    """The bands that a viewer shows: the first three as RGB, or else the first as grey."""
    return list(bands[:3] if len(bands) >= 3 else bands[:1])
