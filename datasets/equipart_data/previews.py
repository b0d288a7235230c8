"""Small square pictures of chosen images, for people to look at."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from equipart_data.images import Images
from equipart_data.loader import Loader

_GREY = 128
_REQUEST_IMAGES = 128


def thumbnails(images: Images, indices: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """The central squares, uint8 `[len(indices), size, size, 3]`. An image that cannot be read gives a grey tile."""
    tiles = np.full((len(indices), size, size, 3), _GREY, dtype=np.uint8)
    starts = range(0, len(indices), _REQUEST_IMAGES)
    requests = [np.asarray(indices[start : start + _REQUEST_IMAGES]) for start in starts]
    with Loader(images, "cpu", max_side=3 * size) as loader:
        for start, request, batch in zip(starts, requests, loader.load(requests), strict=True):
            for index, pixels in zip(batch.indices, batch, strict=True):
                picture = Image.fromarray(pixels.squeeze(2).numpy()).convert("RGB")
                tiles[start + np.flatnonzero(request == index)] = np.asarray(ImageOps.fit(picture, (size, size)))
    return tiles
