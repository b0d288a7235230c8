"""Sinkhorn-Knopp balancing (Cuturi 2013), as SwAV uses it (Caron et al. 2020).

The codes are `softmax(scores / eps + potentials)` along each row, so the only state is one potential per prototype.
An iteration measures each prototype's mass and corrects its potential by the log ratio to its target.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from equipart.assign import dispatch
from equipart.assign.masses import DenseScores, Products, ScaledDenseScores, ScaledProducts
from equipart.distributed import all_gather_cat, all_reduce, get_world_size
from equipart.errors import InputError

_MAX_ITERS = 10_000


def power_law_prior(num_clusters: int, exponent: float) -> Tensor:
    """A long-tailed prior on the cluster sizes (Assran et al. 2023).

    Args:
        num_clusters: K.
        exponent: cluster k has a size in proportion to `1 / k**exponent`; 0 is uniform.

    Returns:
        Fractions `[K]` that sum to 1, in float32.
    """
    if num_clusters < 1 or not math.isfinite(exponent):
        raise InputError(f"a prior needs at least one cluster and a finite exponent, not {num_clusters} and {exponent}")
    positions = torch.arange(1, num_clusters + 1, dtype=torch.float64)
    return (-exponent * positions.log()).softmax(0).float()


def sinkhorn(
    scores: Tensor,
    eps: float = 0.5,
    num_iters: int = 3,
    *,
    group: ProcessGroup | None = None,
    prior: Tensor | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """Balanced soft assignments by Sinkhorn-Knopp (Cuturi 2013), over the samples of all ranks.

    Args:
        scores: this rank's similarities to the prototypes, `[N, K]`. N may be 0.
        eps: entropy regularisation; lower gives sharper codes.
        num_iters: number of iterations. Each normalises the columns over all ranks, then the rows.
        group: the ranks that hold the samples; None is the default group.
        prior: relative cluster sizes `[K]`; None is uniform.
        tolerance: if given, iterate past `num_iters` until each prototype's mass is within this fraction of its target.

    Returns:
        Codes `[N, K]` whose rows sum to 1, without gradients. They are float32, or float64 for float64 scores.
    """
    if scores.ndim != 2 or scores.shape[1] == 0:
        raise InputError(f"scores must be [rows, prototypes], not {list(scores.shape)}")
    _check_settings(eps, num_iters, prior, scores.shape[1])
    if tolerance is not None and not tolerance > 0:
        raise InputError(f"tolerance must be positive, not {tolerance}")
    with torch.no_grad(), torch.autocast(scores.device.type, enabled=False):
        if dispatch.fuse_matrix(scores):
            from equipart.assign.kernels.matrix import FusedDenseScores

            maxima = _column_maxima(scores, group)
            matrix: DenseScores | ScaledDenseScores | FusedDenseScores = FusedDenseScores(scores, maxima, eps)
        elif scores.is_cpu:
            matrix = ScaledDenseScores(scores, eps)
        else:
            matrix = DenseScores(scores, _column_maxima(scores, group), eps)
        potentials = _solve(matrix.log_mass, num_iters, group, prior, tolerance)
        return matrix.codes(potentials)


def sinkhorn_potentials(
    embeddings: Tensor,
    prototypes: Tensor,
    eps: float,
    num_iters: int = 3,
    *,
    group: ProcessGroup | None = None,
    prior: Tensor | None = None,
    global_rows: int | None = None,
    callback: Callable[[int], None] | None = None,
) -> Tensor:
    """Solve T Sinkhorn problems without storing a large score matrix or synchronising with the device.

    Args:
        embeddings: this rank's samples for each problem, `[T, N, D]`, L2-normalised. N may be 0.
        prototypes: `[K, D]`, L2-normalised.
        eps: entropy regularisation; lower gives sharper codes.
        num_iters: number of iterations.
        group: the ranks that hold the samples; None is the default group.
        prior: relative cluster sizes `[K]`; None is uniform.
        global_rows: the sum of N over all ranks, so that they all choose the same precision.
        callback: called between iterations, with the number that are done.

    Returns:
        Potentials `[T, K]`. The codes are `softmax(embeddings @ prototypes.T / eps + potentials[:, None])`.
    """
    if embeddings.ndim != 3 or prototypes.ndim != 2 or embeddings.shape[2] != prototypes.shape[1]:
        shapes = f"{list(embeddings.shape)} and {list(prototypes.shape)}"
        raise InputError(f"embeddings and prototypes must be [problems, rows, dim] and [K, dim], not {shapes}")
    _check_settings(eps, num_iters, prior, len(prototypes))
    with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
        if dispatch.fuse_products(embeddings, len(prototypes), global_rows):
            from equipart.assign.kernels.fused import FusedProducts

            products: Products | ScaledProducts | FusedProducts = FusedProducts(embeddings, prototypes, eps)
        else:
            dtype = torch.promote_types(embeddings.dtype, torch.float32)
            kind = ScaledProducts if ScaledProducts.suits(embeddings, prototypes) else Products
            products = kind(embeddings.to(dtype), prototypes.to(dtype), eps)
        return _solve(products.log_mass, num_iters, group, prior, None, callback)


def _column_maxima(scores: Tensor, group: ProcessGroup | None) -> Tensor:
    """Of `scores [N, K]` on all ranks, `[K]`. Less these, the codes are the same, and the potentials stay precise."""
    dtype = torch.promote_types(scores.dtype, torch.float32)
    maxima = scores.amax(0).to(dtype) if len(scores) else scores.new_full(scores.shape[1:], -math.inf, dtype=dtype)
    all_reduce(maxima, ReduceOp.MAX, group)
    return maxima


def _check_settings(eps: float, num_iters: int, prior: Tensor | None, clusters: int) -> None:
    if not 0 < eps < math.inf:
        raise InputError(f"eps must be positive, not {eps}")
    if num_iters < 1:
        raise InputError(f"num_iters must be at least 1, not {num_iters}")
    if prior is not None and prior.shape != (clusters,):
        raise InputError(f"the prior has shape {list(prior.shape)}, but there are {clusters} prototypes")
    # A prior on a GPU is not checked, because reading it would synchronise.
    if prior is not None and prior.is_cpu and not ((prior > 0) & prior.isfinite()).all():
        raise InputError("every size in the prior must be positive and finite")


def _solve(
    log_mass: Callable[[Tensor | None], Tensor],
    num_iters: int,
    group: ProcessGroup | None,
    prior: Tensor | None,
    tolerance: float | None,
    callback: Callable[[int], None] | None = None,
) -> Tensor:
    """Iterate, and return the potentials `[..., K]`."""
    world_size = get_world_size(group)

    def log_fractions(potentials: Tensor | None) -> Tensor:
        mass = log_mass(potentials)
        if world_size > 1:
            mass = all_gather_cat(mass[None], group, [1] * world_size).logsumexp(0)
        return mass.log_softmax(-1)  # Fractions need no count of the samples, which may be spread unevenly.

    initial = log_fractions(None)
    log_target: Tensor | float = -math.log(initial.shape[-1])
    if prior is not None:
        log_target = prior.to(initial, non_blocking=prior.is_cpu).log().log_softmax(0)
    potentials = log_target - initial
    for done in range(1, num_iters):
        if callback is not None:
            callback(done)
        potentials += log_target - log_fractions(potentials)
    if tolerance is None:
        return potentials
    for _ in range(_MAX_ITERS):
        correction = log_target - log_fractions(potentials)
        error = float(correction.neg().expm1().abs().max())
        if not error > tolerance:  # Also stops on NaN.
            return potentials
        potentials += correction
    advice = "raise eps or the tolerance, or use float64"
    warnings.warn(f"Sinkhorn is still off by {error:.2g} after {_MAX_ITERS} more iterations: {advice}", stacklevel=3)
    return potentials
