"""Lloyd's iterations: assign every sample, then move each centroid to the mean direction of its cluster."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.kmeans import pruning, search
from equipart.assign.kmeans.unit_rows import UnitRows
from equipart.distributed import all_reduce, get_rank, get_world_size
from equipart.distributed.stop import progress_bar

_MAX_RESEEDS = 128  # Per iteration.
_GPU_CHECK_EVERY = 4  # A check for convergence waits for the device. Iterations past convergence change nothing.

_Accumulate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # `search.accumulate` for given features.


def iterate(feats: UnitRows, centroids: Tensor, num_iters: int, first_row: int, group: ProcessGroup | None) -> Tensor:
    """The `centroids [K, D]` after `num_iters` iterations. `first_row` is the global index of this rank's first row."""
    # A row's distance is its offset minus its cosine. The offset is 1 minus a tiny multiple of the global index, which
    # breaks ties the same way on any number of ranks. A zero row cannot reseed a cluster, so it gets -1.
    global_indices = torch.arange(first_row, first_row + feats.rows, dtype=torch.float64, device=feats.device)
    distance_offsets = torch.where(feats.lengths > 0, 1 - global_indices * 2**-44, -1)
    prune = (
        centroids.is_cpu
        and not feats.fused
        and len(centroids) >= pruning.MIN_CLUSTERS
        and feats.rows >= pruning.MIN_ROWS
    )
    accumulate = pruning.PrunedSearch(feats, centroids).accumulate if prune else partial(search.accumulate, feats)
    with progress_bar("k-means iteration", num_iters, group=group) as bar:
        for iteration in range(num_iters):
            bar.update(iteration)
            previous = centroids
            centroids = _step(feats, centroids, distance_offsets, accumulate, group)
            is_check_due = centroids.is_cpu or (iteration + 1) % _GPU_CHECK_EVERY == 0
            if is_check_due and torch.equal(previous, centroids):
                break
    return centroids


def _step(
    feats: UnitRows, centroids: Tensor, distance_offsets: Tensor, accumulate: _Accumulate, group: ProcessGroup | None
) -> Tensor:
    """The next centroids `[K, D]`, the same on every rank, with one collective and no device synchronisation.

    An empty cluster is reseeded with one of the rows farthest from their centroids. Which clusters are empty is known
    only after the all-reduce, so every rank sends its farthest rows along with its sums.
    """
    clusters, dim = centroids.shape
    world_size = get_world_size(group)
    max_reseeds = min(clusters, _MAX_RESEEDS)
    buffer = centroids.new_zeros(clusters * dim + world_size * max_reseeds * (dim + 1), dtype=torch.float64)
    sums = buffer[: clusters * dim].view(clusters, dim)
    candidates = buffer[clusters * dim :].view(-1, dim + 1)  # Each is a row and its distance.
    _, scores = accumulate(feats.unit(centroids), sums)
    distances, farthest = (distance_offsets - scores).topk(min(max_reseeds, feats.rows))
    local_candidates = candidates[get_rank(group) * max_reseeds :][: len(farthest)]
    local_candidates[:, :dim] = feats.take(farthest)
    local_candidates[:, dim] = distances
    all_reduce(buffer, group=group)
    if world_size > 1:
        candidates = candidates[candidates[:, dim].topk(max_reseeds).indices]

    lengths = torch.linalg.vector_norm(sums, dim=1, keepdim=True)
    empty = lengths == 0
    means = torch.where(empty, centroids, sums.div_(lengths).to(centroids.dtype))
    # The first few empty clusters, followed by occupied ones if there are fewer; those keep their means.
    chosen = empty[:, 0].argsort(descending=True, stable=True)[:max_reseeds]
    reseed = empty[chosen] & (candidates[:, dim:] > 0)
    means[chosen] = torch.where(reseed, candidates[:, :dim].to(means.dtype), means[chosen])
    return means
