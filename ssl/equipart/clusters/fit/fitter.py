"""From stored features to a model. One rank finds the clusters in a bounded sample, and all ranks refine them."""

import heapq
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.assign import spherical_kmeans
from equipart.clusters.embed import StoredFeatures, concatenate
from equipart.clusters.fit.candidates import best_clusters
from equipart.clusters.fit.choose_k import Choice, choose_k, initial_values, separation
from equipart.clusters.fit.projection import fit_projection, with_memberships
from equipart.clusters.fit.spaces import choose_blend
from equipart.clusters.model import Blend, ClusterModel, PointCentres, point_model, unfitted_model
from equipart.common.console import ProgressDisplay
from equipart.distributed import all_reduce, get_rank, get_world_size, on_rank0, share
from equipart.models import Head

MethodName = Literal["auto", "neighbours", "kmeans"]
T = TypeVar("T")

_SAMPLE_SIZE = 10_000
_SAMPLES_PER_CLUSTER = 10
_MAX_PROJECTION_SAMPLES = 20_000
_COMPARISON_SAMPLE_SIZE = 3_000
_BLEND_SAMPLE_SIZE = 4_000
_FINAL_SAMPLE_VALUES = 2**27  # 512 MiB of embeddings
_ITERS = 50
_FINAL_ITERS = 20
_MAX_RESTARTS = 20
_MAX_DIFFUSION_RESTARTS = 60  # With fewer, some seeds miss the optimum of a map.
_RESTART_BUDGET = 1000  # restarts x K: with many clusters, the luck of a start averages out
_MAX_DIFFUSION_K = 200  # Its cost is quadratic in K.
_MIN_DIFFUSION_CLUSTER_SIZE = 25  # Smaller clusters lose accuracy, since so many neighbours lie outside them.
_MIN_TWO_LEVEL_K = 2000
_LARGE_K_ITERS = 3
# Under `auto`, there is no projection if there are too few features to learn from, or if k-means separates them
# cleanly: whitening would then only raise the noise inside a large group above the gaps to the rare ones.
_MIN_PROJECTION_SAMPLES = 100
_CLEAN_SEPARATION = 0.5
_MIN_VARIANCE = 1e-10


@dataclass(frozen=True)
class Fitter:
    """Its models have the `head` and no encoder. If it `is_shared`, every rank must make the same calls."""

    features: StoredFeatures
    num_train: int  # The first this many features are learnt from.
    head: Head | None
    method: MethodName
    seed: int
    device: torch.device
    lone_group: ProcessGroup | None  # Under a process group, it holds just rank 0.
    is_shared: bool = False
    is_euclidean: bool = False
    blend: Blend | None = None  # The public methods find it themselves.

    def choose_k(self, values: list[int] | None) -> Choice:
        """Compare `values` of K, or search for the best."""
        candidates = values or initial_values(self.num_train)
        size = max(_COMPARISON_SAMPLE_SIZE, 2 * _SAMPLES_PER_CLUSTER * max(candidates))
        fitter = self._with_blend(statistics.median_low(candidates))

        def compare() -> Choice:
            if self.is_euclidean:
                points = self._sample(size)
                sample = PointCentres(points, points.new_zeros(())).lift(points)
            else:
                sample = fitter._embedded_sample(size, fitter._fit_projection(candidates))
            return choose_k(sample, candidates, refine=values is None, seed=self.seed, group=self.lone_group)

        return self._on_one_rank(compare)

    def fit(self, k: int) -> ClusterModel:
        """`k` clusters, in the order of falling size."""
        if self.is_euclidean:
            model, sizes = self._fit_points(k, None)
        else:
            fitter = self._with_blend(k)
            projection, centroids = self._on_one_rank(lambda: fitter._fit_sample(k))
            model, sizes = fitter._refine(k, projection, centroids)
        model.renumber(sizes.argsort(descending=True, stable=True))
        return model

    def resume(self, stored: ClusterModel) -> ClusterModel:
        """The clusters of `stored`, with their numbers and their projection, moved to follow the features."""
        k = len(stored.centroids)
        if stored.points is not None:
            return self._fit_points(k, stored.points.centres)[0]
        return replace(self, blend=stored.blend)._refine(k, stored.projection, stored.centroids)[0]

    def first_sample(self, k: int) -> Tensor:
        """The features [N, D] in which `k` clusters are sought."""
        return self._sample(_first_sample_size(k))

    def _with_blend(self, k: int) -> Self:
        """With the feature spaces chosen in which to seek `k` clusters."""
        if self.head is not None or self.is_euclidean:
            return self

        def choose() -> Blend | None:
            blend = choose_blend(self._sample(_BLEND_SAMPLE_SIZE), k, self.seed)
            return blend and blend.cpu()

        blend = self._on_one_rank(choose)
        return replace(self, blend=blend and blend.to(self.device))

    def _fit_sample(self, k: int) -> tuple[Head | None, Tensor | None]:
        """The projection if one is used, and centroids [K, E] unless K calls for all ranks. On the CPU."""
        projection = self._fit_projection([k])
        if k >= _MIN_TWO_LEVEL_K:
            return projection and projection.cpu(), None
        sample = self._embedded_sample(_first_sample_size(k), projection)
        group = self.lone_group
        restarts = _restarts(k, _MAX_RESTARTS)
        centroids, clusters, _ = spherical_kmeans(sample, k, _ITERS, seed=self.seed, restarts=restarts, group=group)
        if projection is None or not 1 < k <= min(_MAX_DIFFUSION_K, len(sample) // _MIN_DIFFUSION_CLUSTER_SIZE):
            return projection and projection.cpu(), centroids.cpu()

        restarts = _restarts(k, _MAX_DIFFUSION_RESTARTS)
        clusters = best_clusters(sample, clusters, k, restarts=restarts, seed=self.seed, group=group)
        sample = self._embedded_sample(_first_sample_size(k), None)
        projection = with_memberships(projection, sample, clusters, k)
        sums = F.one_hot(clusters, k).T.to(sample) @ projection(sample)
        return projection.cpu(), F.normalize(sums).cpu()

    def _refine(self, k: int, projection: Head | None, start: Tensor | None) -> tuple[ClusterModel, Tensor]:
        """k-means on as many features as fit in memory, from the centroids `start` [K, E]. Also gives sizes [K]."""
        model = unfitted_model(None, self.head, projection, self.blend).to(self.device)
        group = None if self.is_shared else self.lone_group
        dim = model.embed(self._sample(1)).shape[1]
        indices = self._sample_indices(self.num_train, max(_first_sample_size(k), _FINAL_SAMPLE_VALUES // dim))
        shard = self._read(indices[share(len(indices), get_rank(group), get_world_size(group))], model.embed)

        iterations = _LARGE_K_ITERS if k >= _MIN_TWO_LEVEL_K else _FINAL_ITERS
        with _allowing_empty_clusters():
            if start is None:
                start = two_level_kmeans(shard, k, seed=self.seed, group=group)
            model.centroids, sizes = _iterate_until_occupied(shard, start, iterations, group)
        return model, sizes

    def _fit_points(self, k: int, start: Tensor | None) -> tuple[ClusterModel, Tensor]:
        """Euclidean k-means, from the centres `start` [K, D] if there are any. Also gives sizes [K]."""

        def fit() -> tuple[PointCentres, Tensor]:
            centres = start
            if centres is None:
                first, _ = fit_centres(self.first_sample(k), k, restarts=_restarts(k, _MAX_RESTARTS), seed=self.seed)
                centres = first.centres
            # Halved, since they are clustered in float64.
            size = max(_first_sample_size(k), _FINAL_SAMPLE_VALUES // (2 * centres.shape[1]))
            return fit_centres(self._sample(size), k, start=centres)

        points, sizes = self._on_one_rank(fit)
        return point_model(points).to(self.device), sizes

    def _fit_projection(self, candidates: list[int]) -> Head | None:
        """None if the method, or the features with these values of K, call for no projection."""
        min_samples = _MIN_PROJECTION_SAMPLES if self.method == "auto" else 2
        if self.method == "kmeans" or self.num_train < min_samples:
            return None
        sample = self._embedded_sample(min(_first_sample_size(max(candidates)), _MAX_PROJECTION_SAMPLES), None)
        if sample.var(0).sum() < _MIN_VARIANCE:  # Centring equal rows would leave nothing to cluster.
            return None
        if self.method == "auto":
            size = max(_COMPARISON_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * max(candidates))
            subsample = sample[torch.from_numpy(self._sample_indices(len(sample), size))]
            for k in (k for k in candidates if k < _MIN_TWO_LEVEL_K):
                centroids, _, _ = spherical_kmeans(subsample, k, seed=self.seed, group=self.lone_group)
                if separation(subsample, centroids) >= _CLEAN_SEPARATION:
                    return None
        return fit_projection(sample)

    def _on_one_rank(self, function: Callable[[], T]) -> T:
        with _allowing_empty_clusters():
            return on_rank0(function) if self.is_shared else function()

    def _sample(self, size: int) -> Tensor:
        """A seeded sample [at most `size`, D] of the training features."""
        return self._read(self._sample_indices(self.num_train, size), lambda features: features)

    def _embedded_sample(self, size: int, projection: Head | None) -> Tensor:
        """The embeddings [at most `size`, E] of that sample."""
        model = unfitted_model(None, self.head, projection, self.blend)
        return self._read(self._sample_indices(self.num_train, size), model.embed)

    def _read(self, indices: np.ndarray, transform: Callable[[Tensor], Tensor]) -> Tensor:
        chunks = self.features.chunks(self.device, indices)
        return concatenate((transform(chunk.values) for chunk in chunks), len(indices))

    def _sample_indices(self, total: int, size: int) -> np.ndarray:
        return np.sort(np.random.default_rng(self.seed).choice(total, min(size, total), replace=False))


def _iterate_until_occupied(
    points: Tensor, centroids: Tensor, iterations: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Centroids [K, E] and sizes [K] for all ranks' `points` [N, E]. `iterations` repeat while they fill clusters.

    An iteration reseeds only so many empty clusters, and a large K gets few iterations.
    """
    k = len(centroids)
    occupied_before = 0
    while True:
        centroids, clusters, _ = spherical_kmeans(points, k, iterations, init=centroids, group=group)
        sizes = clusters.bincount(minlength=k)
        all_reduce(sizes, group=group)
        occupied = int(sizes.count_nonzero())
        if occupied == k or occupied <= occupied_before:
            return centroids, sizes
        occupied_before = occupied


def _first_sample_size(k: int) -> int:
    return max(_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * k)


def _restarts(k: int, most: int) -> int:
    return max(1, min(most, _RESTART_BUDGET // k))


@contextmanager
def _allowing_empty_clusters() -> Iterator[None]:
    """They are to be expected in a trial, and the caller sees those of the result."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


# Plain k-means, for points that are clustered by distance.

_EUCLIDEAN_ITERS = 100


def fit_centres(
    points: Tensor, k: int, *, start: Tensor | None = None, restarts: int = 1, seed: int = 0
) -> tuple[PointCentres, Tensor]:
    """Cluster `points` [N, D], from the centres `start` [K, D] or else from k-means++. Also gives the sizes [K]."""
    init = "k-means++" if start is None else start.cpu().double().numpy()
    kmeans = KMeans(k, init=init, n_init=restarts, max_iter=_EUCLIDEAN_ITERS, random_state=seed % 2**32, copy_x=False)
    kmeans.fit(points.cpu().double().numpy())
    spread = torch.tensor(np.sqrt(kmeans.inertia_ / len(points)))
    sizes = torch.from_numpy(np.bincount(kmeans.labels_, minlength=k))
    return PointCentres(torch.from_numpy(kmeans.cluster_centers_), spread), sizes


# k-means for very many clusters: about sqrt(K) coarse cells, each of which is then clustered alone.
#
# An iteration compares a point with about 2 sqrt(K) centroids in place of K.

_CELL_ITERS = 10


def two_level_kmeans(points: Tensor, k: int, *, seed: int, group: ProcessGroup | None) -> Tensor:
    """Centroids [K, E] for all ranks' unit `points` [N, E], of which there are at least `k`. Collective."""
    num_cells = math.isqrt(k)
    _, cells, cosines = spherical_kmeans(points, num_cells, _CELL_ITERS, seed=seed, group=group)
    totals = torch.zeros(num_cells, 2, dtype=torch.float64, device=points.device)
    totals.index_add_(0, cells, torch.stack([torch.ones_like(cosines), 1 - cosines], dim=1).double())
    all_reduce(totals, group=group)
    sizes, spreads = totals.T.tolist()

    centroids = []
    with ProgressDisplay("splitting coarse cluster", num_cells, delay=1) as progress:
        for cell, count in enumerate(_apportion(k, sizes, spreads)):
            progress.update(cell + 1)
            if count:
                centroids.append(spherical_kmeans(points[cells == cell], count, _CELL_ITERS, seed=seed, group=group)[0])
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
