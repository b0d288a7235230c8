"""The settings of a kind of view, and the random parameters that are drawn from them on the host.

The PyTorch path and the kernels apply the same parameters, so a view is the same on any device.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np

from equipart_data.errors import DataError
from equipart_data.randomness import uniform

# The rows of `ViewParameters.colour`. The first four also number the jitter operations in JITTER_ORDER.
BRIGHTNESS, CONTRAST, SATURATION, HUE, JITTER_ORDER, GAMMA, GREY, BLUR_SIGMA, SOLARIZE = range(9)
IDENTITY_COLOUR = np.array([1.0, 1, 1, 0, 0, 1, 0, 0, 0])  # the value of each row that changes nothing

ELASTIC_GRID = 4  # control points per side
WARP_TERMS = 3 + ELASTIC_GRID**2  # x, y, 1 and the control points

# The 24 orders of the jitter operations, packed at two bits per step, first step lowest. Zero means no jitter.
_JITTER_ORDERS = np.array([a | (b << 2) | (c << 4) | (d << 6) for a, b, c, d in itertools.permutations(range(4))])
_CROP_ATTEMPTS = 10
# Random substreams. Renumbering them would change the views of every run.
_BOX, _BOX_RETRIES, _FLIP, _AFFINE, _ELASTIC, _GAMMA, _JITTER, _EFFECTS, _ROT90 = range(9)

_MAX_VALUES = {
    **dict.fromkeys(["flip", "vflip", "rot90", "shift", "elastic", "jitter", "grey", "blur", "solarize"], 1.0),
    **dict.fromkeys(["brightness", "contrast", "saturation"], math.inf),
    "rotation": 180.0,
    "shear": 80.0,
    "hue": 0.5,
}
_MAX_RANGE_ENDS = {"scale": 1.0, "ratio": math.inf, "zoom": math.inf, "gamma": math.inf, "blur_sigma": math.inf}


@dataclass
class Crop:
    """One kind of random view. The augmentations run in the order listed, and all are off by default.

    A pair is a [low, high] range. A single strength s is drawn from -s to s.

    Args:
        size: the side of a view, in pixels.
        count: the number of views per image.
        scale: the range of the crop's area, as a fraction of the image's.
        ratio: the range of the crop's width / height, log-uniform, in the image as if it were square.
        flip: the probability of a horizontal flip.
        vflip: the probability of a vertical flip.
        rot90: the probability of rotating by 0, 1, 2 or 3 quarter turns, each equally likely.
        rotation: the maximum rotation, in degrees.
        shear: the maximum shear, in degrees.
        zoom: the range of the zoom factor, log-uniform. Above 1 magnifies.
        shift: the maximum translation, as a fraction of the side.
        elastic: the maximum displacement of each point of a 4 x 4 grid, as a fraction of the side.
        gamma: the range of the gamma exponent, log-uniform.
        jitter: the probability of colour jitter: the next four, in random order, as in torchvision's `ColorJitter`.
        brightness: the maximum change of the brightness factor.
        contrast: the maximum change of the contrast factor.
        saturation: the maximum change of the saturation factor.
        hue: the maximum hue shift, in turns of the colour wheel.
        grey: the probability of converting to greyscale.
        blur: the probability of Gaussian blur.
        blur_sigma: the range of the blur's standard deviation, in pixels of the view.
        solarize: the probability of inverting the values above one half.
        role: "global" views give the targets, and "local" views only predict them. With None, the size decides.
    """

    size: int
    count: int = 1

    scale: list[float] = field(default_factory=lambda: [1.0, 1.0])
    ratio: list[float] = field(default_factory=lambda: [3 / 4, 4 / 3])
    flip: float = 0.0

    rotation: float = 0.0
    shear: float = 0.0
    zoom: list[float] = field(default_factory=lambda: [1.0, 1.0])
    shift: float = 0.0
    elastic: float = 0.0

    gamma: list[float] = field(default_factory=lambda: [1.0, 1.0])
    jitter: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    grey: float = 0.0
    blur: float = 0.0
    blur_sigma: list[float] = field(default_factory=lambda: [0.1, 2.0])
    solarize: float = 0.0

    vflip: float = 0.0
    rot90: float = 0.0

    role: str | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("size", 1), ("count", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < minimum:
                raise DataError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
        if self.role not in ("global", "local", None):
            raise DataError(f"role must be global or local, not {self.role!r}")
        for name, limit in _MAX_VALUES.items():
            value = getattr(self, name)
            if not _is_finite_number(value) or not 0 <= value <= limit:
                allowed = "0 or more" if limit == math.inf else f"between 0 and {limit:g}"
                raise DataError(f"{name} must be {allowed}, not {value!r}")
        for name, limit in _MAX_RANGE_ENDS.items():
            value = getattr(self, name)
            pair = list(value) if hasattr(value, "__iter__") else []
            if len(pair) != 2 or not all(map(_is_finite_number, pair)) or not 0 < pair[0] <= pair[1] <= limit:
                bound = "" if limit == math.inf else f" <= {limit:g}"
                raise DataError(f"{name} must be [low, high] with 0 < low <= high{bound}, not {value!r}")
            setattr(self, name, [float(end) for end in pair])


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


@dataclass(frozen=True, eq=False)
class ViewParameters:
    """The parameters of N = V * B views of one size. View i comes from image i % B of the batch."""

    size: int
    boxes: np.ndarray  # [4, N]: top, left, height, width in source pixels; a flip makes the height or width negative
    colour: np.ndarray  # [9, N]
    warps: Sequence[tuple[slice, np.ndarray]] = ()  # a slice of M views, and their coefficients [M, WARP_TERMS, 2]
    bicubic: bool = False
    transposed: np.ndarray | None = None  # the indices of the views whose H and W axes are swapped after resizing


def draw_parameters(
    crops: Sequence[Crop], keys: np.ndarray, shapes: np.ndarray, *, squash: bool = False
) -> ViewParameters:
    """Draws for crops of one size, from the random `keys` `[V, B]` and the images' `shapes` `[B, 2]`.

    With `squash`, each box is drawn in a square, and stretched with it to the image's shape.
    """
    keys = keys.reshape(-1)
    boxes = np.empty((4, len(keys)))
    colour = identity_colour(len(keys))
    transposed = np.zeros(len(keys), bool)
    warps = []
    start = 0
    for crop in crops:
        span = slice(start, start + crop.count * len(shapes))
        heights, widths = np.tile(shapes.T.astype(np.float64), crop.count)
        boxes[:, span] = _draw_boxes(crop, keys[span], heights, heights if squash else widths)
        if squash:
            boxes[1::2, span] *= widths / heights
        if crop.vflip or crop.rot90:
            transposed[span] = _draw_vflip_and_rot90(crop, keys[span], boxes[:, span])
        _draw_colour(crop, keys[span], colour[:, span])
        if crop.rotation or crop.shear or crop.shift or crop.elastic or crop.zoom != [1, 1]:
            warps.append((span, _draw_warps(crop, keys[span])))
        start = span.stop
    return ViewParameters(crops[0].size, boxes, colour, warps, transposed=np.flatnonzero(transposed))


def identity_colour(num_views: int) -> np.ndarray:
    """Colour parameters `[9, N]` that change nothing."""
    return np.repeat(IDENTITY_COLOUR[:, None], num_views, axis=1)


def _draw_boxes(crop: Crop, keys: np.ndarray, heights: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, ...]:
    """Top, left, height and width, each `[N]`, as in torchvision's RandomResizedCrop but not rounded to pixels."""
    area_draw, ratio_draw, top_draw, left_draw = uniform(keys, _BOX, 4)
    height, width = _box_size(crop, area_draw, ratio_draw, heights * widths)
    too_large = np.flatnonzero((height > heights) | (width > widths))

    if len(too_large) and crop.scale[0] < 1:  # Draw all retries at once, and take the first that fits.
        retries = _CROP_ATTEMPTS - 1
        area_draw, ratio_draw = uniform(keys[too_large], _BOX_RETRIES, 2 * retries).reshape(2, retries, -1)
        retry_height, retry_width = _box_size(crop, area_draw, ratio_draw, heights[too_large] * widths[too_large])
        fits = (retry_height <= heights[too_large]) & (retry_width <= widths[too_large])
        first_fit = (fits.argmax(axis=0), np.arange(len(too_large)))
        height[too_large] = retry_height[first_fit]
        width[too_large] = retry_width[first_fit]
        too_large = too_large[~fits[first_fit]]
    if len(too_large):  # Fall back to the largest central box with an allowed aspect ratio.
        height[too_large] = np.minimum(heights[too_large], widths[too_large] / crop.ratio[0])
        width[too_large] = np.minimum(widths[too_large], heights[too_large] * crop.ratio[1])
        top_draw[too_large] = 0.5
        left_draw[too_large] = 0.5

    top = top_draw * (heights - height)
    left = left_draw * (widths - width)
    if crop.flip:
        flipped = uniform(keys, _FLIP, 1)[0] < crop.flip
        left = np.where(flipped, left + width, left)
        width = np.where(flipped, -width, width)
    return top, left, height, width


def _box_size(
    crop: Crop, area_draw: np.ndarray, ratio_draw: np.ndarray, image_area: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes' height and width."""
    ratio = _to_log_range(ratio_draw, *crop.ratio)
    height = np.sqrt(_to_range(area_draw, *crop.scale) * image_area / ratio)
    return height, height * ratio


def _draw_vflip_and_rot90(crop: Crop, keys: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Flips `boxes` `[4, N]` in place, and returns which views to transpose, bool `[N]`.

    One quarter turn is a horizontal flip and a transpose, two are both flips, and three are a vertical flip and a
    transpose.
    """
    vflip_draw, rot90_draw, turns_draw = uniform(keys, _ROT90, 3)
    turns = np.where(rot90_draw < crop.rot90, (4 * turns_draw).astype(np.intp), 0)
    vertical = (vflip_draw < crop.vflip) ^ (turns >= 2)
    horizontal = (turns == 1) | (turns == 2)
    flips = np.stack([vertical, horizontal])
    starts = boxes[:2]
    extents = boxes[2:]
    starts[flips] += extents[flips]
    extents[flips] *= -1
    return turns % 2 == 1


def _draw_warps(crop: Crop, keys: np.ndarray) -> np.ndarray:
    """Coefficients `[N, WARP_TERMS, 2]` that map an output pixel's terms to its source (x, y), both in -1..1."""
    angle_draw, shear_draw, zoom_draw, shift_x_draw, shift_y_draw = uniform(keys, _AFFINE, 5)
    angle = np.radians(_to_range(angle_draw, -crop.rotation, crop.rotation))
    shear = np.tan(np.radians(_to_range(shear_draw, -crop.shear, crop.shear)))
    zoom = _to_log_range(zoom_draw, *crop.zoom)
    shift_x = _to_range(shift_x_draw, -2 * crop.shift, 2 * crop.shift)
    shift_y = _to_range(shift_y_draw, -2 * crop.shift, 2 * crop.shift)
    cos = np.cos(angle) / zoom
    sin = np.sin(angle) / zoom

    coefficients = np.zeros((WARP_TERMS, 2, len(keys)))
    coefficients[0] = (cos + shear * sin, sin)
    coefficients[1] = (shear * cos - sin, cos)
    coefficients[2] = coefficients[0] * shift_x + coefficients[1] * shift_y
    if crop.elastic:
        elastic_draw = uniform(keys, _ELASTIC, 2 * ELASTIC_GRID**2).reshape(ELASTIC_GRID**2, 2, len(keys))
        coefficients[3:] = _to_range(elastic_draw, -2 * crop.elastic, 2 * crop.elastic)
    return coefficients.transpose(2, 0, 1)


def _draw_colour(crop: Crop, keys: np.ndarray, colour: np.ndarray) -> None:
    """Overwrites the rows of `colour` `[9, N]` that the crop enables."""
    if crop.gamma != [1, 1]:
        colour[GAMMA] = _to_log_range(uniform(keys, _GAMMA, 1)[0], *crop.gamma)
    if crop.jitter:
        *factor_draws, order_draw, jitter_draw = uniform(keys, _JITTER, 6)
        for row, strength in ((BRIGHTNESS, crop.brightness), (CONTRAST, crop.contrast), (SATURATION, crop.saturation)):
            colour[row] = _to_range(factor_draws[row], max(0, 1 - strength), 1 + strength)
        colour[HUE] = _to_range(factor_draws[HUE], -crop.hue, crop.hue)
        orders = _JITTER_ORDERS[(order_draw * len(_JITTER_ORDERS)).astype(np.intp)]
        colour[JITTER_ORDER] = np.where(jitter_draw < crop.jitter, orders, 0)
    if crop.grey or crop.blur or crop.solarize:
        grey_draw, blur_draw, sigma_draw, solarize_draw = uniform(keys, _EFFECTS, 4)
        colour[GREY] = grey_draw < crop.grey
        colour[BLUR_SIGMA] = np.where(blur_draw < crop.blur, _to_range(sigma_draw, *crop.blur_sigma), 0)
        colour[SOLARIZE] = solarize_draw < crop.solarize


def _to_range(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps uniform draws in 0..1 to uniform draws in `low`..`high`."""
    return low + (high - low) * draws


def _to_log_range(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps uniform draws in 0..1 to log-uniform draws in `low`..`high`."""
    return np.exp(_to_range(draws, math.log(low), math.log(high)))
