"""Draws every random choice of a batch's views, on the host.

The PyTorch path and the kernels both carry out the same plan, so a view is the same on any device.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from equipart_data.crop import Crop
from equipart_data.randomness import uniform

# The rows of `Plan.colour`. The first four are also the numbers of the jitter's operations.
BRIGHTNESS, CONTRAST, SATURATION, HUE, SEQUENCE, GAMMA, GREY, SIGMA, SOLARIZE = range(9)
UNCHANGED = np.array([1.0, 1, 1, 0, 0, 1, 0, 0, 0])

ELASTIC_GRID = 4
WARP_TERMS = 3 + ELASTIC_GRID**2

# Each order of the four operations, at two bits a step with the first step lowest. Zero stands for no jitter.
_SEQUENCES = np.array([a | b << 2 | c << 4 | d << 6 for a, b, c, d in itertools.permutations(range(4))])
_CROP_TRIES = 10
_BOX, _MORE_BOXES, _FLIP, _AFFINE, _ELASTIC, _GAMMA, _JITTER, _EFFECTS, _TURN = range(9)


@dataclass(frozen=True, eq=False)
class Plan:
    """How to make n = views x rows pictures of one size. Picture i comes from row i % rows of the batch."""

    size: int
    boxes: np.ndarray  # [4, n]: top, left, height, width in source pixels; a flip makes one negative
    colour: np.ndarray  # [9, n]
    warps: Sequence[tuple[slice, np.ndarray]] = ()  # some of the pictures, and their [pictures, WARP_TERMS, 2]
    bicubic: bool = False
    transposed: np.ndarray | None = None  # the numbers of the pictures whose rows and columns then swap


def draw_plan(crops: Sequence[Crop], keys: np.ndarray, shapes: np.ndarray) -> Plan:
    """For crops of one size, with a key per view and row (`[views, rows]`) and the images' `shapes` `[rows, 2]`."""
    boxes, colour, warps = np.empty((4, keys.size)), np.empty((len(UNCHANGED), keys.size)), []
    colour[:] = UNCHANGED[:, None]
    transposed = np.zeros(keys.size, bool)
    flat_keys, start = keys.reshape(-1), 0
    for crop in crops:
        span = slice(start, start + crop.count * len(shapes))
        heights, widths = np.tile(shapes.T.astype(np.float64), crop.count)
        boxes[:, span] = _draw_boxes(crop, flat_keys[span], heights, widths)
        if crop.vflip or crop.rot90:
            transposed[span] = _draw_turns(crop, flat_keys[span], boxes[:, span])
        _draw_colour(crop, flat_keys[span], colour[:, span])
        if crop.rotation or crop.shear or crop.shift or crop.elastic or crop.zoom != [1, 1]:
            warps.append((span, _draw_warps(crop, flat_keys[span])))
        start = span.stop
    return Plan(crops[0].size, boxes, colour, warps, transposed=np.flatnonzero(transposed))


def _draw_boxes(crop: Crop, keys: np.ndarray, heights: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distribution of torchvision's RandomResizedCrop, without its rounding to whole pixels."""
    area, ratio, down, across = uniform(keys, _BOX, 4)
    height, width = _box_sides(crop, area, ratio, heights * widths)
    misfits = np.flatnonzero((height > heights) | (width > widths))

    if len(misfits) and crop.scale[0] < 1:
        area, ratio = uniform(keys[misfits], _MORE_BOXES, 2 * _CROP_TRIES - 2).reshape(2, _CROP_TRIES - 1, -1)
        tried_height, tried_width = _box_sides(crop, area, ratio, heights[misfits] * widths[misfits])
        fits = (tried_height <= heights[misfits]) & (tried_width <= widths[misfits])
        first = fits.argmax(axis=0), np.arange(len(misfits))
        height[misfits], width[misfits] = tried_height[first], tried_width[first]
        misfits = misfits[~fits[first]]
    if len(misfits):  # These get the largest central box of an allowed ratio.
        height[misfits] = np.minimum(heights[misfits], widths[misfits] / crop.ratio[0])
        width[misfits] = np.minimum(widths[misfits], heights[misfits] * crop.ratio[1])
        down[misfits] = across[misfits] = 0.5

    top, left = down * (heights - height), across * (widths - width)
    if crop.flip:
        turned = width * (uniform(keys, _FLIP, 1)[0] < crop.flip)
        left, width = left + turned, width - 2 * turned
    return top, left, height, width


def _draw_turns(crop: Crop, keys: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Flips `boxes` `[4, keys]` in place, and returns which pictures to transpose: bool `[keys]`.

    One quarter turn is a flip left to right and a transposition, two are both flips, and three a flip top to bottom
    and a transposition.
    """
    vflip, turn, quarters = uniform(keys, _TURN, 3)
    quarters = (4 * quarters).astype(np.intp) * (turn < crop.rot90)
    flips = np.stack([(vflip < crop.vflip) ^ (quarters >= 2), (quarters == 1) | (quarters == 2)])
    starts, extents = boxes[:2], boxes[2:]
    starts += extents * flips
    extents[flips] *= -1
    return quarters % 2 == 1


def _box_sides(crop: Crop, area: np.ndarray, ratio: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ratio = _log_between(ratio, *crop.ratio)
    height = np.sqrt(_between(area, *crop.scale) * pixels / ratio)
    return height, height * ratio


def _draw_warps(crop: Crop, keys: np.ndarray) -> np.ndarray:
    """`[keys, WARP_TERMS, 2]`: a point's source (x, y), from its x, its y, 1 and the grid's points. Sides span 2."""
    turn, slant, magnify, right, down = uniform(keys, _AFFINE, 5)
    angle = np.radians(_between(turn, -crop.rotation, crop.rotation))
    shear = np.tan(np.radians(_between(slant, -crop.shear, crop.shear)))
    zoom = _log_between(magnify, *crop.zoom)
    cos, sin = np.cos(angle) / zoom, np.sin(angle) / zoom

    terms = np.zeros((WARP_TERMS, 2, len(keys)))
    terms[0] = cos + shear * sin, sin
    terms[1] = shear * cos - sin, cos
    reach = 2 * crop.shift
    terms[2] = terms[0] * _between(right, -reach, reach) + terms[1] * _between(down, -reach, reach)
    if crop.elastic:
        moves = uniform(keys, _ELASTIC, 2 * ELASTIC_GRID**2).reshape(ELASTIC_GRID**2, 2, len(keys))
        terms[3:] = _between(moves, -2 * crop.elastic, 2 * crop.elastic)
    return terms.transpose(2, 0, 1)


def _draw_colour(crop: Crop, keys: np.ndarray, colour: np.ndarray) -> None:
    """Overwrites the rows of `colour` `[9, keys]` that the crop switches on."""
    if crop.gamma != [1, 1]:
        colour[GAMMA] = _log_between(uniform(keys, _GAMMA, 1)[0], *crop.gamma)
    if crop.jitter:
        draws = uniform(keys, _JITTER, 6)
        for row, strength in ((BRIGHTNESS, crop.brightness), (CONTRAST, crop.contrast), (SATURATION, crop.saturation)):
            colour[row] = _between(draws[row], max(0, 1 - strength), 1 + strength)
        colour[HUE] = _between(draws[HUE], -crop.hue, crop.hue)
        colour[SEQUENCE] = _SEQUENCES[(draws[4] * len(_SEQUENCES)).astype(np.intp)] * (draws[5] < crop.jitter)
    if crop.grey or crop.blur or crop.solarize:
        grey, blur, sigma, solarize = uniform(keys, _EFFECTS, 4)
        colour[GREY] = grey < crop.grey
        colour[SIGMA] = _between(sigma, *crop.blur_sigma) * (blur < crop.blur)
        colour[SOLARIZE] = solarize < crop.solarize


def _between(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    return low + (high - low) * draws


def _log_between(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.exp(_between(draws, math.log(low), math.log(high)))
