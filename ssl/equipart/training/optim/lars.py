"""LARS (You et al. 2017, arXiv:1708.03888), with LARC's optional clipping."""

from collections.abc import Iterable
from typing import Any

import torch

from equipart.training.optim.local_weights import LocalWeights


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

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        decays = [group["weight_decay"] for group in self.param_groups]
        for group in self.param_groups:
            if group.get("adapt", True):
                self._adapt(group)
                group["weight_decay"] = 0.0  # It is in the gradients now.
        super().step()
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = decay

    def _adapt(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        decay = group["weight_decay"]
        weight_norms, gradient_norms = self.local.norms(weights + weights, weights + gradients).view(2, -1)
        ratios = self.trust * weight_norms / (gradient_norms + decay * weight_norms + 1e-8)
        if self.clip:
            ratios = (ratios / group["lr"]).clamp(max=1)
        ratios = torch.where((weight_norms > 0) & (gradient_norms > 0), ratios, 1)
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, ratios.unbind())
