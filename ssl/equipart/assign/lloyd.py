"""The iterations of k-means: assign every row, then move each centroid to the mean direction of its rows."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import host, pruning
from equipart.assign.features import Features
from equipart.distributed import all_reduce, get_rank, get_world_size

_MAX_RESEEDS = 128  # Per iteration.


def assign(feats: Features, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's nearest of `centroids [K, D]` and its cosine, both `[rows]`, the same in any batch."""
    labels = torch.empty(feats.rows, dtype=torch.long, device=feats.device)
    scores = torch.empty_like(feats.lengths)
    directions = feats.unit(centroids)
    for place, units in feats.pieces():
        scores[place], labels[place] = _nearest(units, directions, settle=True)
    return labels, scores


def iterate(feats: Features, centroids: Tensor, num_iters: int, first_row: int, group: ProcessGroup | None) -> Tensor:
    """The `centroids [K, D]` after `num_iters` iterations. `first_row` is this rank's place among all rows."""
    # A row's distance is this less its cosine: 1, with a trace of the row's number to break ties alike on any number
    # of ranks. A zero row has no direction to offer to an empty cluster, so it is never far.
    numbers = torch.arange(first_row, first_row + feats.rows, dtype=torch.float64, device=feats.device)
    distance_from = torch.where(feats.lengths > 0, 1 - numbers * 2**-44, -1)
    prune = (
        centroids.is_cpu
        and not feats.fused
        and len(centroids) >= pruning.MIN_CLUSTERS
        and feats.rows >= pruning.MIN_ROWS
    )
    bounds = pruning.Bounds(feats.rows, centroids) if prune else None
    for _ in range(num_iters):
        previous, centroids = centroids, _step(feats, centroids, distance_from, bounds, group)
        if centroids.is_cpu and torch.equal(previous, centroids):  # On a GPU, looking would make the host wait.
            break
    return centroids


def _step(
    feats: Features, centroids: Tensor, distance_from: Tensor, bounds: pruning.Bounds | None, group: ProcessGroup | None
) -> Tensor:
    """The next centroids `[K, D]`, the same on every rank, by one collective and without the host waiting.

    An empty cluster moves to one of the rows that lie farthest from their centroids. Nobody knows yet whether any is
    empty, so every rank offers its farthest rows along with its sums.
    """
    (clusters, dim), world = centroids.shape, get_world_size(group)
    spares = min(clusters, _MAX_RESEEDS)
    message = centroids.new_zeros(clusters * dim + world * spares * (dim + 1), dtype=torch.float64)
    sums, offers = message[: clusters * dim].view(clusters, dim), message[clusters * dim :].view(-1, dim + 1)
    scores = _accumulate(feats, feats.unit(centroids), bounds, sums)
    distances, farthest = (distance_from - scores).topk(min(spares, feats.rows))
    mine = offers[get_rank(group) * spares :][: len(farthest)]
    mine[:, :dim], mine[:, dim] = feats.take(farthest), distances
    all_reduce(message, group=group)
    if world > 1:
        offers = offers[offers[:, dim].topk(spares).indices]

    lengths = torch.linalg.vector_norm(sums, dim=1, keepdim=True)
    empty = lengths == 0
    means = torch.where(empty, centroids, sums.div_(lengths).to(centroids.dtype))
    # The first few empty clusters, followed by occupied ones if there are fewer; those keep their means.
    chosen = empty[:, 0].argsort(descending=True, stable=True)[:spares]
    means[chosen] = torch.where(empty[chosen] & (offers[:, dim:] > 0), offers[:, :dim].to(means.dtype), means[chosen])
    return means


def _accumulate(feats: Features, directions: Tensor, bounds: pruning.Bounds | None, sums: Tensor) -> Tensor:
    """Add each row to its cluster's line of `sums [K, D]`, and return its cosine `[rows]`."""
    scores = torch.empty_like(feats.lengths)
    if bounds:
        bounds.move_to(directions)
    for place, units in feats.pieces():
        scores[place], labels = bounds.nearest(place, units) if bounds else _nearest(units, directions, settle=False)
        _add_members(units, labels, sums)
    return scores


def _nearest(units: Tensor, centroids: Tensor, settle: bool) -> tuple[Tensor, Tensor]:
    """The best cosines and labels `[n]` of `units [n, D]`."""
    if units.dtype == torch.float16:
        from equipart.assign.kernels import lloyd

        return lloyd.nearest(units, centroids)
    size = _block_rows(units, max(centroids.shape))
    if len(units) > size:
        parts = [_nearest(block, centroids, settle) for block in units.split(size)]
        return torch.cat([scores for scores, _ in parts]), torch.cat([labels for _, labels in parts])
    cosines = host.products(units, centroids)
    scores, labels = host.row_maxima(cosines)
    if settle:
        _settle(units, centroids, cosines, labels, scores)
    return scores, labels


def _add_members(units: Tensor, labels: Tensor, sums: Tensor) -> None:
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
    scores.copy_(block.double().mul(centroids[labels]).sum(1))
