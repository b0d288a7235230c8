"""Skipping the centroids that cannot be nearest, on a CPU. The assignments are those of a full search.

The bounds are Elkan's (2003), but kept per block of similar rows, so that what is left is still one dense product. A
block remembers each centroid's lead: the most by which it scores above the winner, over the block's rows. That is at
most 0 when measured, and can rise by no more than the centroid moves and the winners' scores fall.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import host, search
from equipart.assign.features import Features

MIN_CLUSTERS = 256
MIN_ROWS = 8192
_BLOCK_ROWS = 1024
_WINDOW_VALUES = 2**24  # Rows change places only within this much of the input, which may be on a disk.
_FAMILIES = 32
_MAX_CANDIDATE_SHARE = 0.4  # Past this, a full search is quicker.
_USUAL_FALL = 0.05  # Of a winner's score in one iteration. After a larger one, the block may be searched again.


class PrunedSearch:
    def __init__(self, feats: Features, centroids: Tensor) -> None:
        self._feats, self._centroids = feats, centroids
        self._sums = torch.zeros_like(centroids, dtype=torch.float64)
        self._scratch = centroids.new_empty(_BLOCK_ROWS * len(centroids))
        self._leads = centroids.new_full((math.ceil(feats.rows / _BLOCK_ROWS), len(centroids)), torch.inf)
        self._iteration, self._next_try = 0, 2

    def accumulate(self, centroids: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """What `search.accumulate` does."""
        rounding = centroids.shape[1] * torch.finfo(centroids.dtype).eps
        self._leads += torch.linalg.vector_norm(centroids - self._centroids, dim=1) + rounding
        self._centroids = centroids
        self._iteration += 1
        if self._pays():
            self._search_blocks()
        elif self._iteration >= self._next_try:
            self._regroup()
            self._search_blocks()
            # That costs half a search extra. If even fresh leads do not pay, the rows have too little structure.
            self._next_try *= 2 if self._pays() else 16
        else:
            self._labels, self._scores = search.accumulate(self._feats, centroids, self._sums.zero_())
            self._leads.fill_(torch.inf)
        sums += self._sums
        return self._labels, self._scores

    def _pays(self) -> bool:
        return int((self._leads >= -_USUAL_FALL).count_nonzero()) <= _MAX_CANDIDATE_SHARE * self._leads.numel()

    def _regroup(self) -> None:
        """Put rows with the same or similar centroids in the same block."""
        keys = _find_families(self._centroids)[self._labels] * len(self._centroids) + self._labels
        window = max(1, _WINDOW_VALUES // (self._feats.dim * _BLOCK_ROWS)) * _BLOCK_ROWS
        order = [keys[start : start + window].argsort(stable=True) + start for start in range(0, len(keys), window)]
        self._blocks = torch.cat(order).split(_BLOCK_ROWS)
        self._leads.fill_(torch.inf)

    def _search_blocks(self) -> None:
        """Bring the labels and scores up to date, and move in the sums the rows that change cluster."""
        # The bookkeeping is in NumPy, whose small operations cost a fraction of torch's.
        labels, scores = self._labels.numpy(), self._scores.numpy()
        for block, leads in zip(self._blocks, self._leads.numpy(), strict=True):
            units, rows = self._feats.take(block), block.numpy()
            old = labels[rows]
            new, scores[rows] = self._search(units, leads, scores[rows])
            labels[rows] = new
            movers = np.flatnonzero(new != old)
            moving = torch.from_numpy(units.numpy()[movers].astype(np.float64))
            self._sums.index_add_(0, torch.from_numpy(new[movers]), moving)
            self._sums.index_add_(0, torch.from_numpy(old[movers]), moving.neg_())
        # Rows that came and went leave a trace of rounding, which must not pass for a direction.
        self._sums[self._labels[self._feats.lengths > 0].bincount(minlength=len(self._sums)) == 0] = 0

    def _search(self, units: Tensor, leads: np.ndarray, last_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels and cosines `[n]` of a block's `units [n, D]`. Its `leads [K]` are brought up to date."""
        fall = _USUAL_FALL
        while True:
            candidates = np.flatnonzero(leads >= -fall)
            cosines = host.products(units, torch.from_numpy(self._centroids.numpy()[candidates]), self._scratch)
            scores, places = host.row_maxima(cosines)
            fall = (last_scores - scores.numpy()).max(initial=0)
            if np.count_nonzero(leads >= -fall) <= len(candidates):
                break
        leads += fall
        leads[candidates] = cosines.sub_(scores[:, None]).amax(0).numpy()
        return candidates[places.numpy()], scores.numpy()


def _find_families(centroids: Tensor) -> Tensor:
    """A family `[K]` for each centroid, by a rough k-means. A poor one costs only time."""
    heads = centroids[:: len(centroids) // _FAMILIES][:_FAMILIES]
    for _ in range(5):
        family = host.row_maxima(centroids @ heads.T)[1]
        heads = F.normalize(torch.zeros_like(heads).index_add_(0, family, centroids))
    return family
