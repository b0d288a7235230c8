"""Lloyd's iterations: assign every sample, then move each centroid to the mean direction of its cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import cpu_ops
from equipart.assign.kmeans.search import DenseSearch
from equipart.assign.kmeans.unit_rows import UnitRows, unit_rows
from equipart.distributed import all_gather_cat, all_reduce, get_world_size
from equipart.distributed.stop import progress_bar

if TYPE_CHECKING:
    from equipart.assign.kmeans.cpu_search import CpuSearch

# Loading Numba takes half a second and 130 MiB, which few rows or few scores do not repay.
_MIN_COMPILED_ROWS = 4096
_MIN_COMPILED_SCORES = 2**19
_MAX_RESEEDS = 128  # Per iteration.
_GPU_CHECK_EVERY = 4  # A check for convergence waits for the device. Iterations past convergence change nothing.


@contextmanager
def open_search(feats: UnitRows, centroids: Tensor) -> "Iterator[CpuSearch | DenseSearch]":
    """The search that suits the features, for passes that start from `centroids [K, D]`."""
    is_small = feats.rows < _MIN_COMPILED_ROWS or feats.rows * len(centroids) < _MIN_COMPILED_SCORES
    if feats.device.type != "cpu" or feats.fused or is_small:
        yield DenseSearch(feats)
        return
    from equipart.assign.kmeans.cpu_search import CpuSearch

    with cpu_ops.Threads() as threads:
        yield CpuSearch(feats, centroids, threads)


def iterate(
    feats: UnitRows, centroids: Tensor, num_iters: int, first_row: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The `centroids [K, D]` after `num_iters` iterations, the same on every rank, then the labels and cosines `[N]`.

    `first_row` is the global index of this rank's first row.
    """
    with open_search(feats, centroids) as search:
        with progress_bar("k-means iteration", num_iters, group=group) as bar:
            for iteration in range(num_iters):
                bar.update(iteration)
                previous = centroids
                sums = search.accumulate(feats.unit(centroids))
                all_reduce(sums, group=group)
                lengths = torch.linalg.vector_norm(sums, dim=1, keepdim=True)
                empty = lengths == 0
                centroids = torch.where(empty, centroids, sums.div_(lengths).to(centroids.dtype))
                if not empty.is_cpu or empty.any():  # Asking a device would wait for it.
                    _reseed(centroids, empty, _farthest_rows(feats, search.cosines(), first_row, group))
                is_check_due = centroids.is_cpu or (iteration + 1) % _GPU_CHECK_EVERY == 0
                if is_check_due and torch.equal(previous, centroids):
                    break
        if feats.fused:  # A reseeded centroid is an fp16 row.
            centroids = unit_rows(centroids)
        return centroids, *search.assign(feats.unit(centroids))


def _farthest_rows(feats: UnitRows, cosines: Tensor, first_row: int, group: ProcessGroup | None) -> Tensor:
    """Of all ranks, the rows that are farthest from their centroids, each followed by its distance: `[R, D + 1]`."""
    # A tiny multiple of the global index breaks ties the same way on any number of ranks. A zero row cannot be a seed.
    global_indices = torch.arange(first_row, first_row + feats.rows, dtype=torch.float64, device=feats.device)
    offsets = torch.where(feats.lengths > 0, 1 - global_indices * 2**-44, -1)
    distances, farthest = (offsets - cosines).topk(min(_MAX_RESEEDS, feats.rows))
    rows = distances.new_zeros(_MAX_RESEEDS, feats.dim + 1)
    rows[: len(farthest), :-1] = feats.take(farthest)
    rows[: len(farthest), -1] = distances
    if (world_size := get_world_size(group)) > 1:
        rows = all_gather_cat(rows, group, [len(rows)] * world_size)
        rows = rows[rows[:, -1].topk(_MAX_RESEEDS).indices]
    return rows


def _reseed(centroids: Tensor, empty: Tensor, farthest: Tensor) -> None:
    """Move the first of the `centroids [K, D]` that are `empty [K, 1]` to the `farthest [R, D + 1]` rows."""
    # The first few empty clusters, followed by occupied ones if there are fewer; those stay.
    chosen = empty[:, 0].argsort(descending=True, stable=True)[: len(farthest)]
    seeds, distances = farthest[: len(chosen)].split([centroids.shape[1], 1], 1)
    centroids[chosen] = torch.where(empty[chosen] & (distances > 0), seeds.to(centroids.dtype), centroids[chosen])
