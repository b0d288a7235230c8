"""Whether black and white levels suit images: which of them they clip, and which they leave without contrast."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from equipart_data.loading.decoding import Decoder
from equipart_data.loading.levels import MeasuredRanges, ValueRange, stored_ranges
from equipart_data.loading.raster import Raster

_QUANTILES = np.linspace(0.001, 0.999, 41)
_MARGIN = 0.02  # of the range: values this little beyond it lose next to nothing
_CLIPPED_SHARE = 0.25  # of an image's values
_TYPED_CLIPPED_SHARE = 0.9  # A typed range is often a window, which is meant to clip.
_MIN_LEVELS = 4  # of 255, below which an image is lost
_AMPLE_LEVELS = 32
_RARE = 0.001  # of the images
_MAX_FURTHER_CLIPPING = 0.1  # of an image's values, under an earlier range
_MAX_GROWTH = 0.5  # of an earlier range
_MIN_USE = 1 / 8  # of an earlier range
_NAMES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Profile:
    """How the values of one image with more than 8 bits are spread."""

    name: str
    raster: Raster  # without pixels
    quantiles: np.ndarray  # [Q, C], ascending; NaN for a band without data
    bands: list[int]  # those that are read

    @classmethod
    def of(cls, name: str, raster: Raster, samples: np.ndarray, decoder: Decoder) -> Self:
        """From the image's `samples` [N, C]."""
        last = np.maximum((~np.isnan(samples)).sum(axis=0) - 1, 0)  # NaN is sorted to the end.
        quantiles = np.take_along_axis(np.sort(samples, axis=0), np.rint(np.outer(_QUANTILES, last)).astype(int), 0)
        bands = [band for band in decoder.read_bands(raster) if not np.isnan(quantiles[0, band])]
        return cls(name, raster.without_pixels(), quantiles, bands)

    @property
    def is_blank(self) -> bool:
        return bool((self.quantiles[0] == self.quantiles[-1])[self.bands].all())

    def clipped_share(self, ranges: np.ndarray) -> float:
        """The share of the values that lie outside `ranges` [C, 2]."""
        return float((np.abs(self._scaled(ranges) - 0.5) > 0.5 + _MARGIN).mean())

    def levels(self, ranges: np.ndarray) -> float:
        """How many 8-bit levels the richest band spans under `ranges` [C, 2]."""
        return float(255 * np.ptp(self._scaled(ranges), axis=0).max())

    def _scaled(self, ranges: np.ndarray) -> np.ndarray:
        black, white = ranges[self.bands].T
        scaled: np.ndarray = (self.quantiles[:, self.bands] - black) / (white - black)
        return scaled


@dataclass(frozen=True)
class Misfits:
    """The names of the images that a range spoils."""

    clipped: list[str] = field(default_factory=list)
    flat: list[str] = field(default_factory=list)

    @classmethod
    def among(cls, profiles: Iterable[Profile], value_range: ValueRange) -> Self:
        misfits = cls()
        limit = _CLIPPED_SHARE if isinstance(value_range, Mapping) else _TYPED_CLIPPED_SHARE
        for profile in profiles:
            ranges = stored_ranges(profile.raster, value_range)
            if ranges is None or profile.is_blank:
                continue
            if profile.clipped_share(ranges) > limit:
                misfits.clipped.append(profile.name)
            elif profile.levels(ranges) < _MIN_LEVELS:
                misfits.flat.append(profile.name)
        return misfits

    def describe(self, whole: str) -> list[str]:
        """Lines for the user. `whole` follows the count, as "of 50 images"."""
        lines = []
        for names, harm in ((self.clipped, "are clipped by"), (self.flat, "are left without contrast by")):
            if names:
                shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
                remedy = "--value-range image (data.value_range=image) gives each its own"
                lines.append(f"{len(names):,} {whole} {harm} the value range: {shown}; {remedy}")
        return lines


def widen(measured: MeasuredRanges, profiles: list[Profile]) -> MeasuredRanges:
    """The ranges, made to hold the images that they clip, unless that would spoil more images than it saves."""
    widened = dict(measured)
    for kind, alike in _by_kind(profiles, measured).items():
        ranges = np.array(measured[kind])
        clipped = [profile for profile in alike if profile.clipped_share(ranges) > _CLIPPED_SHARE]
        if not clipped:
            continue
        bands = sorted({band for profile in clipped for band in profile.bands})
        values = np.concatenate([ranges.T, *(profile.quantiles for profile in clipped)])[:, bands]
        axis = None if (ranges[bands] == ranges[bands[0]]).all() else 0  # Bands with one range keep their balance.
        wider = ranges.copy()
        wider[bands, 0] = np.nanmin(values, axis=axis)
        wider[bands, 1] = np.nanmax(values, axis=axis)
        needed = _AMPLE_LEVELS if len(clipped) < _RARE * len(alike) else _MIN_LEVELS
        if sum(each.levels(wider) < needed <= each.levels(ranges) / 2 for each in alike) <= len(clipped):
            widened[kind] = wider.tolist()
    return widened


def still_fit(earlier: MeasuredRanges, measured: MeasuredRanges, profiles: list[Profile]) -> bool:
    """Whether the `earlier` ranges serve these images about as well as those that were just `measured` on them."""
    for alike in _by_kind(profiles, measured).values():
        old = stored_ranges(alike[0].raster, earlier)
        new = stored_ranges(alike[0].raster, measured)
        if old is None or new is None:
            return False
        if any(each.clipped_share(old) - each.clipped_share(new) > _MAX_FURTHER_CLIPPING for each in alike):
            return False
        bands = alike[0].bands
        span = np.ptp(old[bands], axis=1)
        growth = np.maximum(old[bands, 0] - new[bands, 0], new[bands, 1] - old[bands, 1])
        if (growth > _MAX_GROWTH * span).any() or (np.ptp(new[bands], axis=1) < _MIN_USE * span).all():
            return False
    return True


def _by_kind(profiles: list[Profile], ranges: MeasuredRanges) -> dict[str, list[Profile]]:
    """Blank images have nothing to lose, and are left out."""
    groups: dict[str, list[Profile]] = {}
    for profile in profiles:
        if not profile.is_blank:
            groups.setdefault(profile.raster.kind_among(ranges), []).append(profile)
    return groups
