"""An image's values as its file holds them, and the black and white levels between which they become 8 bits."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from equipart_data.errors import DataError

# `Raster.kind` -> each band's black and white, and the exponent of the curve between them unless that is a line
MeasuredRanges = Mapping[str, Sequence[Sequence[float]]]
ValueRange = Sequence[float] | str | MeasuredRanges | Mapping[str, MeasuredRanges] | None

EARLIER = "earlier"  # As a `value_range`, `{EARLIER: ranges}` keeps these ranges if they fit, and else measures.

# No-data values that files use without saying so.
_USUAL_NO_DATA = (-9999, -99999, -32768, -32767, -(2**31), 1 - 2**31)
_LARGEST_REAL_VALUE = 1e30
_SAMPLED_PIXELS = 4096  # of each image
_OUTLIER_PERCENT = 0.1  # at each end, such as hot pixels
_MIN_FILL = 1 / 3  # A band that spans this much of a whole number of bits keeps that range, and so its contrast.
_OVERSHOOT = 0.1  # Resizing leaves values this far beyond black and white.
_MAX_UNIT_WHITE = 2  # Floats up to here are on the scale of 0..1, as reflectances are.
_MIN_DECLARED_FILL = 1 / 8  # 12 bits in a file of 16 fill half as much.


@dataclass(frozen=True, eq=False)
class Raster:
    """An image's values, and what its file says of their meaning."""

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
    declared_white: int | None = None  # from the header of a file that Pillow would scale to 8 bits
    in_format_1: "Raster | None" = None  # A DICOM as format 1 read it, for results that stored a range of that.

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


def parse_value_range(value_range: Any) -> ValueRange:
    """Checks a `value_range`, and returns it as plain values."""
    if value_range is None or (isinstance(value_range, str) and value_range in ("source", "image")):
        return value_range
    try:
        if isinstance(value_range, Mapping) and EARLIER in value_range:
            return {EARLIER: _parse_measured(value_range[EARLIER])}
        if isinstance(value_range, Mapping):
            return _parse_measured(value_range)
        return _parse_pair(value_range)
    except (TypeError, ValueError):
        forms = "[black, white] such as [0, 4095], source, image, or a range per band such as {uint16x1: [[0, 4095]]}"
        raise DataError(f"value_range must be {forms}; not {value_range!r}") from None


def is_measured(value_range: ValueRange) -> bool:
    """Whether each kind of image has ranges of its own, which were or will be measured."""
    return value_range == "source" or isinstance(value_range, Mapping)


def mark_as_earlier(value_range: Any) -> Any:
    """A `value_range` that was stored for other images: what was measured there is checked against the new ones."""
    return {EARLIER: value_range} if isinstance(value_range, Mapping) and EARLIER not in value_range else value_range


def sample_pixels(raster: Raster) -> np.ndarray:
    """float64 `[N, C]`: a fixed sample of the image's pixels, with NaN for no data."""
    height, width, _ = raster.values.shape
    positions = np.arange(min(height * width, _SAMPLED_PIXELS))
    if height * width > _SAMPLED_PIXELS:  # A stride would follow a sensor's pattern, or stay in one column.
        positions = np.random.default_rng(0).integers(height * width, size=_SAMPLED_PIXELS)
    values = raster.values[np.divmod(positions, width)]
    samples = np.where(raster.has_data(values), values.astype(np.float64), np.nan)
    if raster.transparent is not None:
        samples[(values[:, :3] == raster.transparent).all(axis=1)] = np.nan
    if values.dtype.name == "uint16":  # 65535 is often a fill value. It stays white.
        samples[values == 65535] = np.nan
    return samples


def measure_ranges(samples: np.ndarray, raster: Raster, *, for_model: bool = False) -> list[list[float]]:
    """Each band's black and white, from the `samples` [N, C] of images of the same kind as `raster`.

    `for_model` says that a finished model, which has no range of this kind, will see the images. It knows 8-bit
    pictures, so a few dim ones are not stretched.
    """
    if raster.is_array and (usual := usual_white(samples, for_model=for_model)):
        return [[0.0, float(usual)] for _ in samples.T]
    spans = [_robust_span(band) for band in samples.T]
    highest = max(high for band, (_, high) in enumerate(spans) if band != raster.alpha_band)
    if for_model and raster.declared_white and highest > _MIN_DECLARED_FILL * raster.declared_white:
        return [[0.0, float(raster.declared_white)] for _ in spans]
    if all(low == high for low, high in spans):  # There is no contrast to measure.
        white = float(raster.type_maximum)
    elif raster.values.dtype.kind == "f" and highest <= _MAX_UNIT_WHITE:
        white = max(1.0, highest)
    else:
        white = max(255.0, 2.0 ** math.ceil(math.log2(max(highest, 0) + 1)) - 1)
    ranges = []
    for low, high in spans:
        if low == high:
            ranges.append([min(low, 0.0), max(white, high)])
        elif low >= 0 and high <= white and high - low >= _MIN_FILL * white:
            ranges.append([0.0, white])
        else:
            ranges.append([low, high])
    return ranges


def usual_white(samples: np.ndarray, *, for_model: bool) -> int | None:
    """1 or 255, if these `samples` of an array's values are those of ordinary pictures in 0..1 or 0..255."""
    values = samples[~np.isnan(samples)]
    if (values == np.rint(values)).all():
        return next((white for white in (1, 255) if ((values >= 0) & (values <= white)).all()), None)
    low, high = _robust_span(values)
    white = 1 if high <= _MAX_UNIT_WHITE else 255
    is_within = -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white
    # A model may be shown dim pictures alone, but values that stay far below 255 are on a scale of their own.
    is_bright = (white == 1 or high >= _MIN_DECLARED_FILL * white) if for_model else high >= _MIN_FILL * white
    return white if is_within and is_bright else None


def stored_ranges(raster: Raster, value_range: ValueRange) -> np.ndarray | None:
    """Each band's black, white and exponent [C, 3], unless they depend on the image."""
    if isinstance(value_range, Mapping):
        ranges: Any = value_range.get(raster.kind_among(value_range))
        return None if ranges is None else with_exponents(ranges)
    if isinstance(value_range, Sequence) and not isinstance(value_range, str):
        return with_exponents([value_range] * raster.num_bands)
    return None


def with_exponents(ranges: Sequence[Sequence[float]]) -> np.ndarray:
    """Each band's black, white and exponent [C, 3]. The exponent is 1 where `ranges` gives none."""
    return np.array([[*levels, 1][:3] for levels in ranges], float)


def to_8_bit(raster: Raster, bands: Sequence[int], value_range: ValueRange) -> np.ndarray:
    """uint8 `[H, W, len(bands)]`. In a deep image, pixels without data become black."""
    values = raster.values[..., list(bands)]
    if not raster.is_deep:
        return 255 - values if raster.is_inverted else values
    if (stored := stored_ranges(raster, value_range)) is not None:
        ranges = stored[list(bands)]
    elif is_measured(value_range):  # The source's sample had no image of this kind.
        ranges = with_exponents(measure_ranges(sample_pixels(raster), raster))[list(bands)]
    else:
        ranges = with_exponents([_one_range(raster, values, value_range)])
    pixels = _scale(values, ranges)
    if raster.is_inverted:
        pixels = 255 - pixels
    if is_measured(value_range):
        pixels *= raster.has_data(values)
    return pixels


def alpha_of(raster: Raster) -> np.ndarray | None:
    """uint8 `[H, W]`, or None for an opaque image."""
    if raster.transparent is not None:
        is_opaque = (raster.values[..., :3] != raster.transparent).any(axis=2)
        return np.where(is_opaque, np.uint8(255), np.uint8(0))
    if raster.alpha_band is None:
        return None
    alpha = raster.values[..., raster.alpha_band]
    if alpha.dtype.name == "uint16" and raster.bits is None:
        return (alpha >> 8).astype(np.uint8)
    return _scale(alpha, with_exponents([[0, raster.type_maximum]]))


def _parse_pair(levels: Any) -> tuple[float, float]:
    black, white = map(float, levels)
    if isinstance(levels, str) or not -math.inf < black < white < math.inf:
        raise ValueError
    return black, white


def _parse_measured(ranges: Any) -> MeasuredRanges:
    return {kind: _parse_band_ranges(kind, ranges[kind]) for kind in sorted(ranges)}


def _parse_band_ranges(kind: str, ranges: Any) -> list[list[float]]:
    parsed = [[*_parse_pair([black, white]), *map(float, rest)] for black, white, *rest in ranges]
    has_odd_exponent = any(len(levels) > 3 or not 0 < levels[2] <= 1 for levels in parsed if levels[2:])
    if has_odd_exponent or not str(kind).endswith(f"x{len(parsed)}"):
        raise ValueError
    return parsed


def _robust_span(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest of `values` [N], without NaN and outliers."""
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0, 0.0
    low, high = np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method="nearest")
    if low == high:  # The outliers are all that there is to see.
        return float(values.min()), float(values.max())
    return float(low), float(high)


def _one_range(raster: Raster, values: np.ndarray, value_range: ValueRange) -> tuple[float, float]:
    """One range for all bands of this image."""
    wants_own = value_range == "image"
    if not wants_own and raster.is_array and (white := usual_white(sample_pixels(raster), for_model=True)):
        return 0, white
    if not wants_own and values.dtype.name == "uint16":
        return 0, raster.type_maximum
    valid = values[raster.has_data(values)]
    low = float(valid.min()) if valid.size else 0.0
    high = float(valid.max()) if valid.size else 0.0
    if not wants_own and low >= 0 and high <= raster.type_maximum:
        return 0, raster.type_maximum
    return low, high


def _scale(values: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """uint8 from `values` [..., C], under `ranges` [C, 3] or [1, 3]."""
    black, white, exponents = ranges.T
    spans = np.where(white == black, 1, white - black)
    with np.errstate(over="ignore"):
        scaled = values.astype(np.promote_types(values.dtype, np.float32))
        scaled -= black.astype(scaled.dtype)
        scaled *= (255 / spans).astype(scaled.dtype)
    np.nan_to_num(scaled, copy=False)
    np.clip(scaled, 0, 255, out=scaled)
    if (exponents != 1).any():
        scaled = 255 * (scaled / 255) ** exponents.astype(scaled.dtype)
    np.rint(scaled, out=scaled)
    return scaled.astype(np.uint8)
