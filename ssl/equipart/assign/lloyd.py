"""The iterations of k-means: assign every row, then move each centroid to the mean direction of its rows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import pruning, search
from equipart.assign.features import Features
from equipart.distributed import all_reduce, get_rank, get_world_size

_MAX_RESEEDS = 128  # Per iteration.

_Accumulate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # `search.accumulate` for given features.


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
    accumulate = pruning.PrunedSearch(feats, centroids).accumulate if prune else partial(search.accumulate, feats)
    for _ in range(num_iters):
        previous, centroids = centroids, _step(feats, centroids, distance_from, accumulate, group)
        if centroids.is_cpu and torch.equal(previous, centroids):  # On a GPU, looking would make the host wait.
            break
    return centroids


def _step(
    feats: Features, centroids: Tensor, distance_from: Tensor, accumulate: _Accumulate, group: ProcessGroup | None
) -> Tensor:
    """The next centroids `[K, D]`, the same on every rank, by one collective and without the host waiting.

    An empty cluster moves to one of the rows that lie farthest from their centroids. Nobody knows yet whether any is
    empty, so every rank offers its farthest rows along with its sums.
    """
    (clusters, dim), world = centroids.shape, get_world_size(group)
    spares = min(clusters, _MAX_RESEEDS)
    message = centroids.new_zeros(clusters * dim + world * spares * (dim + 1), dtype=torch.float64)
    sums, offers = message[: clusters * dim].view(clusters, dim), message[clusters * dim :].view(-1, dim + 1)
    _, scores = accumulate(feats.unit(centroids), sums)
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
