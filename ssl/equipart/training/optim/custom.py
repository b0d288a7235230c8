"""An optimiser named by `optim._target_`."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from equipart.common.schema import OptimSettings
from equipart.common.targets import resolve_target
from equipart.common.validation import check_arguments
from equipart.errors import InputError

Group = dict[str, Any]

_OUTLINE = "outline"  # the bytes of a JSON document that has each tensor's name in its place


class CustomOptimizer:
    """Gives any torch optimiser the interface of the fused ones, at the cost of one host wait per step.

    torch's Muon takes only matrices, so an AdamW beside it takes the other parameters.
    """

    found_inf: Tensor | None = None  # a scalar; 1 skips the step

    def __init__(self, groups: list[Group], settings: OptimSettings) -> None:
        target, arguments = bind_optimizer(settings)
        others: list[Group] = []
        if inspect.isclass(target) and issubclass(target, torch.optim.Muon):
            others = _select(groups, lambda weight: weight.ndim != 2)
            groups = _select(groups, lambda weight: weight.ndim == 2)
        try:
            optimizer = target(groups, **arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"optim._target_={settings._target_} refuses its settings: {error}") from error
        _check_optimizer(optimizer, settings)
        self.optimizers: list[torch.optim.Optimizer] = [optimizer]
        if others:
            self.optimizers.append(torch.optim.AdamW(others, betas=settings.adamw_betas()))

    @property
    def param_groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        if self.found_inf is not None and self.found_inf.item():
            return
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        return pack_state([optimizer.state_dict() for optimizer in self.optimizers])

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for optimizer, own_state in zip(self.optimizers, unpack_state(state), strict=True):
            optimizer.load_state_dict(own_state)


def bind_optimizer(settings: OptimSettings) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The target and its validated keyword arguments: the extra keys, and those of `optim`'s own that it names."""
    try:
        target = resolve_target(str(settings._target_))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"optim._target_: cannot import {settings._target_}: {error}") from error
    if not callable(target):
        raise InputError(f"optim._target_={settings._target_} is neither a class nor a function")
    names = list(inspect.signature(target).parameters)
    common: dict[str, Any] = {"lr": settings.lr, "momentum": settings.momentum}
    if settings.betas is not None:
        common["betas"] = settings.adamw_betas()
    arguments = {key: value for key, value in common.items() if key in names}
    extra = check_arguments(target, settings.arguments, "optim.", supplied=[*names[:1], *arguments])
    return target, arguments | extra


def _select(groups: list[Group], is_wanted: Callable[[Tensor], bool]) -> list[Group]:
    selected = [group | {"params": list(filter(is_wanted, group["params"]))} for group in groups]
    return [group for group in selected if group["params"]]


def _check_optimizer(optimizer: Any, settings: OptimSettings) -> None:
    name = f"optim._target_={settings._target_}"
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{name} must give a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{name} needs a closure to compute the loss again, which training does not offer")
    if "weight_decay" not in optimizer.defaults and (settings.weight_decay or settings.final_weight_decay):
        raise InputError(f"{name} has no weight decay; set optim.weight_decay=0 and optim.final_weight_decay=null")


def pack_state(state: Any) -> dict[str, Tensor]:
    """Nested dicts, lists and tuples of tensors and plain values as flat tensors, so that no pickle is needed."""
    tensors: dict[str, Tensor] = {}

    def outline(node: Any, path: str) -> Any:
        if isinstance(node, Tensor):
            tensors[path] = node
            return {"tensor": path}
        if isinstance(node, dict):  # As pairs, since JSON would turn keys that are numbers into text.
            return {"dict": [[key, outline(value, f"{path}.{key}")] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            kind = "list" if isinstance(node, list) else "tuple"
            return {kind: [outline(value, f"{path}.{index}") for index, value in enumerate(node)]}
        if isinstance(node, int | float | str | None):
            return node
        raise InputError(f"the optimiser's {path} is a {type(node).__name__}, which a checkpoint cannot hold")

    text = json.dumps(outline(state, "state"))
    return tensors | {_OUTLINE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def unpack_state(tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack_state`."""

    def fill(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name].contiguous()  # This reads it, since the optimiser may keep it as it is given.
            case {"dict": pairs}:
                return {key: fill(value) for key, value in pairs}
            case {"list": values}:
                return [fill(value) for value in values]
            case {"tuple": values}:
                return tuple(fill(value) for value in values)
        return node

    return fill(json.loads(tensors[_OUTLINE].numpy().tobytes()))
