"""Which of a row's feature spaces to cluster in. The first is trusted, and the others are tried in turn.

A space that sees texture parts satellite tiles, and would part photographs by their backgrounds. The two cases differ
in whether the groups of the joined space are also groups among each space's own neighbours.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.fit.graph import Diffusion, nearest_neighbours, neighbour_count
from equipart.clusters.fit.projection import fit_projection
from equipart.clusters.model import Blend
from equipart.models.joined import LATER_LENGTH

_MAX_SPACES = 16
_ROUNDING = 1e-5
_MIN_SAMPLES = 100
_GROUP_LIMITS = 4, 50  # Fewer modes are too noisy a measure, and more add nothing.
_MAX_LEAK_RATIO = 1.55  # EuroSAT, which gains from a second space, has 1.3 to 1.6. Sets that lose have more.
_MAX_LEAK = 0.5  # Groups that the trusted spaces hardly see are of another trait.
_MIN_DEVIATION = 0.1  # of the median one; keeps a dead channel from being blown up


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
    """The blend in which to seek `k` clusters of features like `sample` [N, D]. None if they are one space."""
    first, *later = find_spaces(sample)
    if not later:
        return None
    spans = [first]
    if len(sample) >= _MIN_SAMPLES:
        num_groups = min(max(k, _GROUP_LIMITS[0]), _GROUP_LIMITS[1])
        groups, neighbours = _survey(_centred(sample, spans)(sample), num_groups, seed)
        for span in later:
            blend = _centred(sample, [*spans, span])
            joined_groups, joined_neighbours = _survey(blend(sample), num_groups, seed)
            both = neighbours, _neighbours(blend.spaces(sample)[-1])
            before, after = ([_leak(each, links) for links in both] for each in (groups, joined_groups))
            if sum(after) < min(sum(before), 2 * _MAX_LEAK_RATIO * before[0]) and after[0] < _MAX_LEAK:
                spans.append(span)
                groups, neighbours = joined_groups, joined_neighbours
    return _centred(sample, spans) if len(spans) > 1 else Blend(sample.shape[1], spans)


def _centred(sample: Tensor, spans: Sequence[tuple[int, int]]) -> Blend:
    """The later spaces are standardised too, since a few channels dominate a network's inner layers."""
    blend = Blend(sample.shape[1], spans).to(sample.device)
    for span, points in zip(blend.spans, blend.spaces(sample), strict=True):
        blend.mean[span] = points.mean(0)
        if span.start > 0:
            deviations = points.std(0)
            blend.scale[span] = 1 / (deviations + _MIN_DEVIATION * deviations.median()).clamp(min=_ROUNDING)
    return blend


def _survey(points: Tensor, num_groups: int, seed: int) -> tuple[Tensor, Tensor]:
    """The groups of unit `points` [N, E], as the slowest modes [N, `num_groups`] of a walk, and their neighbours."""
    diffusion = Diffusion.of(_neighbours(fit_projection(points)(points)), 2 * num_groups, seed)
    return diffusion.modes[:, 1 : num_groups + 1], _neighbours(points)


def _neighbours(points: Tensor) -> Tensor:
    return nearest_neighbours(points, neighbour_count(len(points))).cpu()


def _leak(modes: Tensor, neighbours: Tensor) -> float:
    """How much `modes` [N, M] differ between `neighbours` [N, count]: 0 if no link leaves a group, and 1 by chance."""
    steps = (modes[neighbours] - modes[:, None]).square().mean((0, 1))
    return float((steps / (2 * modes.var(0))).mean())
