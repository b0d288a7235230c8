"""Other clusterings than that of k-means, which would rather halve a large group than give a small one a centroid.

k-means is also run on diffusion maps, which follow the neighbours more closely the longer they run, and the clustering
that is most likely as a mixture of Gaussians is kept. Its sizes are still too even where the true ones are not. So many
small cells are also merged along the graph, and such a clustering is taken if it is clearly the better one.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from equipart.assign import spherical_kmeans
from equipart.clusters.fit.graph import (
    Diffusion,
    faint_links,
    link_matrix,
    links_between,
    merge,
    nearest_neighbours,
    neighbour_count,
    smooth,
)

# The times of diffusion, by the number of neighbours as a multiple of the projection's.
_TIMES = {2: (1, 2), 1: (2, 4)}
_MODES_PER_CLUSTER = 3
_ITERS = 50
_MIN_DIMS = 64
_PRIOR_POINTS = 64  # A cluster's covariance is drawn towards the shared one, as if by this many points.
_MIN_VARIANCE = 1e-6

_MAX_MERGED_K = 50  # Its cost is cubic in K.
_CELL_TIMES = {5: 0.3, 3: 0.5}  # the time of diffusion, by the number of cells for each cluster
_CELL_DISCOUNT = 0.3
_EXPONENTS = (1.2, 1.0, 0.8, 0.65, 0.5)  # of `merge`
_SMOOTHING_ROUNDS = 3
_MIN_CUT = 0.002  # Below this, a stray link would decide.
_CUT_WEIGHT = 0.5  # At 1, classes that touch are merged although they are of even size.
_MARGIN = 0.15  # of merit; a smaller lead goes with worse clusters as often as with better ones


def improve_clusters(points: Tensor, clusters: Tensor, k: int, *, restarts: int, seed: int) -> Tensor:
    """`clusters` [N] of the projected `points` [N, E], or better ones. There are more than 5 `k` points."""
    count = neighbour_count(len(points))
    neighbours = nearest_neighbours(points, max(_TIMES) * count)
    candidates = [clusters.cpu()]
    merged: list[np.ndarray] = []
    for multiple, times in _TIMES.items():
        nearest = neighbours[:, : multiple * count]
        diffusion = Diffusion.of(nearest, _MODES_PER_CLUSTER * k, seed)
        for time in times:
            diffused = diffusion.embed(k, time).to(points.device)
            candidates.append(spherical_kmeans(diffused, k, _ITERS, seed=seed, restarts=restarts)[1].cpu())
        for cells_per_cluster, cell_time in _CELL_TIMES.items() if k <= _MAX_MERGED_K else ():
            diffused = diffusion.embed(k, cell_time).to(points.device)
            _, cells, _ = spherical_kmeans(diffused, cells_per_cluster * k, _ITERS, seed=seed)
            merged += _merge_cells(points.cpu(), link_matrix(nearest), cells.cpu().numpy(), k)

    strongest = points[:, -max(_MIN_DIMS, 2 * k) :].cpu().double()  # The projection has them last.
    best = max(candidates, key=lambda candidate: _log_likelihood(strongest, candidate))
    if merged:
        rivals = [candidate.numpy() for candidate in candidates] + merged
        best = _challenge(best, rivals, strongest[:, -max(_MIN_DIMS // 2, k) :], link_matrix(neighbours[:, :count]), k)
    return best.to(points.device)


def _merge_cells(points: Tensor, links: sparse.csr_array, cells: np.ndarray, k: int) -> Iterator[np.ndarray]:
    """Clusterings [N] of `points` [N, E] from their `cells` [N], with ever less even sizes."""
    cells = smooth(links, cells, 2, _CELL_DISCOUNT)
    between = links_between(links, cells)
    between += faint_links(between, cells, points)
    for exponent in _EXPONENTS:
        yield merge(between, k, exponent)[cells]


def _challenge(holder: Tensor, rivals: list[np.ndarray], points: Tensor, links: sparse.csr_array, k: int) -> Tensor:
    """Keep the clusters `holder` [N], unless one of the `rivals` fits `points` [N, E] and `links` clearly better."""

    def merit(clusters: np.ndarray) -> float:
        between = links_between(links, clusters)
        cut = 1 - between.trace() / between.sum()
        return _log_likelihood(points, torch.from_numpy(clusters)) - _CUT_WEIGHT * math.log(cut + _MIN_CUT)

    smoothed = (smooth(links, rival, _SMOOTHING_ROUNDS) for rival in rivals)
    best = max((rival for rival in smoothed if rival.max() == k - 1), key=merit, default=None)
    if best is not None and merit(best) > merit(smooth(links, holder.numpy(), _SMOOTHING_ROUNDS)) + _MARGIN:
        return torch.from_numpy(best)
    return holder


def _log_likelihood(points: Tensor, clusters: Tensor) -> float:
    """Of `points` [N, E] with a Gaussian and a weight for each of their `clusters` [N]. Per point, up to a constant."""
    groups = [points[clusters == cluster] for cluster in clusters.unique()]
    residuals = [members - members.mean(0) for members in groups]
    scatters = torch.stack([residual.T @ residual for residual in residuals])
    sizes = torch.tensor([len(members) for members in groups], dtype=points.dtype)
    shared = scatters.sum(0) / len(points) + _MIN_VARIANCE * torch.eye(points.shape[1])
    covariances = (scatters + _PRIOR_POINTS * shared) / (sizes[:, None, None] + _PRIOR_POINTS)
    weights = sizes / len(points)
    return float(weights @ (weights.log() - covariances.logdet() / 2))
