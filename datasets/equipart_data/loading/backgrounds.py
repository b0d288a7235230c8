"""The colour behind an image's transparent pixels."""

import numpy as np
from PIL import Image

_GREY = "#808080"  # White and black details both show on it.
_MIN_LIGHT = 224  # in each of red, green and blue
_MAX_SIDE = 256


def background_for(image: Image.Image, background: str) -> str:
    """`background`, or for "auto" white, unless the figure in the RGBA `image` would vanish on white."""
    if background != "auto":
        return background
    if image.getchannel("A").getextrema() == (255, 255):
        return "white"
    size = min(image.width, _MAX_SIDE), min(image.height, _MAX_SIDE)
    pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST))
    alpha = pixels[..., 3]
    is_figure = alpha > alpha.max() // 2
    is_light = pixels[..., :3].min(axis=2) >= _MIN_LIGHT
    padded = np.pad(is_figure, 1, mode="edge")
    is_outline = is_figure & ~(padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2])
    # A dark outline shows a white figure, and a cut-out photograph often has a light fringe.
    vanishes = is_outline.any() and is_light[is_figure].mean() > 0.5 and is_light[is_outline].mean() > 0.5
    return _GREY if vanishes else "white"
