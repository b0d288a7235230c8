"""Reducing a dictionary of metrics over ranks."""

import copy
import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import all_gather_ints, all_reduce
from equipart.distributed.objects import generalized_all_gather
from equipart.distributed.state import group_device

Key = TypeVar("Key")


def reduce_dict(
    input_dict: Mapping[Key, Tensor | float],
    group: ProcessGroup | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    weight: Tensor | float | None = None,
) -> Mapping[Key, Any]:
    """The mean or sum over ranks of each value, in a mapping of the same type and order.

    Values are tensors (any shape) or Python numbers, and come back as what they were, without a gradient. `weight`
    (one number, such as this rank's count of samples) scales this rank's values, and a mean divides by the total
    weight. Values of weight 0 are ignored, even NaN. Ranks must have the same keys, in any order.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    keys = sorted(input_dict, key=repr)
    values = [torch.as_tensor(input_dict[key], dtype=torch.float64).detach() for key in keys]
    _check_same_layout({repr(key): tuple(value.shape) for key, value in zip(keys, values, strict=True)}, group)

    device = next((value.device for value in values if value.is_cuda), group_device(group))
    scale = torch.as_tensor(1 if weight is None else weight, dtype=torch.float64).detach().reshape(1)
    scale = scale.to(device, non_blocking=not scale.is_cuda)
    flat = torch.cat([*(value.to(scale.device, non_blocking=True).flatten() for value in values), scale.new_ones(1)])
    totals = torch.where(scale == 0, 0, flat * scale)
    all_reduce(totals, group=group)
    totals = totals[:-1] / totals[-1] if reduction == "mean" else totals[:-1]

    exact = reduction == "sum" and weight is None
    reduced = dict(zip(keys, totals.split([value.numel() for value in values]), strict=True))
    return _same_type(input_dict, {key: _like(value, reduced[key], exact) for key, value in input_dict.items()})


def _check_same_layout(layout: dict[str, tuple[int, ...]], group: ProcessGroup | None) -> None:
    """Otherwise the ranks would add up unrelated values, or hang."""
    fingerprint = [zlib.crc32(repr(layout).encode())]
    if any(theirs != fingerprint for theirs in all_gather_ints(fingerprint, group)):
        layouts = generalized_all_gather(layout, group)
        odd = {key for one in layouts for key, shape in one.items() if any(o.get(key) != shape for o in layouts)}
        raise ValueError(f"reduce_dict needs the same keys and shapes on all ranks; {', '.join(sorted(odd))} differ")


def _like(original: Tensor | float, total: Tensor, keep_integers: bool) -> Tensor | float:
    """`total` `[elements]` with the shape, device and type of `original`."""
    if not isinstance(original, Tensor):
        return int(total) if keep_integers and isinstance(original, Integral) else float(total)
    if original.is_floating_point():
        return total.view(original.shape).to(original)
    return total.view(original.shape).to(original.device, torch.int64 if keep_integers else torch.float64)


def _same_type(original: Mapping[Key, Any], items: dict[Key, Any]) -> Mapping[Key, Any]:
    if isinstance(original, dict):
        result = copy.copy(original)  # Keeps what a constructor would need, such as a defaultdict's factory.
        for key, value in items.items():
            result[key] = value
        return result
    try:
        return type(original)(items)  # type: ignore[call-arg]
    except TypeError:
        return items
