"""A draw that is even over concepts, by hierarchical k-means with resampling (Vo et al. 2024, arXiv:2405.15613).

k-means gives a large kind many *cells*. Clustering the cells' centroids, each counted once, evens that out a little at
every level. The paper draws equally from the top level, which is even only if that has about one cluster for each kind.
Here nobody has to know their number: at every level, clusters that are alike share one cluster's weight, and a cell's
weight is the geometric mean over the levels of several trees.

Only the assignment to a bounded number of cells sees every row. The fits are in float64, since one near tie that rounds
the other way on another number of ranks would give another subset.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from equipart.assign import nearest_centroid, spherical_kmeans
from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.embed import StoredFeatures, concatenate
from equipart.distributed import all_reduce, generalized_all_gather, get_rank, get_world_size, on_rank0, share
from equipart.distributed.groups import acting_alone
from equipart.distributed.stop import progress

_MAX_CELLS = 4096
_ROWS_PER_CELL = 5  # in a set that is too small for that many
_SAMPLED_PER_CELL = 8
_ITERS = 6
_BRANCHES = 3
_MIN_CLUSTERS = 16  # of a level. Fewer would merge kinds.
_RESAMPLINGS = 1  # More were no better.
_RESAMPLED_PER_CLUSTER = 2
_TREES = 4
_REACH = 0.3  # of the mean distance between clusters: how far apart two can be, and still be alike
_SHARING_ROUNDS = 10
_CORRECTED_LEVEL = 2  # Below it, the noise in a wide kind would pass for several kinds.
_CORRECTIONS = 2
_MIN_DISTANCE = 1e-12

Space = Callable[[Tensor], Tensor]  # features [B, D] -> unit vectors [B, E], each by itself


def draw_balanced(features: StoredFeatures, space: Space, n: int, seed: int, device: torch.device) -> np.ndarray:
    """`n` of the `features.rows`, ascending: [n]. Collective."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "only .* clusters are occupied")
        cells, sums = _find_cells(features, space, seed, device)
        return features.rows[on_rank0(_draw, cells, sums, n, seed)]


def _find_cells(features: StoredFeatures, space: Space, seed: int, device: torch.device) -> tuple[np.ndarray, Tensor]:
    """Each row's cell [N], and the sum of the rows in each cell, [C, E] on the CPU. No cell is empty. Collective."""
    count = len(features.rows)
    k = min(max(count // _ROWS_PER_CELL, _MIN_CLUSTERS), _MAX_CELLS, count)
    generator = np.random.default_rng([seed, 0])

    def fit_and_assign(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, Tensor]:
        own = np.sort(sample)[share(len(sample), get_rank(), get_world_size())]
        points = concatenate((space(chunk.values).double() for chunk in features.chunks(device, own)), len(own))
        return _assign(features, space, spherical_kmeans(points, k, _ITERS, seed=seed)[0].float())

    size = _SAMPLED_PER_CELL * _MAX_CELLS
    cells, cosines, sums = fit_and_assign(generator.choice(count, min(size, count), replace=False))
    if count > size:
        # A kind that the sample has missed lies at the rim of other kinds' cells, so half of the next is from there.
        places = np.minimum(_places(cells, cosines), _places(cells, generator.random(count)))
        cells, _, sums = fit_and_assign(places.argsort(kind="stable")[:size])
    occupied, cells = np.unique(cells, return_inverse=True)
    return cells, sums[occupied]


def _assign(features: StoredFeatures, space: Space, centroids: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Each row's nearest of `centroids` [K, E] and its cosine, both [N], and the rows' sums [K, E]. Collective."""
    sums = torch.zeros_like(centroids, dtype=torch.float64)
    own = []
    for chunk in features.chunks(centroids.device, is_shared=True):
        points = space(chunk.values)
        cells, cosines = nearest_centroid(points, centroids)
        sums.index_add_(0, cells, points.double())
        own.append((chunk.rows, cells.cpu().numpy(), cosines.cpu().numpy()))
    all_reduce(sums)
    parts = [part for theirs in generalized_all_gather(own) for part in theirs]
    rows, all_cells, all_cosines = map(np.concatenate, zip(*parts, strict=True))
    order = rows.argsort()
    return all_cells[order], all_cosines[order], sums.cpu()


@acting_alone()
def _draw(cells: np.ndarray, sums: Tensor, n: int, seed: int) -> np.ndarray:
    """The indices [n] of random rows, as many from each of their `cells` [N] as its weight calls for."""
    generator = np.random.default_rng([seed, 1])
    trees = [_build_tree(unit_rows(sums), generator) for _ in progress(range(_TREES), "clustering the cells: tree")]
    by_level = [_weigh_cells(sums, tree[:depth]) for tree in trees for depth in range(1, len(tree) + 1)]
    by_level += [_weigh_cells(sums, [])] * _TREES
    sizes = np.bincount(cells)
    weights = np.exp(np.log(by_level).mean(0))
    quotas = _fill(n, weights, sizes)

    # A kind loses where the levels disagree about its cells, or where cells run out. Measure that, and give it back.
    groups = [_trace(len(sizes), tree[:_CORRECTED_LEVEL])[-1] for tree in trees]
    distances = [_measure_distances(sums, each) for each in groups]
    for _ in range(_CORRECTIONS):
        pairs = zip(distances, groups, strict=True)
        densities = [_measure_density(between, np.bincount(each, quotas))[each] for between, each in pairs]
        weights /= np.exp(np.log(densities).mean(0))
        quotas = _fill(n, weights, sizes)

    # Fractions are rounded along a tree, so that a kind's many small ones add up to what it is due.
    order = np.lexsort(_trace(len(sizes), trees[0]))
    counts = quotas.astype(np.int64)
    ends = (quotas - counts)[order].cumsum()
    counts[order[ends[:-1].searchsorted(np.arange(n - counts.sum()) + generator.random(), side="right")]] += 1
    return np.flatnonzero(_places(cells, generator.random(len(cells))) < counts[cells])


def _build_tree(points: Tensor, generator: np.random.Generator) -> list[np.ndarray]:
    """For each level from the bottom, the parent of each cluster below it. The lowest are the unit `points` [C, E]."""
    tree = []
    while (k := len(points) // _BRANCHES) >= _MIN_CLUSTERS:
        sample = points
        for _ in range(1 + _RESAMPLINGS):
            centroids, _, _ = spherical_kmeans(sample, min(k, len(sample)), _ITERS, seed=int(generator.integers(2**32)))
            parents, cosines = (each.numpy() for each in nearest_centroid(points, centroids))
            # Resampling: the next fit sees equally many points of each cluster, the most central ones.
            sample = points[torch.from_numpy(_places(parents, -cosines.astype(np.float32)) < _RESAMPLED_PER_CLUSTER)]
        occupied, parents = np.unique(parents, return_inverse=True)
        points = centroids[occupied]
        tree.append(parents)
    return tree


def _trace(count: int, tree: list[np.ndarray]) -> list[np.ndarray]:
    """Each of `count` cells' own number [C], and then its cluster [C] at each level."""
    path = [np.arange(count)]
    for parents in tree:
        path.append(parents[path[-1]])
    return path


def _weigh_cells(sums: Tensor, tree: list[np.ndarray]) -> np.ndarray:
    """Weights [C] for the cells with these `sums` [C, E], under which the top level is about equally dense all over."""
    distances = _measure_distances(sums, _trace(len(sums), tree)[-1])
    weights = np.ones(len(distances))
    for _ in range(_SHARING_ROUNDS):
        weights /= _measure_density(distances, weights)
    for parents in reversed(tree):
        weights = (weights / np.bincount(parents))[parents]
    return weights


def _measure_distances(sums: Tensor, clusters: np.ndarray) -> Tensor:
    """Between the means of K `clusters` [C] of the cells with these `sums` [C, E]: [K, K]."""
    totals = sums.new_zeros(clusters.max() + 1, sums.shape[1]).index_add_(0, torch.from_numpy(clusters), sums)
    centres = unit_rows(totals)
    return (centres @ centres.T).neg_().add_(1).clamp_(min=_MIN_DISTANCE).fill_diagonal_(_MIN_DISTANCE)


def _measure_density(distances: Tensor, weights: np.ndarray) -> np.ndarray:
    """How much [K] of the `weights` [K] lies in each cluster and in those like it, by their `distances` [K, K]."""
    masses = torch.from_numpy(weights)
    # The mean is weighted too, or it would be that within the largest kind.
    reach = _REACH * (masses @ distances @ masses) / masses.sum() ** 2
    return ((distances / -reach).exp_() @ masses).numpy()


def _fill(n: int, weights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Quotas [C] that add up to `n`, in proportion to the `weights` [C] as far as the `sizes` [C] allow."""
    order = (sizes / weights).argsort()  # in which the cells run out
    left = n - (sizes[order].cumsum() - sizes[order])
    level = (left / weights[order][::-1].cumsum()[::-1]).max()
    quotas: np.ndarray = np.minimum(level * weights, sizes)
    return quotas


def _places(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each item's place [N], from 0, among those of its one of `groups` [N], by rising `keys` [N]."""
    order = np.lexsort((keys, groups))
    sizes = np.bincount(groups)
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
    return places
