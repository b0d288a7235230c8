"""Looks at the values of many images with more than 8 bits, in the loader's workers."""

import copy
import heapq
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from PIL import Image

from equipart_data.loading.decoding import Content, Decoder, Picture
from equipart_data.loading.fetching import FetchedImages
from equipart_data.loading.formats.bit_depth import is_deep_colour, is_deep_grey, load_raster
from equipart_data.loading.images import DecodedImages
from equipart_data.loading.levels import sample_pixels
from equipart_data.loading.loader import Loader
from equipart_data.loading.range_fit import Spread

_BATCH_SIZE = 256


@dataclass(frozen=True)
class _Surveyor(Decoder):
    """Gives a pickled `Spread` in place of the pixels, since bytes are what workers send back."""

    def __call__(self, content: Content, max_side: int | None = None) -> np.ndarray:
        return np.frombuffer(pickle.dumps(self.apply(self._spread, content)), np.uint8).reshape(1, -1, 1)

    def _spread(self, picture: Picture, file: BinaryIO) -> Spread | None:
        if isinstance(picture, Image.Image):
            if not (is_deep_grey(picture) or is_deep_colour(picture)):
                return None
            picture = load_raster(picture, file)
        return Spread.of("", picture, sample_pixels(picture), self) if picture.is_deep else None


def survey(images: DecodedImages, indices: Sequence[int], decoder: Decoder) -> Iterator[Spread]:
    """The spreads of those of `indices` that can be read and have more than 8 bits."""
    if not len(indices) or type(images).read is not DecodedImages.read:  # A subclass makes its own pixels.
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


def survey_order(images: DecodedImages, limit: int) -> Sequence[int]:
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
