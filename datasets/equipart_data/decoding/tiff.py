"""The TIFF files that Pillow refuses or misreads, through tifffile."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from equipart_data.decoding.levels import Raster, check_size
from equipart_data.errors import DataError, MissingExtraError, import_extra

BIG_ENDIAN_BIGTIFF = b"MM\0+"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", BIG_ENDIAN_BIGTIFF)

_GDAL_NO_DATA = 42113
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
_SIGNED = 2
_STORED_SHAPE = re.compile(r'\{"shape": \[(\d+), (\d+), (\d+)\]\}')
_MAX_BANDS_AS_COLUMNS = 32
_PACKAGES = "tifffile imagecodecs"


def pillow_misreads(image: Image.Image, *, all_bands: bool) -> bool:
    """Whether Pillow would give wrong values for a TIFF that it has opened, or with `all_bands`, too few."""
    tags = getattr(image, "tag_v2", {})
    photometric = tags.get(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return False
    bits = np.max(tags.get(Tag.BitsPerSample, 1))
    samples = num_stored_bands(image)
    is_signed = np.max(tags.get(Tag.SampleFormat, 1)) == _SIGNED
    is_planar = samples > 1 and tags.get(Tag.PlanarConfiguration) == 2
    is_compressed = tags.get(Tag.Compression, 1) != 1
    is_big_endian = getattr(tags, "prefix", None) == b"MM"
    drops_bands = samples > len(image.getbands())
    divides_by_alpha = _PREMULTIPLIED_ALPHA in tags.get(Tag.ExtraSamples, ())
    has_more_pages = getattr(image, "is_animated", False)
    if all_bands and bits >= 8 and (drops_bands or divides_by_alpha or has_more_pages):
        return True
    return bool(
        _has_a_page_per_row(str(tags.get(Tag.ImageDescription)), samples)
        or (is_planar and (bits > 8 or drops_bands or photometric != _RGB))
        or (drops_bands and photometric != _RGB)
        or (is_signed and bits == 8)
        or (is_big_endian and is_compressed and image.mode in ("I", "F"))
    )


def num_stored_bands(image: Image.Image) -> int:
    """The number of bands in the file. Pillow drops a TIFF's bands that are neither colour nor alpha."""
    return int(getattr(image, "tag_v2", {}).get(Tag.SamplesPerPixel, len(image.getbands())))


def has_unread_pages(image: Image.Image) -> bool:
    """Whether a TIFF's second page is another picture, and not a smaller copy of the first, as in a GeoTIFF."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return False
    size = image.size
    try:
        image.seek(1)
        return image.size == size
    except (OSError, SyntaxError, EOFError, ValueError, TypeError):  # The first page may still be whole.
        return False
    finally:
        image.seek(0)


def is_white_zero(tags: Mapping[int, Any]) -> bool:
    return bool(tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO)


def no_data_value(tags: Mapping[int, Any]) -> float | None:
    try:
        return float(str(tags[_GDAL_NO_DATA]).strip("\0 "))
    except (KeyError, ValueError):
        return None


def read_tiff(file: BinaryIO, max_pixels: int, *, all_bands: bool) -> Raster:
    """The first page. With `all_bands`, channels that have a page each are read too, as microscopes store them."""
    tifffile = import_extra("tifffile", needed_for="this TIFF, which Pillow cannot read correctly,", packages=_PACKAGES)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Its warnings name no file, and repeat every epoch.
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise DataError("cannot be decoded: the TIFF is cut short, or has no pages")
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength, max_pixels)
        is_jpeg_colour = page.photometric.name == "YCBCR" and "JPEG" in page.compression.name  # It decodes to RGB.
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and not is_jpeg_colour:
            raise DataError(f"cannot be decoded: a {page.photometric.name} TIFF of this layout is not supported")
        if _has_a_page_per_row(page.description, page.samplesperpixel):
            pages = tiff.series[0].pages
            check_size(page.imagelength, len(pages), max_pixels)
            values = np.stack([_read_page(each, page.axes)[..., 0] for each in pages])
            has_unread_pages = False
        else:
            pages = _channel_pages(tiff.series[0]) if all_bands and page.samplesperpixel == 1 else [page]
            values = np.concatenate([_read_page(each, page.axes) for each in pages], axis=2)
            has_unread_pages = len(tiff.series[0].pages) > len(pages)
        tags = {tag.code: tag.value for tag in page.tags if tag.code in (_GDAL_NO_DATA, Tag.Orientation)}

    if values.dtype.kind not in "iuf":
        raise DataError(f"cannot be decoded: the TIFF holds {values.dtype} values")
    first_extra = page.samplesperpixel - len(page.extrasamples)
    has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
    is_packed = values.dtype.kind == "u" and 8 < page.bitspersample < 16
    return Raster(
        values,
        bits=page.bitspersample if is_packed else None,
        alpha_band=first_extra if has_alpha else None,
        no_data=no_data_value(tags),
        is_inverted=page.photometric == _WHITE_IS_ZERO,
        orientation=int(tags.get(Tag.Orientation, 1)),
        has_unread_pages=has_unread_pages,
    )


def _has_a_page_per_row(description: str, samples: int) -> bool:
    """Unless it is told what they are, tifffile writes values [H, W, C] as H pages of W x C, and notes their shape."""
    shape = _STORED_SHAPE.fullmatch(description)
    if shape is None or samples > 1:
        return False
    height, width, bands = map(int, shape.groups())
    return bands < min(height, width) and (bands <= _MAX_BANDS_AS_COLUMNS or height == width)


def _channel_pages(series: Any) -> list[Any]:
    """One page per channel, at the first depth and time. A stack with one unnamed axis is taken as channels."""
    axes = series.axes.partition("Y")[0]
    shape = series.shape[: len(axes)]
    if len(series.pages) != math.prod(shape):
        return [series.keyframe]
    if "C" in axes:
        axis = axes.index("C")
    elif axes in ("Q", "I"):
        axis = 0
    else:
        return [series.keyframe]
    stride = math.prod(shape[axis + 1 :])
    return [series.pages[channel * stride] for channel in range(shape[axis])]


def _read_page(page: Any, axes: str) -> np.ndarray:
    """`[H, W, C]`."""
    ends = np.add(page.dataoffsets, page.databytecounts)
    if (ends > page.parent.filehandle.size).any():  # tifffile may fill what is missing with zeros.
        raise DataError("cannot be decoded: the TIFF is cut short")
    try:
        values = page.asarray(maxworkers=1)
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" not in str(error):
            raise
        raise MissingExtraError("this TIFF's compression", _PACKAGES) from None
    values = values[tuple(slice(None) if axis in "YXS" else 0 for axis in axes)]
    return np.moveaxis(values, 0, 2) if axes.startswith("S") else np.atleast_3d(values)
