"""One pass over the rows, which compares each with every centroid."""

import torch
from torch import Tensor

from equipart.assign import cpu_ops
from equipart.assign.kmeans.unit_rows import UnitRows

_FIXED_POINT_SCALE = 2.0**32  # Leaves int64 room for 2**31 rows.
_TF32_ROUNDING = 2**-9


def assign(feats: UnitRows, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's nearest of `centroids [K, D]` and its cosine, both `[N]`, the same in any batch."""
    labels = torch.empty(feats.rows, dtype=torch.long, device=feats.device)
    scores = torch.empty_like(feats.lengths)
    directions = feats.unit(centroids)
    for span, units in feats.chunks():
        scores[span], labels[span] = _nearest(units, directions, refine=True)
    return labels, scores


def accumulate(feats: UnitRows, centroids: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Add each row to `sums [K, D]`, at the index of its nearest of the unit `centroids [K, D]`.

    Returns the labels and cosines, both `[N]`.
    """
    labels = torch.empty(feats.rows, dtype=torch.long, device=feats.device)
    scores = torch.empty_like(feats.lengths)
    for span, units in feats.chunks():
        scores[span], labels[span] = _nearest(units, centroids, refine=False)
        _add_members(units, labels[span], sums)
    return labels, scores


def _nearest(units: Tensor, centroids: Tensor, refine: bool) -> tuple[Tensor, Tensor]:
    """The best cosines and labels `[N]` of `units [N, D]`."""
    if units.dtype == torch.float16:
        from equipart.assign.kernels import kmeans as kernels

        return kernels.nearest(units, centroids)
    size = _block_rows(units, max(centroids.shape))
    scratch = units.new_empty(min(size, len(units)) * len(centroids))
    scores = units.new_empty(len(units))
    labels = units.new_empty(len(units), dtype=torch.long)
    for start in range(0, len(units), size):
        block = slice(start, start + size)
        cosines = cpu_ops.linear_into(units[block], centroids, scratch)
        scores[block], labels[block] = cpu_ops.row_maxima(cosines)
        if refine:
            _refine_in_float64(units[block], centroids, cosines, labels[block], scores[block])
    return scores, labels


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


def _refine_in_float64(block: Tensor, centroids: Tensor, cosines: Tensor, labels: Tensor, scores: Tensor) -> None:
    """Recompute the scores and near ties in float64, since a product's rounding depends on the row's position."""
    tolerance = block.shape[1] * 2**-23
    if block.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        tolerance += _TF32_ROUNDING
    runners_up = cosines.scatter_(1, labels[:, None], -torch.inf).amax(1)
    near_ties = (scores - runners_up <= tolerance).nonzero()[:, 0]
    if len(near_ties):
        labels[near_ties] = (block[near_ties].double() @ centroids.double().T).to(block.dtype).argmax(1)
    scores.copy_(centroids.index_select(0, labels).double().mul_(block).sum(1))
