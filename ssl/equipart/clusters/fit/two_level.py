"""k-means for very many clusters: about sqrt(K) coarse cells, each of which is then clustered alone.

An iteration compares a point with about 2 sqrt(K) centroids in place of K.
"""

import heapq
import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import spherical_kmeans
from equipart.common.console import ProgressDisplay
from equipart.distributed import all_reduce

_ITERS = 10


def two_level_kmeans(points: Tensor, k: int, *, seed: int, group: ProcessGroup | None) -> Tensor:
    """Centroids [K, E] for all ranks' unit `points` [N, E], of which there are at least `k`. Collective."""
    num_cells = math.isqrt(k)
    _, cells, cosines = spherical_kmeans(points, num_cells, _ITERS, seed=seed, group=group)
    totals = torch.zeros(num_cells, 2, dtype=torch.float64, device=points.device)
    totals.index_add_(0, cells, torch.stack([torch.ones_like(cosines), 1 - cosines], dim=1).double())
    all_reduce(totals, group=group)
    sizes, spreads = totals.T.tolist()

    centroids = []
    with ProgressDisplay("splitting coarse cluster", num_cells, delay=1) as progress:
        for cell, count in enumerate(_apportion(k, sizes, spreads)):
            progress.update(cell + 1)
            if count:
                centroids.append(spherical_kmeans(points[cells == cell], count, _ITERS, seed=seed, group=group)[0])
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
