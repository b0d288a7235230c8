"""From gradients to new weights: schedules, clipping, loss scaling, and skipping a step that is not finite."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from equipart.common.precision import Precision
from equipart.common.schema import OptimSettings
from equipart.methods import Method
from equipart.models.layers import block_depths
from equipart.storage.tensor_file import under_prefix
from equipart.training.optim.custom import CustomOptimizer
from equipart.training.optim.lars import LARS
from equipart.training.optim.local_weights import LocalWeights
from equipart.training.optim.muon import Muon
from equipart.training.optim.schedules import Schedule

_REFERENCE_BATCH = 256  # the batch size that `optim.lr` is stated for


class ScheduledOptimizer:
    """The built-in optimisers never wait for the device: they take the decision to skip as a tensor."""

    _finished: Schedule | None = None  # that of the run before it was extended

    def __init__(self, method: Method, settings: OptimSettings, schedule: Schedule, precision: Precision) -> None:
        self.settings = settings
        self.schedule = schedule
        trained = {name: weight for name, weight in method.named_parameters() if weight.requires_grad}
        self.local = LocalWeights(trained.values())
        self.parameters = {name: self.local.part_of(weight) for name, weight in trained.items()}
        self.inner = _make_optimizer(_parameter_groups(method, settings, self.local), settings, self.local, precision)
        scaler_class = ShardedGradScaler if self.local.are_sharded else torch.amp.GradScaler
        self.scaler = scaler_class(precision.device.type, enabled=precision.compute == torch.float16)
        self.gradient_norm = torch.zeros((), device=precision.device)
        self.skipped = torch.zeros(2, dtype=torch.long, device=precision.device)  # in total, and in a row

    @property
    def peak_lr(self) -> float:
        return self.settings.lr * self.schedule.batch_size / _REFERENCE_BATCH

    def lr(self, step: int) -> float:
        """Learning rate at zero-based `step`."""
        lr = self._planned_lr(self.schedule, step)
        if self._finished is None:
            return lr
        end, steps = self._finished.steps, self.schedule.steps
        warmup = round(min(self.settings.warmup_epochs / self.schedule.epochs, 1) * (steps - end))
        if step >= end + warmup or step < end:
            return lr
        last = self._planned_lr(self._finished, end - 1)
        return last + (lr - last) * (step - end + 1) / warmup

    def extend_from(self, epochs: int) -> None:
        """The run had finished after `epochs`. From the rate that it ended with, warm up again to the longer run's.

        That takes the same share of the added steps as the first warm-up has of all.
        """
        self._finished = replace(self.schedule, epochs=epochs)

    def _planned_lr(self, schedule: Schedule, step: int) -> float:
        peak = self.peak_lr
        return schedule.value(
            step,
            peak,
            peak * self.settings.final_lr_fraction,
            decay=self.settings.schedule,
            warmup_epochs=self.settings.warmup_epochs,
            start=peak * self.settings.first_lr_fraction,
        )

    def weight_decay(self, step: int) -> float:
        """Weight decay at zero-based `step`."""
        first = self.settings.weight_decay
        last = self.settings.final_weight_decay
        return self.schedule.value(step, first, first if last is None else last)

    def step(self, step: int) -> Tensor:
        """Apply and clear the averaged gradients. Return whether they were finite: a bool scalar, on all ranks."""
        self._set_schedules(step)
        self.local.take_gradients()
        self.scaler.unscale_(self.inner)  # type: ignore[arg-type]
        self.gradient_norm = self._total_gradient_norm()
        is_finite = self.gradient_norm < torch.inf
        is_skipped = ~is_finite
        if self.settings.grad_clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.settings.grad_clip, self.gradient_norm)
        self.inner.found_inf = is_skipped.float()  # type: ignore[union-attr]
        self.inner.step()
        self.inner.zero_grad()
        self.scaler.update()
        self.skipped.add_(is_skipped)[1].mul_(is_skipped)
        return is_finite

    def _total_gradient_norm(self) -> Tensor:
        gradients = {weight: weight.grad for weight in self.parameters.values() if weight.grad is not None}
        if not gradients:
            return torch.zeros_like(self.gradient_norm)
        return torch.linalg.vector_norm(self.local.norms(list(gradients), list(gradients.values())))

    def _set_schedules(self, step: int) -> None:
        lr = self.lr(step)
        weight_decay = self.weight_decay(step)
        for group in self.inner.param_groups:
            group["lr"] = lr * group["lr_multiplier"]
            group["weight_decay"] = weight_decay if group["adapt"] else 0.0

    def state_dict(self) -> dict[str, Tensor]:
        """A built-in optimiser's is keyed by parameter name, so that it does not depend on the parameter groups."""
        if isinstance(self.inner, CustomOptimizer):
            state = self.inner.state_dict()
        else:
            state = {
                f"{key}.{name}": value if key == "step" else self.local.join(weight, value)
                for name, weight in self.parameters.items()
                for key, value in self.inner.state.get(weight, {}).items()
            }
        if scaler := self.scaler.state_dict():
            state["scaler"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return state | {"skipped": self.skipped}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if isinstance(self.inner, CustomOptimizer):
            self.inner.load_state_dict(state)
        else:
            self._load_by_name(self.inner, state)
        if "scaler" in state and self.scaler.is_enabled():
            scale, tracker = state["scaler"].tolist()
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(tracker)})
        self.skipped.copy_(state["skipped"])

    def _load_by_name(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Tensor]) -> None:
        for key in ("momentum_buffer", "exp_avg", "exp_avg_sq", "step"):
            for name, value in under_prefix(f"{key}.", state).items():
                weight = self.parameters[name]
                if key == "step":
                    placed = value.to(weight.device)
                else:  # Fused kernels need the state in the parameter's own memory layout.
                    placed = torch.empty_like(weight).copy_(self.local.split(weight, value))
                optimizer.state[weight][key] = placed


def _parameter_groups(method: Method, settings: OptimSettings, local: LocalWeights) -> list[dict[str, Any]]:
    """`adapt` turns on weight decay and LARS's trust ratio, and `matrix` Muon's steps."""
    modules = {method.student.encoder: settings.encoder_lr_factor} | method.lr_multipliers()
    multipliers = {weight: multiplier for module, multiplier in modules.items() for weight in module.parameters()}
    depths, num_blocks = block_depths(method.student.encoder.backbone)
    for weight, depth in depths.items():  # Layer-wise decay, as in BEiT (Bao et al. 2021).
        multipliers[weight] *= settings.layer_decay ** (num_blocks + 1 - depth)
    layers = [layer for layer in method.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    matrices = {layer.weight for layer in layers} if settings.name == "muon" else set()

    groups: dict[tuple[float, bool, bool], list[Tensor]] = defaultdict(list)
    for weight in method.parameters():
        if weight.requires_grad:
            adapt = weight.ndim > 1 or not settings.exempt_biases_and_norms
            groups[multipliers.get(weight, 1.0), adapt, weight in matrices].append(local.part_of(weight))
    return [
        {"params": weights, "lr_multiplier": multiplier, "adapt": adapt, "matrix": matrix}
        for (multiplier, adapt, matrix), weights in groups.items()
    ]


def _make_optimizer(
    groups: list[dict[str, Any]], settings: OptimSettings, local: LocalWeights, precision: Precision
) -> torch.optim.Optimizer | CustomOptimizer:
    if settings._target_ is not None:
        return CustomOptimizer(groups, settings)
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=settings.adamw_betas(settings.momentum), fused=True)
    if settings.name == "muon":
        dtype = torch.bfloat16 if precision.compute == torch.bfloat16 else None
        return Muon(groups, local, momentum=settings.momentum, betas=settings.adamw_betas(), dtype=dtype)
    optimizer: torch.optim.SGD
    if settings.name == "lars":
        optimizer = LARS(groups, local, momentum=settings.momentum, trust=settings.trust, clip=settings.trust_clip)
    else:
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
    # Fused SGD would leave these uninitialised if the first step is skipped, and fails if some are made later.
    for group in groups:
        for weight in group["params"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer
