"""Which images the report shows, and their thumbnails. They are known by their indices into the result's rows."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from equipart.clusters.embed import chunk_rows
from equipart.clusters.inputs import Inputs
from equipart.clusters.outliers import measure_distances
from equipart.clusters.report.findings import Findings
from equipart.clusters.result import Result
from equipart_data.loading.loader import previews

# These bound the file's size, whatever the number of images.
_CLUSTER_PICTURES = 6000  # over all clusters
_MIN_PER_CLUSTER = 3
_MAX_PER_CLUSTER = 54  # two thirds typical, one third borderline
_RANDOM_PICTURES = 1500
_OUTLIERS = 300
_UNUSUAL = 12
_LABELLED = 500
_NEW_KIND_PICTURES = 600  # over all kinds
_DUPLICATE_PICTURES = 1000  # over all groups
_PICTURES_PER_GROUP = 100
_NEIGHBOURS = 8

_COLUMNS = 16
_TILES_PER_SHEET = _COLUMNS**2
_GREY = 128  # for an image that can no longer be read
_JPEG_BLOCK = 16  # Tiles of whole blocks do not bleed into each other.


@dataclass(frozen=True, eq=False)
class Selection:
    typical: list[np.ndarray]  # by cluster
    borderline: list[np.ndarray]  # by cluster
    outliers: np.ndarray
    unusual: np.ndarray  # the highest scores that are no outliers
    new_kinds: list[np.ndarray]
    duplicates: list[np.ndarray]  # of the largest groups
    shown: np.ndarray  # all of the above, labelled and suggested ones, and a random sample for the map; ascending


def select_images(result: Result, findings: Findings) -> Selection:
    count = len(result.rows)
    typical, borderline = _select_examples(result, findings)
    outliers = _select_outliers(findings)
    unusual = _select_unusual(findings)
    per_kind = max(_MIN_PER_CLUSTER, _NEW_KIND_PICTURES // max(1, len(findings.new_kinds)))
    new_kinds = [members[:per_kind] for members in findings.new_kinds]
    duplicates = _select_duplicates(findings)
    labelled = np.flatnonzero(result.is_labelled)[:_LABELLED]
    suggested = np.array(findings.suggestions, int)
    random = np.random.default_rng(0).choice(count, min(count, _RANDOM_PICTURES), replace=False)
    parts = [*typical, *borderline, outliers, unusual, *new_kinds, *duplicates, labelled, suggested, random]
    return Selection(typical, borderline, outliers, unusual, new_kinds, duplicates, np.unique(np.concatenate(parts)))


def _select_examples(result: Result, findings: Findings) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each cluster, the images nearest to its centroid, and those nearest to another's."""
    clusters = findings.places
    scores = result.assignments.scores.numpy()
    margins = result.assignments.margins.numpy()
    is_copy = np.zeros(len(clusters), bool)  # One of each group of duplicates is enough to look at.
    for group in findings.duplicate_groups:
        is_copy[group[1:]] = True

    budget = max(_MIN_PER_CLUSTER, min(_MAX_PER_CLUSTER, _CLUSTER_PICTURES // result.k))
    order = np.lexsort((-scores, is_copy, clusters))  # by cluster, with copies last, and then by falling score
    typical = []
    borderline = []
    for members in np.split(order[clusters[order] >= 0], findings.count_members(result.k).cumsum()[:-1]):
        num_shown = min(budget, len(members))
        num_borderline = num_shown // 3 if result.k > 1 else 0
        num_typical = num_shown - num_borderline
        typical.append(members[:num_typical])
        rest = members[num_typical:]
        by_margin = rest[np.lexsort((margins[rest], is_copy[rest]))]
        borderline.append(by_margin[:num_borderline])
    return typical, borderline


def _select_outliers(findings: Findings) -> np.ndarray:
    """Blank pictures and noise, which may lie in the middle of a cluster, and then the highest scores."""
    marked = np.flatnonzero(findings.is_outlier)
    if findings.outlier_scores is not None:
        is_sound = ~np.isin(marked, list(findings.defects))
        marked = marked[np.lexsort((-findings.outlier_scores.numpy()[marked], is_sound))]
    return marked[:_OUTLIERS]


def _select_unusual(findings: Findings) -> np.ndarray:
    """Worth a look, since in a small set even an odd image may stay under the threshold."""
    if findings.outlier_scores is None:
        return np.empty(0, int)
    fitting = np.flatnonzero(~findings.is_outlier & (findings.places >= 0))
    return fitting[findings.outlier_scores[fitting].topk(min(_UNUSUAL, len(fitting) // 10)).indices.numpy()]


def _select_duplicates(findings: Findings) -> list[np.ndarray]:
    groups = []
    budget = _DUPLICATE_PICTURES
    for group in findings.duplicate_groups:
        shown = group[:_PICTURES_PER_GROUP]
        budget -= len(shown)
        if budget < 0:
            break
        groups.append(shown)
    return groups


def find_neighbours(points: Tensor) -> Tensor:
    """For `points` [N, S], the indices [N, at most 8] of the nearest others, the nearest first."""
    size = chunk_rows(len(points))
    nearest = []
    for start in range(0, len(points), size):
        distances = measure_distances(points[start : start + size], points)
        distances.diagonal(start).fill_(torch.inf)
        nearest.append(distances.topk(min(_NEIGHBOURS, len(points) - 1), largest=False).indices)
    return torch.cat(nearest)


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
