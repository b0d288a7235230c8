"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

torch's own takes no convolutions, cannot skip a step without a wait for the device, and always multiplies in bf16,
which most CPUs only emulate.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from equipart.training.optim.local_weights import LocalWeights

_POLYNOMIAL = 3.4445, -4.775, 2.0315  # Steep at 0, so that small singular values grow fast.
_ITERATIONS = 4
_ADAMW_UPDATE_RMS = 0.2  # Matching AdamW's usual update size lets both share one learning rate.


class Muon(torch.optim.AdamW):
    """Groups with `matrix=True` take Muon's steps, with Nesterov momentum. The others take AdamW's."""

    found_inf: Tensor | None = None  # As for the fused optimisers: a scalar, and 1 skips the step.

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        local: LocalWeights,
        *,
        momentum: float,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        super().__init__(groups, betas=betas, fused=True)
        self.local = local
        self.momentum = momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not group.get("matrix"):
                continue
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # AdamW then skips it.
        super().step()

    def _update(self, weight: Tensor, gradient: Tensor, lr: float, decay: float) -> None:
        if "momentum_buffer" not in self.state[weight]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        velocity = self.state[weight]["momentum_buffer"]
        new_velocity = velocity.lerp(gradient, 1 - self.momentum)
        update = self.local.gather(weight, gradient.lerp(new_velocity, self.momentum))
        matrix = update.flatten(1)
        direction = self.local.split(weight, orthogonalize(matrix).reshape(update.shape))
        new_weight = torch.add(weight * (1 - lr * decay), direction, alpha=-lr * _scale(matrix))
        if self.found_inf is not None:
            skipped = self.found_inf.bool()
            new_velocity = torch.where(skipped, velocity, new_velocity)
            new_weight = torch.where(skipped, weight, new_weight)
        velocity.copy_(new_velocity)
        weight.copy_(new_weight)


def orthogonalize(matrix: Tensor) -> Tensor:
    """`matrix` [M, N] with its singular vectors kept and its singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix


def _scale(matrix: Tensor) -> float:
    """An orthogonal [M, N] has a root mean square of 1 / sqrt(max(M, N))."""
    return _ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape))
