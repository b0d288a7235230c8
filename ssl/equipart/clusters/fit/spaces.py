"""The space in which to cluster: a blend of the row's feature spaces, and then a projection of that."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.fit.graph import Diffusion, nearest_neighbours, neighbour_count
from equipart.clusters.model import Blend
from equipart.models import Head
from equipart.models.joined import LATER_LENGTH

_MAX_SPACES = 16
_ROUNDING = 1e-5
_MIN_SAMPLES = 100
_GROUP_LIMITS = 4, 50  # Fewer modes are too noisy a measure, and more add nothing.
_MAX_LEAK_RATIO = 1.55  # EuroSAT, which gains from a second space, has 1.3 to 1.6. Sets that lose have more.
_MAX_LEAK = 0.5  # Groups that the trusted spaces hardly see are of another trait.
_MIN_DEVIATION = 0.1  # of the median one; keeps a dead channel from being blown up

_RIDGE = 0.1  # of the mean variance; keeps whitening from blowing up empty directions
_MEMBERSHIP_RIDGE = 0.01
_OUTPUT_DIM = 128
_MAX_INPUT_DIM = 1024


def find_spaces(sample: Tensor) -> list[tuple[int, int]]:
    """The spans of the spaces in rows [N, D] from `end_to_end`, told by their lengths. Other rows are one span."""
    dim = sample.shape[1]
    filled = unit_rows(sample).double().square().cumsum(1)
    lowest, highest = filled.amin(0).cpu(), filled.amax(0).cpu()
    for later in range(1, _MAX_SPACES):
        ends = (1 + LATER_LENGTH**2 * torch.arange(later, dtype=torch.float64)) / (1 + LATER_LENGTH**2 * later)
        errors, columns = torch.maximum(highest - ends[:, None], ends[:, None] - lowest).min(1)
        if errors.max() < _ROUNDING:
            return list(pairwise([0, *(columns + 1).tolist(), dim]))
    return [(0, dim)]


@torch.no_grad()
def choose_blend(sample: Tensor, k: int, seed: int) -> Blend | None:
    """The blend in which to seek `k` clusters of features like `sample` [N, D]. None if they are one space.

    The first space is trusted, and the others are tried in turn. One that sees texture parts satellite tiles, and would
    part photographs by their backgrounds. The two cases differ in whether the groups of the joined space are also
    groups among each space's own neighbours.
    """
    first, *later = find_spaces(sample)
    if not later:
        return None
    spans = [first]
    if len(sample) >= _MIN_SAMPLES:
        num_groups = min(max(k, _GROUP_LIMITS[0]), _GROUP_LIMITS[1])
        groups, neighbours = _find_groups(_fit_blend(sample, spans)(sample), num_groups, seed)
        for span in later:
            blend = _fit_blend(sample, [*spans, span])
            joined_groups, joined_neighbours = _find_groups(blend(sample), num_groups, seed)
            both = neighbours, _find_neighbours(blend.spaces(sample)[-1])
            before, after = ([_measure_leak(each, links) for links in both] for each in (groups, joined_groups))
            if sum(after) < min(sum(before), 2 * _MAX_LEAK_RATIO * before[0]) and after[0] < _MAX_LEAK:
                spans.append(span)
                groups, neighbours = joined_groups, joined_neighbours
    return _fit_blend(sample, spans) if len(spans) > 1 else Blend(sample.shape[1], spans)


def _fit_blend(sample: Tensor, spans: Sequence[tuple[int, int]]) -> Blend:
    """The later spaces are standardised too, since a few channels dominate a network's inner layers."""
    blend = Blend(sample.shape[1], spans).to(sample.device)
    for span, points in zip(blend.spans, blend.spaces(sample), strict=True):
        blend.mean[span] = points.mean(0)
        if span.start > 0:
            deviations = points.std(0)
            blend.scale[span] = 1 / (deviations + _MIN_DEVIATION * deviations.median()).clamp(min=_ROUNDING)
    return blend


def _find_groups(points: Tensor, num_groups: int, seed: int) -> tuple[Tensor, Tensor]:
    """The groups of unit `points` [N, E], as the slowest modes [N, `num_groups`] of a walk, and their neighbours."""
    diffusion = Diffusion.of(_find_neighbours(fit_projection(points)(points)), 2 * num_groups, seed)
    return diffusion.modes[:, 1 : num_groups + 1], _find_neighbours(points)


def _find_neighbours(points: Tensor) -> Tensor:
    return nearest_neighbours(points, neighbour_count(len(points))).cpu()


def _measure_leak(modes: Tensor, neighbours: Tensor) -> float:
    """How much `modes` [N, M] differ between `neighbours` [N, count]: 0 if no link leaves a group, and 1 by chance."""
    steps = (modes[neighbours] - modes[:, None]).square().mean((0, 1))
    return float((steps / (2 * modes.var(0))).mean())


@torch.no_grad()
def fit_projection(sample: Tensor) -> Head:
    """From two or more unit vectors [N, D], learn a linear map that keeps what an image shares with its neighbours.

    Neighbours mostly show the same kind of thing, and differ in pose, colour and background. k-means weighs all of
    those by their variance. Here each direction is whitened, and then weighed by how well neighbours agree along it.
    That is a locality preserving projection (He and Niyogi 2003): one eigenproblem, with no training or balancing.
    """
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
def add_memberships(projection: Head, sample: Tensor, clusters: Tensor, k: int) -> Head:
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


def drop_memberships(projection: Head) -> Head:
    """The inverse of `add_memberships`, for a projection that may have none."""
    layer = projection[0]
    assert isinstance(layer, nn.Linear)
    own = slice(-min(_OUTPUT_DIM, layer.in_features), None)
    return _linear_head(layer.weight[own].T, layer.bias[own])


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
