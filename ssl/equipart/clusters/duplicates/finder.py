"""Finding near-duplicates, and on the way blank pictures and noise.

A pair's *similarity* is 1 - its mismatch / that of ordinary neighbours: 1 for equal images, and 0 for two that are no
more alike than others of their kind. So one threshold serves both photographs and goods on a plain ground.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from equipart.clusters.duplicates.matcher import Matcher
from equipart.clusters.duplicates.neighbours import ORDINARY_RANK, all_nearest, close_pairs, map_over_ranks, nearest
from equipart.clusters.duplicates.points import ShardedPoints
from equipart.clusters.duplicates.signatures import DEFECTS, Signatures, read_signatures
from equipart.clusters.inputs import Inputs
from equipart.distributed import broadcast_object, get_world_size

PIXEL_THRESHOLD = 0.8
EMBEDDING_THRESHOLD = 0.9
MAX_READ_IN_FULL = 20_000

_MIN_SIDE = 12  # Smaller images have too few pixels to tell a copy from a lookalike.
_MAX_POINT_DIM = 10  # In so few dimensions, many unrelated points are very near.
_EDGES_PER_EMBEDDING = 8
_CANDIDATES_BY_EMBEDDING = 5
_CANDIDATES_BY_PIXELS = 2
_CANDIDATES_AMONG_MANY = 2
_MAX_CANDIDATE_RATIO = 0.5
_IMAGES_PER_TASK = 4096
_PAIRS_PER_TASK = 512
_DEFAULT_ORDINARY = 0.5  # for want of enough images
_MIN_ORDINARY = 0.05
_MIN_FRACTION_OF_TYPICAL = 0.3
_DECIMALS = 3  # Equal images then have a similarity of exactly 1.
_ROUNDING = 10**-_DECIMALS

_Links = tuple[np.ndarray, np.ndarray]  # pairs [P, 2] and their similarities [P]


@dataclass(frozen=True, eq=False)
class Duplicates:
    """Pairs of near-duplicates and the groups that they join up to, among `count` images, by their indices."""

    count: int
    pairs: np.ndarray  # [P, 2], the lower index first
    similarities: np.ndarray  # [P], up to 1
    threshold: float
    is_by_pixels: bool  # or else by embeddings
    defects: dict[int, str]  # "blank", "nearly blank" or "noise", for the images whose pixels show that

    @cached_property
    def group_of(self) -> np.ndarray:
        """[count]: each image's group, or -1. Group 0 is the largest."""
        component = _label_components(self.pairs, self.count)
        sizes = np.bincount(component)
        numbers = np.argsort(np.argsort(-sizes, kind="stable"))
        return np.where(sizes > 1, numbers, -1)[component]

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """Each group's ascending indices."""
        members = np.flatnonzero(self.group_of >= 0)
        members = members[np.argsort(self.group_of[members], kind="stable")]
        ends = np.bincount(self.group_of[members]).cumsum()
        return np.split(members, ends)[:-1]

    @cached_property
    def best_similarities(self) -> np.ndarray:
        """[count]: to the closest other in the group, or 0."""
        best = np.zeros(self.count)
        np.maximum.at(best, self.pairs, self.similarities[:, None])
        return best


def find_duplicates(inputs: Inputs, rows: np.ndarray, features: Tensor, threshold: float | None = None) -> Duplicates:
    """Among the ascending `rows` [N] with these `features` [N, D], which only rank 0 needs to have. Collective."""
    rows = broadcast_object(rows)
    has_pixels = _has_pixels(inputs)
    if threshold is None:
        threshold = PIXEL_THRESHOLD if has_pixels else EMBEDDING_THRESHOLD

    defects = np.zeros(len(rows), np.uint8)
    if len(rows) < 2:
        pairs, similarities = _link_equal(rows)
    elif has_pixels:
        compare = _compare_all if len(rows) <= MAX_READ_IN_FULL else _compare_close
        (pairs, similarities), defects = compare(inputs, rows, ShardedPoints(features))
    elif inputs.matrix is not None and inputs.matrix.shape[1] <= _MAX_POINT_DIM:
        pairs, similarities = _link_equal(inputs.matrix[rows])
    else:
        close, ratios = close_pairs(ShardedPoints(features), _EDGES_PER_EMBEDDING, 1 - threshold + _ROUNDING)
        pairs, similarities = close.numpy(), 1 - ratios.numpy()

    similarities = similarities.astype(float).round(_DECIMALS)
    kept = np.flatnonzero(similarities >= threshold)
    kept = kept[np.argsort(-similarities[kept], kind="stable")]
    pairs, first = _drop_repeats(pairs[kept])
    return Duplicates(len(rows), pairs, similarities[kept[first]], threshold, has_pixels, _name_defects(defects))


def find_defects(inputs: Inputs, rows: np.ndarray) -> dict[int, str]:
    """The blank and noisy images, by their indices into the `rows` [N] that rank 0 has. Collective."""
    rows = broadcast_object(rows)
    if not _has_pixels(inputs) or not len(rows):
        return {}
    parts = map_over_ranks(lambda part: read_signatures(inputs, part).defects, _split_rows(rows), "batch of images")
    return _name_defects(np.concatenate(parts))


def _has_pixels(inputs: Inputs) -> bool:
    return bool(inputs.images) and min(inputs.images["train"].size or [_MIN_SIDE]) >= _MIN_SIDE


def _name_defects(defects: np.ndarray) -> dict[int, str]:
    return {index: DEFECTS[defects[index]] for index in np.flatnonzero(defects).tolist()}


def _split_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Parts of `rows` [N], equally many for each rank."""
    world_size = get_world_size()
    return np.array_split(rows, world_size * math.ceil(len(rows) / _IMAGES_PER_TASK / world_size))


def _compare_all(inputs: Inputs, rows: np.ndarray, points: ShardedPoints) -> tuple[_Links, np.ndarray]:
    """Read every image, since an encoder may put a thumbnail far from its original. Also returns the defects [N]."""
    parts = map_over_ranks(partial(read_signatures, inputs), _split_rows(rows), "batch of images")
    signatures = Signatures(*map(np.concatenate, zip(*parts, strict=True)))

    # One of each set of equal images is enough, and the others would crowd its neighbours out.
    equal = _link_equal(signatures.digests)
    distinct = np.delete(np.arange(len(rows)), equal[0][:, 1])
    if len(distinct) < 2:
        return equal, signatures.defects
    matcher = Matcher(signatures.pixels[distinct], signatures.sizes[distinct])
    _, by_embedding = all_nearest(points[torch.from_numpy(distinct)], _CANDIDATES_BY_EMBEDDING)
    distances, by_pixels = all_nearest(matcher.descriptors(), ORDINARY_RANK)
    ends = torch.cat([by_embedding, by_pixels[:, :_CANDIDATES_BY_PIXELS]], 1).numpy()
    starts = np.arange(len(ends)).repeat(ends.shape[1])
    pairs, _ = _drop_repeats(np.stack([starts, ends.ravel()], 1))

    tasks = torch.from_numpy(pairs).split(_PAIRS_PER_TASK)
    correlations = torch.cat(map_over_ranks(matcher.correlate, tasks, "batch of pairs"))
    return _join_links([equal, (distinct[pairs], _to_similarities(correlations, pairs, distances))]), signatures.defects


def _compare_close(inputs: Inputs, rows: np.ndarray, points: ShardedPoints) -> tuple[_Links, np.ndarray]:
    """Read only the images whose embeddings are close. Also returns the defects [N] among those."""
    close, _ = close_pairs(points, _CANDIDATES_AMONG_MANY, _MAX_CANDIDATE_RATIO)
    candidates, _ = _drop_repeats(close.numpy())
    # A group's pairs stay together, so that most images are read once.
    candidates = candidates[_label_components(candidates, len(rows))[candidates[:, 0]].argsort(kind="stable")]

    def compare(batch: np.ndarray) -> tuple[_Links, np.ndarray, np.ndarray]:
        members, pairs = np.unique(batch, return_inverse=True)
        pairs = pairs.reshape(-1, 2)
        signatures = read_signatures(inputs, rows[members])
        matcher = Matcher(signatures.pixels, signatures.sizes)
        distances, _ = nearest(matcher.descriptors(), torch.arange(len(members)), ORDINARY_RANK)
        differs = signatures.digests[pairs[:, 0]] != signatures.digests[pairs[:, 1]]
        correlations = torch.ones(len(pairs))
        for chunk in torch.from_numpy(np.flatnonzero(differs)).split(_PAIRS_PER_TASK):
            correlations[chunk] = matcher.correlate(torch.from_numpy(pairs)[chunk])
        return (batch, _to_similarities(correlations, pairs, distances)), members, signatures.defects

    size = _IMAGES_PER_TASK // 2
    tasks = [candidates[start : start + size] for start in range(0, len(candidates), size)]
    defects = np.zeros(len(rows), np.uint8)
    links = []
    for batch_links, members, batch_defects in map_over_ranks(compare, tasks, "batch of pairs"):
        links.append(batch_links)
        defects[members] = batch_defects
    return _join_links(links), defects


def _to_similarities(correlations: Tensor, pairs: np.ndarray, distances: Tensor) -> np.ndarray:
    """[P], from the `correlations` [P] of `pairs` [P, 2], and each descriptor's `distances` [N, 12] to its nearest."""
    ordinary = distances[:, -1]
    if distances.shape[1] < ORDINARY_RANK:
        ordinary = torch.full_like(ordinary, _DEFAULT_ORDINARY)
    # Keep a floor, in case every neighbour is a copy.
    ordinary = ordinary.clamp(max(_MIN_FRACTION_OF_TYPICAL * ordinary.median().item(), _MIN_ORDINARY), 1)
    return (1 - (1 - correlations) / ordinary[pairs].amin(1)).clamp(max=1).numpy()


def _link_equal(values: np.ndarray) -> _Links:
    """Pair each of `values` [N, ...] with the first that equals it."""
    _, first, which = np.unique(values, return_index=True, return_inverse=True, axis=0)
    pairs = np.stack([first[which.ravel()], np.arange(len(values))], 1)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return pairs, np.ones(len(pairs))


def _join_links(links: list[_Links]) -> _Links:
    pairs = np.concatenate([np.empty((0, 2), int), *(pairs for pairs, _ in links)])
    return pairs, np.concatenate([np.empty(0), *(similarities for _, similarities in links)])


def _drop_repeats(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted `pairs` [P, 2] without repeats and with the lower index first, and where each first occurs."""
    pairs = np.sort(pairs, axis=1)
    _, first = np.unique(pairs[:, 0] << 32 | pairs[:, 1], return_index=True)
    return pairs[first], first


def _label_components(pairs: np.ndarray, count: int) -> np.ndarray:
    """The connected component [count] of each node, in the graph with the edges `pairs` [P, 2]."""
    graph = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), (count, count))
    component: np.ndarray = connected_components(graph, directed=False)[1]
    return component
