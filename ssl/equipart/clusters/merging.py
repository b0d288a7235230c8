"""Clusters of very different sizes. k-means would rather halve a large group than give a small one its own centroid.

So finer clusters are also fitted, and merged where many neighbours link them. Of all the fits, the one whose clusters
have the highest modularity (Newman 2006) in the graph of neighbours is kept.
"""

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.assign import nearest_centroid, spherical_kmeans
from equipart.clusters.neighbours import nearest_neighbours, neighbour_count

_FINER = (1.5, 2, 3)  # times the wanted number
_ITERS, _RESTARTS = 30, 2
_MOST_CLUSTERS = 200  # Merging is cubic in their number.


def best_of_merges(points: Tensor, centroids: Tensor, *, seed: int, group: ProcessGroup | None) -> Tensor:
    """`centroids` [K, dim] of `points` [rows, dim], or others that follow the points' neighbours better."""
    k, points = len(centroids), F.normalize(points)
    if not 1 < k <= min(_MOST_CLUSTERS, len(points) // max(_FINER)):
        return centroids
    neighbours = nearest_neighbours(points, neighbour_count(len(points))).cpu().numpy()
    fits = [centroids]
    for factor in _FINER:
        fine = spherical_kmeans(points, round(factor * k), _ITERS, seed=seed, restarts=_RESTARTS, group=group)[1]
        merged = torch.from_numpy(_merge(fine.cpu().numpy(), neighbours, k)).to(points.device)
        if int(merged.max()) + 1 == k:  # Equal rows leave clusters empty.
            start = F.normalize(F.one_hot(merged).T.to(points) @ points)
            fits.append(spherical_kmeans(points, k, _ITERS, init=start, group=group)[0])
    return max(fits, key=lambda fit: _modularity(nearest_centroid(points, fit)[0].cpu().numpy(), neighbours))


def _merge(clusters: np.ndarray, neighbours: np.ndarray, k: int) -> np.ndarray:
    """Join `clusters` [rows] in pairs until at most `k` are left, and number those from 0."""
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    links = np.zeros((len(sizes), len(sizes)))
    np.add.at(links, (clusters[:, None], clusters[neighbours]), 1)
    links += links.T
    into = np.arange(len(sizes))
    while len(sizes) > k:
        strength = links * (1 / sizes[:, None] + 1 / sizes)  # links per row, seen from both sides
        np.fill_diagonal(strength, -1)
        kept, gone = sorted(np.unravel_index(strength.argmax(), strength.shape))
        links[kept] += links[gone]
        links[:, kept] += links[:, gone]
        sizes[kept] += sizes[gone]
        links, sizes = np.delete(np.delete(links, gone, 0), gone, 1), np.delete(sizes, gone)
        into = np.where(into == gone, kept, into - (into > gone))
    return into[clusters]


def _modularity(clusters: np.ndarray, neighbours: np.ndarray) -> float:
    """The share of `neighbours` [rows, count] that lie in their row's cluster, less the share that chance gives."""
    shares = np.bincount(clusters) / len(clusters)
    return float((clusters[neighbours] == clusters[:, None]).mean() - shares @ shares)
