"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

torch's own takes no convolutions, cannot skip a step without a wait for the device, and always multiplies in bf16,
which most CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from equipart.training.optim.local_weights import LocalWeights

_POLYNOMIAL = 3.4445, -4.775, 2.0315  # Steep at 0, so that small singular values grow fast.
_ITERATIONS = 4
_BATCH_ELEMENTS = 2**25  # of the matrices that are orthogonalised together
_ADAMW_UPDATE_RMS = 0.2  # Matching AdamW's usual update size lets both share one learning rate.


class Muon(torch.optim.AdamW):
    """Groups with `matrix=True` take Muon's steps, with Nesterov momentum. The others take AdamW's.

    It orthogonalises in `dtype`, or else in that of the weights.
    """

    found_inf: Tensor | None = None  # As for the fused optimisers: a scalar, and 1 skips the step.

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        local: LocalWeights,
        *,
        momentum: float,
        betas: tuple[float, float] = (0.9, 0.999),
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(groups, betas=betas, fused=True)
        self.local = local
        self.momentum = momentum
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights and group.get("matrix"):
                self._update(weights, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Tensor], lr: float, decay: float) -> None:
        updates: list[Any] = [weight.grad for weight in weights]
        same_shapes = defaultdict(list)
        for weight, update in zip(weights, updates, strict=True):
            weight.grad = None  # AdamW then skips it.
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            rows, *others = self.local.join(weight, weight).shape  # The whole one, so that all ranks batch alike.
            same_shapes[rows, math.prod(others)].append((weight, update))
        velocities = [self.state[weight]["momentum_buffer"] for weight in weights]
        self._sgd(weights, updates, velocities, lr=0.0, decay=0.0, momentum=self.momentum)  # It moves only these.
        torch._foreach_lerp_(updates, velocities, self.momentum)

        for shape, pairs in same_shapes.items():
            scale = _ADAMW_UPDATE_RMS * math.sqrt(max(shape))  # An orthogonal matrix's RMS is 1 / sqrt(max(M, N)).
            size = max(1, _BATCH_ELEMENTS // math.prod(shape))
            for start in range(0, len(pairs), size):
                wholes = {weight: self.local.gather(weight, update) for weight, update in pairs[start : start + size]}
                matrices = [_as_matrix(whole) for whole in wholes.values()]
                torch._foreach_copy_(matrices, orthogonalize(torch.stack(matrices), self.dtype).unbind())
                directions = [self.local.split(weight, whole) for weight, whole in wholes.items()]
                self._sgd(list(wholes), directions, [None] * len(wholes), lr=lr * scale, decay=decay / scale)

    def _sgd(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        velocities: list[Any],
        *,
        lr: float,
        decay: float,
        momentum: float = 0.0,
    ) -> None:
        """One kernel for all tensors, which does nothing in a skipped step. A velocity is a moving average."""
        options: dict[str, Any] = {"momentum": momentum, "dampening": momentum, "nesterov": False, "maximize": False}
        sgd(weights, gradients, velocities, fused=True, found_inf=self.found_inf, lr=lr, weight_decay=decay, **options)


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`matrices` [B, M, N] in `dtype`, with their singular vectors kept and their singular values near 1.

    This is a Newton-Schulz iteration, on the smaller of the two Gram matrices.
    """
    linear, cubic, quintic = _POLYNOMIAL
    is_wide = matrices.shape[1] <= matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = torch.div(matrices, norms + 1e-7, out=torch.empty_like(matrices, dtype=dtype))
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT if is_wide else matrices.mT @ matrices
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        left, right = (factor, matrices) if is_wide else (matrices, factor)
        matrices = torch.baddbmm(matrices, left, right, beta=linear)
    return matrices


def _as_matrix(update: Tensor) -> Tensor:
    """A view [M, N] of `update` [M, ...], with its columns in memory's order, which orthogonalising does not mind."""
    return (update if update.is_contiguous() else update.movedim(1, -1)).view(len(update), -1)
