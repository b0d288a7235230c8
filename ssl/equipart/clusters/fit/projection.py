"""A linear map that keeps what an image shares with its nearest neighbours, and drops the rest.

Neighbours mostly show the same kind of thing, and differ in pose, colour and background. k-means weighs all of those
by their variance. Here each direction is whitened, and then weighed by how well neighbours agree along it. That is a
locality preserving projection (He and Niyogi 2003): one eigenproblem, with no training and no balance constraint.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.clusters.fit.graph import nearest_neighbours, neighbour_count
from equipart.models import Head

_RIDGE = 0.1  # of the mean variance; keeps whitening from blowing up empty directions
_MEMBERSHIP_RIDGE = 0.01
_OUTPUT_DIM = 128
_MAX_INPUT_DIM = 1024


@torch.no_grad()
def fit_projection(sample: Tensor) -> Head:
    """Learn the map from two or more unit vectors [N, D]."""
    num_points = len(sample)
    mean = sample.mean(0)
    basis = _principal_subspace(sample - mean)
    centred = (sample - mean) @ basis
    count = neighbour_count(num_points)
    neighbours = nearest_neighbours(F.normalize(centred), count)

    # Both covariances are over the graph's edges, so each point is weighted by its degree.
    in_degrees = neighbours.flatten().bincount(minlength=num_points)
    weights = (1 + in_degrees / count)[:, None] / 2
    weighted_mean = (weights * centred).mean(0)
    centred = centred - weighted_mean
    covariance = ((weights * centred).T @ centred / num_points).double()
    neighbour_sums = sum(centred[column] for column in neighbours.T)
    cross_covariance = (centred.T @ neighbour_sums / (num_points * count)).double()
    cross_covariance = (cross_covariance + cross_covariance.T) / 2

    variances, axes = torch.linalg.eigh(covariance)
    whitening = axes / (variances + _RIDGE * variances.mean()).clamp(min=1e-12).sqrt()
    correlations, directions = torch.linalg.eigh(whitening.T @ cross_covariance @ whitening)
    scaled_directions = whitening @ directions * correlations.clamp(min=1e-3) ** 2
    weight = basis @ scaled_directions[:, -_OUTPUT_DIM:].float()
    bias = -(mean + basis @ weighted_mean) @ weight
    return _linear_head(weight, bias)


@torch.no_grad()
def with_memberships(projection: Head, sample: Tensor, clusters: Tensor, k: int) -> Head:
    """`projection` with `k` more outputs: a linear estimate of whether a point is in each cluster.

    It is fitted to the `clusters` [N] of `sample` [N, D]. They are then compact, so k-means keeps them, and a new image
    needs no neighbours to be assigned.
    """
    layer = projection[0]
    assert isinstance(layer, nn.Linear)
    outputs = layer(sample).cpu().double()
    mean = outputs.mean(0)
    # As in the whitening, an empty direction must not be blown up: a sample of under D points leaves many.
    floor = (_RIDGE * sample.var(0).mean()).sqrt() * layer.weight.norm(dim=1)
    deviation = outputs.std(0).maximum(floor.cpu().double())
    inputs = (outputs - mean) / deviation
    targets = F.one_hot(clusters.cpu(), k).double() - 1 / k
    covariance = inputs.T @ inputs / len(inputs) + _MEMBERSHIP_RIDGE * torch.eye(len(mean))
    slopes = torch.linalg.solve(covariance, inputs.T @ targets / len(inputs)) / deviation[:, None]

    # The projection's own outputs stay, at a length of about one, for the scores and the map within a cluster.
    mixing = torch.cat([slopes, torch.eye(len(mean)) / outputs.norm(dim=1).mean()], dim=1)
    offsets = F.pad(targets.mean(0) - mean @ slopes, (0, len(mean)))
    weight = layer.weight.cpu().double().T @ mixing
    bias = layer.bias.cpu().double() @ mixing + offsets
    return _linear_head(weight.to(sample), bias.to(sample))


def _linear_head(weight: Tensor, bias: Tensor) -> Head:
    """For `weight` [D, E] and `bias` [E]."""
    head = Head(list(weight.shape), batch_norm=False).to(weight.device)
    head.load_state_dict({"0.weight": weight.T, "0.bias": bias})
    return head.requires_grad_(False).eval()


def _principal_subspace(centred: Tensor) -> Tensor:
    """An orthonormal basis [D, at most 1024] for `centred` [N, D], since the eigenproblem's cost is cubic in D."""
    dim = centred.shape[1]
    if dim <= _MAX_INPUT_DIM:
        return torch.eye(dim, device=centred.device)
    # Randomised range finder (Halko et al. 2011).
    mixtures = torch.randn(_MAX_INPUT_DIM, len(centred), generator=torch.Generator().manual_seed(0))
    basis: Tensor = torch.linalg.qr((mixtures.to(centred) @ centred).T).Q
    return basis
