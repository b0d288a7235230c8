"""Each image is read once as a small square, its *signature*. That also shows blank pictures and noise."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from equipart.clusters.inputs import Inputs
from equipart.distributed.stop import progress
from equipart_data import Images
from equipart_data.identity import hash64
from equipart_data.images import DecodedImages
from equipart_data.loading.loader import previews

SIDE = 48
DEFECTS = ("", "blank", "nearly blank", "noise")
_READ_SIDE = 3 * SIDE
# On white, all white logos with a transparent background are the same picture. Few logos have this colour.
_BACKGROUND = "#6f8a7d"
_MAX_BLANK_RANGE = 2  # of 255
_MIN_NOISE_DEVIATION = 3  # Less is the grain of a plain picture.
_MIN_NOISE_SIDE = 16
_MAX_NOISE_CORRELATION = 0.3  # between adjacent pixels. Resizing leaves noise with some; photographs have about 0.9.


class Signatures(NamedTuple):
    pixels: np.ndarray  # uint8 [N, SIDE, SIDE, 3], stretched to the full range; zero for an unreadable image
    sizes: np.ndarray  # [N, (width, height)], as read
    digests: np.ndarray  # int64 [N]: equal for images that are equal as read
    defects: np.ndarray  # [N]: an index into DEFECTS


def read_signatures(inputs: Inputs, rows: np.ndarray) -> Signatures:
    """Of the ascending `rows` [N]."""
    pixels = np.zeros((len(rows), SIDE, SIDE, 3), np.uint8)
    sizes = np.ones((len(rows), 2), int)
    digests = rows.astype(np.int64)
    defects = np.zeros(len(rows), np.uint8)
    pictures = (
        (part.start + position, picture)
        for images, first_row, part in inputs.by_split(rows)
        for position, picture in previews(_replace_background(images), rows[part] - first_row, _READ_SIDE)
    )
    for index, picture in progress(pictures, "comparing images: image", len(rows)):
        digests[index] = hash64(f"{picture.size}".encode() + picture.tobytes())
        sizes[index] = picture.size
        defects[index] = DEFECTS.index(_find_defect(picture))
        pixels[index] = np.asarray(_stretch_contrast(picture).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return Signatures(pixels, sizes, digests, defects)


def _find_defect(picture: Image.Image) -> str:
    widest = max(np.ptp(band) for band in picture.getextrema())
    if widest <= _MAX_BLANK_RANGE:
        return "nearly blank" if widest else "blank"
    if min(picture.size) < _MIN_NOISE_SIDE:
        return ""
    grey = np.asarray(picture.convert("F"))
    grey = grey - grey.mean()
    across = np.vdot(grey[:, 1:], grey[:, :-1])
    down = np.vdot(grey[1:], grey[:-1])
    if max(abs(across), abs(down)) >= _MAX_NOISE_CORRELATION * np.vdot(grey, grey):
        return ""
    return "noise" if grey.std() >= _MIN_NOISE_DEVIATION else "nearly blank"


def _stretch_contrast(picture: Image.Image) -> Image.Image:
    """With all the contrast that 8 bits hold, so that resizing does not round a faint texture away."""
    values = np.asarray(picture, np.float32)
    darkest = values.min()
    gain = 255 / max(values.max() - darkest, 1)
    return Image.fromarray(((values - darkest) * gain + 0.5).astype(np.uint8))


def _replace_background(images: Images) -> Images:
    if not isinstance(images, DecodedImages):
        return images
    changed = copy.copy(images)
    changed.cache = None
    changed.set_decoder(replace(images.decoder, background=_BACKGROUND))
    return changed
