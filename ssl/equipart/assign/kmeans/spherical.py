"""Spherical k-means (Dhillon and Modha 2001) over rows that may be spread across ranks."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.kmeans import lloyd
from equipart.assign.kmeans.plus_plus import draw_sample, pick_centroids
from equipart.assign.kmeans.unit_rows import Matrix, UnitRows, as_tensor, row_scales, unit_rows
from equipart.distributed import all_reduce, generalized_all_gather, get_rank
from equipart.distributed.stop import progress, unequal_work
from equipart.errors import InputError


class _Fit(NamedTuple):
    mean_cosine: float
    occupied: int
    centroids: Tensor  # [K, D]
    labels: Tensor  # [N]
    scores: Tensor  # [N]


def nearest_centroid(
    feats: Matrix, centroids: Tensor, *, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """Assign features to their nearest centroids by cosine similarity.

    A sample gets the same result in any batch. No other rank is involved.

    Args:
        feats: `[N, D]`, a tensor, array or memory map. It need not be normalised.
        centroids: `[K, D]`. They need not be normalised.
        device: where to compute and return the results; by default, the device of `feats`.

    Returns:
        The labels `[N]`, and each sample's cosine to its centroid, `[N]`.
    """
    _check_matrix(feats, "features")
    centroids = _checked_centroids(centroids, "centroids", feats.shape[1])
    rows = UnitRows(feats, len(centroids), device)
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        if rows.device.type == "cpu":  # Its search reads rows in any order. To a device they are streamed only once.
            rows.prepare()
            _check_finite(rows)
        directions = rows.unit(centroids)
        with lloyd.open_search(rows, directions) as search:
            labels, scores = search.assign(directions)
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
    """Spherical k-means (Dhillon and Modha 2001) over the features of all ranks.

    Args:
        feats: this rank's features `[N, D]`, a tensor, array or memory map. N may be 0.
        num_clusters: K.
        num_iters: maximum number of Lloyd iterations.
        group: the ranks that hold the features; None is the default group.
        seed: seed of the greedy k-means++ initialisation.
        init: initial centroids `[K, D]`, in place of k-means++.
        restarts: number of k-means++ initialisations. The fit with the highest mean cosine is kept.
        device: where to compute and return the results; by default, the device of `feats`. Features that do not fit
            there are streamed to it in every iteration.

    Returns:
        L2-normalised centroids `[K, D]`, the same on every rank, then the labels `[N]` and cosines `[N]` that
        `nearest_centroid` gives for this rank's features.
    """
    settings = {"num_clusters": num_clusters, "num_iters": num_iters, "seed": seed, "restarts": restarts}
    rows, init, counts = _prepare(feats, init, settings, group, device)
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        if init is None:
            first_row = sum(counts[: get_rank(group)])
            sample = draw_sample(rows, first_row, sum(counts), num_clusters, seed % 2**64, group)
            generator = torch.Generator().manual_seed(seed % 2**64)  # on the host, so every device draws alike
        best = None
        for _ in progress(range(restarts), "k-means start", group=group):
            start = _seed(sample, num_clusters, generator, group) if init is None else init
            fit = _fit(rows, start, num_iters, counts, group)
            # The same clusters in another order must not win by rounding.
            if best is None or fit.mean_cosine > best.mean_cosine + 1e-7:
                best = fit
    assert best is not None
    if best.occupied < num_clusters:
        reason = "the rows may have fewer distinct directions than that, or need more iterations"
        warnings.warn(f"only {best.occupied} of {num_clusters} clusters are occupied: {reason}", stacklevel=2)
    return best.centroids, best.labels, best.scores


def _seed(sample: Tensor, clusters: int, generator: torch.Generator, group: ProcessGroup | None) -> Tensor:
    """Initial centroids `[K, D]`. One rank chooses for all, since another could round a near tie the other way."""
    start = torch.zeros_like(sample[:clusters])
    with unequal_work(group):
        if get_rank(group) == 0:
            start = pick_centroids(sample, clusters, generator)
    all_reduce(start, group=group)
    return start


def _fit(rows: UnitRows, start: Tensor, num_iters: int, counts: list[int], group: ProcessGroup | None) -> _Fit:
    start = unit_rows(start.to(rows.device, rows.dtype))
    centroids, labels, scores = lloyd.iterate(rows, start, num_iters, sum(counts[: get_rank(group)]), group)
    # One all-reduce carries a flag per occupied cluster, then the sum of the cosines.
    totals = centroids.new_zeros(len(centroids) + 1, dtype=torch.float64).index_fill_(0, labels, 1)
    totals[-1] = scores.clamp_(-1, 1).sum(dtype=torch.float64)
    all_reduce(totals, group=group)
    totals = totals.cpu()
    mean_cosine = float(totals[-1]) / sum(counts)
    occupied = int(totals[:-1].count_nonzero())
    return _Fit(mean_cosine, occupied, centroids, labels, scores)


def _prepare(
    feats: Matrix,
    init: Tensor | None,
    settings: dict[str, int],
    group: ProcessGroup | None,
    device: torch.device | str | None,
) -> tuple[UnitRows, Tensor | None, list[int]]:
    """Validate, and return the features, `init` and each rank's row count. An error on one rank is raised on all."""
    clusters = settings["num_clusters"]
    report: str | tuple[int, dict[str, object]]
    try:
        for name, minimum in {"num_clusters": 1, "num_iters": 0, "restarts": 1}.items():
            if settings[name] < minimum:
                raise InputError(f"{name} must be at least {minimum}, not {settings[name]}")
        _check_matrix(feats, "features")
        if init is not None:
            init = _checked_centroids(init, "init", feats.shape[1])
            if len(init) != clusters or settings["restarts"] != 1:
                wanted = f"{clusters} centroids and restarts=1"
                raise InputError(f"init needs {wanted}, not {len(init)} and restarts={settings['restarts']}")
        rows = UnitRows(feats, clusters, device)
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
    counts, rank_options = zip(*reports, strict=True)
    for name in rank_options[0]:
        values = [options[name] for options in rank_options]
        if len(set(values)) > 1:
            raise InputError(f"the ranks disagree on {name}: {values}")
    if clusters > sum(counts):
        raise InputError(f"cannot make {clusters} clusters from {sum(counts)} rows")
    return rows, init, list(counts)


def _check_matrix(matrix: Matrix, name: str) -> None:
    if not isinstance(matrix, Tensor | np.ndarray):
        raise InputError(f"{name} must be a tensor or a NumPy array, not {type(matrix).__name__}")
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise InputError(f"{name} must be [rows, dim], not {list(matrix.shape)}")
    is_real = not matrix.is_complex() if isinstance(matrix, Tensor) else matrix.dtype.kind in "fiub"
    if not is_real:
        raise InputError(f"{name} must be real numbers, not {matrix.dtype}")


def _checked_centroids(centroids: Matrix, name: str, dim: int) -> Tensor:
    _check_matrix(centroids, name)
    centroids = as_tensor(centroids).detach()
    if len(centroids) == 0 or centroids.shape[1] != dim:
        raise InputError(f"{name} must be [K, {dim}] like the features, not {list(centroids.shape)}")
    if not centroids.isfinite().all():
        raise InputError(f"{name} must not hold NaN or infinity")
    centroids = centroids.to(torch.promote_types(centroids.dtype, torch.float32))
    return centroids / row_scales(centroids)  # Their lengths must fit the dtype of the features.


def _check_finite(rows: UnitRows) -> None:
    bad = rows.lengths.isfinite().logical_not_().nonzero()
    if len(bad):
        raise InputError(f"the features hold NaN or infinity in {len(bad)} rows, first in row {int(bad[0])}")
