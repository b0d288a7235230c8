"""Decodes an image file to 8-bit pixels: as an image viewer would show it, or band by band."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageColor, ImageOps

from equipart_data.decoding.formats import Picture, is_deep_colour, is_deep_grey, load_8_bit, load_raster, read_picture
from equipart_data.decoding.levels import Raster, ValueRange, alpha_of, parse_value_range, to_8_bit
from equipart_data.errors import DataError

MAX_PIXELS = 600_000_000  # An A0 sheet scanned at 600 dpi has 558 million.
_GREY = "#808080"  # White and black details both show on it.
_MIN_LIGHT = 224  # in each of red, green and blue
_BACKGROUND_SAMPLE_SIDE = 256

T = TypeVar("T")
Content = Path | bytes | np.ndarray  # an image file, its bytes, or values [H, W, C]
Bands = Sequence[int] | int | str | None


@dataclass(frozen=True)
class Decoder:
    """Decodes images. `load_folder` describes the fields, and `calibrate` resolves "source" and "all"."""

    channels: int = 3
    background: str = "auto"
    value_range: ValueRange = None
    max_pixels: int = MAX_PIXELS
    bands: Bands = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", _parse_bands(self.bands))
        if isinstance(self.bands, list):
            object.__setattr__(self, "channels", len(self.bands))
        elif self.bands is None and self.channels not in (1, 3):
            raise DataError(f"channels must be 1 or 3, not {self.channels!r}; bands=all reads any number")
        if self.max_pixels < 1:
            raise DataError(f"max_pixels must be positive, not {self.max_pixels!r}")
        try:
            if self.background != "auto":
                ImageColor.getrgb(self.background)
        except (ValueError, TypeError, AttributeError):
            forms = "auto, or a colour such as white or #808080"
            raise DataError(f"background must be {forms}, not {self.background!r}") from None
        object.__setattr__(self, "value_range", parse_value_range(self.value_range))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """The decoder that `open_source` starts from with these `options`, before it is calibrated."""
        return cls(**{"value_range": "source", **decoder_options(options)})

    def __call__(self, content: Content, max_side: int | None = None) -> np.ndarray:
        """Returns uint8 `[H, W, C]`. A failure raises a `DataError` that gives the reason without the path."""
        return self.read(content, lambda picture: self._decode(picture, max_side))

    def read(self, content: Content, use: Callable[[Picture], T]) -> T:
        """Opens `content`, and calls `use` on its picture. Any failure in a file becomes a `DataError`."""
        if isinstance(content, np.ndarray):
            return use(Raster(content, is_array=True))
        return read_picture(
            content, lambda picture: use(self._as_measured(picture)), self.max_pixels, all_bands=self.bands is not None
        )

    def options(self) -> dict[str, Any]:
        """The arguments of `open_source` that give this decoder."""
        options = asdict(self)
        if self.bands is None:  # Stored embeddings are keyed by these options, and the first ones had no `bands`.
            del options["bands"]
        return options

    def read_bands(self, raster: Raster) -> list[int]:
        """Those of the bands of `raster` that become pixels."""
        if self.bands is None:
            return raster.visible_bands
        return [band for band in range(raster.num_bands) if not isinstance(self.bands, list) or band in self.bands]

    def _as_measured(self, picture: Picture) -> Picture:
        """A DICOM in the units that format 1 read, if the stored range was measured on those."""
        old = picture.in_format_1 if isinstance(picture, Raster) else None
        return old if old and isinstance(self.value_range, Mapping) and old.kind in self.value_range else picture

    def _decode(self, picture: Picture, max_side: int | None) -> np.ndarray:
        icc_profile = None
        if isinstance(picture, Image.Image):
            icc_profile = picture.info.get("icc_profile")
            if not self._needs_raster(picture):
                return self._decode_8_bit(picture, max_side)
            raster = load_raster(picture)
            picture = replace(raster, orientation=_read_orientation(picture))
        if self.bands is not None:
            return self._pick_bands(picture, max_side)

        pixels = to_8_bit(picture, picture.visible_bands, self.value_range)
        if (alpha := alpha_of(picture)) is not None:
            pixels = np.dstack([pixels, alpha])
        image = self._remove_transparency(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        return self._finish(_downscale(image, max_side), icc_profile, picture.orientation)

    def _needs_raster(self, image: Image.Image) -> bool:
        if self.bands is not None or is_deep_grey(image):
            return True
        # Over the type's whole range, the high bytes that Pillow keeps are enough.
        return is_deep_colour(image) and (self.value_range is not None or bool(image.info.get("transparency")))

    def _decode_8_bit(self, original: Image.Image, max_side: int | None) -> np.ndarray:
        target_size = _fit_size(original.size, max_side)
        # A JPEG decodes much faster at 1/2, 1/4 or 1/8 of its size.
        draft = original.draft(None, target_size) if target_size != original.size else None
        load_8_bit(original)
        orientation = _read_orientation(original)  # After loading: Pillow rotates a TIFF itself and drops the tag.
        image = self._remove_transparency(original)
        if draft and image.size != target_size:
            _, box = draft
            image = image.resize(target_size, Image.Resampling.BICUBIC, box=box)
        return self._finish(_downscale(image, max_side), original.info.get("icc_profile"), orientation)

    def _pick_bands(self, raster: Raster, max_side: int | None) -> np.ndarray:
        bands = self.bands if isinstance(self.bands, list) else list(range(raster.num_bands))
        is_grey = raster.num_bands == 1 or (raster.num_bands, raster.alpha_band) == (2, 1)
        if is_grey and raster.num_bands <= max(bands) < 3:  # A grey photograph among coloured ones.
            bands = [0] * len(bands)
        if max(bands) >= raster.num_bands:
            raise DataError(f"has bands 0 to {raster.num_bands - 1}, and band {max(bands)} is wanted")
        pixels = downscale_pixels(to_8_bit(raster, bands, self.value_range), max_side)
        if raster.orientation == 1:
            return pixels
        return _map_bands(lambda band: _turn_upright(band, raster.orientation), pixels)

    def _finish(self, image: Image.Image, icc_profile: bytes | None, orientation: int) -> np.ndarray:
        """uint8 `[H, W, C]`: upright, in sRGB or grey."""
        if transform := _srgb_transform(icc_profile, image.mode):
            image = transform.apply(image)
        mode = "RGB" if self.channels == 3 else "L"
        if image.mode != mode:
            image = image.convert(mode)
        image = _turn_upright(image, orientation)
        return np.asarray(image).reshape(image.height, image.width, self.channels)

    def _remove_transparency(self, image: Image.Image) -> Image.Image:
        """The image in mode L, RGB or CMYK, composited on the background if it has transparency."""
        if image.has_transparency_data:
            layer = image.convert("RGBA")
            canvas = Image.new("RGB", image.size, _choose_background(layer, self.background))
            canvas.paste(layer, mask=layer)
            return canvas
        if image.mode in ("L", "RGB", "CMYK"):
            return image
        return image.convert("L" if image.mode == "1" else "RGB")


def decoder_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a source's `options` that are fields of `Decoder`."""
    return {field.name: options[field.name] for field in fields(Decoder) if field.name in options}


def _parse_bands(bands: Bands) -> list[int] | str | None:
    """Band numbers from a list, one number, or a text such as `3,2,1`. None and "all" stay as they are."""
    if bands is None or (isinstance(bands, str) and bands == "all"):
        return bands
    text = bands if isinstance(bands, str) else " ".join(map(str, np.ravel(bands)))
    words = text.strip("[]() ").replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise DataError(f"bands must be all, or a list of band numbers from 0 such as 3,2,1; not {bands!r}")
    return [int(word) for word in words]


def _read_orientation(image: Image.Image) -> int:
    """The EXIF orientation, where 1 is upright."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged metadata must not lose the image.
        return 1


def _turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation != 1:
        # Pass on only the orientation: exif_transpose rewrites all other metadata, and fails if it is damaged.
        image.info.clear()
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    return image


@lru_cache(maxsize=16)
def _srgb_transform(icc_profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion from an embedded colour profile to sRGB. None for sRGB or a damaged profile.

    Grey profiles and a PNG's gamma are ignored, as Pillow ignores them. A browser would apply both.
    """
    if not icc_profile or mode == "L":
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None


def _choose_background(image: Image.Image, background: str) -> str:
    """`background`, or for "auto" white, unless the figure in the RGBA `image` would vanish on white."""
    if background != "auto":
        return background
    if image.getchannel("A").getextrema() == (255, 255):
        return "white"
    size = min(image.width, _BACKGROUND_SAMPLE_SIDE), min(image.height, _BACKGROUND_SAMPLE_SIDE)
    pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST))
    alpha = pixels[..., 3]
    is_figure = alpha > alpha.max() // 2
    is_light = pixels[..., :3].min(axis=2) >= _MIN_LIGHT
    padded = np.pad(is_figure, 1, mode="edge")
    is_outline = is_figure & ~(padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2])
    # A dark outline shows a white figure, and a cut-out photograph often has a light fringe.
    vanishes = is_outline.any() and is_light[is_figure].mean() > 0.5 and is_light[is_outline].mean() > 0.5
    return _GREY if vanishes else "white"


def _fit_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    scale = max_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _downscale(image: Image.Image, max_side: int | None) -> Image.Image:
    size = _fit_size(image.size, max_side)
    if size == image.size:
        return image
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def downscale_pixels(pixels: np.ndarray, max_side: int | None) -> np.ndarray:
    """Downscales uint8 `[H, W, C]`."""
    if max_side is None or max(pixels.shape[:2]) <= max_side:
        return pixels
    if pixels.shape[2] == 3:
        return np.asarray(_downscale(Image.fromarray(pixels), max_side))
    return _map_bands(lambda band: _downscale(band, max_side), pixels)


def _map_bands(transform: Callable[[Image.Image], Image.Image], pixels: np.ndarray) -> np.ndarray:
    """Transforms each band of uint8 `[H, W, C]` as a grey image."""
    return np.dstack([np.asarray(transform(Image.fromarray(band))) for band in np.moveaxis(pixels, 2, 0)])
