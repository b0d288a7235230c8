"""Sinkhorn-Knopp balancing (Cuturi 2013), as SwAV uses it (Caron et al. 2020).

The codes are `softmax(scores / eps + potentials)` along each row, so the only state is one potential per prototype.
An iteration measures the mass that each prototype receives and corrects its potential by the shortfall.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from equipart.assign import dispatch
from equipart.assign.masses import Matrix, Products, ScaledMatrix, ScaledProducts
from equipart.distributed import all_gather_cat, all_reduce, get_world_size
from equipart.errors import InputError

_MAX_ITERS = 10_000


def power_law_prior(num_clusters: int, exponent: float) -> Tensor:
    """Cluster sizes `[K]` that sum to 1 and fall as `1 / k**exponent` (Assran et al. 2023); 0 gives equal sizes."""
    if num_clusters < 1 or not math.isfinite(exponent):
        raise InputError(f"a prior needs at least one cluster and a finite exponent, not {num_clusters} and {exponent}")
    return (-exponent * torch.arange(1, num_clusters + 1, dtype=torch.float64).log()).softmax(0).float()


def sinkhorn(
    scores: Tensor,
    eps: float = 0.5,
    num_iters: int = 3,
    *,
    group: ProcessGroup | None = None,
    prior: Tensor | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """Turn this rank's `scores [rows, K]` into codes `[rows, K]` whose rows sum to 1, without gradient.

    Each iteration balances the prototypes over the rows of all ranks, then the rows. `prior [K]` gives the prototypes'
    relative sizes. With a `tolerance`, iterations go on past `num_iters` until every prototype's mass is within that
    fraction of its due. The codes are float32, or float64 for float64 scores.
    """
    if scores.ndim != 2 or scores.shape[1] == 0:
        raise InputError(f"scores must be [rows, prototypes], not {list(scores.shape)}")
    _check_settings(eps, num_iters, prior, scores.shape[1])
    if tolerance is not None and not tolerance > 0:
        raise InputError(f"tolerance must be positive, not {tolerance}")
    with torch.no_grad(), torch.autocast(scores.device.type, enabled=False):
        # Measuring each column from its peak changes no code, and leaves small potentials that round finely.
        dtype = torch.promote_types(scores.dtype, torch.float32)
        peaks = (scores.amax(0) if len(scores) else scores.new_zeros(scores.shape[1], dtype=dtype) - math.inf).to(dtype)
        all_reduce(peaks, ReduceOp.MAX, group)
        if dispatch.fuse_matrix(scores):
            from equipart.assign.kernels.matrix import FusedMatrix

            matrix: Matrix | ScaledMatrix | FusedMatrix = FusedMatrix(scores, peaks, eps)
        else:
            matrix = (ScaledMatrix if scores.device.type == "cpu" else Matrix)(scores, peaks, eps)
        return matrix.codes(_solve(matrix.log_mass, num_iters, group, prior, tolerance))


def sinkhorn_potentials(
    embeddings: Tensor,
    prototypes: Tensor,
    eps: float,
    num_iters: int = 3,
    *,
    group: ProcessGroup | None = None,
    prior: Tensor | None = None,
    global_rows: int | None = None,
) -> Tensor:
    """Solve T problems, of this rank's unit `embeddings [T, rows, D]` and unit `prototypes [K, D]`, for `[T, K]`.

    The codes are `softmax(embeddings @ prototypes.T / eps + potentials[:, None])`, but no large matrix is made, and the
    host never waits for the device. `global_rows`, the rows of all ranks, lets them all choose the same precision.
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
        return _solve(products.log_mass, num_iters, group, prior, None)


def _check_settings(eps: float, num_iters: int, prior: Tensor | None, clusters: int) -> None:
    if not 0 < eps < math.inf:
        raise InputError(f"eps must be positive, not {eps}")
    if num_iters < 1:
        raise InputError(f"num_iters must be at least 1, not {num_iters}")
    if prior is not None and prior.shape != (clusters,):
        raise InputError(f"the prior has shape {list(prior.shape)}, but there are {clusters} prototypes")
    # Reading a prior that is on a GPU would make the host wait.
    if prior is not None and prior.is_cpu and not ((prior > 0) & prior.isfinite()).all():
        raise InputError("every size in the prior must be positive and finite")


def _solve(
    log_mass: Callable[[Tensor | None], Tensor],
    num_iters: int,
    group: ProcessGroup | None,
    prior: Tensor | None,
    tolerance: float | None,
) -> Tensor:
    world = get_world_size(group)

    def log_shares(potentials: Tensor | None) -> Tensor:
        mass = log_mass(potentials)
        if world > 1:
            mass = all_gather_cat(mass[None], group, [1] * world).logsumexp(0)
        return mass.log_softmax(-1)  # Shares need no count of the rows, which may be spread unevenly.

    shares = log_shares(None)
    due: Tensor | float = -math.log(shares.shape[-1])
    if prior is not None:
        due = prior.to(shares, non_blocking=prior.is_cpu).log().log_softmax(0)
    potentials = due - shares
    for _ in range(num_iters - 1):
        potentials += due - log_shares(potentials)
    if tolerance is None:
        return potentials
    for _ in range(_MAX_ITERS):
        shortfall = due - log_shares(potentials)
        error = float(shortfall.neg().expm1().abs().max())
        if not error > tolerance:  # NaN will not get better either.
            return potentials
        potentials += shortfall
    advice = "raise eps or the tolerance, or use float64"
    warnings.warn(f"Sinkhorn is still off by {error:.2g} after {_MAX_ITERS} more iterations: {advice}", stacklevel=3)
    return potentials
