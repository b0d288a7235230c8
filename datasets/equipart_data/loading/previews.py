"""Thumbnails, for reports."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from equipart_data.loading.images import Images
from equipart_data.loading.loader import Loader
from equipart_data.loading.raster import shown_bands

_GREY = 128
_BATCH_SIZE = 128


def thumbnails(images: Images, indices: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """Makes square thumbnails of whole images. Of more than three bands, the first three are shown as RGB.

    Args:
        images: the set to read from.
        indices: the N images to show.
        size: the side of a thumbnail, in pixels.

    Returns:
        uint8 `[N, size, size, 3]`. An unreadable image gives a grey tile.
    """
    tiles = np.full((len(indices), size, size, 3), _GREY, dtype=np.uint8)
    for position, image in previews(images, indices, 3 * size):
        tiles[position] = np.asarray(image.resize((size, size)))
    return tiles


def previews(images: Images, indices: Sequence[int] | np.ndarray, max_side: int) -> Iterator[tuple[int, Image.Image]]:
    """Yields each readable image's position in `indices`, and the whole image in RGB, reduced if it is a large file."""
    bands = shown_bands(range(images.channels))
    starts = range(0, len(indices), _BATCH_SIZE)
    requests = [np.asarray(indices[start : start + _BATCH_SIZE]) for start in starts]
    with Loader(images, "cpu", max_side=max_side) as loader:
        for start, request, batch in zip(starts, requests, loader.load(requests), strict=True):
            positions = start + np.flatnonzero(np.isin(request, batch.indices))
            for position, pixels in zip(positions.tolist(), batch, strict=True):
                shown = pixels.numpy()[..., bands]
                yield position, Image.fromarray(shown[..., 0] if shown.shape[2] == 1 else shown).convert("RGB")
