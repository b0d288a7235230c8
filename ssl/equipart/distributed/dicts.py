"""Reducing a dictionary of metrics over ranks."""

import copy
import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import all_reduce
from equipart.distributed.gathers import all_gather_ints
from equipart.distributed.groups import group_device
from equipart.distributed.objects import generalized_all_gather

Key = TypeVar("Key")


def reduce_dict(
    input_dict: Mapping[Key, Tensor | float],
    group: ProcessGroup | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    weight: Tensor | float | None = None,
) -> Mapping[Key, Any]:
    """Average or sum each value over ranks, in one all-reduce.

    Args:
        input_dict: Tensors of any shape, or Python numbers. All ranks need the same keys and shapes, in any order.
        group: The process group. None means all ranks.
        reduction: "mean" or "sum".
        weight: A scalar that scales this rank's values, such as its sample count. A mean divides by the total weight.
            Values of weight 0 are ignored, even NaN.

    Returns:
        A mapping of the same type and order. Numbers stay numbers, and tensors stay tensors, without a gradient.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    keys = sorted(input_dict, key=repr)
    values = [torch.as_tensor(input_dict[key], dtype=torch.float64).detach() for key in keys]
    shapes = {repr(key): tuple(value.shape) for key, value in zip(keys, values, strict=True)}
    _check_same_shapes(shapes, group)

    device = next((value.device for value in values if value.is_cuda), group_device(group))
    scale = torch.as_tensor(1 if weight is None else weight, dtype=torch.float64).detach().reshape(1)
    scale = scale.to(device, non_blocking=not scale.is_cuda)
    flat_values = [value.to(scale.device, non_blocking=True).flatten() for value in values]
    flat = torch.cat([*flat_values, scale.new_ones(1)])  # The last element becomes the total weight.
    totals = torch.where(scale == 0, 0, flat * scale)
    all_reduce(totals, group=group)
    reduced = totals[:-1]
    if reduction == "mean":
        reduced = reduced / totals[-1]

    keep_integers = reduction == "sum" and weight is None
    chunks = reduced.split([value.numel() for value in values])
    by_key = dict(zip(keys, chunks, strict=True))
    results = {key: _convert_like(value, by_key[key], keep_integers) for key, value in input_dict.items()}
    return _rebuild_mapping(input_dict, results)


def _check_same_shapes(shapes: dict[str, tuple[int, ...]], group: ProcessGroup | None) -> None:
    """With different keys or shapes, the ranks would add up unrelated values, or hang."""
    checksum = [zlib.crc32(repr(shapes).encode())]
    if all(other == checksum for other in all_gather_ints(checksum, group)):
        return
    shapes_by_rank = generalized_all_gather(shapes, group)
    mismatched = []
    for key in sorted(set().union(*shapes_by_rank)):
        if len({rank_shapes.get(key) for rank_shapes in shapes_by_rank}) > 1:
            mismatched.append(key)
    raise ValueError(f"reduce_dict needs the same keys and shapes on all ranks; {', '.join(mismatched)} differ")


def _convert_like(original: Tensor | float, flat: Tensor, keep_integers: bool) -> Tensor | float:
    """Give `flat` `[numel]` the shape, device and type of `original`."""
    if not isinstance(original, Tensor):
        return int(flat) if keep_integers and isinstance(original, Integral) else float(flat)
    if original.is_floating_point():
        return flat.view(original.shape).to(original)
    dtype = torch.int64 if keep_integers else torch.float64
    return flat.view(original.shape).to(original.device, dtype)


def _rebuild_mapping(original: Mapping[Key, Any], items: dict[Key, Any]) -> Mapping[Key, Any]:
    """Put `items` in a mapping of the type of `original`, or in a dict if that type cannot be built from one."""
    if isinstance(original, dict):
        result = copy.copy(original)  # Keeps constructor state, such as a defaultdict's factory.
        for key, value in items.items():
            result[key] = value
        return result
    try:
        return type(original)(items)  # type: ignore[call-arg]
    except TypeError:
        return items
