"""Small square copies of whole images, for comparing their pixels."""

import copy
import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from equipart.clusters.duplicates.matcher import SIDE
from equipart.clusters.inputs import Inputs
from equipart.common.console import ProgressDisplay
from equipart.distributed.stopping import stop_point
from equipart_data import Images
from equipart_data.loading.images import DecodedImages
from equipart_data.loading.previews import previews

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
    with ProgressDisplay("comparing images: image", len(rows), delay=1) as progress:
        for images, first_row, part in inputs.by_split(rows):
            for position, picture in previews(_with_background(images), rows[part] - first_row, _READ_SIDE):
                index = part.start + position
                progress.update(index + 1)
                stop_point()
                digest = hashlib.blake2b(f"{picture.size}".encode() + picture.tobytes(), digest_size=8).digest()
                digests[index] = int.from_bytes(digest, signed=True)
                sizes[index] = picture.size
                defects[index] = DEFECTS.index(_find_defect(picture))
                pixels[index] = np.asarray(_stretched(picture).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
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


def _stretched(picture: Image.Image) -> Image.Image:
    """With all the contrast that 8 bits hold, so that resizing does not round a faint texture away."""
    values = np.asarray(picture, np.float32)
    darkest = values.min()
    gain = 255 / max(values.max() - darkest, 1)
    return Image.fromarray(((values - darkest) * gain + 0.5).astype(np.uint8))


def _with_background(images: Images) -> Images:
    if not isinstance(images, DecodedImages):
        return images
    changed = copy.copy(images)
    changed.cache = None
    changed.set_decoder(replace(images.decoder, background=_BACKGROUND))
    return changed
