"""LARS (You et al. 2017, arXiv:1708.03888), with LARC's optional clipping."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from equipart.training.optim.local_weights import LocalWeights

_BLOCK = 256


class LARS(torch.optim.SGD):
    """SGD in which each tensor's gradient is scaled to `trust` times that tensor's norm.

    With `clip`, no tensor's learning rate exceeds the common one. A group with `adapt=False` takes plain SGD steps.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        local: LocalWeights,
        *,
        momentum: float,
        trust: float,
        clip: bool,
    ) -> None:
        super().__init__(groups, momentum=momentum, fused=True)
        self.local = local
        self.trust = trust
        self.clip = clip
        numbered = enumerate(self.param_groups)
        self._factors = {number: _Factors(group["params"]) for number, group in numbered if group.get("adapt", True)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        decays = [group["weight_decay"] for group in self.param_groups]
        for number, factors in self._factors.items():
            self._adapt(self.param_groups[number], factors)
            self.param_groups[number]["weight_decay"] = 0.0  # It is in the gradients now.
        super().step()
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = decay

    def _adapt(self, group: dict[str, Any], factors: "_Factors") -> None:
        weights = group["params"]
        trained = [number for number, weight in enumerate(weights) if weight.grad is not None]
        if not trained:
            return
        gradients = [weight if weight.grad is None else weight.grad for weight in weights]  # Any stand-in will do.
        decay = group["weight_decay"]
        norms = self.local.norms(weights + weights, weights + gradients).view(2, -1)
        ratios = self.trust * norms[0] / torch.add(norms[1], norms[0], alpha=decay).add_(1e-8)
        if self.clip:
            ratios = (ratios / group["lr"]).clamp(max=1)
        spread = factors.spread(ratios.masked_fill_(norms.amin(0) == 0, 1))
        weights, gradients, spread = ([tensors[n] for n in trained] for tensors in (weights, gradients, spread))
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, spread)


class _Factors:
    """A tensor like each weight, filled with one number. CUDA would multiply by 0-d ones in a kernel for each."""

    def __init__(self, weights: list[Tensor]) -> None:
        blocks = [math.ceil(weight.numel() / _BLOCK) for weight in weights]
        self._owners = torch.arange(len(weights)).repeat_interleave(torch.tensor(blocks))[:, None].to(weights[0].device)
        self._buffer = weights[0].new_empty(sum(blocks), _BLOCK)
        pairs = zip(self._buffer.split(blocks), weights, strict=True)
        self._tensors = [part.as_strided(weight.shape, weight.stride()) for part, weight in pairs]

    def spread(self, numbers: Tensor) -> list[Tensor]:
        """`numbers` is `[N]`, one for each weight."""
        self._buffer.copy_(numbers[self._owners])
        return self._tensors
