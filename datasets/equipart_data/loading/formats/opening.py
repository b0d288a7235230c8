"""Chooses the library that opens a file. The content decides, not the suffix."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from equipart_data.errors import DataError, import_extra
from equipart_data.loading.formats.dicom import read_dicom
from equipart_data.loading.formats.tiff import BIG_ENDIAN_BIGTIFF, TIFF_SIGNATURES, pillow_misreads, read_tiff
from equipart_data.loading.raster import Raster, check_size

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


def has_image_signature(start: bytes) -> bool:
    """Whether a file's first `SIGNATURE_BYTES` are those of a supported format."""
    return start.startswith(TIFF_SIGNATURES) or any(each.match(start) for each in (_OTHER_IMAGES, _HEIC, _DICOM))


def open_picture(file: BinaryIO, max_pixels: int, *, all_bands: bool) -> Image.Image | Raster:
    """An image that Pillow has yet to load, or the values from another library. Call it under `pillow_settings`."""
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


@lru_cache(maxsize=1)
def supported_formats() -> tuple[str, ...]:
    """Loads Pillow's plug-ins, and returns the allowed formats that this build can read."""
    Image.init()
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # It logs each TIFF that it leaves to tifffile.
    return tuple(name for name in _PILLOW_FORMATS if name in Image.OPEN)


@contextmanager
def pillow_settings(max_pixels: int) -> Iterator[None]:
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


def _open_with_pillow(file: BinaryIO) -> Image.Image:
    # While it reads a header, this setting makes Pillow pass over a PNG's damaged metadata, as browsers do.
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        return Image.open(file, formats=supported_formats())
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
