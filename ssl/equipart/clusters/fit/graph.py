"""The graph that links each point with its nearest neighbours, and what it says of a clustering."""

import numpy as np
from scipy import sparse
from torch import Tensor

_TIE_BREAK = 1e-3  # of a link


def link_matrix(neighbours: Tensor) -> sparse.csr_array:
    """The symmetric links [N, N] of `neighbours` [N, count]. Mutual neighbours have two."""
    num_points, count = neighbours.shape
    sources = np.repeat(np.arange(num_points), count)
    targets = neighbours.flatten().cpu().numpy()
    links = sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape=(num_points, num_points))
    return links + links.T


def links_between(links: sparse.csr_array, clusters: np.ndarray) -> np.ndarray:
    """The number of links [K, K] between each two of `clusters` [N]."""
    members = np.eye(clusters.max() + 1)[clusters]
    between: np.ndarray = members.T @ (links @ members)
    return between


def smooth(links: sparse.csr_array, clusters: np.ndarray, rounds: int, discount: float = 0.0) -> np.ndarray:
    """`clusters` [N] after each point has joined most of its neighbours, renumbered without gaps.

    A cluster's votes are divided by its number of links to the power `discount`, which protects small ones.
    """
    for _ in range(rounds):
        members = np.eye(clusters.max() + 1)[clusters]
        votes = links @ members
        clusters = (votes / votes.sum(0).clip(min=1) ** discount + _TIE_BREAK * members).argmax(1)
    return np.unique(clusters, return_inverse=True)[1]


def merge(between: np.ndarray, k: int, exponent: float) -> np.ndarray:
    """The cluster [M] of each of M cells, after merging the most closely linked two until `k` are left.

    The links `between` [M, M] two cells are divided by the product of all their links, to the power `exponent`. At 1,
    that is the average linkage of Bonald et al. 2018, which evens out sizes. At 0.5, large groups stay whole.
    """
    between = between.copy()
    clusters = np.arange(len(between))
    for _ in range(len(between) - k):
        left = np.unique(clusters)
        weights = between[left].sum(1) ** -exponent
        closeness = between[np.ix_(left, left)] * np.outer(weights, weights)
        np.fill_diagonal(closeness, -np.inf)
        kept, merged = left[list(np.unravel_index(closeness.argmax(), closeness.shape))]
        between[kept] += between[merged]
        between[:, kept] += between[:, merged]
        between[:, merged] = 0
        clusters[clusters == merged] = kept
    return clusters
