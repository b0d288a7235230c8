"""Comparing numbers of clusters without labels.

The sample is halved at random, several times, and k-means is fitted to each half. *Separation* is how much nearer the
other half's rows are to one centroid than to the next. *Stability* is how well the two fits agree on all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import spherical_kmeans
from equipart.terminal import ProgressDisplay

_HALVINGS = 6
_ITERS, _RESTARTS = 20, 2
_LADDER = (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 25, 30, 40, 50, 70, 100)
_ROWS_PER_CLUSTER = 6  # `auto` tries no more clusters than leave this many rows in each
_REFINEMENTS = 2
_STABLE = 0.75
_NEARBY = 1.3  # the ratio within which two values of K tell much the same story


@dataclass(frozen=True)
class Candidate:
    k: int
    separation: float
    stability: float
    merit: float  # their product
    error: float  # the standard error of the merit


@dataclass(frozen=True)
class Choice:
    k: int
    confidence: Literal["high", "medium", "low"]
    reason: str
    candidates: list[Candidate]


def ladder(rows: int) -> list[int]:
    """The values that `auto` starts with."""
    return [k for k in _LADDER if k <= max(2, rows // _ROWS_PER_CLUSTER)]


def choose_k(sample: Tensor, values: Sequence[int], *, refine: bool, seed: int, group: ProcessGroup | None) -> Choice:
    """Compare `values` on unit rows [rows, dim]. With `refine`, also try the gaps on both sides of the best."""
    tried: dict[int, Candidate] = {}
    with ProgressDisplay(0, len(values), "comparing K:") as display:
        for k in values:
            tried[k] = _measure(sample, k, seed, group)
            display.advance(len(tried))
            display.show(len(tried), f"K = {k}")
    for _ in range(_REFINEMENTS if refine else 0):
        best = max(tried, key=lambda k: tried[k].merit)
        below = max((k for k in tried if k < best), default=best)
        above = min((k for k in tried if k > best), default=best)
        between = {*np.linspace(below, best, 4).round(), *np.linspace(best, above, 4).round()}
        tried |= {int(k): _measure(sample, int(k), seed, group) for k in sorted(between) if k not in tried}
    return _judge([tried[k] for k in sorted(tried)], open_ended=refine)


def separation(points: Tensor, centroids: Tensor) -> float:
    """The simplified silhouette of unit `points` [rows, dim] among `centroids` [K, dim], from 0 to 1."""
    if len(centroids) < 2:
        return 0.0
    cosines = torch.cat([(some @ centroids.T).topk(2).values for some in points.split(2048)])
    own, rival = (2 - 2 * cosines).clamp(min=1e-6).sqrt().T
    return float((1 - own / rival).mean())


def _measure(sample: Tensor, k: int, seed: int, group: ProcessGroup | None) -> Candidate:
    results = []
    for halving in range(_HALVINGS):
        order = torch.from_numpy(np.random.default_rng([seed, halving]).permutation(len(sample)))
        halves = sample[order.to(sample.device)].tensor_split(2)
        fits = [
            spherical_kmeans(half, k, _ITERS, seed=seed + halving, restarts=_RESTARTS, group=group)[0]
            for half in halves
        ]
        held_out = (separation(halves[0], fits[1]) + separation(halves[1], fits[0])) / 2
        agreement = adjusted_rand_score(*((sample @ centroids.T).argmax(1).cpu().numpy() for centroids in fits))
        results.append((held_out, max(agreement, 0.0)))
    merits = np.prod(results, axis=1)
    means = [*np.mean(results, axis=0), merits.mean(), merits.std(ddof=1) / _HALVINGS**0.5]
    return Candidate(k, *(round(float(value), 4) for value in means))


def _judge(candidates: list[Candidate], *, open_ended: bool) -> Choice:
    best = max(candidates, key=lambda candidate: candidate.merit)
    close = [
        other.k
        for other in candidates
        if other is not best and best.merit - other.merit <= 2 * np.hypot(best.error, other.error)
    ]
    rivals = f"K = {', '.join(map(str, close))} scored as well, within the noise"
    if best.stability < _STABLE:
        reason = f"even these clusters change from one half of the images to the other (stability {best.stability:.2f})"
        return Choice(best.k, "low", reason, candidates)
    if any(max(k / best.k, best.k / k) > _NEARBY for k in close):
        return Choice(best.k, "low", rivals, candidates)
    if open_ended and best is candidates[-1]:
        return Choice(best.k, "low", "it is the largest value that was tried; name larger ones", candidates)
    if close:
        return Choice(best.k, "medium", rivals, candidates)
    return Choice(best.k, "high", "it is stable, and clearly ahead of the other values", candidates)
