"""Greedy k-means++ (Arthur and Vassilvitskii 2007) on a sample that does not depend on how rows are sharded."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.features import Features
from equipart.distributed import all_reduce
from equipart.errors import InputError

_SAMPLE_ROWS = 16_384
_MAX_TRIALS = 24
_ROUND_SHARE = 32  # A round makes 1 in 32 of the picks left, so that two of them seldom fall in one group.
_TOTAL_PRODUCTS = 2**29  # Candidates x sample rows over the whole start; trials are cut to stay near it.
_ROUND_PRODUCTS = 2**25


def draw_sample(
    feats: Features, first_row: int, total_rows: int, num_clusters: int, seed: int, group: ProcessGroup | None
) -> Tensor:
    """The same unit rows `[sample, dim]` on every rank, chosen by global row number. None of them is zero."""
    size = min(total_rows, max(_SAMPLE_ROWS, 2 * num_clusters))
    chosen = np.sort(np.random.default_rng(seed).choice(total_rows, size, replace=False)) - first_row
    start, stop = np.searchsorted(chosen, [0, feats.rows])
    sample = torch.zeros(size, feats.dim, dtype=feats.dtype, device=feats.device)
    sample[start:stop] = feats.take(torch.from_numpy(chosen[start:stop]).to(feats.device))
    all_reduce(sample, group=group)
    directions = sample[sample.any(1)]
    if len(directions) == 0:
        raise InputError(f"all {size} sampled feature rows are zero, so they have no directions to cluster")
    return (
        directions
        if len(directions) >= num_clusters
        else directions.repeat(math.ceil(num_clusters / len(directions)), 1)
    )


def greedy_start(sample: Tensor, num_clusters: int, generator: torch.Generator) -> Tensor:
    """Pick centroids `[K, dim]` among `sample [rows, dim]`.

    Each pick draws candidates in proportion to their distance from the centroids so far, and keeps the one that lowers
    the total distance most. For large K, a round makes several picks side by side.
    """
    rows = len(sample)
    trials = max(2, min(_MAX_TRIALS, _TOTAL_PRODUCTS // (num_clusters * rows)))
    served = sample.new_full((rows,), -1)  # The cosine to the nearest centroid so far.
    rounding = 8 * rows * torch.finfo(sample.dtype).eps
    picks, picked = [], 0
    while picked < num_clusters:
        count = max(1, min((num_clusters - picked) // _ROUND_SHARE, _ROUND_PRODUCTS // (trials * rows)))
        tries = min(trials, rows // count) if picked else 1
        # The winners of a race of exponential clocks are a weighted draw without replacement.
        race = (1 - served) / torch.empty_like(served).exponential_(generator=generator)
        candidates = race.topk(count * tries).indices
        cosines = (sample[candidates] @ sample.T).clamp_(min=served)
        totals = cosines.sum(1).view(tries, count)
        # Two candidates that serve only each other tie exactly. The earlier one must win, however the sums round.
        winners = (totals >= totals.amax(0) - rounding).byte().argmax(0)
        best = winners * count + torch.arange(count, device=sample.device)
        if count > 1:
            best = best[~_crowded(sample[candidates[best]], served[candidates[best]])]
        served = cosines[best].amax(0)
        picks.append(candidates[best])
        picked += len(best)
    return sample[torch.cat(picks)]


def _crowded(picks: Tensor, served: Tensor) -> Tensor:
    """Which of a round's `picks [n, dim]` an earlier one has brought twice as near as they were `served [n]`."""
    return (2 * (1 - picks @ picks.T) + 1e-5 < (1 - served)[:, None]).tril(-1).any(1)
