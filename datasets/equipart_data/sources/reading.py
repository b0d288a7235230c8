"""Prepares a source's images for reading: one decoder for all splits, fitted to a sample, and the cache."""

from dataclasses import replace
from pathlib import Path

from equipart_data.decoding.calibration import calibrate
from equipart_data.images import DecodedImages
from equipart_data.sources.source import Source


def prepare_reading(source: Source, location: str = "", cache: Path | None = None, cache_side: int = 0) -> Source:
    """Calibrates the decoder on the train split, and gives it to all splits, which must hold `DecodedImages`.

    `location` tells this source's cache from that of another with the same ids.
    """
    splits = [split.images for split in source.splits.values() if isinstance(split.images, DecodedImages)]
    decoder, notes = calibrate(*splits)
    for images in splits:
        images.set_decoder(decoder)
        if cache is not None:
            images.set_cache(cache, cache_side, location)
    return replace(source, notes=[*source.notes, *notes])
