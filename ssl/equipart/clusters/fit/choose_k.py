"""Comparing numbers of clusters without labels.

The sample is halved at random, several times, and k-means is fitted to each half. *Separation* is the simplified
silhouette of each half under the other's centroids. *Stability* is the adjusted Rand index between the two fits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from equipart.assign import spherical_kmeans
from equipart.distributed.stop import progress
from equipart.evaluation.agreement import adjusted_rand_index

_TRIALS = 6
_ITERS = 20
_RESTARTS = 2
_INITIAL_VALUES = (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 25, 30, 40, 50, 70, 100)
_MIN_CLUSTER_SIZE = 6  # on average, for the values that `auto` tries
_REFINEMENTS = 2
_MIN_STABILITY = 0.75
_SIMILAR_K_RATIO = 1.3
_CHUNK_ROWS = 2048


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


def initial_values(count: int) -> list[int]:
    """The values of K that `auto` starts with, for `count` images."""
    return [k for k in _INITIAL_VALUES if k <= max(2, count // _MIN_CLUSTER_SIZE)]


def choose_k(sample: Tensor, values: Sequence[int], *, refine: bool, seed: int) -> Choice:
    """Compare `values` on the unit vectors `sample` [N, E]. With `refine`, also try the gaps around the best."""
    tried = {k: _measure(sample, k, seed) for k in progress(values, "comparing K: value")}
    for _ in range(_REFINEMENTS if refine else 0):
        tried |= {k: _measure(sample, k, seed) for k in progress(_find_gaps(tried), "comparing K: gap")}
    return _judge([tried[k] for k in sorted(tried)], open_ended=refine)


def separation(points: Tensor, centroids: Tensor) -> float:
    """The simplified silhouette of unit `points` [N, E] among `centroids` [K, E], from 0 to 1."""
    if len(centroids) < 2:
        return 0.0
    cosines = torch.cat([(chunk @ centroids.T).topk(2).values for chunk in points.split(_CHUNK_ROWS)])
    nearest, second_nearest = (2 - 2 * cosines).clamp(min=1e-6).sqrt().T
    return float((1 - nearest / second_nearest).mean())


def _find_gaps(tried: dict[int, Candidate]) -> list[int]:
    """Up to two untried values on each side of the best."""
    best = max(tried, key=lambda k: tried[k].merit)
    below = max((k for k in tried if k < best), default=best)
    above = min((k for k in tried if k > best), default=best)
    spaced = np.concatenate([np.linspace(below, best, 4), np.linspace(best, above, 4)])
    return sorted({int(k) for k in spaced.round()} - tried.keys())


def _measure(sample: Tensor, k: int, seed: int) -> Candidate:
    separations = np.empty(_TRIALS)
    stabilities = np.empty(_TRIALS)
    for trial in range(_TRIALS):
        order = torch.from_numpy(np.random.default_rng([seed, trial]).permutation(len(sample)))
        halves = sample[order.to(sample.device)].tensor_split(2)
        fits = [spherical_kmeans(half, k, _ITERS, seed=seed + trial, restarts=_RESTARTS)[0] for half in halves]
        separations[trial] = (separation(halves[0], fits[1]) + separation(halves[1], fits[0])) / 2
        clusterings = [(sample @ centroids.T).argmax(1).cpu().numpy() for centroids in fits]
        stabilities[trial] = max(adjusted_rand_index(*clusterings), 0.0)

    merits = separations * stabilities
    figures = [separations.mean(), stabilities.mean(), merits.mean(), merits.std(ddof=1) / math.sqrt(_TRIALS)]
    return Candidate(k, *(round(float(figure), 4) for figure in figures))


def _judge(candidates: list[Candidate], *, open_ended: bool) -> Choice:
    best = max(candidates, key=lambda candidate: candidate.merit)
    ties = [
        other.k
        for other in candidates
        if other is not best and best.merit - other.merit <= 2 * np.hypot(best.error, other.error)
    ]
    tied = f"K = {', '.join(map(str, ties))} scored as well, within the noise"
    if best.stability < _MIN_STABILITY:
        reason = f"even these clusters change from one half of the images to the other (stability {best.stability:.2f})"
        return Choice(best.k, "low", reason, candidates)
    if any(max(k / best.k, best.k / k) > _SIMILAR_K_RATIO for k in ties):
        return Choice(best.k, "low", tied, candidates)
    if open_ended and best is candidates[-1]:
        return Choice(best.k, "low", "it is the largest value that was tried; name larger ones", candidates)
    if ties:
        return Choice(best.k, "medium", tied, candidates)
    return Choice(best.k, "high", "it is stable, and clearly ahead of the other values", candidates)
