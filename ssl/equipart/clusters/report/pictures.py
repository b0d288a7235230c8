"""Which images the report shows, and their thumbnails. They are known by their indices into the result's rows."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from equipart.clusters.inputs import Inputs
from equipart.clusters.result import Result
from equipart_data.loading.loader import previews

# These bound the file's size, whatever the number of images.
_CLUSTER_PICTURES = 6000  # over all clusters
_MIN_PER_CLUSTER = 3
_MAX_PER_CLUSTER = 54  # two thirds typical, one third borderline
_RANDOM_PICTURES = 1500
_OUTLIERS = 48
_DUPLICATE_PICTURES = 1000  # over all groups
_PICTURES_PER_GROUP = 100

_COLUMNS = 16
_TILES_PER_SHEET = _COLUMNS**2
_GREY = 128  # for an image that can no longer be read
_JPEG_BLOCK = 16  # Tiles of whole blocks do not bleed into each other.


@dataclass(frozen=True, eq=False)
class Selection:
    typical: list[np.ndarray]  # by cluster
    borderline: list[np.ndarray]  # by cluster
    outliers: np.ndarray
    duplicates: list[np.ndarray]  # of the largest groups
    shown: np.ndarray  # all of the above and a random sample for the map, ascending


def select_images(result: Result) -> Selection:
    count = len(result.rows)
    typical, borderline = _select_examples(result)
    outliers = _select_outliers(result)
    duplicates = _select_duplicates(result)
    random = np.random.default_rng(0).choice(count, min(count, _RANDOM_PICTURES), replace=False)
    shown = np.unique(np.concatenate([*typical, *borderline, outliers, random, *duplicates]))
    return Selection(typical, borderline, outliers, duplicates, shown)


def _select_examples(result: Result) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each cluster, the images nearest to its centroid, and those nearest to another's."""
    clusters = result.assignments.clusters.numpy()
    scores = result.assignments.scores.numpy()
    margins = result.assignments.margins.numpy()
    is_copy = np.zeros(len(clusters), bool)  # One of each group of duplicates is enough to look at.
    for group in result.duplicates.groups:
        is_copy[group[1:]] = True

    budget = max(_MIN_PER_CLUSTER, min(_MAX_PER_CLUSTER, _CLUSTER_PICTURES // result.k))
    order = np.lexsort((-scores, is_copy, clusters))  # by cluster, with copies last, and then by falling score
    typical = []
    borderline = []
    for members in np.split(order, result.sizes.cumsum()[:-1]):
        num_shown = min(budget, len(members))
        num_borderline = num_shown // 3 if result.k > 1 else 0
        num_typical = num_shown - num_borderline
        typical.append(members[:num_typical])
        rest = members[num_typical:]
        by_margin = rest[np.lexsort((margins[rest], is_copy[rest]))]
        borderline.append(by_margin[:num_borderline])
    return typical, borderline


def _select_outliers(result: Result) -> np.ndarray:
    """Blank pictures and noise, which may lie in the middle of a cluster, and then the highest scores."""
    _, scores = result.outliers
    defective = list(result.defects)[:_OUTLIERS]
    highest = scores.topk(min(_OUTLIERS, len(scores) // 10)).indices.tolist()
    return np.array(list(dict.fromkeys(defective + highest)), int)


def _select_duplicates(result: Result) -> list[np.ndarray]:
    groups = []
    budget = _DUPLICATE_PICTURES
    for group in result.duplicates.groups:
        shown = group[:_PICTURES_PER_GROUP]
        budget -= len(shown)
        if budget < 0:
            break
        groups.append(shown)
    return groups


def draw_sprite_sheets(inputs: Inputs, rows: np.ndarray) -> dict[str, Any]:
    """The thumbnails of the ascending `rows` [N], in that order. Each is the whole image, stretched to a square.

    They come as JPEG sprite sheets in base64, which are far smaller and quicker than a file for each.
    """
    side = _choose_tile_side(inputs, len(rows))
    num_sheets = math.ceil(len(rows) / _TILES_PER_SHEET)
    tiles = np.full((num_sheets * _TILES_PER_SHEET, side, side, 3), _GREY, np.uint8)
    sizes = np.ones((len(rows), 2), int)
    for images, first_row, part in inputs.by_split(rows):
        for position, picture in previews(images, rows[part] - first_row, 3 * side):
            tiles[part.start + position] = np.asarray(picture.resize((side, side)))
            sizes[part.start + position] = picture.size

    sheets = []
    for grid in tiles.reshape(num_sheets, _COLUMNS, _COLUMNS, side, side, 3):
        pixels = grid.swapaxes(1, 2).reshape(_COLUMNS * side, _COLUMNS * side, 3)
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG", quality=90 if side < 64 else 75, optimize=True)
        sheets.append(base64.b64encode(encoded.getvalue()).decode())
    widths, heights = sizes.T.tolist()  # as reduced for reading
    return {"side": side, "columns": _COLUMNS, "sheets": sheets, "widths": widths, "heights": heights}


def _choose_tile_side(inputs: Inputs, count: int) -> int:
    side = 96 if count <= 3000 else 64
    native_size = inputs.images["train"].size
    if native_size is None:
        return side
    whole_blocks = math.ceil(min(native_size) / _JPEG_BLOCK) * _JPEG_BLOCK
    return min(side, max(32, whole_blocks))
