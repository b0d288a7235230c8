"""Sinkhorn-Knopp balancing (Cuturi 2013), as SwAV uses it (Caron et al. 2020).

The codes are `softmax(scores / eps + potentials)` along each row, so the only state is one potential per prototype.
An iteration measures the mass that each prototype receives and corrects its potential by the shortfall.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed import all_gather_cat, get_world_size
from equipart.errors import InputError

# Potentials [..., K] to the log of the column sums of this rank's codes. For None, of exp(scores / eps).
LogMass = Callable[[Tensor | None], Tensor]


def power_law_prior(num_clusters: int, exponent: float) -> Tensor:
    """Cluster sizes `[K]` that sum to 1 and fall as `1 / k**exponent` (Assran et al. 2023); 0 gives equal sizes."""
    return (-exponent * torch.arange(1, num_clusters + 1, dtype=torch.float64).log()).softmax(0).float()


@torch.no_grad()
def sinkhorn(
    scores: Tensor,
    eps: float = 0.5,
    num_iters: int = 3,
    *,
    group: ProcessGroup | None = None,
    prior: Tensor | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """Turn this rank's `scores [rows, K]` into codes `[rows, K]` whose rows sum to 1."""
    logits = scores.to(torch.promote_types(scores.dtype, torch.float32)) / eps
    potentials = _solve(lambda v: _log_mass(logits, v), num_iters, group, prior, tolerance)
    return (logits + potentials).softmax(-1)


@torch.no_grad()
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
    """Balance `embeddings [T, rows, D]` over `prototypes [K, D]` and return the potentials `[T, K]`."""
    scaled = prototypes.T / eps
    chunks = embeddings.split(max(1, 2**22 // len(prototypes)), 1)

    def log_mass(potentials: Tensor | None) -> Tensor:
        total = _log_mass(chunks[0] @ scaled, potentials)
        for chunk in chunks[1:]:
            total = total.logaddexp(_log_mass(chunk @ scaled, potentials))
        return total

    return _solve(log_mass, num_iters, group, prior, None)


def _log_mass(logits: Tensor, potentials: Tensor | None) -> Tensor:
    if potentials is None:
        return logits.logsumexp(-2)
    return (logits + potentials.unsqueeze(-2)).softmax(-1).sum(-2).log()


def _solve(
    log_mass: LogMass, num_iters: int, group: ProcessGroup | None, prior: Tensor | None, tolerance: float | None
) -> Tensor:
    if num_iters < 1:
        raise InputError(f"num_iters must be at least 1, not {num_iters}")
    world = get_world_size(group)

    def shortfall(potentials: Tensor | None) -> Tensor:
        mass = log_mass(potentials)
        if world > 1:
            mass = all_gather_cat(mass[None], group, [1] * world).logsumexp(0)
        share = mass.log_softmax(-1)
        return (-math.log(share.shape[-1]) if prior is None else (prior / prior.sum()).to(share).log()) - share

    potentials = shortfall(None)
    for _ in range(num_iters - 1):
        potentials += shortfall(potentials)
    if tolerance is not None:
        for _ in range(10_000):
            step = shortfall(potentials)
            if not step.abs().max() > tolerance:
                break
            potentials += step
        else:
            warnings.warn(f"Sinkhorn did not reach a tolerance of {tolerance:g}", stacklevel=2)
    return potentials
