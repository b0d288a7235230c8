"""Positions on the report's map: neighbours attract and random pairs repel, with UMAP's forces (McInnes et al. 2018).

All points move at once, so a step is a few tensor operations.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.clusters.neighbours import nearest_neighbours

_NEIGHBOURS, _STEPS = 10, 200
_PULLS, _PUSHES = 3, 12  # partners drawn for each point at each step
_START_SIZE = 10.0


def lay_out(embeddings: Tensor) -> Tensor:
    """[rows, dim] -> [rows, 2], in 0..1 along the longer side, which is the first."""
    rows, generator = len(embeddings), torch.Generator().manual_seed(0)
    if rows < 2:
        return torch.zeros(rows, 2)
    neighbours = nearest_neighbours(F.normalize(embeddings), max(1, min(_NEIGHBOURS, rows // 8)))
    start = _along_main_axes(F.pad(embeddings, (0, 1)))
    start = _START_SIZE * start / start.abs().max().clamp(min=1e-9) + 0.01 * torch.randn(rows, 2, generator=generator)
    points = start.T.contiguous()  # [2, rows], which gathers several times faster
    for step in range(_STEPS):
        near = neighbours[:, torch.randint(neighbours.shape[1], (_PULLS,), generator=generator)].T.flatten()
        far = torch.randint(rows, (_PUSHES * rows,), generator=generator)
        towards = points.index_select(1, near).view(2, -1, rows) - points[:, None]
        pulls = towards / (1 + towards.square().sum(0))
        away = points[:, None] - points.index_select(1, far).view(2, -1, rows)
        squares = away.square().sum(0)
        pushes = (2 * away / ((0.01 + squares) * (1 + squares))).clamp(-2, 2)
        move = (pulls.sum(1) + pushes.sum(1)).index_add_(1, near, pulls.flatten(1), alpha=-1)
        points += 0.4 * (1 - step / _STEPS) * move
    placed = _along_main_axes(points.T)
    placed -= placed.amin(0)
    return placed / placed.max().clamp(min=1e-9)


def _along_main_axes(points: Tensor) -> Tensor:
    """[rows, dim] -> the first two principal components [rows, 2]"""
    centred = points - points.mean(0)
    axes: Tensor = torch.linalg.eigh(centred.T @ centred).eigenvectors
    return centred @ axes[:, [-1, -2]]
