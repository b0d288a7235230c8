"""Greedy k-means++ (Arthur and Vassilvitskii 2007) on a sample that does not depend on how rows are sharded."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import cpu_ops
from equipart.assign.kmeans.unit_rows import UnitRows
from equipart.common.precision import upload
from equipart.distributed import all_reduce
from equipart.distributed.stop import progress_bar
from equipart.errors import InputError

_SAMPLE_ROWS = 16_384
_CHUNK_VALUES = 2**21
_MAX_TRIALS = 24
_ROUND_DIVISOR = 32  # A round makes 1/32 of the remaining picks, so that two seldom land in one cluster.
_TOTAL_PRODUCTS = 2**29  # Candidates x sample rows over all rounds; trials are reduced to stay near it.
_ROUND_PRODUCTS = 2**25


def draw_sample(
    feats: UnitRows, first_row: int, total_rows: int, num_clusters: int, seed: int, group: ProcessGroup | None
) -> Tensor:
    """The same unit rows `[N, D]` on every rank, chosen by global index. None of them is zero."""
    size = min(total_rows, max(_SAMPLE_ROWS, 2 * num_clusters))
    chosen = np.sort(np.random.default_rng(seed).choice(total_rows, size, replace=False)) - first_row
    start, stop = np.searchsorted(chosen, [0, feats.rows])
    sample = torch.zeros(size, feats.dim, dtype=feats.dtype, device=feats.device)
    local_rows = torch.from_numpy(chosen[start:stop]).to(feats.device)
    chunk = max(1, _CHUNK_VALUES // feats.dim)  # `take` makes several copies of what it reads.
    for rows, destination in zip(local_rows.split(chunk), sample[start:stop].split(chunk), strict=True):
        destination.copy_(feats.take(rows))
    all_reduce(sample, group=group)
    has_direction = sample.any(1)
    directions = sample if has_direction.all() else sample[has_direction]
    if len(directions) == 0:
        raise InputError(f"all {size} sampled feature rows are zero, so they have no directions to cluster")
    if len(directions) < num_clusters:
        return directions.repeat(math.ceil(num_clusters / len(directions)), 1)
    return directions


def pick_centroids(sample: Tensor, num_clusters: int, generator: torch.Generator) -> Tensor:
    """Pick centroids `[K, D]` among `sample [N, D]`.

    Each pick draws candidates in proportion to their distance from the centroids so far, and keeps the one that lowers
    the total distance most. For large K, a round makes several picks in parallel.
    """
    rows = len(sample)
    trials = max(2, min(_MAX_TRIALS, _TOTAL_PRODUCTS // (num_clusters * rows)))
    best_cosines = sample.new_full((rows,), -1)  # The cosine to the nearest centroid so far.
    tolerance = 8 * rows * torch.finfo(sample.dtype).eps
    picks = []
    picked = 0
    with progress_bar("k-means seeding: centroid", num_clusters) as bar:
        while picked < num_clusters:
            bar.update(picked)
            round_picks = max(1, min((num_clusters - picked) // _ROUND_DIVISOR, _ROUND_PRODUCTS // (trials * rows)))
            round_trials = min(trials, rows // round_picks) if picked else 1
            # Weighted sampling without replacement (Gumbel top-k, in its exponential form).
            draws = torch.empty(rows, dtype=sample.dtype).exponential_(generator=generator)
            keys = (1 - best_cosines) / upload(draws, sample.device)
            candidates = keys.topk(round_picks * round_trials).indices
            cosines = cpu_ops.linear(sample[candidates], sample).clamp_(min=best_cosines)
            totals = cosines.sum(1).view(round_trials, round_picks)
            # Two candidates that improve only each other tie exactly. The first must win, whatever the rounding.
            winners = (totals >= totals.amax(0) - tolerance).byte().argmax(0)
            best = winners * round_picks + torch.arange(round_picks, device=sample.device)
            if round_picks > 1:
                best = best[~_find_redundant(sample[candidates[best]], best_cosines[candidates[best]])]
            best_cosines = cosines[best].amax(0)
            picks.append(candidates[best])
            picked += len(best)
    return sample[torch.cat(picks)]


def _find_redundant(picks: Tensor, best_cosines: Tensor) -> Tensor:
    """Mask `[N]` of a round's `picks [N, D]` whose distance to the nearest centroid an earlier pick has halved."""
    pair_distances = 1 - picks @ picks.T
    halved = 2 * pair_distances + 1e-5 < (1 - best_cosines)[:, None]
    return halved.tril(-1).any(1)
