"""Positions on the report's map: neighbours attract and random pairs repel, with UMAP's forces (McInnes et al. 2018).

All points move at once, so a step is a few tensor operations.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.clusters.fit.graph import nearest_neighbours

_NEIGHBOURS = 10
_STEPS = 200
_POSITIVES = 3  # neighbours drawn for each point at each step
_NEGATIVES = 12
_INITIAL_SCALE = 10.0
_INITIAL_LR = 0.4


def lay_out(embeddings: Tensor) -> Tensor:
    """[N, E] -> [N, 2], in 0..1 along the longer side, which is the first."""
    count = len(embeddings)
    if count < 2:
        return torch.zeros(count, 2)
    generator = torch.Generator().manual_seed(0)
    neighbours = nearest_neighbours(F.normalize(embeddings), max(1, min(_NEIGHBOURS, count // 8)))
    start = _pca_2d(F.pad(embeddings, (0, 1)))
    start = _INITIAL_SCALE * start / start.abs().max().clamp(min=1e-9)
    start += 0.01 * torch.randn(count, 2, generator=generator)

    points = start.T.contiguous()  # [2, N], which gathers several times faster
    for step in range(_STEPS):
        columns = torch.randint(neighbours.shape[1], (_POSITIVES,), generator=generator)
        positives = neighbours[:, columns].T.flatten()
        negatives = torch.randint(count, (_NEGATIVES * count,), generator=generator)
        points += _INITIAL_LR * (1 - step / _STEPS) * _forces(points, positives, negatives)

    positions = _pca_2d(points.T)
    positions -= positions.amin(0)
    return positions / positions.max().clamp(min=1e-9)


def _forces(points: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """The force [2, N] on `points` [2, N]. The partners are indices [partners * N], all points' first ones first."""
    count = points.shape[1]
    towards = points.index_select(1, positives).view(2, -1, count) - points[:, None]
    attraction = towards / (1 + towards.square().sum(0))

    away = points[:, None] - points.index_select(1, negatives).view(2, -1, count)
    squared_distances = away.square().sum(0)
    repulsion = (2 * away / ((0.01 + squared_distances) * (1 + squared_distances))).clamp(-2, 2)

    forces = attraction.sum(1) + repulsion.sum(1)
    return forces.index_add_(1, positives, attraction.flatten(1), alpha=-1)  # Neighbours are pulled back.


def _pca_2d(points: Tensor) -> Tensor:
    """[N, D] -> the first two principal components [N, 2]"""
    centred = points - points.mean(0)
    covariance = centred.double().T @ centred.double()  # In float32, eigh can fail on a matrix of low rank.
    axes: Tensor = torch.linalg.eigh(covariance).eigenvectors.to(points.dtype)
    return centred @ axes[:, [-1, -2]]
