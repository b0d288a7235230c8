"""Opens a file with the library that reads it right, and gets its full values. The content decides, not the suffix.

Pillow's own conversion clips deep grey images to white, and keeps only the high byte of deep colour images.

JPEGs are decoded on the CPU: torchvision has deprecated its GPU decoder, which is also reported to corrupt memory on
an H100 unless the stream is drained first. scripts/benchmark_views.py times it.
"""

import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from equipart_data.decoding.dicom import read_dicom
from equipart_data.decoding.levels import Raster, check_size
from equipart_data.decoding.tiff import (
    BIG_ENDIAN_BIGTIFF,
    TIFF_SIGNATURES,
    is_white_zero,
    no_data_value,
    pillow_misreads,
    read_tiff,
)
from equipart_data.errors import DataError, MissingExtraError, import_extra

T = TypeVar("T")
Picture = Image.Image | Raster  # an image that Pillow has yet to load, or the values from another library

SIGNATURE_BYTES = 132

# Pillow's other formats are excluded: some run external programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_DICOM = re.compile(rb".{128}DICM", re.DOTALL)
_HEIC = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_OTHER_IMAGES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|.{4}ftypavi[fs]|.{4}jP  |\xff\x4f\xff\x51"
    rb"|P[1-6]\s+(#.*?\n)*\d+\s+\d+\s",
    re.DOTALL,
)
_MAX_PNG_METADATA_BYTES = 64 * 2**20
_JPEG_END = b"\xff\xd9"
_JPEG_FILLER = b"".join(bytes([*range(254, 0, -1), 0xFF, 0xD0 + n]) for n in range(8))  # data, and each restart marker
# The header of the progressive scan that completes a band: coefficients up to 63, down to their lowest bit.
_JPEG_LAST_SCAN = re.compile(rb"\xff\xda\x00\x08\x01(.).[\x01-\x3f]\x3f[\x00\x10]", re.DOTALL)
# Maps the suffix of a 16-bit raw mode to that of the opposite byte order.
_SWAPPED_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}
# The raw modes that Pillow loads as int32, though they hold something else.
_STORED_TYPES = {"I;16S": "int16", "I;16BS": "int16", "I;16NS": "int16", "I;32N": "uint32"}
_JPEG_2000_START = b"\xff\x4f\xff\x51"  # of the code stream, 38 bytes after which the first band's depth follows
_JPEG_2000_HEADER_BYTES = 2**20


def has_image_signature(start: bytes) -> bool:
    """Whether a file's first `SIGNATURE_BYTES` are those of a supported format."""
    return start.startswith(TIFF_SIGNATURES) or any(each.match(start) for each in (_OTHER_IMAGES, _HEIC, _DICOM))


@lru_cache(maxsize=1)
def supported_formats() -> tuple[str, ...]:
    """Loads Pillow's plug-ins, and returns the allowed formats that this build can read."""
    Image.init()
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # It logs each TIFF that it leaves to tifffile.
    return tuple(name for name in _PILLOW_FORMATS if name in Image.OPEN)


def read_picture(content: Path | bytes, read: Callable[[Picture], T], max_pixels: int, *, all_bands: bool) -> T:
    """Opens a file or its bytes, and calls `read` on the picture. Any failure becomes a `DataError` without the path.

    `all_bands` also asks for those that a viewer would not show. `read` is called again if Pillow fails to load the
    picture and there is another way.
    """
    try:
        file = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
        with file, _pillow_settings(max_pixels):
            picture = _open_picture(file, max_pixels, all_bands)
            try:
                return read(picture)
            except OSError as error:
                return read(_open_another_way(picture, file, error, max_pixels, all_bands))
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError("file not found") from None
    except Image.DecompressionBombError:
        raise DataError(f"more pixels than max_pixels ({max_pixels:,})") from None
    except Exception as error:  # Decoders raise many exception types for damaged files.
        detail = str(error) or type(error).__name__
        raise DataError(getattr(error, "strerror", None) or f"cannot be decoded: {detail}") from error


@contextmanager
def _pillow_settings(max_pixels: int) -> Iterator[None]:
    """Sets Pillow's global limits and refuses truncated files, which some libraries allow on import."""
    saved_max_pixels = Image.MAX_IMAGE_PIXELS
    saved_load_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
    saved_max_metadata = PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS = max_pixels
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    PngImagePlugin.MAX_TEXT_CHUNK = _MAX_PNG_METADATA_BYTES
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = saved_max_pixels
        ImageFile.LOAD_TRUNCATED_IMAGES = saved_load_truncated
        PngImagePlugin.MAX_TEXT_CHUNK = saved_max_metadata


def _open_picture(file: BinaryIO, max_pixels: int, all_bands: bool) -> Picture:
    start = file.read(SIGNATURE_BYTES)
    file.seek(0)
    if not start:
        raise DataError("empty file")
    if _DICOM.match(start):
        return read_dicom(file, max_pixels)
    if start.startswith(BIG_ENDIAN_BIGTIFF):  # Pillow takes it for a damaged classic TIFF.
        return read_tiff(file, max_pixels, all_bands=all_bands)
    try:
        image = _open_with_pillow(file)
    except UnidentifiedImageError:
        if start.startswith(TIFF_SIGNATURES):
            return read_tiff(file, max_pixels, all_bands=all_bands)
        if not _HEIC.match(start):
            raise DataError("not an image in a supported format") from None
        file.seek(0)
        image = import_extra("pillow_heif", needed_for="HEIC", packages="pillow-heif").HeifImageFile(file)
    check_size(image.width, image.height, max_pixels)
    if image.format == "TIFF" and pillow_misreads(image, all_bands=all_bands):
        return read_tiff(file, max_pixels, all_bands=all_bands)
    return image


def _open_with_pillow(file: BinaryIO) -> Image.Image:
    # While it reads a header, this setting makes Pillow pass over a PNG's damaged metadata, as browsers do.
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        return Image.open(file, formats=supported_formats())
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False


def _open_another_way(picture: Picture, file: BinaryIO, error: OSError, max_pixels: int, all_bands: bool) -> Picture:
    """For a `picture` that Pillow has failed to load. Raises `error` if there is no other way."""
    file_format = getattr(picture, "format", None)
    if file_format == "TIFF":
        with suppress(MissingExtraError):  # Most such files are damaged, which no extra mends.
            return read_tiff(file, max_pixels, all_bands=all_bands)
    if file_format in ("JPEG", "MPO") and "truncated" in str(error):
        file.seek(0)
        if whole := _open_without_end_marker(file.read()):
            return whole
    raise error


def _open_without_end_marker(jpeg: bytes) -> Image.Image | None:
    """Some cameras write no end marker. None if more is missing, so that made-up data before it changes a pixel."""
    jpeg = jpeg.removesuffix(_JPEG_END[:1])
    plain, padded = (io.BytesIO(jpeg + filler + _JPEG_END) for filler in (b"", _JPEG_FILLER))
    with suppress(OSError):
        image = _open_with_pillow(plain)
        # Made-up data changes nothing in a progressive file that ends between two scans, however blurred it is.
        lacks_scans = image.info.get("progressive") and len(set(_JPEG_LAST_SCAN.findall(jpeg))) < len(image.getbands())
        if not lacks_scans and image.tobytes() == _open_with_pillow(padded).tobytes():
            return _open_with_pillow(plain)
    return None


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits. Ask before it is loaded."""
    return is_deep_grey(image) or is_deep_colour(image)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    raw_mode = _raw_mode(image)
    has_16_bits = raw_mode[:-4] in ("RGB", "RGBA", "RGBX") and raw_mode[-4:] in _SWAPPED_BYTE_ORDER
    return has_16_bits or _declared_white(image) > 255


def load_raster(image: Image.Image) -> Raster:
    """Loads an image that was just opened. Palettes and other colour spaces become RGB."""
    file: Any = getattr(image, "fp", None)  # Pillow forgets it once the image is loaded.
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
    """`image.load()`, with a transparent value that matches the pixels."""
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
    """The header's white, in the files that Pillow scales to 8 bits: colour PPM, JPEG 2000, grey PNG with alpha."""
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
