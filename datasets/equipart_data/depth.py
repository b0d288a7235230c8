"""Images of more than 8 bits per channel. Pillow's own conversion clips grey to white, and keeps colour's high byte."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import Image

ValueRange = Sequence[float] | str | None

_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}


def load_eight_bits(picture: Image.Image, file: BinaryIO, value_range: ValueRange) -> Image.Image:
    """Loads a picture that was just opened from `file`, and returns it with 8 bits per channel."""
    raw_mode = _raw_mode(picture)
    key = picture.info.get("transparency")
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)
    elif raw_mode[:-4] in ("RGB", "RGBA", "RGBX") and raw_mode[-4:] in _OTHER_BYTE and (value_range or key):
        values = np.asarray(picture).astype(np.uint16) << 8 | _low_bytes(file, picture.format)
    else:
        picture.load()
        if raw_mode in ("L;2", "L;4") and key is not None and key < 2 ** int(raw_mode[-1]):
            # Pillow stretches the pixels of such a PNG to 8 bits, but not the value that stands for transparent.
            picture.info["transparency"] = key * 255 // (2 ** int(raw_mode[-1]) - 1)
        return picture

    values = np.atleast_3d(values)
    colour, alpha = values[..., :3], values[..., 3:]
    black, white = _black_and_white(colour, value_range, twelve_bits=raw_mode == "I;12")
    scaled = colour.astype(np.float32)
    scaled -= black
    scaled *= 255 / ((white - black) or 1)
    planes = np.rint(np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
    if key is not None:
        planes = np.dstack([planes, np.uint8(255) * (colour != key).any(axis=2)])
    elif alpha.size:
        planes = np.dstack([planes, (alpha >> 8).astype(np.uint8)])
    return Image.fromarray(planes[..., 0] if planes.shape[2] == 1 else planes)


def _black_and_white(values: np.ndarray, value_range: ValueRange, twelve_bits: bool) -> tuple[float, float]:
    if value_range is not None and not isinstance(value_range, str):
        return value_range[0], value_range[1]
    if value_range is None and values.dtype.kind == "u":
        return 0, 4095 if twelve_bits else 65535
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    # Floats and wider integers have no range of their own, but most hold one of the usual ones.
    usual = 1 if values.dtype.kind == "f" else 65535
    return (0, usual) if value_range is None and low >= 0 and high <= usual else (low, high)


def _raw_mode(picture: Image.Image) -> str:
    """How the file lays out a pixel, such as RGB;16B. Only a picture that is not yet loaded knows."""
    tiles = getattr(picture, "tile", None)
    arguments = tiles[0].args if tiles else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) else ""


def _low_bytes(file: BinaryIO, file_format: str | None) -> np.ndarray:
    """uint8 `[height, width, bands]`: told the opposite byte order, Pillow keeps the byte that it usually drops."""
    picture = Image.open(file, formats=[file_format or "PNG"])
    mode = _raw_mode(picture)
    swapped = mode[:-4] + _OTHER_BYTE[mode[-4:]]
    picture.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in picture.tile
    ]
    return np.asarray(picture)
