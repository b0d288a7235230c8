"""Which patches to hide, for masked image modelling."""

import math

import numpy as np

from equipart.errors import InputError
from equipart.methods.base import Views

_BLOCKS = 12  # enough to cover the wanted number of patches nearly always
_MAX_ASPECT = 3.3
_MAX_VISIBLE_ASPECT = 2


def block_masks(views: Views, side: int, probability: float, ratios: tuple[float, float]) -> np.ndarray:
    """Bool masks `[V_global, B_local, side * side]`, on the host, after BEiT (Bao et al. 2021, arXiv:2106.08254).

    A view is masked with `probability`, over a fraction of its patches drawn from the range `ratios`. Random rectangles
    are laid down until that many patches are covered, and the last is cut short.
    """
    num_views = len(views[0])
    num_patches = side * side
    draws = views.uniform(num_views, 3 + 4 * _BLOCKS).transpose(2, 1, 0)  # [draws, V, B]
    low, high = ratios
    counts = np.maximum(np.round(num_patches * (low + (high - low) * draws[0])), 1)
    counts[draws[1] >= probability] = 0

    size, shape, top, left = np.split(draws[3:], 4)  # each [blocks, V, B]
    area = size * counts
    aspect = _MAX_ASPECT ** (2 * shape - 1)
    in_rows = _span(np.sqrt(area * aspect), top, side)
    in_columns = _span(np.sqrt(area / aspect), left, side)
    is_covered = in_rows[..., :, None] & in_columns[..., None, :]  # [blocks, V, B, side, side]

    first_block = np.where(is_covered.any(axis=0), is_covered.argmax(axis=0), _BLOCKS)
    order = first_block.reshape(*counts.shape, num_patches).argsort(kind="stable")
    masks = order.argsort() < counts[..., None]
    is_turned = draws[2, ..., None] < 0.5  # Otherwise the cut would always spare the bottom of the image.
    return np.where(is_turned, masks[..., ::-1], masks)


def visible_blocks(views: Views, side: int, ratio: float, predicted_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the patches to see, `[V_global, B_local, S]`, and of those to predict, `[V_global, B_local, M]`.

    All of a view's `side` x `side` patches but one block are hidden, `ratio` of them in all. The block wraps around the
    edges, so that each position is seen equally often.
    """
    num_patches = side * side
    if num_patches < 2:
        raise InputError("a view of one patch has none to hide; use larger views, or an encoder with smaller patches")
    num_seen = min(max(round((1 - ratio) * num_patches), 1), num_patches - 1)
    num_predicted = max(round(predicted_fraction * (num_patches - num_seen)), 1)
    draws = views.uniform(len(views[0]), 3 + num_patches).swapaxes(0, 1)  # [V, B, draws]
    shape, top, left, priorities = np.split(draws, [1, 2, 3], axis=-1)

    width = np.round(np.sqrt(num_seen * _MAX_VISIBLE_ASPECT ** (2 * shape - 1)))
    rows, columns = np.divmod(np.arange(num_seen), np.clip(width, math.ceil(num_seen / side), side))
    seen = ((rows + np.floor(top * side)) % side * side + (columns + np.floor(left * side)) % side).astype(np.int64)
    np.put_along_axis(priorities, seen, np.inf, axis=-1)
    return seen, priorities.argsort(kind="stable")[..., :num_predicted]


def _span(length: np.ndarray, position: np.ndarray, side: int) -> np.ndarray:
    """Which of `side` cells `[..., side]` an interval covers, at a `position` from 0 to 1 among those where it fits."""
    length = np.clip(np.round(length), 1, side)
    start = np.floor(position * (side - length + 1))
    offsets = np.arange(side) - start[..., None]
    is_inside: np.ndarray = (offsets >= 0) & (offsets < length[..., None])
    return is_inside
