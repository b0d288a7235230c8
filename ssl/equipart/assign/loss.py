"""Cross-entropy between views' predictions over the prototypes and soft or hard assignments.

With logits `z @ prototypes.T / temperature`, the cross-entropy against a target `q` is the logits' log-sum-exp less
`z . (q @ prototypes) / temperature`. The kernels store no logits, and plain PyTorch keeps one matrix of them.
Neither makes a term per pair of views.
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
    if not dispatch.fuse_products(students, len(prototypes), global_rows):
        return _DenseSwappedLoss.apply(students, prototypes, codes, temperature)
    if dim == students.shape[2]:
        from equipart.assign.kernels.fused import MeanPrototypes

        factors = codes.embeddings.detach(), codes.prototypes.detach(), codes.potentials.detach()
        means = MeanPrototypes.apply(prototypes, *factors, codes.eps)
    else:
        means = codes.dense() @ prototypes
    normalisers = _log_normalisers(students, prototypes, temperature, fuse=True)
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
        logits = host.product(rows, prototypes)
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
        return host.product(weights, prototypes.T) * factors, weights.T @ (rows * factors) if ctx.needs_input_grad[
            1
        ] else None


class _DenseSwappedLoss(torch.autograd.Function):
    """`swapped_prediction_loss` in three large products. The matrix of logits turns into its own gradient."""

    @staticmethod
    def forward(ctx: Any, students: Tensor, prototypes: Tensor, codes: Codes, temperature: float) -> Tensor:
        views, targets = len(students), len(codes.embeddings)
        are_own_codes = codes.embeddings.is_set_to(students[:targets]) and codes.prototypes.is_set_to(prototypes)
        dtype = torch.promote_types(students.dtype, torch.float32)
        scaled, prototypes = students.to(dtype) / temperature, prototypes.to(dtype)
        logits = host.product(scaled.flatten(0, 1), prototypes).view(*students.shape[:2], len(prototypes))
        if are_own_codes:  # As in SwAV, where the codes come from these very products.
            dense = torch.add(codes.potentials[:, None], logits[:targets], alpha=temperature / codes.eps).softmax(-1)
        else:
            dense = codes.dense().to(dtype)

        # Every view predicts the codes of all target views but its own.
        all_codes = dense.sum(0)
        counts = logits.new_full((views, 1), targets)
        counts[:targets] -= 1
        peaks = logits.amax(2)
        logits -= peaks[:, :, None]
        agreement = torch.linalg.vecdot(all_codes, logits.sum(0)) - torch.linalg.vecdot(dense, logits[:targets]).sum(0)
        weights = logits.exp_()
        totals = weights.sum(2)

        slopes = torch.addcmul(all_codes.neg_(), weights, (counts / totals)[:, :, None], out=weights)
        slopes[:targets] += dense
        ctx.save_for_backward(scaled, prototypes, slopes)
        ctx.temperature = temperature
        ctx.pairs = targets * (views - 1)
        return ((counts * totals.log()).sum(0) - agreement) / ctx.pairs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        scaled, prototypes, slopes = ctx.saved_tensors
        slopes, factors = slopes.flatten(0, 1), gradient[:, None] / ctx.pairs
        for_students = host.product(slopes, prototypes.T).view_as(scaled) * (factors / ctx.temperature)
        for_prototypes = slopes.T @ (scaled * factors).flatten(0, 1) if ctx.needs_input_grad[1] else None
        return for_students, for_prototypes, None, None


def _check(students: Tensor, prototypes: Tensor, temperature: float) -> None:
    if students.ndim != 3 or prototypes.ndim != 2 or students.shape[2] != prototypes.shape[1]:
        shapes = f"{list(students.shape)} and {list(prototypes.shape)}"
        raise InputError(f"students and prototypes must be [views, rows, dim] and [K, dim], not {shapes}")
    if not temperature > 0:
        raise InputError(f"temperature must be positive, not {temperature}")
