"""One pass over the rows, which compares each with every centroid."""

import torch
from torch import Tensor

from equipart.assign import host
from equipart.assign.features import Features


def assign(feats: Features, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's nearest of `centroids [K, D]` and its cosine, both `[rows]`, the same in any batch."""
    labels = torch.empty(feats.rows, dtype=torch.long, device=feats.device)
    scores = torch.empty_like(feats.lengths)
    directions = feats.unit(centroids)
    for place, units in feats.pieces():
        scores[place], labels[place] = _nearest(units, directions, settle=True)
    return labels, scores


def accumulate(feats: Features, centroids: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Add each row to the line of `sums [K, D]` of its nearest of the unit `centroids [K, D]`.

    Returns the labels and cosines, both `[rows]`.
    """
    labels = torch.empty(feats.rows, dtype=torch.long, device=feats.device)
    scores = torch.empty_like(feats.lengths)
    for place, units in feats.pieces():
        scores[place], labels[place] = _nearest(units, centroids, settle=False)
        _add_members(units, labels[place], sums)
    return labels, scores


def _nearest(units: Tensor, centroids: Tensor, settle: bool) -> tuple[Tensor, Tensor]:
    """The best cosines and labels `[n]` of `units [n, D]`."""
    if units.dtype == torch.float16:
        from equipart.assign.kernels import lloyd

        return lloyd.nearest(units, centroids)
    size = _block_rows(units, max(centroids.shape))
    scratch = units.new_empty(min(size, len(units)) * len(centroids))
    scores, labels = units.new_empty(len(units)), units.new_empty(len(units), dtype=torch.long)
    for start in range(0, len(units), size):
        block = slice(start, start + size)
        cosines = host.products(units[block], centroids, scratch)
        scores[block], labels[block] = host.row_maxima(cosines)
        if settle:
            _settle(units[block], centroids, cosines, labels[block], scores[block])
    return scores, labels


def _add_members(units: Tensor, labels: Tensor, sums: Tensor) -> None:
    """Add each of `units [n, D]` to its label's line of `sums [K, D]`."""
    if units.dtype == torch.float16:
        from equipart.assign.kernels import lloyd

        lloyd.add_members(units, labels, sums)
        return
    size = _block_rows(units, units.shape[1] if units.is_cpu else max(sums.shape))
    for block, label in zip(units.split(size), labels.split(size), strict=True):
        if units.is_cpu:
            sums.index_add_(0, label, block.double())
        else:  # On a GPU, index_add_ adds in a different order each time.
            sums.addmm_(sums.new_zeros(len(sums), len(block)).scatter_(0, label[None], 1), block.double())


def _block_rows(units: Tensor, width: int) -> int:
    return max(256, (2**20 if units.is_cpu else 2**26) // width)


def _settle(block: Tensor, centroids: Tensor, cosines: Tensor, labels: Tensor, scores: Tensor) -> None:
    """Redo the scores and the close calls in float64, since how a product rounds depends on the row's place."""
    rounding = block.shape[1] * 2**-23 if block.is_cpu else 2**-9  # A GPU may have been allowed TF32.
    runners_up = cosines.scatter_(1, labels[:, None], -torch.inf).amax(1)
    close = (scores - runners_up <= rounding).nonzero()[:, 0]
    if len(close):
        labels[close] = (block[close].double() @ centroids.double().T).to(block.dtype).argmax(1)
    scores.copy_(centroids.index_select(0, labels).double().mul_(block).sum(1))
