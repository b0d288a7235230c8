"""Plain k-means, for points that are clustered by distance."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

from equipart.clusters.points import PointCentres

_ITERS = 100


def fit_centres(
    points: Tensor, k: int, *, start: Tensor | None = None, restarts: int = 1, seed: int = 0
) -> tuple[PointCentres, Tensor]:
    """Cluster `points` [N, D], from the centres `start` [K, D] or else from k-means++. Also gives the sizes [K]."""
    init = "k-means++" if start is None else start.cpu().double().numpy()
    kmeans = KMeans(k, init=init, n_init=restarts, max_iter=_ITERS, random_state=seed % 2**32, copy_x=False)
    kmeans.fit(points.cpu().double().numpy())
    spread = torch.tensor(np.sqrt(kmeans.inertia_ / len(points)))
    sizes = torch.from_numpy(np.bincount(kmeans.labels_, minlength=k))
    return PointCentres(torch.from_numpy(kmeans.cluster_centers_), spread), sizes
