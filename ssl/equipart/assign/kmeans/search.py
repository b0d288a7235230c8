"""One pass over the rows, which compares each with every centroid."""

import numpy as np
import torch
from torch import Tensor

from equipart.assign import cpu_ops
from equipart.assign.kmeans.unit_rows import UnitRows

TIE = 2.0**-44  # Closer cosines are equal but for the order of their sums in float64. The first centroid wins.
_FIXED_POINT_SCALE = 2.0**32  # Leaves int64 room for 2**31 rows.


class DenseSearch:
    """For few rows, or for a device. `accumulate` never waits for one, and so settles near ties only on a CPU."""

    def __init__(self, feats: UnitRows) -> None:
        self._feats = feats
        self._cosines = torch.empty_like(feats.lengths)

    def assign(self, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's nearest of the unit `centroids [K, D]` and its cosine, both `[N]`, the same in any batch."""
        labels = torch.empty_like(self._cosines, dtype=torch.long)
        for span, units in self._feats.chunks():
            self._cosines[span], labels[span] = _nearest(units, centroids, settle_ties=True, exact=True)
        return labels, self._cosines

    def accumulate(self, centroids: Tensor) -> Tensor:
        """For each of the unit `centroids [K, D]`, the sum of the rows that are nearest to it, in float64."""
        self._centroids = centroids
        sums = torch.zeros(centroids.shape, dtype=torch.float64, device=centroids.device)
        for span, units in self._feats.chunks():
            self._cosines[span], labels = _nearest(units, centroids, settle_ties=units.is_cpu, exact=False)
            _add_members(units, labels, sums)
        return sums

    def cosines(self) -> Tensor:
        """Each row's cosine to its centroid in the last `accumulate`, `[N]`. On a CPU it is that of `assign`."""
        return self.assign(self._centroids)[1] if self._cosines.is_cpu else self._cosines


def _nearest(units: Tensor, centroids: Tensor, *, settle_ties: bool, exact: bool) -> tuple[Tensor, Tensor]:
    """The best cosines and labels `[N]` of `units [N, D]`."""
    if units.dtype == torch.float16:
        from equipart.assign.kernels import kmeans as kernels

        return kernels.nearest(units, centroids)
    size = _block_rows(units, max(centroids.shape))
    scores = units.new_empty(len(units))
    labels = units.new_empty(len(units), dtype=torch.long)
    for start in range(0, len(units), size):
        block = slice(start, start + size)
        cosines = cpu_ops.linear(units[block], centroids)
        scores[block], labels[block] = cpu_ops.row_maxima(cosines)
        if settle_ties:
            _settle_ties(units[block], centroids, cosines, labels[block], scores[block])
        if exact:
            scores[block] = exact_cosines(units[block], centroids, labels[block])
        del cosines  # Otherwise two would be held.
    return scores, labels


def exact_cosines(units: Tensor, centroids: Tensor, labels: Tensor) -> Tensor:
    """The cosines `[N]` of `units [N, D]` to their centroids, summed in float64."""
    chosen = centroids.index_select(0, labels)
    if units.is_cpu:
        return torch.from_numpy(np.einsum("nd,nd->n", units.numpy(), chosen.numpy(), dtype=np.float64)).to(units.dtype)
    return chosen.double().mul_(units).sum(1).to(units.dtype)


def _add_members(units: Tensor, labels: Tensor, sums: Tensor) -> None:
    """Add each of `units [N, D]` to `sums [K, D]` at its label."""
    if units.dtype == torch.float16:
        from equipart.assign.kernels import kmeans as kernels

        kernels.add_members(units, labels, sums)
        return
    size = _block_rows(units, units.shape[1])
    blocks = zip(units.split(size), labels.split(size), strict=True)
    if units.is_cpu:
        for block, label in blocks:
            sums.index_add_(0, label, block.double())
    elif units.dtype == torch.float64:
        sums.index_put_((labels,), units, accumulate=True)  # It sorts, so unlike `index_add_` it is deterministic.
    else:
        # A GPU adds in no fixed order, and float64 is slow on most. Fixed-point sums are exact in any order.
        totals = torch.zeros_like(sums, dtype=torch.int64)
        for block, label in blocks:
            totals.index_add_(0, label, (block * _FIXED_POINT_SCALE).round_().long())
        sums.add_(totals, alpha=1 / _FIXED_POINT_SCALE)


def _block_rows(units: Tensor, width: int) -> int:
    return max(256, (2**20 if units.is_cpu else 2**26) // width)


def _settle_ties(block: Tensor, centroids: Tensor, cosines: Tensor, labels: Tensor, scores: Tensor) -> None:
    """Correct the `labels [N]` of near ties in float64, since a product's rounding depends on the row's position."""
    tolerance = 2 * cpu_ops.product_rounding(block.device, block.shape[1])
    runners_up = cosines.scatter_(1, labels[:, None], -torch.inf).amax(1)
    near_ties = (scores - runners_up <= tolerance).nonzero()[:, 0]
    if len(near_ties):
        exact = (block[near_ties].double() @ centroids.double().T).to(block.dtype)
        labels[near_ties] = (exact.amax(1, keepdim=True) - exact <= TIE).byte().argmax(1)
