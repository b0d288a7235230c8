"""A linear map that keeps what an image shares with its nearest neighbours, and drops the rest.

Neighbours mostly show the same kind of thing, and differ in pose, colour and background. k-means weighs all of those
by their variance. Here each direction is whitened, and then weighed by how well neighbours agree along it. That is a
locality preserving projection (He and Niyogi 2003): one eigenproblem, with no training and no balance constraint.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.models import Head

_NEIGHBOURS = 10
_ROWS_PER_NEIGHBOUR = 30  # A small set gets fewer neighbours, or most would be of another kind.
_RIDGE = 0.1  # of the mean variance; keeps whitening from blowing up empty directions
_DIM = 128
_MOST_INPUT_DIMS = 1024
_SIMILARITIES_AT_ONCE = 2**24


def neighbour_count(rows: int) -> int:
    return min(max(2, rows // _ROWS_PER_NEIGHBOUR), _NEIGHBOURS, rows - 1)


def nearest_neighbours(points: Tensor, count: int) -> Tensor:
    """For unit `points` [rows, dim], the indices [rows, count] of the nearest other rows."""
    found, step = [], max(1, _SIMILARITIES_AT_ONCE // len(points))
    for start in range(0, len(points), step):
        similarity = points[start : start + step] @ points.T
        similarity.diagonal(start).fill_(-torch.inf)
        found.append(similarity.topk(count).indices)
    return torch.cat(found)


@torch.no_grad()
def fit_projection(sample: Tensor) -> Head:
    """Learn the map from unit rows [rows, dim], of which there must be two or more."""
    rows, mean = len(sample), sample.mean(0)
    basis = _main_directions(sample - mean)
    centred = (sample - mean) @ basis
    count = neighbour_count(rows)
    neighbours = nearest_neighbours(F.normalize(centred), count)

    # Both covariances are over the graph's edges, so a row counts once for each edge that it is an end of.
    degrees = (1 + neighbours.flatten().bincount(minlength=rows) / count)[:, None] / 2
    shift = (degrees * centred).mean(0)
    centred = centred - shift
    total = ((degrees * centred).T @ centred / rows).double()
    shared = (centred.T @ sum(centred[column] for column in neighbours.T) / (rows * count)).double()

    variances, axes = torch.linalg.eigh(total)
    whiten = axes / (variances + _RIDGE * variances.mean()).clamp(min=1e-12).sqrt()
    agreement, directions = torch.linalg.eigh(whiten.T @ ((shared + shared.T) / 2) @ whiten)
    weight = basis @ (whiten @ directions * agreement.clamp(min=1e-3) ** 2)[:, -_DIM:].float()

    projection = Head(list(weight.shape), batch_norm=False).to(sample.device)
    projection.load_state_dict({"0.weight": weight.T, "0.bias": -(mean + basis @ shift) @ weight})
    return projection.requires_grad_(False).eval()


def _main_directions(centred: Tensor) -> Tensor:
    """Orthonormal [dim, at most 1024] for rows [rows, dim]: the eigenproblem's cost is cubic in the dimension."""
    dim = centred.shape[1]
    if dim <= _MOST_INPUT_DIMS:
        return torch.eye(dim, device=centred.device)
    # The span of random mixtures of the rows is close to that of their principal components (Halko et al. 2011).
    mixtures = torch.randn(_MOST_INPUT_DIMS, len(centred), generator=torch.Generator().manual_seed(0))
    basis: Tensor = torch.linalg.qr((mixtures.to(centred) @ centred).T).Q
    return basis
