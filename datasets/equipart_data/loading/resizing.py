"""Downscaling images whose longer side exceeds a limit."""

from collections.abc import Callable

import numpy as np
from PIL import Image


def fit_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    scale = max_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def downscale(image: Image.Image, max_side: int | None) -> Image.Image:
    size = fit_size(image.size, max_side)
    if size == image.size:
        return image
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def downscale_pixels(pixels: np.ndarray, max_side: int | None) -> np.ndarray:
    """Downscales uint8 `[H, W, C]`."""
    if max_side is None or max(pixels.shape[:2]) <= max_side:
        return pixels
    if pixels.shape[2] == 3:
        return np.asarray(downscale(Image.fromarray(pixels), max_side))
    return map_bands(lambda band: downscale(band, max_side), pixels)


def map_bands(transform: Callable[[Image.Image], Image.Image], pixels: np.ndarray) -> np.ndarray:
    """Transforms each band of uint8 `[H, W, C]` as a grey image."""
    return np.dstack([np.asarray(transform(Image.fromarray(band))) for band in np.moveaxis(pixels, 2, 0)])
