"""How each deep image's values are spread, and whether black and white levels suit them.

A range spoils an image if it clips it, or leaves it without contrast. `calibration.py` chooses ranges by this, and
`predict` checks new images against those of a model.
"""

import copy
import heapq
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from PIL import Image

from equipart_data.decoding.decoder import Content, Decoder
from equipart_data.decoding.formats import Picture, is_deep, load_raster
from equipart_data.decoding.levels import (
    MeasuredRanges,
    Raster,
    ValueRange,
    sample_pixels,
    stored_ranges,
    usual_white,
    with_exponents,
)
from equipart_data.errors import DataError
from equipart_data.images import DecodedImages, FetchedImages, Images
from equipart_data.loading.loader import Loader

_QUANTILES = np.linspace(0.001, 0.999, 41)
_MARGIN = 0.02  # of the range: values this little beyond it lose next to nothing
_CLIPPED_SHARE = 0.25  # of an image's values
_TYPED_CLIPPED_SHARE = 0.9  # A typed range is often a window, which is meant to clip.
_MIN_LEVELS = 4  # of 255, below which an image is lost
_FEW_LEVELS = 8  # An image with fewer is dim.
_AMPLE_LEVELS = 32  # What the others must keep, if the range is widened for a rare image.
_EXPONENTS = (0.5, 0.3)  # of the curves to try, the mildest first
_MIN_DIM_SHARE = 0.02  # of the images, for a curve
_MIN_CONTRAST = 0.25  # of an image's own brightness. Open water and empty slides have less.
_MIN_STEPS = 32  # between whole numbers. A dark frame's noise has fewer.
_RARE = 0.001  # of the images
# An earlier range is kept unless new images go beyond one of these.
_MAX_FURTHER_CLIPPING = 0.1  # of an image's values
_MAX_GROWTH = 0.5  # of the range, at either end
_MIN_USE = 1 / 8  # of the range
_NAMES_SHOWN = 5
_BATCH_SIZE = 256


@dataclass(frozen=True, eq=False)
class Spread:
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

    @property
    def has_contrast(self) -> bool:
        """Whether it would be a picture in a range of its own."""
        values = self.quantiles[:, self.bands]
        spans = np.ptp(values, axis=0)
        has_steps = (values != np.rint(values)).any() or spans.max() >= _MIN_STEPS
        return bool(has_steps and (spans > _MIN_CONTRAST * np.abs(values).max(axis=0)).any())

    def clipped_share(self, ranges: np.ndarray) -> float:
        """The share of the values that lie outside `ranges` [C, 3]."""
        return float((np.abs(self._scaled(ranges) - 0.5) > 0.5 + _MARGIN).mean())

    def levels(self, ranges: np.ndarray) -> float:
        """How many 8-bit levels the richest band spans under `ranges` [C, 3]."""
        scaled = self._scaled(ranges)
        return float(255 * np.ptp(np.sign(scaled) * np.abs(scaled) ** ranges[self.bands, 2], axis=0).max())

    def _scaled(self, ranges: np.ndarray) -> np.ndarray:
        black, white, _ = ranges[self.bands].T
        scaled: np.ndarray = (self.quantiles[:, self.bands] - black) / (white - black)
        return scaled


@dataclass(frozen=True)
class Misfits:
    """The names of the images that a range spoils."""

    clipped: list[str] = field(default_factory=list)
    flat: list[str] = field(default_factory=list)

    @classmethod
    def among(cls, spreads: Iterable[Spread], value_range: ValueRange) -> Self:
        misfits = cls()
        limit = _CLIPPED_SHARE if isinstance(value_range, Mapping) else _TYPED_CLIPPED_SHARE
        for spread in spreads:
            ranges = stored_ranges(spread.raster, value_range)
            if ranges is None or spread.is_blank:
                continue
            if spread.clipped_share(ranges) > limit:
                misfits.clipped.append(spread.name)
            elif spread.levels(ranges) < _MIN_LEVELS and spread.has_contrast:
                misfits.flat.append(spread.name)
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


def check_one_scale(spreads: list[Spread]) -> None:
    """Refuses floats in 0..1 beside floats in 0..255 with nothing between, since no range serves both."""
    floats = (each for each in spreads if each.raster.is_array and each.raster.values.dtype.kind == "f")
    pictures = [each for each in floats if not each.is_blank and each.has_contrast]
    names = {usual_white(each.quantiles, for_model=True): each.name for each in pictures}
    # A hot pixel does not put an image on another scale.
    if names.keys() == {1, 255} and any(usual_white(each.quantiles[1:-1], for_model=True) == 255 for each in pictures):
        raise DataError(
            f"{names[1]} has values in 0..1 and {names[255]} in 0..255; bring all images to one scale, "
            "or say how to read them with --value-range image or 0,255 (data.value_range=image or [0,255])"
        )


def adapt_ranges(measured: MeasuredRanges, spreads: list[Spread]) -> MeasuredRanges:
    """The ranges, widened for the images that they clip, and curved for those that are far dimmer than the rest."""
    adapted = dict(measured)
    for kind, alike in _by_kind(spreads, measured).items():
        ranges = _widen(_add_curve(with_exponents(measured[kind]), alike), alike)
        adapted[kind] = (ranges if (ranges[:, 2] != 1).any() else ranges[:, :2]).tolist()
    return adapted


def _widen(ranges: np.ndarray, spreads: list[Spread]) -> np.ndarray:
    """`ranges` [C, 3] that hold the images that they clipped, unless that would spoil more images than it saves."""
    clipped = [each for each in spreads if each.clipped_share(ranges) > _CLIPPED_SHARE]
    if not clipped:
        return ranges
    bands = sorted({band for each in clipped for band in each.bands})
    values = np.concatenate([ranges[:, :2].T, *(each.quantiles for each in clipped)])[:, bands]
    axis = None if (ranges[bands] == ranges[bands[0]]).all() else 0  # Bands with one range keep their balance.
    wider = ranges.copy()
    wider[bands, 0] = np.nanmin(values, axis=axis)
    wider[bands, 1] = np.nanmax(values, axis=axis)
    wider = _add_curve(wider, spreads)
    needed = _AMPLE_LEVELS if len(clipped) < _RARE * len(spreads) else _MIN_LEVELS
    spoilt = sum(each.levels(wider) < needed <= each.levels(ranges) / 2 for each in spreads)
    return wider if spoilt <= len(clipped) else ranges


def _add_curve(ranges: np.ndarray, spreads: list[Spread]) -> np.ndarray:
    """`ranges` [C, 3] with a curve that gives dim pictures their contrast, if a line leaves several without it."""
    dim = [each for each in spreads if each.levels(ranges) < _FEW_LEVELS and each.has_contrast]
    if len(dim) < max(2, _MIN_DIM_SHARE * len(spreads)):
        return ranges
    curved = ranges.copy()
    for exponent in _EXPONENTS:
        curved[:, 2] = exponent
        if (levels := np.median([each.levels(curved) for each in dim])) >= 2 * _FEW_LEVELS:
            break
    return curved if levels >= _FEW_LEVELS else ranges


def still_fit(earlier: MeasuredRanges, measured: MeasuredRanges, spreads: list[Spread]) -> bool:
    """Whether the `earlier` ranges serve these images about as well as those that were just `measured` on them."""
    for alike in _by_kind(spreads, measured).values():
        old = stored_ranges(alike[0].raster, earlier)
        new = stored_ranges(alike[0].raster, measured)
        if old is None or new is None:
            return False
        if any(each.clipped_share(old) - each.clipped_share(new) > _MAX_FURTHER_CLIPPING for each in alike):
            return False
        bands = alike[0].bands
        if (new[:, 2] < old[:, 2]).any():
            return False
        span = old[bands, 1] - old[bands, 0]
        growth = np.maximum(old[bands, 0] - new[bands, 0], new[bands, 1] - old[bands, 1])
        if (growth > _MAX_GROWTH * span).any() or (new[bands, 1] - new[bands, 0] < _MIN_USE * span).all():
            return False
    return True


def _by_kind(spreads: list[Spread], ranges: MeasuredRanges) -> dict[str, list[Spread]]:
    """Blank images have nothing to lose, and are left out."""
    groups: dict[str, list[Spread]] = {}
    for spread in spreads:
        if not spread.is_blank:
            groups.setdefault(spread.raster.kind_among(ranges), []).append(spread)
    return groups


@dataclass(frozen=True)
class _Surveyor(Decoder):
    """Gives a pickled `Spread` in place of the pixels, since bytes are what workers send back."""

    def __call__(self, content: Content, max_side: int | None = None) -> np.ndarray:
        return np.frombuffer(pickle.dumps(self.read(content, self._spread)), np.uint8).reshape(1, -1, 1)

    def _spread(self, picture: Picture) -> Spread | None:
        if isinstance(picture, Image.Image):
            if not is_deep(picture):
                return None
            picture = load_raster(picture)
        return Spread.of("", picture, sample_pixels(picture), self) if picture.is_deep else None


def survey(images: DecodedImages, indices: Sequence[int], decoder: Decoder) -> Iterator[Spread]:
    """The spreads of those of `indices` that can be read and have more than 8 bits. The loader's workers find them."""
    if not len(indices) or images.overrides_read:
        return
    surveyed = copy.copy(images)
    surveyed.cache = None
    surveyed.set_decoder(_Surveyor(**decoder.options()))
    surveyed.channels = 1
    requests = (np.asarray(indices[start : start + _BATCH_SIZE]) for start in range(0, len(indices), _BATCH_SIZE))
    is_stored = images.path(0) is not None or isinstance(images, FetchedImages)  # A user's dataset may not bear a fork.
    with Loader(surveyed, "cpu", workers=None if is_stored else 0) as loader:
        for batch in loader.load(requests):
            for index, content in zip(batch.indices.tolist(), batch, strict=True):
                if spread := pickle.loads(content.numpy().tobytes()):
                    yield replace(spread, name=images.ids[index])


def find_misfits(images: Images, indices: Sequence[int]) -> Misfits:
    """Those of `indices` that the range of their decoder spoils. There are none if each image has its own range."""
    if not isinstance(images, DecodedImages) or images.decoder.value_range in (None, "source", "image"):
        return Misfits()
    return Misfits.among(survey(images, indices, images.decoder), images.decoder.value_range)


def choose_surveyed(images: DecodedImages, limit: int) -> Sequence[int]:
    """At most `limit` indices. Of more files than that, half are the newest, since those may have just been added."""
    if isinstance(images, FetchedImages) and (images.is_remote or images.is_packed):
        limit = min(limit, _BATCH_SIZE)
    if len(images) <= limit:
        return range(len(images))
    if images.path(0) is None:
        return images.sample_indices(limit)
    newest = heapq.nlargest(limit // 2, range(len(images)), key=lambda index: _time_of_change(images, index))
    return list({*newest, *images.sample_indices(limit - len(newest))})


def _time_of_change(images: DecodedImages, index: int) -> int:
    try:
        return images.path(index).stat().st_ctime_ns  # type: ignore[union-attr]
    except OSError:
        return 0
