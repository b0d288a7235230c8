"""From features to centroids, for `cluster`, the estimator, runs and `eval`.

Rank 0 chooses the feature spaces, learns the projection and finds the clusters, all in a sample of bounded size. Then
all ranks refine the centroids on as many features as fit in memory.
"""

import heapq
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.assign import spherical_kmeans
from equipart.clusters.embed import Features, StoredFeatures, concatenate
from equipart.clusters.fit.candidates import improve_clusters
from equipart.clusters.fit.choose_k import Choice, choose_k, initial_values, separation
from equipart.clusters.fit.spaces import add_memberships, choose_blend, fit_projection
from equipart.clusters.model import ClusterModel, PointCentres, unfitted_model
from equipart.distributed import all_reduce, get_rank, get_world_size, on_rank0, share
from equipart.distributed.groups import acting_alone
from equipart.distributed.stop import progress
from equipart.errors import InputError
from equipart.models import Head

MethodName = Literal["auto", "neighbours", "kmeans"]
MetricName = Literal["auto", "cosine", "euclidean"]

_SAMPLE_SIZE = 10_000
_SAMPLES_PER_CLUSTER = 10
_MAX_PROJECTION_SAMPLES = 20_000
_COMPARISON_SAMPLE_SIZE = 3_000
_BLEND_SAMPLE_SIZE = 4_000
_FINAL_SAMPLE_VALUES = 2**27  # 512 MiB of embeddings

_ITERS = 50
_FINAL_ITERS = 20
_LARGE_K_ITERS = 3
_CELL_ITERS = 10
_EUCLIDEAN_ITERS = 100
_MAX_RESTARTS = 20
_MAX_DIFFUSION_RESTARTS = 60  # With fewer, some seeds miss the optimum of a map.
_RESTART_BUDGET = 1000  # restarts x K: with many clusters, the luck of a start averages out

MAX_GRAPH_K = 200  # The cost of diffusion is quadratic in K.
_MIN_DIFFUSION_CLUSTER_SIZE = 25  # Smaller clusters lose accuracy, since so many neighbours lie outside them.
_MIN_TWO_LEVEL_K = 2000
# Under `auto`, there is no projection if there are too few features to learn from, or if k-means separates them
# cleanly: whitening would then only raise the noise inside a large group above the gaps to the rare ones.
_MIN_PROJECTION_SAMPLES = 100
_CLEAN_SEPARATION = 0.5
_MIN_VARIANCE = 1e-10

_MAX_EUCLIDEAN_DIM = 10
_PROBED_ROWS = 10_000
_UNIT_TOLERANCE = 0.01  # leaves room for 16-bit rounding


@dataclass(frozen=True)
class FitOptions:
    method: MethodName
    seed: int
    device: torch.device
    is_euclidean: bool = False


def fit_clusters(
    train: StoredFeatures, k: int, options: FitOptions, *, head: Head | None = None, start: ClusterModel | None = None
) -> ClusterModel:
    """Fit `k` clusters to the training features, or to the output of `head`. The model has no encoder. Collective.

    Cluster 0 is the largest. With `start`, its clusters move to follow the features instead, and keep their numbers
    and their projection.
    """
    with _allow_empty_clusters():
        if options.is_euclidean:
            model, sizes = on_rank0(_fit_points, train, k, options, start)
            model.to(options.device)
        else:
            first = on_rank0(_fit_sample, train, k, options, head) if start is None else start
            model = unfitted_model(None, head, first.projection, first.blend).to(options.device)
            model.centroids, sizes = _refine(train, k, options, model, first.centroids)
    if start is None:
        model.renumber(sizes.argsort(descending=True, stable=True))
    return model


def fit_shards(
    shard: Features,
    k: int,
    options: FitOptions,
    head: Head | None,
    group: ProcessGroup | None,
    *,
    plain_restarts: int | None,
) -> ClusterModel:
    """As `fit_clusters`, for a run, in which each rank of `group` holds its own `shard` of the features. Collective.

    With `plain_restarts`, it is plain k-means with that many starts. Without, rank 0 gathers the features and fits.
    """
    if head is not None:
        outputs = (head(chunk.values) for chunk in shard.chunks(group))
        shard = Features(shard.rows, concatenate(outputs, len(shard.rows)))
    if plain_restarts is None:
        matrix = shard.gather_values(group)
        fit_alone = acting_alone()(fit_clusters)
        model = on_rank0(lambda: fit_alone(StoredFeatures.from_matrix(matrix), k, options).cpu()).to(shard.values)
        model.head = head
        return model
    centroids, clusters, _ = spherical_kmeans(
        shard.values, k, _ITERS, group=group, seed=options.seed, restarts=plain_restarts
    )
    sizes = clusters.bincount(minlength=k)
    all_reduce(sizes, group=group)
    return ClusterModel(None, head, centroids[sizes.argsort(descending=True, stable=True)])


@acting_alone()
def compare_k(
    train: StoredFeatures, values: list[int] | None, options: FitOptions, head: Head | None = None, fewest: int = 0
) -> Choice:
    """Compare `values` of K, or search for the best from `fewest` up. It works in this process alone."""
    candidates = values or initial_values(len(train.rows))
    if values is None:
        candidates = sorted({max(k, min(fewest, len(train.rows) // 2)) for k in candidates})
    candidates = [k for k in candidates if k >= fewest] or candidates[-1:]
    size = max(_COMPARISON_SAMPLE_SIZE, 2 * _SAMPLES_PER_CLUSTER * max(candidates))
    with _allow_empty_clusters():
        if options.is_euclidean:
            points = sample_features(train, size, options)
            sample = PointCentres(points, points.new_zeros(())).lift(points)
        else:
            sample = sample_features(train, size, options, _fit_space(train, candidates, options, head).embed)
        return choose_k(sample, candidates, refine=values is None, seed=options.seed)


def is_euclidean(metric: MetricName, method: str, matrix: np.ndarray) -> bool:
    """Under `auto`, whether `matrix` [N, D] has few dimensions, and rows that are not all unit vectors."""
    if metric == "euclidean" and method == "neighbours":
        raise InputError("the method neighbours compares directions; with the Euclidean metric, leave it out")
    if metric != "auto":
        return metric == "euclidean"
    if method == "neighbours" or matrix.shape[1] > _MAX_EUCLIDEAN_DIM:
        return False
    rows = matrix[:: len(matrix) // _PROBED_ROWS + 1].astype(np.float64)
    lengths = np.hypot.reduce(rows, axis=1, initial=0)
    lengths = lengths[np.isfinite(lengths) & (lengths > 0)]
    return not (len(lengths) and np.allclose(lengths, 1, atol=_UNIT_TOLERANCE))


def first_sample_size(k: int) -> int:
    """Of the sample in which `k` clusters are sought."""
    return max(_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * k)


def sample_features(
    train: StoredFeatures, size: int, options: FitOptions, embed: Callable[[Tensor], Tensor] = lambda values: values
) -> Tensor:
    """A seeded sample [at most `size`, D], which `embed` maps chunk by chunk."""
    return read_embedded(train, sample_indices(len(train.rows), size, options.seed), options, embed)


@acting_alone()
def _fit_sample(train: StoredFeatures, k: int, options: FitOptions, head: Head | None) -> ClusterModel:
    """The model that all ranks refine, on the CPU. With very many clusters, it leaves the centroids to them."""
    model = _fit_space(train, [k], options, head)
    projection = model.projection
    if k < _MIN_TWO_LEVEL_K:
        sample = sample_features(train, first_sample_size(k), options, model.embed)
        restarts = _count_restarts(k, _MAX_RESTARTS)
        model.centroids, clusters, _ = spherical_kmeans(sample, k, _ITERS, seed=options.seed, restarts=restarts)
        if projection is not None and 1 < k <= min(MAX_GRAPH_K, len(sample) // _MIN_DIFFUSION_CLUSTER_SIZE):
            restarts = _count_restarts(k, _MAX_DIFFUSION_RESTARTS)
            clusters = improve_clusters(sample, clusters, k, restarts=restarts, seed=options.seed)
            model.projection = None
            unprojected = sample_features(train, first_sample_size(k), options, model.embed)
            model.projection = add_memberships(projection, unprojected, clusters, k)
            model.centroids = F.normalize(F.one_hot(clusters, k).T.to(unprojected) @ model.projection(unprojected))
    model.head = None  # Every rank has its own, which must stay on its device.
    return model.cpu()


def _fit_space(train: StoredFeatures, ks: list[int], options: FitOptions, head: Head | None) -> ClusterModel:
    """A model without centroids: the blend and the projection in which to seek one of these numbers of clusters."""
    model = unfitted_model(None, head)
    if head is None:
        sample = sample_features(train, _BLEND_SAMPLE_SIZE, options)
        model.blend = choose_blend(sample, statistics.median_low(ks), options.seed)
        model.to(options.device)

    min_samples = _MIN_PROJECTION_SAMPLES if options.method == "auto" else 2
    if options.method == "kmeans" or len(train.rows) < min_samples:
        return model
    sample = sample_features(train, min(first_sample_size(max(ks)), _MAX_PROJECTION_SAMPLES), options, model.embed)
    if sample.var(0).sum() < _MIN_VARIANCE:  # Centring equal rows would leave nothing to cluster.
        return model
    if options.method != "auto" or not _is_cleanly_separated(sample, ks, options.seed):
        model.projection = fit_projection(sample)
    return model


def _is_cleanly_separated(sample: Tensor, ks: list[int], seed: int) -> bool:
    """Whether k-means parts the unit vectors `sample` [N, E] well, for any of these numbers of clusters."""
    size = max(_COMPARISON_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * max(ks))
    sample = sample[torch.from_numpy(sample_indices(len(sample), size, seed))]
    fits = (spherical_kmeans(sample, k, seed=seed)[0] for k in ks if k < _MIN_TWO_LEVEL_K)
    return any(separation(sample, centroids) >= _CLEAN_SEPARATION for centroids in fits)


def _refine(
    train: StoredFeatures, k: int, options: FitOptions, model: ClusterModel, centroids: Tensor
) -> tuple[Tensor, Tensor]:
    """k-means on all ranks in `model`'s space, from `centroids` [K, E] unless empty. Gives those and the sizes [K]."""
    dim = sample_features(train, 1, options, model.embed).shape[1]
    indices = sample_indices(len(train.rows), max(first_sample_size(k), _FINAL_SAMPLE_VALUES // dim), options.seed)
    points = read_embedded(train, indices[share(len(indices), get_rank(), get_world_size())], options, model.embed)
    if not len(centroids):
        centroids = two_level_kmeans(points, k, options.seed)

    # An iteration reseeds only so many empty clusters, and a large K gets few. So go on while that fills more.
    iterations = _LARGE_K_ITERS if k >= _MIN_TWO_LEVEL_K else _FINAL_ITERS
    occupied_before = 0
    while True:
        centroids, clusters, _ = spherical_kmeans(points, k, iterations, init=centroids)
        sizes = clusters.bincount(minlength=k)
        all_reduce(sizes)
        occupied = int(sizes.count_nonzero())
        if occupied == k or occupied <= occupied_before:
            return centroids, sizes
        occupied_before = occupied


def two_level_kmeans(points: Tensor, k: int, seed: int) -> Tensor:
    """Centroids [K, E] for all ranks' unit `points` [N, E], of which there are at least `k`. Collective.

    About sqrt(K) coarse cells are each clustered alone, so a point is compared with 2 sqrt(K) centroids in place of K.
    """
    num_cells = math.isqrt(k)
    _, cells, cosines = spherical_kmeans(points, num_cells, _CELL_ITERS, seed=seed)
    totals = torch.zeros(num_cells, 2, dtype=torch.float64, device=points.device)
    totals.index_add_(0, cells, torch.stack([torch.ones_like(cosines), 1 - cosines], dim=1).double())
    all_reduce(totals)
    sizes, spreads = totals.T.tolist()

    centroids = []
    for cell, count in enumerate(progress(_apportion(k, sizes, spreads), "splitting coarse cluster", group=None)):
        if count:
            centroids.append(spherical_kmeans(points[cells == cell], count, _CELL_ITERS, seed=seed)[0])
    return torch.cat(centroids)


def _apportion(k: int, sizes: list[float], spreads: list[float]) -> list[int]:
    """Share out `k` centroids in proportion to the cells' `spreads`: at least one, and at most one for each point."""
    counts = [int(size > 0) for size in sizes]
    claims = [(-spread, cell) for cell, spread in enumerate(spreads) if sizes[cell] > 1]
    heapq.heapify(claims)
    for _ in range(k - sum(counts)):
        _, cell = heapq.heappop(claims)
        counts[cell] += 1
        if counts[cell] < sizes[cell]:
            heapq.heappush(claims, (-spreads[cell] / counts[cell], cell))
    return counts


def _fit_points(
    train: StoredFeatures, k: int, options: FitOptions, start: ClusterModel | None
) -> tuple[ClusterModel, Tensor]:
    """Euclidean k-means, from the centres of `start` if it is given. The model is on the CPU. Also gives sizes [K]."""
    from sklearn.cluster import KMeans  # Slow to import, and only needed here.

    def run_kmeans(size: int, init: np.ndarray | str, restarts: int = 1) -> KMeans:
        seed = options.seed % 2**32
        kmeans = KMeans(k, init=init, n_init=restarts, max_iter=_EUCLIDEAN_ITERS, random_state=seed, copy_x=False)
        return kmeans.fit(sample_features(train, size, options).cpu().double().numpy())

    if start is not None and start.points is not None:
        centres = start.points.centres.cpu().double().numpy()
    else:
        centres = run_kmeans(first_sample_size(k), "k-means++", _count_restarts(k, _MAX_RESTARTS)).cluster_centers_
    # Half as many values as of embeddings, since these are float64.
    kmeans = run_kmeans(max(first_sample_size(k), _FINAL_SAMPLE_VALUES // (2 * centres.shape[1])), centres)
    spread = torch.tensor(np.sqrt(kmeans.inertia_ / len(kmeans.labels_)))
    points = PointCentres(torch.from_numpy(kmeans.cluster_centers_), spread)
    model = ClusterModel(None, None, points.lift(points.centres), points=points)
    return model, torch.from_numpy(np.bincount(kmeans.labels_, minlength=k))


def read_embedded(
    train: StoredFeatures,
    indices: np.ndarray,
    options: FitOptions,
    embed: Callable[[Tensor], Tensor] = lambda values: values,
) -> Tensor:
    """The features [len(`indices`), D], which `embed` maps chunk by chunk."""
    return concatenate((embed(chunk.values) for chunk in train.chunks(options.device, indices)), len(indices))


def sample_indices(total: int, size: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(total, min(size, total), replace=False))


def _count_restarts(k: int, most: int) -> int:
    return max(1, min(most, _RESTART_BUDGET // k))


@contextmanager
def _allow_empty_clusters() -> Iterator[None]:
    """They are to be expected in a trial, and the caller sees those of the result."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield
