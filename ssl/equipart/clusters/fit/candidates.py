"""Other clusterings than that of k-means, which would rather halve a large group than give a small one a centroid.

k-means is also run on diffusion maps, which follow the neighbours more closely the longer they run. Of all the
clusterings, the one that is most likely as a mixture of Gaussians is kept.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import spherical_kmeans
from equipart.clusters.fit.diffusion import Diffusion
from equipart.clusters.fit.projection import nearest_neighbours, neighbour_count

# The times of diffusion, by the number of neighbours as a multiple of the projection's.
_TIMES = {2: (1, 2), 1: (2, 4)}
_MODES_PER_CLUSTER = 3
_ITERS = 50
_MIN_DIMS = 64
_PRIOR_POINTS = 64  # A cluster's covariance is drawn towards the shared one, as if by this many points.
_MIN_VARIANCE = 1e-6


def best_clusters(
    points: Tensor, clusters: Tensor, k: int, *, restarts: int, seed: int, group: ProcessGroup | None
) -> Tensor:
    """`clusters` [N] of the projected `points` [N, E], or better ones. There are more than 3 `k` points."""
    count = neighbour_count(len(points))
    neighbours = nearest_neighbours(points, max(_TIMES) * count)
    candidates = [clusters]
    for multiple, times in _TIMES.items():
        diffusion = Diffusion.of(neighbours[:, : multiple * count], _MODES_PER_CLUSTER * k, seed)
        for time in times:
            diffused = diffusion.embed(k, time).to(points.device)
            _, candidate, _ = spherical_kmeans(diffused, k, _ITERS, seed=seed, restarts=restarts, group=group)
            candidates.append(candidate)

    strongest = points[:, -max(_MIN_DIMS, 2 * k) :].cpu().double()  # The projection has them last.
    return max(candidates, key=lambda candidate: _log_likelihood(strongest, candidate.cpu()))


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
