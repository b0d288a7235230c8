"""Cross-entropy between views' predictions over the prototypes and soft or hard assignments.

With logits `z @ prototypes.T / temperature`, the cross-entropy against a target `q` is the logits' log-sum-exp minus
`z . (q @ prototypes) / temperature`. The Triton kernels store no logits, and plain PyTorch stores one matrix of them.
Neither loops over pairs of views.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from equipart.assign import cpu_ops, dispatch
from equipart.errors import InputError


@dataclass(frozen=True)
class Codes:
    """Soft targets `softmax(embeddings @ prototypes.T / eps + potentials)`, stored in factored form.

    Args:
        embeddings: the target views, `[T, B, D]`, L2-normalised.
        prototypes: `[K, D]`, L2-normalised.
        potentials: `[T, K]`, usually from `sinkhorn_potentials`.
        eps: softmax temperature of the targets.
    """

    embeddings: Tensor
    prototypes: Tensor
    potentials: Tensor
    eps: float

    @torch.no_grad()
    def dense(self) -> Tensor:
        """Return the targets `[T, B, K]`, without gradients."""
        logits = (self.embeddings / self.eps) @ self.prototypes.T
        return logits.add_(self.potentials[:, None]).softmax(-1)


def swapped_prediction_loss(
    students: Tensor, prototypes: Tensor, codes: Codes, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """SwAV's swapped-prediction loss (Caron et al. 2020, arXiv:2006.09882).

    Args:
        students: `[V, B, D]`, L2-normalised. The first T views are the ones that `codes` were computed from.
        prototypes: `[K, D]`, L2-normalised.
        codes: the targets for T views. No gradient flows into them.
        temperature: softmax temperature of the predictions.
        global_rows: the sum of B over all ranks, so that they all choose the same precision.

    Returns:
        Per-sample losses `[B]`: the mean cross-entropy over all pairs of a target view and a different student view.
    """
    _check_inputs(students, prototypes, temperature)
    _check_codes(codes, students, len(prototypes))
    if dispatch.fuse_products(students, len(prototypes), global_rows):
        return _fused_swapped_loss(students, prototypes, codes, temperature)
    return _DenseSwappedLoss.apply(students, prototypes, codes, temperature)


def hard_assignment_loss(
    students: Tensor, prototypes: Tensor, labels: Tensor, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """Cross-entropy of every view against hard labels, as in DeepCluster-v2 (Caron et al. 2020, arXiv:2006.09882).

    Args:
        students: `[V, B, D]`, L2-normalised.
        prototypes: `[K, D]`, L2-normalised.
        labels: prototype indices `[B]`, with -1 for a sample to ignore.
        temperature: softmax temperature of the predictions.
        global_rows: the sum of B over all ranks, so that they all choose the same precision.

    Returns:
        Per-sample losses `[B]`, averaged over the views, and 0 where the label is -1.
    """
    _check_inputs(students, prototypes, temperature)
    if labels.shape != students.shape[1:2]:
        raise InputError(f"labels must have shape [{students.shape[1]}], not {list(labels.shape)}")
    fuse = dispatch.fuse_products(students, len(prototypes), global_rows)
    target_logits = (students.mean(0) * F.embedding(labels.clamp_min(0), prototypes)).sum(-1) / temperature
    normalisers = _log_normalisers(students, prototypes, temperature, fuse).mean(0)
    return torch.where(labels >= 0, normalisers - target_logits, 0)


def soft_assignment_loss(
    students: Tensor, prototypes: Tensor, codes: Codes, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """Cross-entropy `[B]` of `students [T, B, D]` against the codes of the same view, averaged over the views."""
    _check_inputs(students, prototypes, temperature)
    fuse = dispatch.fuse_products(students, len(prototypes), global_rows)
    target_logits = (students * _mean_prototypes(codes, prototypes, fuse)).sum(-1) / temperature
    return (_log_normalisers(students, prototypes, temperature, fuse) - target_logits).mean(0)


def _mean_prototypes(codes: Codes, prototypes: Tensor, fuse: bool) -> Tensor:
    """`codes.dense() @ prototypes`, which is `[T, B, D]`."""
    if fuse and codes.prototypes.shape[1] == prototypes.shape[1]:
        from equipart.assign.kernels.fused import MeanPrototypes

        return MeanPrototypes.apply(
            prototypes, codes.embeddings.detach(), codes.prototypes.detach(), codes.potentials.detach(), codes.eps
        )
    return codes.dense() @ prototypes


def _fused_swapped_loss(students: Tensor, prototypes: Tensor, codes: Codes, temperature: float) -> Tensor:
    num_targets = len(codes.embeddings)
    num_pairs = num_targets * (len(students) - 1)
    means = _mean_prototypes(codes, prototypes, fuse=True)
    normalisers = _log_normalisers(students, prototypes, temperature, fuse=True)
    target_logits = (means * (students.sum(0) - students[:num_targets])).sum((0, 2)) / temperature
    return (num_targets * normalisers.sum(0) - normalisers[:num_targets].sum(0) - target_logits) / num_pairs


def _log_normalisers(students: Tensor, prototypes: Tensor, temperature: float, fuse: bool) -> Tensor:
    """The log-sum-exp `[V, B]` of the logits."""
    if fuse:
        from equipart.assign.kernels.fused import LogNormalisers

        return LogNormalisers.apply(students, prototypes, temperature)
    return _DenseLogNormalisers.apply(students.flatten(0, 1) / temperature, prototypes).view(students.shape[:2])


class _DenseLogNormalisers(torch.autograd.Function):
    """`logsumexp(inputs [N, D] @ prototypes [K, D].T)` with one `[N, K]` matrix, where autograd would allocate five."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, prototypes: Tensor) -> Tensor:
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        inputs = inputs.to(dtype)
        prototypes = prototypes.to(dtype)
        logits = cpu_ops.linear(inputs, prototypes)
        maxima = logits.amax(1)
        weights = logits.sub_(maxima[:, None]).exp_()
        totals = weights.sum(1)
        ctx.save_for_backward(inputs, prototypes, weights, totals)
        return maxima + totals.log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, prototypes, weights, totals = ctx.saved_tensors
        factors = (gradient / totals)[:, None]
        grad_inputs = cpu_ops.linear(weights, prototypes.T) * factors
        grad_prototypes = weights.T @ (inputs * factors) if ctx.needs_input_grad[1] else None
        return grad_inputs, grad_prototypes


class _DenseSwappedLoss(torch.autograd.Function):
    """`swapped_prediction_loss` in three large matrix products. The logits are overwritten by their gradient."""

    @staticmethod
    def forward(ctx: Any, students: Tensor, prototypes: Tensor, codes: Codes, temperature: float) -> Tensor:
        num_views = len(students)
        num_targets = len(codes.embeddings)
        reuse_logits = codes.embeddings.is_set_to(students[:num_targets]) and codes.prototypes.is_set_to(prototypes)
        dtype = torch.promote_types(students.dtype, torch.float32)
        scaled = students.to(dtype) / temperature
        prototypes = prototypes.to(dtype)
        logits = cpu_ops.linear(scaled.flatten(0, 1), prototypes).view(*students.shape[:2], len(prototypes))
        if reuse_logits:  # In SwAV, the codes come from the student's own scores.
            rescale = temperature / codes.eps
            targets = torch.add(codes.potentials[:, None], logits[:num_targets], alpha=rescale).softmax(-1)
        else:
            targets = codes.dense().to(dtype)

        # Every view predicts the codes of all target views but its own.
        target_sum = targets.sum(0)  # [B, K]
        pairs_per_view = logits.new_full((num_views, 1), num_targets)
        pairs_per_view[:num_targets] -= 1
        logits -= logits.amax(2)[:, :, None]
        all_pairs = torch.linalg.vecdot(target_sum, logits.sum(0))
        same_view_pairs = torch.linalg.vecdot(targets, logits[:num_targets]).sum(0)
        target_logits = all_pairs - same_view_pairs
        weights = logits.exp_()
        totals = weights.sum(2)

        grad_logits = torch.addcmul(target_sum.neg_(), weights, (pairs_per_view / totals)[:, :, None], out=weights)
        grad_logits[:num_targets] += targets
        ctx.save_for_backward(scaled, prototypes, grad_logits)
        ctx.temperature = temperature
        ctx.pairs = num_targets * (num_views - 1)
        return ((pairs_per_view * totals.log()).sum(0) - target_logits) / ctx.pairs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        scaled, prototypes, grad_logits = ctx.saved_tensors
        grad_logits = grad_logits.flatten(0, 1)
        factors = gradient[:, None] / ctx.pairs
        grad_students = cpu_ops.linear(grad_logits, prototypes.T).view_as(scaled) * (factors / ctx.temperature)
        grad_prototypes = grad_logits.T @ (scaled * factors).flatten(0, 1) if ctx.needs_input_grad[1] else None
        return grad_students, grad_prototypes, None, None


def _check_codes(codes: Codes, students: Tensor, num_prototypes: int) -> None:
    views, batch_size, _ = students.shape
    targets = len(codes.embeddings)
    if views < 2 or not 1 <= targets <= views:
        raise InputError(f"need two or more student views, and targets for some of them, not {views} and {targets}")
    given = [list(part.shape) for part in (codes.embeddings, codes.prototypes, codes.potentials)]
    dim = codes.prototypes.shape[-1]
    expected = [[targets, batch_size, dim], [num_prototypes, dim], [targets, num_prototypes]]
    if given != expected:
        raise InputError(f"the codes' embeddings, prototypes and potentials must have shapes {expected}, not {given}")


def _check_inputs(students: Tensor, prototypes: Tensor, temperature: float) -> None:
    if students.ndim != 3 or prototypes.ndim != 2 or students.shape[2] != prototypes.shape[1]:
        shapes = f"{list(students.shape)} and {list(prototypes.shape)}"
        raise InputError(f"students and prototypes must be [views, rows, dim] and [K, dim], not {shapes}")
    if not temperature > 0:
        raise InputError(f"temperature must be positive, not {temperature}")
