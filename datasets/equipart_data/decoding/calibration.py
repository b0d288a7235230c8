"""Fits a decoder to a source: the number of bands, and each band's black and white.

A small sample is opened first, mostly as far as its headers. Only a source with more than 8 bits is looked at further.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from equipart_data.decoding.decoder import Decoder
from equipart_data.decoding.formats import Picture, is_deep, load_raster
from equipart_data.decoding.levels import (
    EARLIER,
    MeasuredRanges,
    Raster,
    is_measured,
    measure_ranges,
    sample_pixels,
    stored_ranges,
)
from equipart_data.decoding.spreads import (
    Misfits,
    Spread,
    adapt_ranges,
    check_one_scale,
    choose_surveyed,
    still_fit,
    survey,
)
from equipart_data.decoding.tiff import has_unread_pages, num_stored_bands
from equipart_data.errors import DataError, MissingExtraError
from equipart_data.images import DecodedImages

_SAMPLE_SIZE = 256
_MIN_SAMPLE_SIZE = 8
_MAX_DECODED_VALUES = 2**28  # Large images end the sample early. A time limit would make it differ between machines.
_MAX_SURVEYED_VALUES = 2**30
_MAX_SURVEYED_IMAGES = 20_000
_MIN_PARTIAL_ALPHA = 0.9  # fraction of the pixels
_BANDS_OPTION = "--bands {0} (data.bands={1})"


@dataclass(frozen=True, eq=False)
class _Probe:
    """What one image of the sample has shown."""

    index: int
    num_bands: int
    has_alpha: bool
    has_unread_pages: bool
    num_decoded: int = 0  # values
    raster: Raster | None = None  # if it was decoded; cut down to one pixel
    samples: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # [N, C], if it was decoded


def calibrate(images: DecodedImages, *others: DecodedImages) -> tuple[Decoder, list[str]]:
    """Returns the images' decoder with "source" and "all" resolved, and lines for the user on how it reads them.

    The `others` are the source's further splits, none of whose images a measured range may clip.
    """
    decoder = images.decoder
    earlier: Any = None
    if isinstance(decoder.value_range, Mapping) and EARLIER in decoder.value_range:
        earlier = decoder.value_range[EARLIER]
        decoder = replace(decoder, value_range="source")
    probes = _probe_sample(images, decoder)
    band_counts = Counter(probe.num_bands for probe in probes)
    if decoder.bands is not None:
        decoder = replace(decoder, bands=_resolve_bands(decoder, band_counts))
    notes = _describe_bands(decoder, probes, band_counts)
    if any(probe.has_unread_pages for probe in probes):
        notes.append(_describe_stacks(decoder))

    deep = [(probe.index, probe.raster, probe.samples) for probe in probes if probe.raster and probe.raster.is_deep]
    spreads = [Spread.of(images.ids[index], raster, samples, decoder) for index, raster, samples in deep]
    sampled = [(raster, samples) for _, raster, samples in deep]
    if is_measured(decoder.value_range):
        stored: Any = decoder.value_range if isinstance(decoder.value_range, Mapping) else None
        ranges = _measure_kinds(sampled, stored or {}, for_model=stored is not None)
        if stored is None and deep:  # No model depends on the ranges yet, so they can be made to serve all images.
            spreads += _survey_the_rest([images, *others], decoder, probes)
            ranges = _measure_kinds([(each.raster, each.quantiles) for each in spreads], ranges, for_model=False)
            ranges = adapt_ranges(ranges, spreads)
        if not stored:
            check_one_scale(spreads)
        if earlier and still_fit(earlier, ranges, spreads):
            ranges = stored = earlier
        elif earlier:
            notes.append("the stored value ranges do not fit these images, so they are measured again")
        decoder = replace(decoder, value_range=ranges or "source")
        kinds = sorted({each.raster.kind_among(ranges) for each in spreads})
        notes += [_describe_ranges(kind, ranges[kind], kind in (stored or {})) for kind in kinds]
    misfits = Misfits.among(spreads, decoder.value_range)
    return decoder, notes + misfits.describe(f"of {len(spreads):,} checked images")


def _survey_the_rest(splits: list[DecodedImages], decoder: Decoder, probes: list[_Probe]) -> list[Spread]:
    """The images that the sample has missed, as far as that takes seconds. A few bright ones are easily missed."""
    largest = max(probe.num_decoded for probe in probes)
    limit = min(_MAX_SURVEYED_IMAGES, _MAX_SURVEYED_VALUES // largest)
    spreads: list[Spread] = []
    for images in splits:
        seen = {probe.index for probe in probes if images is splits[0]}
        indices = [index for index in choose_surveyed(images, limit) if index not in seen]
        spreads += survey(images, sorted(indices), decoder)
    return spreads


def _probe_sample(images: DecodedImages, decoder: Decoder) -> list[_Probe]:
    """Opens the first images of the sample, and goes on to the rest if some of them are to be measured."""
    probes: list[_Probe] = []
    failures: list[tuple[int, Exception]] = []
    for count, index in enumerate(images.sample_indices(_SAMPLE_SIZE)):
        if count == images.num_probes and not any(_needs_measuring(probe, decoder) for probe in probes):
            break
        if len(probes) >= _MIN_SAMPLE_SIZE and sum(probe.num_decoded for probe in probes) > _MAX_DECODED_VALUES:
            break
        checks_alpha = sum(probe.has_alpha for probe in probes) < _MIN_SAMPLE_SIZE
        try:
            probes.append(decoder.read(images.content(index), partial(_probe, index, decoder, checks_alpha)))
        except (DataError, OSError) as error:  # It is listed as skipped when it is read.
            failures.append((index, error))

    num_tried = len(probes) + len(failures)
    lacking = [(index, error) for index, error in failures if isinstance(error, MissingExtraError)]
    if 2 * len(lacking) > num_tried or (not probes and decoder.bands == "all"):
        causes = lacking or failures
        index, cause = causes[0]
        raise DataError(f"{len(causes)} of {num_tried} sampled images cannot be read; {images.ids[index]}: {cause}")
    return probes


def _probe(index: int, decoder: Decoder, checks_alpha: bool, picture: Picture) -> _Probe:
    """Decodes the picture only if its header does not say enough."""
    num_bands = 0
    is_stack = picture.has_unread_pages if isinstance(picture, Raster) else has_unread_pages(picture)
    if isinstance(picture, Image.Image):
        has_alpha = picture.mode in ("LA", "RGBA")
        if is_deep(picture) or picture.mode in ("L", "LA", "RGB", "RGBA"):
            num_bands = num_stored_bands(picture)
            needs_range = is_deep(picture) and decoder.value_range not in (None, "image")
            if not needs_range and not (has_alpha and checks_alpha):
                return _Probe(index, num_bands, has_alpha, is_stack)
        elif decoder.bands is None:  # Any other mode is converted to RGB.
            return _Probe(index, 3, has_alpha=False, has_unread_pages=is_stack)
        picture = load_raster(picture)
    return _Probe(
        index,
        max(num_bands, picture.num_bands),
        has_alpha=picture.alpha_band is not None,
        has_unread_pages=is_stack,
        num_decoded=picture.values.size,
        raster=picture.without_pixels(),
        samples=sample_pixels(picture),
    )


def _needs_measuring(probe: _Probe, decoder: Decoder) -> bool:
    if probe.raster is None or not probe.raster.is_deep or not is_measured(decoder.value_range):
        return False
    return stored_ranges(probe.raster, decoder.value_range) is None


def _measure_kinds(
    images: list[tuple[Raster, np.ndarray]], known: MeasuredRanges, *, for_model: bool
) -> MeasuredRanges:
    """`known`, and the ranges of the other kinds among `images`, each of which is a raster and its samples [N, C]."""
    by_kind: dict[str, list[tuple[Raster, np.ndarray]]] = {}
    for raster, samples in images:
        if raster.kind_among(known) not in known:
            by_kind.setdefault(raster.kind_among(by_kind), []).append((raster, samples))
    ranges = dict(known)
    for kind, alike in by_kind.items():
        pooled = np.concatenate([samples for _, samples in alike])
        ranges[kind] = measure_ranges(pooled, alike[0][0], for_model=for_model)
    return ranges


def _resolve_bands(decoder: Decoder, band_counts: Counter[int]) -> list[int]:
    if not isinstance(decoder.bands, list):
        commonest = max(band_counts, key=lambda num_bands: (band_counts[num_bands], num_bands))
        return list(range(commonest))
    highest = max(decoder.bands)
    most = max(band_counts, default=highest + 1)
    is_grey_for_colour = most == 1 and highest < 3
    if highest >= most and not is_grey_for_colour:
        raise DataError(f"band {highest} is wanted, but the images have only bands 0 to {most - 1}")
    return decoder.bands


def _describe_bands(decoder: Decoder, probes: list[_Probe], band_counts: Counter[int]) -> list[str]:
    if decoder.bands is not None:
        if len(band_counts) == 1 or not probes:
            return []
        counts = ", ".join(f"{count} with {num_bands}" for num_bands, count in band_counts.most_common())
        return [f"the sampled images differ in their number of bands: {counts}; {decoder.channels} are read"]
    notes = []
    all_bands = _BANDS_OPTION.format("all", "all")
    unread = [probe.num_bands for probe in probes if probe.num_bands - probe.has_alpha not in (1, 3)]
    if unread:
        shown = "three are" if max(unread) > 3 else "is"
        notes.append(f"images have up to {max(unread)} bands, and only the first {shown} read; {all_bands} reads all")
    partial_alpha = [_has_partial_alpha(probe) for probe in probes if probe.has_alpha and probe.raster]
    if 2 * sum(partial_alpha) > len(partial_alpha):
        first_bands = _BANDS_OPTION.format("0,1,2", "[0,1,2]")
        notes.append(
            "the alpha band is partial nearly everywhere, which washes the images out. If it is a measurement, "
            f"such as near infrared, {first_bands} leaves it out, and {all_bands} reads it as a band"
        )
    return notes


def _describe_stacks(decoder: Decoder) -> str:
    if decoder.bands is not None:
        return "some files are stacks, of which only the first slice or frame is read"
    all_bands = _BANDS_OPTION.format("all", "all")
    return f"some files have several pages, and only the first is read; if they are channels, {all_bands} reads all"


def _has_partial_alpha(probe: _Probe) -> bool:
    assert probe.raster is not None
    alpha = probe.samples[:, probe.raster.alpha_band]
    is_partial = (alpha > 0) & (alpha < probe.raster.type_maximum)
    return bool(is_partial.mean() >= _MIN_PARTIAL_ALPHA)


def _describe_ranges(kind: str, ranges: Sequence[Sequence[float]], was_given: bool) -> str:
    """Such as `value range of uint16x4 images, measured on a sample: 0 to 4095 (bands 0-2), 12 to 900 (band 3)`."""
    parts = []
    for (black, white, *curve), group in itertools.groupby(range(len(ranges)), key=lambda band: tuple(ranges[band])):
        first, *others = group
        bands = f"bands {first}-{others[-1]}" if others else f"band {first}"
        exponent = f" with the exponent {curve[0]:g}" if curve else ""
        parts.append(f"{black:g} to {white:g}{exponent}" + (f" ({bands})" if len(ranges) > 1 else ""))
    origin = "as stored" if was_given else "measured on a sample"
    return f"value range of {kind} images, {origin}: {', '.join(parts)}"
