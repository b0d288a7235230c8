"""Skipping the centroids that cannot be nearest, on a CPU. The assignments are those of a full search.

The bounds are Elkan's (2003), but kept per block of similar rows, so the remaining work is still a dense product. For
each centroid, a block stores its margin: the maximum over the block's rows of its score minus the best score. A margin
is at most 0 when measured, and rises by at most the centroid's movement plus the largest drop in a best score.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import cpu_ops
from equipart.assign.kmeans import search
from equipart.assign.kmeans.unit_rows import UnitRows

MIN_CLUSTERS = 256
MIN_ROWS = 8192
_BLOCK_ROWS = 1024
_WINDOW_VALUES = 2**24  # Rows are reordered only within windows of this size, since the input may be on disk.
_CENTROID_GROUPS = 32
_MAX_CANDIDATE_FRACTION = 0.4  # Past this, a full search is quicker.
_TYPICAL_DROP = 0.05  # In a best score per iteration. After a larger drop, the block may be searched again.


class PrunedSearch:
    """`search.accumulate` with bounds that are kept from one iteration to the next."""

    def __init__(self, feats: UnitRows, centroids: Tensor) -> None:
        self._feats = feats
        self._centroids = centroids
        self._sums = torch.zeros_like(centroids, dtype=torch.float64)
        self._scratch = centroids.new_empty(_BLOCK_ROWS * len(centroids))
        self._margins = centroids.new_full((math.ceil(feats.rows / _BLOCK_ROWS), len(centroids)), torch.inf)
        self._iteration = 0
        self._next_regroup = 2

    def accumulate(self, centroids: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The same arguments and results as `search.accumulate`."""
        rounding = centroids.shape[1] * torch.finfo(centroids.dtype).eps
        self._margins += torch.linalg.vector_norm(centroids - self._centroids, dim=1) + rounding
        self._centroids = centroids
        self._iteration += 1
        if self._prunes_enough():
            self._search_blocks()
        elif self._iteration >= self._next_regroup:
            self._regroup()
            self._search_blocks()
            # Regrouping costs half a search. If even fresh margins prune little, the data has too little structure.
            self._next_regroup *= 2 if self._prunes_enough() else 16
        else:
            self._labels, self._scores = search.accumulate(self._feats, centroids, self._sums.zero_())
            self._margins.fill_(torch.inf)
        sums += self._sums
        return self._labels, self._scores

    def _prunes_enough(self) -> bool:
        num_candidates = int((self._margins >= -_TYPICAL_DROP).count_nonzero())
        return num_candidates <= _MAX_CANDIDATE_FRACTION * self._margins.numel()

    def _regroup(self) -> None:
        """Put rows with the same or similar centroids in the same block."""
        keys = _group_centroids(self._centroids)[self._labels] * len(self._centroids) + self._labels
        window = max(1, _WINDOW_VALUES // (self._feats.dim * _BLOCK_ROWS)) * _BLOCK_ROWS
        order = [keys[start : start + window].argsort(stable=True) + start for start in range(0, len(keys), window)]
        self._blocks = torch.cat(order).split(_BLOCK_ROWS)
        self._margins.fill_(torch.inf)

    def _search_blocks(self) -> None:
        """Update the labels and scores, and the sums for the rows that change cluster."""
        # The bookkeeping is in NumPy, whose small operations cost a fraction of torch's.
        labels = self._labels.numpy()
        scores = self._scores.numpy()
        for block, margins in zip(self._blocks, self._margins.numpy(), strict=True):
            units = self._feats.take(block)
            rows = block.numpy()
            old = labels[rows]
            new, scores[rows] = self._search(units, margins, scores[rows])
            labels[rows] = new
            movers = np.flatnonzero(new != old)
            moving = torch.from_numpy(units.numpy()[movers].astype(np.float64))
            self._sums.index_add_(0, torch.from_numpy(new[movers]), moving)
            self._sums.index_add_(0, torch.from_numpy(old[movers]), moving.neg_())
        # Adding and removing rows leaves rounding residue, which would make an empty cluster look occupied.
        sizes = self._labels[self._feats.lengths > 0].bincount(minlength=len(self._sums))
        self._sums[sizes == 0] = 0

    def _search(self, units: Tensor, margins: np.ndarray, last_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels and cosines `[N]` of a block's `units [N, D]`. Updates its `margins [K]` in place."""
        drop = _TYPICAL_DROP
        while True:
            candidates = np.flatnonzero(margins >= -drop)
            centroids = torch.from_numpy(self._centroids.numpy()[candidates])
            cosines = cpu_ops.linear_into(units, centroids, self._scratch)
            scores, indices = cpu_ops.row_maxima(cosines)
            drop = (last_scores - scores.numpy()).max(initial=0)
            if np.count_nonzero(margins >= -drop) <= len(candidates):
                break
        margins += drop
        margins[candidates] = cosines.sub_(scores[:, None]).amax(0).numpy()
        return candidates[indices.numpy()], scores.numpy()


def _group_centroids(centroids: Tensor) -> Tensor:
    """Group similar centroids by a rough k-means, giving labels `[K]`. A poor grouping costs only time."""
    centres = centroids[:: len(centroids) // _CENTROID_GROUPS][:_CENTROID_GROUPS]
    for _ in range(5):
        groups = cpu_ops.row_maxima(centroids @ centres.T)[1]
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, groups, centroids))
    return groups
