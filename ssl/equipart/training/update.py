"""From gradients to new weights: schedules, clipping, loss scaling, and skipping a step that is not finite."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equipart.devices import Precision
from equipart.methods import Method
from equipart.schema import OptimSettings
from equipart.tensor_file import under_prefix
from equipart.training.lars import LARS
from equipart.training.muon import Muon
from equipart.training.timeline import Timeline

_REFERENCE_BATCH = 256  # the batch size that `optim.lr` is stated for


class Updater:
    """Never waits for the device: the fused optimisers take the decision to skip as a tensor."""

    def __init__(self, method: Method, settings: OptimSettings, timeline: Timeline, precision: Precision) -> None:
        self.settings, self.timeline = settings, timeline
        self.parameters = {name: weight for name, weight in method.named_parameters() if weight.requires_grad}
        self.optimizer = _make_optimizer(_parameter_groups(method, settings), settings)
        self.scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.compute == torch.float16)
        self.gradient_norm = torch.zeros((), device=precision.device)
        self.skipped = torch.zeros(2, dtype=torch.long, device=precision.device)  # in all, and in a row

    @property
    def peak_rate(self) -> float:
        return self.settings.lr * self.timeline.batch_size / _REFERENCE_BATCH

    def rate(self, step: int) -> float:
        """Learning rate at zero-based `step`."""
        peak = self.peak_rate
        return self.timeline.cosine(step, peak, peak * self.settings.final_lr_fraction, self.settings.warmup_epochs)

    def apply(self, step: int) -> Tensor:
        """Use up the averaged gradients. Return whether they were finite: a bool scalar, the same on every rank."""
        self._schedule(step)
        self.scaler.unscale_(self.optimizer)
        gradients = [weight.grad for weight in self.parameters.values() if weight.grad is not None]
        self.gradient_norm = torch.nn.utils.get_total_norm(gradients)
        finite = self.gradient_norm.isfinite()
        if self.settings.grad_clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.settings.grad_clip, self.gradient_norm)
        self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scaler.update()
        self.skipped += ~finite
        self.skipped[1] *= ~finite
        return finite

    def _schedule(self, step: int) -> None:
        first, last = self.settings.weight_decay, self.settings.final_weight_decay
        rate, decay = self.rate(step), self.timeline.cosine(step, first, first if last is None else last)
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = rate * group["factor"], decay if group["adapt"] else 0.0

    def state_dict(self) -> dict[str, Tensor]:
        """Keyed by parameter name, so that it does not depend on how parameters are grouped."""
        state = {
            f"{key}.{name}": value
            for name, weight in self.parameters.items()
            for key, value in self.optimizer.state.get(weight, {}).items()
        }
        if scaler := self.scaler.state_dict():
            state["scaler"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return state | {"skipped": self.skipped}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key in ("momentum_buffer", "exp_avg", "exp_avg_sq", "step"):
            for name, value in under_prefix(f"{key}.", state).items():
                weight = self.parameters[name]
                # Fused kernels need the state in the parameter's own memory layout.
                placed = value.to(weight.device) if key == "step" else torch.empty_like(weight).copy_(value)
                self.optimizer.state[weight][key] = placed
        if "scaler" in state and self.scaler.is_enabled():
            scale, tracker = state["scaler"].tolist()
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(tracker)})
        self.skipped.copy_(state["skipped"])


def _parameter_groups(method: Method, settings: OptimSettings) -> list[dict[str, Any]]:
    parts = {method.student.encoder: settings.encoder_lr_factor} | method.rate_factors()
    factors = {weight: factor for part, factor in parts.items() for weight in part.parameters()}
    layers = [layer for layer in method.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    matrices = {layer.weight for layer in layers} if settings.name == "muon" else set()
    groups: dict[tuple[float, bool, bool], list[Tensor]] = {}
    for weight in method.parameters():
        if weight.requires_grad:
            adapt = weight.ndim > 1 or not settings.exempt_biases_and_norms
            groups.setdefault((factors.get(weight, 1.0), adapt, weight in matrices), []).append(weight)
    return [
        {"params": weights, "factor": factor, "adapt": adapt, "matrix": matrix}
        for (factor, adapt, matrix), weights in groups.items()
    ]


def _make_optimizer(groups: list[dict[str, Any]], settings: OptimSettings) -> torch.optim.Optimizer:
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=(float(settings.momentum), 0.999), fused=True)
    if settings.name == "muon":
        return Muon(groups, momentum=settings.momentum)
    if settings.name == "lars":
        optimizer: torch.optim.SGD = LARS(
            groups, momentum=settings.momentum, trust=settings.trust, clip=settings.trust_clip
        )
    else:
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
    # Fused SGD would leave these uninitialised if the first step is skipped, and fails if some are made later.
    for group in groups:
        for weight in group["params"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer
