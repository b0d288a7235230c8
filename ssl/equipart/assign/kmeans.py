"""Spherical k-means (Dhillon and Modha 2001) over rows that may be spread across ranks."""

import warnings

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.features import Features, Matrix, unit_rows
from equipart.assign.seeding import draw_sample, greedy_start
from equipart.distributed import all_reduce, generalized_all_gather, get_rank, get_world_size
from equipart.errors import InputError

_MAX_RESEEDS = 128  # Per iteration.


@torch.no_grad()
def nearest_centroid(feats: Matrix, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """For `feats [rows, D]`, the nearest of `centroids [K, D]` and the cosine to it, both `[rows]`."""
    rows = Features(feats, None)
    return _assign(rows, unit_rows(centroids.to(rows.device, rows.dtype)))


@torch.no_grad()
def spherical_kmeans(
    feats: Matrix,
    num_clusters: int,
    num_iters: int = 10,
    *,
    group: ProcessGroup | None = None,
    seed: int = 0,
    init: Tensor | None = None,
    restarts: int = 1,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Cluster `feats [rows, D]`; return centroids `[K, D]`, and this rank's assignments and cosines `[rows]`."""
    rows = Features(feats, device)
    finite = all(bool(piece.isfinite().all()) for _, piece in rows.pieces())
    sizes, finites = zip(*generalized_all_gather((rows.rows, finite), group=group), strict=True)
    if not all(finites):
        raise InputError("the features hold NaN or infinity")
    if not 1 <= num_clusters <= sum(sizes):
        raise InputError(f"cannot make {num_clusters} clusters from {sum(sizes)} rows")
    if init is None:
        sample = draw_sample(rows, sum(sizes[: get_rank(group)]), sum(sizes), num_clusters, seed, group)
        generator = torch.Generator(rows.device).manual_seed(seed)
        starts = [greedy_start(sample, num_clusters, generator) for _ in range(restarts)]
    else:
        starts = [unit_rows(init.to(rows.device, rows.dtype))]
    best = None
    for centroids in starts:
        for _ in range(num_iters):
            previous, centroids = centroids, _step(rows, centroids, group)
            if rows.device.type == "cpu" and torch.equal(previous, centroids):
                break
        labels, scores = _assign(rows, centroids)
        totals = torch.cat([labels.bincount(minlength=num_clusters), scores.double().sum()[None]])
        all_reduce(totals, group=group)
        if best is None or totals[-1] > best[0][-1] + 1e-6:
            best = totals, centroids, labels, scores
    assert best is not None
    if (occupied := int(best[0][:-1].count_nonzero())) < num_clusters:
        warnings.warn(f"only {occupied} of {num_clusters} clusters are occupied", stacklevel=3)
    return best[1:]


def _assign(rows: Features, centroids: Tensor, sums: Tensor | None = None) -> tuple[Tensor, Tensor]:
    labels = torch.empty(rows.rows, dtype=torch.long, device=rows.device)
    scores = centroids.new_empty(rows.rows)
    step = max(64, min(2048, 2**20 // len(centroids) // 64 * 64))
    for place, piece in rows.pieces():
        for start in range(0, len(piece), step):
            block = piece[start : start + step]
            padded = torch.nn.functional.pad(block, (0, 0, 0, step - len(block)))
            found = (padded @ centroids.T)[: len(block)].max(1)
            scores[place][start : start + step], labels[place][start : start + step] = found
        if sums is not None:
            sums.index_add_(0, labels[place], piece.double())
    return labels, scores


def _step(rows: Features, centroids: Tensor, group: ProcessGroup | None) -> Tensor:
    clusters, world = len(centroids), get_world_size(group)
    spares = min(clusters, _MAX_RESEEDS)
    sums = centroids.new_zeros(clusters, rows.dim, dtype=torch.float64)
    _, scores = _assign(rows, centroids, sums)
    offers = sums.new_zeros(world, spares, rows.dim + 1)
    distances, worst = (1 - scores).topk(min(spares, rows.rows))
    offers[get_rank(group), : len(worst)] = torch.cat([rows.take(worst), distances[:, None]], 1)
    message = torch.cat([sums.flatten(), offers.flatten()])
    all_reduce(message, group=group)
    sums, offers = message[: sums.numel()].view_as(sums), message[sums.numel() :].view(-1, rows.dim + 1)
    offers = offers[offers[:, -1].topk(spares).indices]
    empty = ~sums.any(1)
    offer = offers[(empty.cumsum(0) - 1).clamp(0, spares - 1)]
    fallback = torch.where((offer[:, -1:] > 1e-6) & offer[:, :-1].any(1, keepdim=True), offer[:, :-1], centroids)
    return unit_rows(torch.where(empty[:, None], fallback, sums)).to(rows.dtype)
