"""The graph that links each point with its nearest neighbours, what it says of a clustering, and walks on it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from equipart.distributed.stop import progress

_NEIGHBOURS = 10
_POINTS_PER_NEIGHBOUR = 30  # A small set gets fewer neighbours, or most would be of another kind.
_CHUNK_SIMILARITIES = 2**24
_TIE_BREAK = 1e-3  # of a link
_ROUNDS = 20
_STEPS_PER_ROUND = 10
_FADING = 6
_WALK_STEPS = 150
_MIN_DECAY = 1e-3  # A graph in more than K pieces has no decay to measure time by.


def neighbour_count(num_points: int) -> int:
    return min(max(2, num_points // _POINTS_PER_NEIGHBOUR), _NEIGHBOURS, num_points - 1)


def nearest_neighbours(points: Tensor, count: int) -> Tensor:
    """For unit `points` [N, D], the indices [N, count] of the nearest other points."""
    chunk_size = max(1, _CHUNK_SIMILARITIES // len(points))
    indices = []
    for start in progress(range(0, len(points), chunk_size), "finding neighbours: block"):
        similarity = points[start : start + chunk_size] @ points.T
        similarity.diagonal(start).fill_(-torch.inf)
        indices.append(similarity.topk(count).indices)
    return torch.cat(indices)


def link_matrix(neighbours: Tensor, weights: np.ndarray | None = None) -> sparse.csr_array:
    """The symmetric links [N, N] of `neighbours` [N, count] with `weights` [N, count]. Mutual neighbours have two."""
    num_points, count = neighbours.shape
    sources = np.repeat(np.arange(num_points), count)
    targets = neighbours.flatten().cpu().numpy()
    values = np.ones(len(sources)) if weights is None else weights.ravel()
    links = sparse.csr_array((values, (sources, targets)), shape=(num_points, num_points))
    return links + links.T


def weighted_links(points: Tensor) -> sparse.csr_array:
    """Links [N, N] to four times the usual neighbours of the unit `points` [N, E], which fade towards the farthest."""
    neighbours = nearest_neighbours(points, min(4 * neighbour_count(len(points)), len(points) - 1))
    squares = torch.stack([(points - points[column]).square().sum(1) for column in neighbours.T], dim=1).cpu()
    return link_matrix(neighbours, (-_FADING * squares / squares[:, -1:].clamp(min=1e-12)).exp().numpy())


def count_visits(links: sparse.csr_array, starts: Tensor) -> Tensor:
    """How often [N, G] each of G random walks comes to each point, where 1 is chance. They begin at `starts` [N, G]."""
    degrees = links.sum(1)[:, None]
    walk = sparse.csr_array(links / degrees, dtype=np.float32)
    density = (starts.numpy() / starts.numpy().sum(0).clip(min=1) * degrees.sum() / degrees).astype(np.float32)
    visits = density
    for _ in progress(range(_WALK_STEPS - 1), "following labels: step"):
        visits = walk @ visits + density
    return torch.from_numpy(visits / _WALK_STEPS)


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


def faint_links(between: np.ndarray, cells: np.ndarray, points: Tensor) -> np.ndarray:
    """To add to the links `between` [M, M] `cells` [N], for a graph in pieces: by the means of `points` [N, E]."""
    means = F.normalize(F.one_hot(torch.from_numpy(cells)).T.to(points) @ points).numpy()
    totals = between.sum(1)
    faint: np.ndarray = 1e-3 * np.outer(totals, totals) / totals.sum() * np.exp(3 * means @ means.T)
    return faint


def merge(between: np.ndarray, k: int, exponent: float, apart: int = 0) -> np.ndarray:
    """The cluster [M] of each of M cells, after merging the most closely linked two until `k` are left.

    The links `between` [M, M] two cells are divided by the product of all their links, to the power `exponent`. At 1,
    that is the average linkage of Bonald et al. 2018, which evens out sizes. At 0.5, large groups stay whole.
    The first `apart` cells are not merged with each other, and keep their numbers.
    """
    between = between.copy()
    clusters = np.arange(len(between))
    for _ in range(len(between) - k):
        left = np.unique(clusters)
        weights = between[left].sum(1) ** -exponent
        closeness = between[np.ix_(left, left)] * np.outer(weights, weights)
        closeness[np.tril_indices(len(left))] = closeness[:apart, :apart] = -np.inf
        kept, merged = left[list(np.unravel_index(closeness.argmax(), closeness.shape))]
        between[kept] += between[merged]
        between[:, kept] += between[:, merged]
        between[:, merged] = 0
        clusters[clusters == merged] = kept
    return clusters


@dataclass(frozen=True)
class Diffusion:
    """Diffusion maps (Coifman and Lafon 2006): points are close if a random walk among neighbours soon links them.

    A group that is joined to the rest by few links shrinks to a spot, whatever its size and shape.
    """

    modes: Tensor  # [N, M], the walk's slowest eigenvectors, centred
    decays: Tensor  # [M], one minus their eigenvalues, rising

    @classmethod
    def of(cls, neighbours: Tensor, num_modes: int, seed: int) -> Self:
        """For the graph that links each point with its `neighbours` [N, count]."""
        links = link_matrix(neighbours)
        scale = links.sum(axis=1)[:, None] ** -0.5
        walk = sparse.csr_array(links * scale * scale.T, dtype=np.float32)

        values, vectors = _leading_eigenvectors(walk, min(num_modes, len(neighbours)), seed)
        modes = vectors * scale
        modes -= modes.mean(axis=0)
        return cls(torch.from_numpy(modes).float(), torch.from_numpy(1 - values).float())

    def embed(self, k: int, time: float) -> Tensor:
        """The points [N, M] after `time`, in units of the time in which the first mode beyond `k` groups fades."""
        rates = self.decays / self.decays[k].clamp(min=_MIN_DECAY)
        return self.modes * torch.exp(-time * rates)


def _leading_eigenvectors(walk: sparse.csr_array, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Falling eigenvalues [count] and vectors [N, count].

    By subspace iteration, since ARPACK misses repeated eigenvalues, and a graph in pieces has those.
    """
    basis = np.random.default_rng(seed).standard_normal((walk.shape[0], count), np.float32)
    for _ in progress(range(_ROUNDS), "following neighbours:"):
        for _ in range(_STEPS_PER_ROUND):
            basis = 0.75 * (walk @ basis) + 0.25 * basis  # A lazy walk, so that negative eigenvalues fade.
        basis = torch.linalg.qr(torch.from_numpy(basis)).Q.contiguous().numpy()  # NumPy's works in float64.
    values, rotation = np.linalg.eigh(basis.T @ (walk @ basis))
    return values[::-1], basis @ rotation[:, ::-1]
