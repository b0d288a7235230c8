"""Collectives on Python objects, on dicts of metrics, and work on rank 0 alone.

Objects are pickled, so use these only among ranks that trust each other.
"""

import copy
import pickle
import secrets
import zlib
from collections.abc import Callable, Mapping
from datetime import timedelta
from numbers import Integral
from typing import Any, Literal, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives.gathers import all_gather_ints
from equipart.distributed.collectives.tensors import all_reduce, barrier
from equipart.distributed.groups import (
    get_global_gloo_group,
    get_rank,
    get_world_size,
    group_device,
    host_group,
    is_alone,
    side_group,
)
from equipart.distributed.stop import Interrupted, unequal_work

P = ParamSpec("P")
T = TypeVar("T")
Key = TypeVar("Key")


def generalized_all_gather(data: T, group: ProcessGroup | None = None) -> list[T]:
    """Collect a Python object from every rank, on all ranks.

    Args:
        data: Any picklable object.
        group: The process group. None means all ranks.

    Returns:
        The objects in rank order.
    """
    if is_alone(group):
        return [data]
    gathered: list[Any] = [None] * get_world_size(group)
    dist.all_gather_object(gathered, data, group=host_group(group))
    return gathered


def generalized_gather(data: T, dst: int = 0, group: ProcessGroup | None = None) -> list[T]:
    """Collect a Python object from every rank, on rank `dst`.

    Args:
        data: Any picklable object.
        dst: The receiver's global rank.
        group: The process group. None means all ranks.

    Returns:
        The objects in rank order on `dst`, and an empty list elsewhere.
    """
    if is_alone(group, dst):
        return [data]
    gathered: list[Any] = [None] * get_world_size(group) if get_rank() == dst else []
    dist.gather_object(data, gathered or None, dst=dst, group=host_group(group))
    return gathered


def broadcast_object(data: T, src: int = 0, group: ProcessGroup | None = None) -> T:
    """Send a Python object from rank `src` to all ranks.

    Args:
        data: Any picklable object. Ignored on other ranks than `src`.
        src: The sender's global rank.
        group: The process group. None means all ranks.

    Returns:
        The object of `src`.
    """
    if is_alone(group, src):
        return data
    objects = [data]
    dist.broadcast_object_list(objects, src=src, group=host_group(group))
    return objects[0]


def shared_random_seed(group: ProcessGroup | None = None) -> int:
    """Draw a fresh seed that is the same on every rank, without advancing any random generator.

    Args:
        group: The process group. None means all ranks.

    Returns:
        An integer in [0, 2**31).
    """
    return generalized_all_gather(secrets.randbits(31), group)[0]


def on_rank0(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function` on rank 0 only, while the other ranks wait. Its exception is raised on every rank.

    Args:
        function: Calls no collective. It may run longer than the process group's timeout.
        *args: Passed to `function`.
        **kwargs: Passed to `function`.

    Returns:
        Its result, on every rank. The result must be picklable.
    """
    if is_alone(None):
        return function(*args, **kwargs)
    barrier(get_global_gloo_group())  # A rank that never arrives is still subject to the usual timeout.
    # gloo detects a dead rank 0 at once, however long the timeout. `watch_ranks` detects a frozen or blocked one.
    wait_group = side_group("waiting for rank 0", timedelta(days=7))
    failure = None
    message = b""
    with unequal_work(None, wait_group):
        if get_rank() == 0:
            try:
                result = function(*args, **kwargs)
                message = pickle.dumps((result, None))
            except Interrupted:  # The other ranks have raised it too.
                raise
            except BaseException as error:
                failure = error
                message = _pickle_failure(error)
    message = broadcast_object(message, group=wait_group)
    if get_rank() != 0:
        result, failure = pickle.loads(message)
    if failure is not None:
        raise failure
    return result


def _pickle_failure(error: BaseException) -> bytes:
    try:
        message = pickle.dumps((None, error))
        pickle.loads(message)  # An exception with its own constructor arguments often pickles but does not load.
    except Exception:
        return pickle.dumps((None, RuntimeError(f"rank 0 failed with {type(error).__name__}: {error}")))
    return message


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
