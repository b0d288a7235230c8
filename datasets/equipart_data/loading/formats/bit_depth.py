"""Gets the full values of an image that Pillow has opened.

Pillow's own conversion clips deep grey images to white, and keeps only the high byte of deep colour images.
"""

import re
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from equipart_data.errors import import_extra
from equipart_data.loading.formats.tiff import is_white_zero, no_data_value
from equipart_data.loading.raster import Raster

# Maps the suffix of a 16-bit raw mode to that of the opposite byte order.
_SWAPPED_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}
# The raw modes that Pillow loads as int32, though they hold something else.
_STORED_TYPES = {"I;16S": "int16", "I;16BS": "int16", "I;16NS": "int16", "I;32N": "uint32"}
_JPEG_2000_START = b"\xff\x4f\xff\x51"  # of the code stream, 38 bytes after which the first band's depth follows
_JPEG_2000_HEADER_BYTES = 2**20


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """It is known only until the image is loaded."""
    raw_mode = _raw_mode(image)
    has_16_bits = raw_mode[:-4] in ("RGB", "RGBA", "RGBX") and raw_mode[-4:] in _SWAPPED_BYTE_ORDER
    return has_16_bits or _declared_white(image) > 255


def load_raster(image: Image.Image, file: BinaryIO) -> Raster:
    """Loads an image that was just opened from `file`. Palettes and other colour spaces become RGB."""
    transparent = image.info.get("transparency")
    tags = getattr(image, "tag_v2", {})
    no_data = no_data_value(tags)
    if is_deep_grey(image):
        bits = 12 if _raw_mode(image) == "I;12" else None
        dtype = _STORED_TYPES.get(_raw_mode(image))
        values = np.atleast_3d(np.asarray(image).astype(dtype) if dtype else np.asarray(image))
        return Raster(values, bits, no_data=no_data, transparent=transparent, is_inverted=is_white_zero(tags))
    if (white := _declared_white(image)) > 255:
        values = _read_without_scaling(image, file)
        alpha_band = values.shape[2] - 1 if image.mode.endswith("A") else None
        scale = None if white == 65535 else f"to{white}"
        return Raster(values, white.bit_length(), alpha_band, scale=scale, declared_white=white)
    if is_deep_colour(image):
        values = (np.asarray(image).astype(np.uint16) << 8) | _read_low_bytes(file, image.format)
        return Raster(values, alpha_band=3 if image.mode == "RGBA" else None, no_data=no_data, transparent=transparent)
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image))
    return Raster(values, alpha_band=values.shape[2] - 1 if image.mode.endswith("A") else None)


def load_8_bit(image: Image.Image) -> None:
    raw_mode = _raw_mode(image)
    transparent = image.info.get("transparency")
    image.load()
    if raw_mode in ("L;2", "L;4") and transparent is not None:
        # Pillow scales the pixels of a 2-bit or 4-bit PNG to 8 bits, but not its transparent value.
        max_value = 2 ** int(raw_mode[-1]) - 1
        if transparent <= max_value:
            image.info["transparency"] = transparent * 255 // max_value


def _raw_mode(image: Image.Image) -> str:
    """The file's pixel layout, such as RGB;16B. It is known only until the image is loaded."""
    tiles = getattr(image, "tile", None)
    if not tiles:
        return ""
    args = tiles[0].args
    mode = args[0] if isinstance(args, tuple) and args else args
    return mode if isinstance(mode, str) else ""


def _declared_white(image: Image.Image) -> int:
    """Of a colour PPM or JPEG 2000, or a grey PNG with alpha, which Pillow scales to 8 bits. Otherwise 255."""
    if image.mode not in ("LA", "RGB", "RGBA") or not (tiles := getattr(image, "tile", None)):
        return 255
    if tiles[0].codec_name in ("ppm", "ppm_plain"):
        return int(tiles[0].args[1])
    if image.format == "JPEG2000":
        file = image.fp  # type: ignore[attr-defined]
        file.seek(0)
        _, _, header = file.read(_JPEG_2000_HEADER_BYTES).partition(_JPEG_2000_START)
        return int(2 ** (header[38] % 128 + 1) - 1) if len(header) > 38 else 255
    return 65535 if _raw_mode(image) == "LA;16B" else 255


def _read_without_scaling(image: Any, file: BinaryIO) -> np.ndarray:
    """[H, W, C], of a file with a `_declared_white`."""
    (tile, *_) = image.tile
    if image.format == "JPEG2000":
        imagecodecs = import_extra("imagecodecs", needed_for="deep colour JPEG 2000", packages="imagecodecs")
        file.seek(0)
        return np.atleast_3d(imagecodecs.jpeg2k_decode(file.read()))
    if image.format == "PNG":  # Read as RGBA, a pixel's four bytes are its two values.
        image.tile = [tile._replace(args="RGBA")]
        return np.asarray(image).view(">u2").astype(np.uint16)
    file.seek(tile.offset)
    count = image.height * image.width * 3
    if tile.codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", file.read()).split()[:count]).astype(np.uint16)
    else:
        values = np.frombuffer(file.read(2 * count), ">u2").astype(np.uint16)
    return values.reshape(image.height, image.width, 3)


def _read_low_bytes(file: BinaryIO, file_format: str | None) -> np.ndarray:
    """uint8 `[H, W, C]`. Decoding with the opposite byte order makes Pillow keep the low byte."""
    image = Image.open(file, formats=[file_format or "PNG"])
    mode = _raw_mode(image)
    swapped = mode[:-4] + _SWAPPED_BYTE_ORDER[mode[-4:]]
    tiles = []
    for tile in image.tile:
        args = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        tiles.append(tile._replace(args=args))
    image.tile = tiles
    return np.asarray(image)
