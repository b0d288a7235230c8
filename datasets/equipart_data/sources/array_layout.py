"""Which axis of an array counts the images, and which the bands."""

from collections.abc import Collection

import numpy as np

from equipart_data.errors import DataError

_COLOURS = (1, 3)
_MAX_COLOUR_BANDS = 4


def channels_last(values: np.ndarray) -> np.ndarray:
    """Images as `[N, H, W]` or `[N, H, W, C]`, also from `[N, C, H, W]`."""
    return values.transpose(0, 2, 3, 1) if values.ndim == 4 and has_bands_first([values.shape[1:]]) else values


def has_bands_first(shapes: Collection[tuple[int, ...]]) -> bool:
    """Whether images of these `shapes` are [C, H, W] and not [H, W, C]."""
    firsts, middles, lasts = map(set, zip(*shapes, strict=True))
    if (len(firsts) == 1) != (len(lasts) == 1):  # Sizes may vary, and the number of bands does not.
        return len(firsts) == 1
    first, middle, last = max(firsts), max(middles), max(lasts)
    if last in _COLOURS or first in _COLOURS:
        return last not in _COLOURS
    # Images are mostly square, or else larger than their number of bands.
    return first != middle and (middle == last or first < last)


def as_batch(values: np.ndarray, model_bands: Collection[int] = ()) -> np.ndarray:
    """`values`, or a batch of one if its three axes are those of one image, and not of several grey ones.

    `model_bands` holds the numbers of bands in the images that a model was made from.
    """
    if values.ndim != 3:
        return values
    first, middle, last = values.shape
    if last in (1, 3, 4) and min(first, middle) > _MAX_COLOUR_BANDS:
        return values[None]
    counts = set(model_bands) - {1}
    if last in counts - set(_COLOURS):
        return values[None]
    if first in counts - set(_COLOURS):
        return values.transpose(1, 2, 0)[None]
    if first in counts:
        raise DataError(
            f"an array {list(values.shape)} may be one colour image or three grey ones; "
            "pass array[None] for one, or array[:, None] for three"
        )
    return values
