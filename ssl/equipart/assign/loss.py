"""Cross-entropy between views' predictions over the prototypes and soft or hard assignments.

With logits `z @ prototypes.T / temperature`, the cross-entropy against a target `q` is the logits' log-sum-exp less
`z . (q @ prototypes) / temperature`. Neither term needs the logits to be stored, and neither is made per pair of views.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from equipart.assign import dispatch, host
from equipart.errors import InputError


@dataclass(frozen=True)
class Codes:
    """Soft targets `softmax(embeddings @ prototypes.T / eps + potentials)`, kept as their factors."""

    embeddings: Tensor  # [T, rows, D]
    prototypes: Tensor  # [K, D]
    potentials: Tensor  # [T, K]
    eps: float

    @torch.no_grad()
    def dense(self) -> Tensor:
        """The targets as a matrix `[T, rows, K]`, without gradient."""
        return ((self.embeddings / self.eps) @ self.prototypes.T).add_(self.potentials[:, None]).softmax(-1)


def swapped_prediction_loss(
    students: Tensor, prototypes: Tensor, codes: Codes, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """The loss `[rows]` of unit `students [S, rows, D]` predicting `codes` over unit `prototypes [K, D]`.

    It is the mean over all pairs of a target view and another student view; the first T students are the targets' own
    views. No gradient reaches the codes. `global_rows`, the rows of all ranks, lets them all choose the same precision.
    """
    _check(students, prototypes, temperature)
    views, targets = len(students), len(codes.embeddings)
    if views < 2 or not 1 <= targets <= views:
        raise InputError(f"need two or more student views, and targets for some of them, not {views} and {targets}")
    given = [list(part.shape) for part in (codes.embeddings, codes.prototypes, codes.potentials)]
    dim = codes.prototypes.shape[-1]
    expected = [[targets, students.shape[1], dim], [len(prototypes), dim], [targets, len(prototypes)]]
    if given != expected:
        raise InputError(f"the codes' embeddings, prototypes and potentials must have shapes {expected}, not {given}")
    fuse = dispatch.fuse_products(students, len(prototypes), global_rows)
    if fuse and dim == students.shape[2]:
        from equipart.assign.kernels.fused import MeanPrototypes

        factors = codes.embeddings.detach(), codes.prototypes.detach(), codes.potentials.detach()
        means = MeanPrototypes.apply(prototypes, *factors, codes.eps)
    else:
        means = codes.dense() @ prototypes
    normalisers = _log_normalisers(students, prototypes, temperature, fuse)
    agreement = (means * (students.sum(0) - students[:targets])).sum((0, 2)) / temperature
    return (targets * normalisers.sum(0) - normalisers[:targets].sum(0) - agreement) / (targets * (views - 1))


def hard_assignment_loss(
    students: Tensor, prototypes: Tensor, labels: Tensor, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """The loss `[rows]` of unit `students [S, rows, D]` predicting `labels [rows]` over unit `prototypes [K, D]`.

    It is the mean over the views, and 0 where the label is -1.
    """
    _check(students, prototypes, temperature)
    if labels.shape != students.shape[1:2]:
        raise InputError(f"labels must have shape [{students.shape[1]}], not {list(labels.shape)}")
    fuse = dispatch.fuse_products(students, len(prototypes), global_rows)
    agreement = (students.mean(0) * F.embedding(labels.clamp_min(0), prototypes)).sum(-1) / temperature
    return torch.where(labels >= 0, _log_normalisers(students, prototypes, temperature, fuse).mean(0) - agreement, 0)


def _log_normalisers(students: Tensor, prototypes: Tensor, temperature: float, fuse: bool) -> Tensor:
    if fuse:
        from equipart.assign.kernels.fused import LogNormalisers

        return LogNormalisers.apply(students, prototypes, temperature)
    return _DenseLogNormalisers.apply(students.flatten(0, 1) / temperature, prototypes).view(students.shape[:2])


class _DenseLogNormalisers(torch.autograd.Function):
    """`logsumexp(rows [n, D] @ prototypes [K, D].T)` with one matrix, where autograd would make five."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, prototypes: Tensor) -> Tensor:
        rows, prototypes = (part.to(torch.promote_types(rows.dtype, torch.float32)) for part in (rows, prototypes))
        logits = torch.mm(rows, prototypes.T, out=host.empty(len(rows), len(prototypes), rows))
        peaks = logits.amax(1)
        weights = logits.sub_(peaks[:, None]).exp_()
        totals = weights.sum(1)
        ctx.save_for_backward(rows, prototypes, weights, totals)
        return peaks + totals.log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, prototypes, weights, totals = ctx.saved_tensors
        factors = (gradient / totals)[:, None]
        return (weights @ prototypes) * factors, weights.T @ (rows * factors) if ctx.needs_input_grad[1] else None


def _check(students: Tensor, prototypes: Tensor, temperature: float) -> None:
    if students.ndim != 3 or prototypes.ndim != 2 or students.shape[2] != prototypes.shape[1]:
        shapes = f"{list(students.shape)} and {list(prototypes.shape)}"
        raise InputError(f"students and prototypes must be [views, rows, dim] and [K, dim], not {shapes}")
    if not temperature > 0:
        raise InputError(f"temperature must be positive, not {temperature}")
