"""One image file to 8-bit pixels, as a viewer shows it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageColor, ImageFile, UnidentifiedImageError

from equipart_data.depth import ValueRange, load_eight_bits
from equipart_data.errors import DataError

# An A0 sheet scanned at 600 dpi has 558 million.
MAX_PIXELS = 600_000_000

# Content decides the format, not the name. Pillow knows more formats, but some of them run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Decoder:
    """The settings that decide which pixels a file stands for. `load_folder` describes them."""

    channels: int = 3
    background: str = "white"
    value_range: ValueRange = None
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise DataError(f"channels must be 1 or 3, not {self.channels!r}")
        if self.max_pixels < 1:
            raise DataError(f"max_pixels must be positive, not {self.max_pixels!r}")
        try:
            ImageColor.getrgb(self.background)
        except (ValueError, TypeError, AttributeError):
            raise DataError(f"background must be a colour such as white or #808080, not {self.background!r}") from None
        if self.value_range not in (None, "image"):
            try:
                low, high = (float(value) for value in self.value_range or ())
            except (TypeError, ValueError):
                low = high = 0.0
            if isinstance(self.value_range, str) or not low < high:
                raise DataError(f"value_range must be [black, white], as [0, 4095], or image, not {self.value_range!r}")
            object.__setattr__(self, "value_range", (low, high))

    def __call__(self, path: Path, max_side: int | None = None) -> np.ndarray:
        """Returns uint8 `[height, width, channels]`, or raises a DataError with the reason alone."""
        try:
            with _pillow_settings(self.max_pixels):
                picture = self._decode(path, max_side)
        except DataError:
            raise
        except UnidentifiedImageError:
            raise DataError("not an image in a supported format" if path.stat().st_size else "empty file") from None
        except FileNotFoundError:
            raise DataError("file not found") from None
        except Image.DecompressionBombError:
            raise DataError(f"more pixels than max_pixels ({self.max_pixels:,})") from None
        except Exception as error:  # Damaged files make Pillow raise nearly every kind.
            reason = getattr(error, "strerror", None) or f"cannot be decoded: {str(error) or type(error).__name__}"
            raise DataError(reason) from error
        return np.asarray(picture).reshape(picture.height, picture.width, self.channels)

    def _decode(self, path: Path, max_side: int | None) -> Image.Image:
        with path.open("rb") as file:
            picture: Image.Image = Image.open(file, formats=supported_formats())
            if picture.width * picture.height > self.max_pixels:
                raise DataError(f"{picture.width} x {picture.height} is more than max_pixels ({self.max_pixels:,})")
            # A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, for a fraction of the work.
            target = _within(picture.size, max_side)
            drafted = picture.draft(None, target) if target != picture.size else None
            flat = load_eight_bits(picture, file, self.value_range)
            turn = _upright_turn(picture)  # After loading: Pillow turns a TIFF itself and drops the tag.

        flat = self._opaque(flat)
        if drafted and flat.size != target:
            flat = flat.resize(target, Image.Resampling.BICUBIC, box=drafted[1])
        flat = _shrink(flat, max_side)
        if transform := _to_srgb(picture.info.get("icc_profile"), flat.mode):
            flat = transform.apply(flat)
        mode = "RGB" if self.channels == 3 else "L"
        flat = flat if flat.mode == mode else flat.convert(mode)
        return flat if turn is None else flat.transpose(turn)

    def _opaque(self, picture: Image.Image) -> Image.Image:
        """The picture in L, RGB or CMYK, on the background if it has transparency."""
        if picture.has_transparency_data:
            layer = picture.convert("RGBA")
            canvas = Image.new("RGB", picture.size, self.background)
            canvas.paste(layer, mask=layer)
            return canvas
        if picture.mode in ("L", "RGB", "CMYK"):
            return picture
        return picture.convert("L" if picture.mode == "1" else "RGB")


@lru_cache(maxsize=1)
def supported_formats() -> tuple[str, ...]:
    """Loads Pillow's plug-ins, and names those of ours that this build has."""
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def shrink_pixels(pixels: np.ndarray, max_side: int | None) -> np.ndarray:
    """uint8 `[height, width, channels]` with its longer side reduced to `max_side`, if it is longer."""
    if max_side is None or max(pixels.shape[:2]) <= max_side:
        return pixels
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    return np.atleast_3d(np.asarray(_shrink(picture, max_side)))


def _shrink(picture: Image.Image, max_side: int | None) -> Image.Image:
    target = _within(picture.size, max_side)
    return picture if target == picture.size else picture.resize(target, Image.Resampling.BICUBIC, reducing_gap=3)


def _within(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    scale = max_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _upright_turn(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a picture whose metadata is damaged.
        return None


@lru_cache(maxsize=16)
def _to_srgb(embedded: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion that an embedded colour profile asks for; none for sRGB, grey or a damaged profile."""
    if not embedded or mode == "L":
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None


@contextmanager
def _pillow_settings(max_pixels: int) -> Iterator[None]:
    """Pillow keeps these in globals, and importing some libraries makes it accept half a file."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = max_pixels, False
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before
