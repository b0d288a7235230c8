"""Greedy k-means++ (Arthur and Vassilvitskii 2007) on a sample that does not depend on how rows are sharded."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.features import Features
from equipart.distributed import all_reduce

_SAMPLE_ROWS = 16_384
_MAX_TRIALS = 24
_MAX_ROUNDS = 128
_TOTAL_PRODUCTS = 2**29  # Candidates x sample rows over the whole start; trials are cut to stay near it.
_ROUND_PRODUCTS = 2**25


def draw_sample(
    feats: Features, first_row: int, total_rows: int, num_clusters: int, seed: int, group: ProcessGroup | None
) -> Tensor:
    """The same unit rows `[sample, dim]` on every rank, chosen by global row number."""
    size = min(total_rows, max(_SAMPLE_ROWS, 2 * num_clusters))
    chosen = np.sort(np.random.default_rng(seed).choice(total_rows, size, replace=False)) - first_row
    start, stop = np.searchsorted(chosen, [0, feats.rows])
    sample = torch.zeros(size, feats.dim, dtype=feats.dtype, device=feats.device)
    sample[start:stop] = feats.take(torch.from_numpy(chosen[start:stop]).to(feats.device))
    all_reduce(sample, group=group)
    return sample


def greedy_start(sample: Tensor, num_clusters: int, generator: torch.Generator) -> Tensor:
    """Pick centroids `[K, dim]` among `sample [rows, dim]`.

    Each pick draws candidates in proportion to their distance from the centroids so far, and keeps the one that lowers
    the total distance most. For large K, a round makes several picks side by side.
    """
    rows = len(sample)
    trials = max(2, min(_MAX_TRIALS, _TOTAL_PRODUCTS // (num_clusters * rows)))
    per_round = max(1, min(math.ceil(num_clusters / _MAX_ROUNDS), _ROUND_PRODUCTS // (trials * rows)))
    trials = min(trials, rows // per_round)
    # The cosine to the nearest centroid. Zero rows count as served, so that they are never drawn.
    served = torch.where(sample.any(1), -1, 1).to(sample.dtype)
    picks, picked = [], 0
    while picked < num_clusters:
        count, tries = (min(per_round, num_clusters - picked), trials) if picked else (1, 1)
        race = (1 - served) / torch.empty_like(served).exponential_(generator=generator)
        candidates = race.topk(count * tries).indices
        cosines = (sample[candidates] @ sample.T).clamp_(min=served)
        best = cosines.sum(1).view(tries, count).argmax(0) * count + torch.arange(count, device=sample.device)
        served = cosines[best].amax(0)
        picks.append(candidates[best])
        picked += count
    return sample[torch.cat(picks)]
