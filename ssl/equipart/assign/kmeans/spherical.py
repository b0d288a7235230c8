"""Spherical k-means (Dhillon and Modha 2001) over rows that may be spread across ranks."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import lloyd, search
from equipart.assign.features import Features, Matrix, as_tensor, unit_rows
from equipart.assign.seeding import draw_sample, greedy_start
from equipart.distributed import all_reduce, generalized_all_gather, get_rank
from equipart.errors import InputError


class _Fit(NamedTuple):
    mean_cosine: float
    occupied: int
    centroids: Tensor  # [K, D]
    labels: Tensor  # [rows]
    scores: Tensor  # [rows]


def nearest_centroid(
    feats: Matrix, centroids: Tensor, *, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """For each of `feats [rows, D]`, the nearest of `centroids [K, D]` and the cosine to it, both `[rows]`.

    Neither input need have unit length. A row gets the same result in any batch, and no other rank is involved.
    The work is done, and the results lie, on `device`, which by default is that of the features.
    """
    _check_matrix(feats, "features")
    centroids = _checked_centroids(centroids, "centroids", feats.shape[1])
    rows = Features(feats, len(centroids), device)
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        labels, scores = search.assign(rows, centroids)
    _check_finite(rows)
    return labels, scores.clamp_(-1, 1)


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
    """Cluster the directions of every rank's `feats [rows, D]`; a rank may have no rows.

    Returns unit centroids `[K, D]`, the same on all ranks, and what `nearest_centroid` gives for them and this rank's
    rows. The start is `init [K, D]`, or else the best of `restarts` greedy k-means++ starts from `seed`. The work is
    done, and the results lie, on `device`; features that do not fit there are streamed through it in every iteration.
    """
    settings = {"num_clusters": num_clusters, "num_iters": num_iters, "seed": seed, "restarts": restarts}
    rows, init, counts = _prepare(feats, init, settings, group, device)
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        starts = _starts(rows, counts, num_clusters, seed, restarts, group) if init is None else iter([init])
        best = _fit(rows, next(starts), num_iters, counts, group)
        for start in starts:
            fit = _fit(rows, start, num_iters, counts, group)
            # The same clusters in another order must not win by rounding.
            if fit.mean_cosine > best.mean_cosine + 1e-7:
                best = fit
    if best.occupied < num_clusters:
        reason = "the rows may have fewer distinct directions than that, or need more iterations"
        warnings.warn(f"only {best.occupied} of {num_clusters} clusters are occupied: {reason}", stacklevel=2)
    return best.centroids, best.labels, best.scores


def _starts(
    rows: Features, counts: list[int], clusters: int, seed: int, restarts: int, group: ProcessGroup | None
) -> Iterator[Tensor]:
    rank = get_rank(group)
    sample = draw_sample(rows, sum(counts[:rank]), sum(counts), clusters, seed % 2**64, group)
    generator = torch.Generator(rows.device).manual_seed(seed % 2**64)
    for _ in range(restarts):
        # One rank chooses for all, since another processor could round a close call the other way.
        start = greedy_start(sample, clusters, generator) if rank == 0 else torch.zeros_like(sample[:clusters])
        all_reduce(start, group=group)
        yield start


def _fit(rows: Features, start: Tensor, num_iters: int, counts: list[int], group: ProcessGroup | None) -> _Fit:
    start = unit_rows(start.to(rows.device, rows.dtype))
    centroids = lloyd.iterate(rows, start, num_iters, sum(counts[: get_rank(group)]), group)
    if rows.fused:  # A reseeded centroid is an fp16 row.
        centroids = unit_rows(centroids)
    labels, scores = search.assign(rows, centroids)
    totals = centroids.new_zeros(len(centroids) + 1, dtype=torch.float64).index_fill_(0, labels, 1)
    totals[-1] = scores.clamp_(-1, 1).sum(dtype=torch.float64)
    all_reduce(totals, group=group)
    totals = totals.cpu()
    return _Fit(float(totals[-1]) / sum(counts), int(totals[:-1].count_nonzero()), centroids, labels, scores)


def _prepare(
    feats: Matrix,
    init: Tensor | None,
    settings: dict[str, int],
    group: ProcessGroup | None,
    device: torch.device | str | None,
) -> tuple[Features, Tensor | None, list[int]]:
    """The features, the start and each rank's number of rows. What one rank refuses, all refuse."""
    clusters = settings["num_clusters"]
    report: str | tuple[int, dict[str, object]]
    try:
        for name, least in ("num_clusters", 1), ("num_iters", 0), ("restarts", 1):
            if settings[name] < least:
                raise InputError(f"{name} must be at least {least}, not {settings[name]}")
        _check_matrix(feats, "features")
        if init is not None:
            init = _checked_centroids(init, "init", feats.shape[1])
            if len(init) != clusters or settings["restarts"] != 1:
                wanted = f"{clusters} centroids and restarts=1"
                raise InputError(f"init needs {wanted}, not {len(init)} and restarts={settings['restarts']}")
        rows = Features(feats, clusters, device)
        rows.prepare()
        _check_finite(rows)
        shared = {"dim": rows.dim, "dtype": str(rows.dtype), "device": rows.device.type, "init": init is not None}
        report = rows.rows, {**settings, **shared}
    except InputError as error:
        report = str(error)
    reports = generalized_all_gather(report, group)
    for rank, other in enumerate(reports):
        if isinstance(other, str):
            raise InputError(f"{other} (on rank {rank})" if len(reports) > 1 else other)
    counts, agreed = zip(*reports, strict=True)
    for name in agreed[0]:
        if len({theirs[name] for theirs in agreed}) > 1:
            raise InputError(f"the ranks disagree on {name}: {[theirs[name] for theirs in agreed]}")
    if clusters > sum(counts):
        raise InputError(f"cannot make {clusters} clusters from {sum(counts)} rows")
    return rows, init, list(counts)


def _check_matrix(matrix: Matrix, name: str) -> None:
    if not isinstance(matrix, Tensor | np.ndarray):
        raise InputError(f"{name} must be a tensor or a NumPy array, not {type(matrix).__name__}")
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise InputError(f"{name} must be [rows, dim], not {list(matrix.shape)}")
    if matrix.is_complex() if isinstance(matrix, Tensor) else matrix.dtype.kind not in "fiub":
        raise InputError(f"{name} must be real numbers, not {matrix.dtype}")


def _checked_centroids(centroids: Matrix, name: str, dim: int) -> Tensor:
    _check_matrix(centroids, name)
    centroids = as_tensor(centroids).detach()
    if len(centroids) == 0 or centroids.shape[1] != dim:
        raise InputError(f"{name} must be [K, {dim}] like the features, not {list(centroids.shape)}")
    if not centroids.isfinite().all():
        raise InputError(f"{name} must not hold NaN or infinity")
    return centroids


def _check_finite(rows: Features) -> None:
    bad = rows.lengths.isfinite().logical_not_().nonzero()
    if len(bad):
        raise InputError(f"the features hold NaN or infinity in {len(bad)} rows, first in row {int(bad[0])}")
