"""Collectives on Python objects. They are pickled, so use them only among ranks that trust each other."""

import pickle
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import barrier
from equipart.distributed.state import get_global_gloo_group, get_rank, get_world_size, host_group, is_alone, side_group

T = TypeVar("T")


def generalized_all_gather(data: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's `data`, in rank order."""
    if is_alone(group):
        return [data]
    gathered: list[Any] = [None] * get_world_size(group)
    dist.all_gather_object(gathered, data, group=host_group(group))
    return gathered


def generalized_gather(data: T, dst: int = 0, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's `data` on the global rank `dst`, and an empty list elsewhere."""
    if is_alone(group, dst):
        return [data]
    gathered: list[Any] = [None] * get_world_size(group) if get_rank() == dst else []
    dist.gather_object(data, gathered or None, dst=dst, group=host_group(group))
    return gathered


def broadcast_object(data: T, src: int = 0, group: ProcessGroup | None = None) -> T:
    """The `data` of the global rank `src`."""
    if is_alone(group, src):
        return data
    box = [data]
    dist.broadcast_object_list(box, src=src, group=host_group(group))
    return box[0]


def shared_random_seed(group: ProcessGroup | None = None) -> int:
    """A fresh seed below 2**31 that is the same on every rank. No random generator is advanced."""
    return generalized_all_gather(secrets.randbits(31), group)[0]


def on_rank0(function: Callable[[], T]) -> T:
    """Run `function` on rank 0 only; return its result, or raise its exception, on every rank.

    It may take longer than the process group's timeout, and must not itself call a collective.
    """
    if is_alone(None):
        return function()
    barrier(get_global_gloo_group())  # A rank that never arrives is still subject to the usual timeout.
    patient = side_group("waiting for rank 0", timedelta(days=7))  # gloo notices a dead rank 0 at once all the same.
    if get_rank() != 0:
        result, error = pickle.loads(broadcast_object(b"", group=patient))
        if error is not None:
            raise error
        return result
    try:
        result = function()
        message = pickle.dumps((result, None))
    except BaseException as failure:
        broadcast_object(_pickled_failure(failure), group=patient)
        raise
    broadcast_object(message, group=patient)
    return result


def _pickled_failure(error: BaseException) -> bytes:
    try:
        message = pickle.dumps((None, error))
        pickle.loads(message)  # An exception with its own constructor arguments often pickles but does not load.
    except Exception:
        return pickle.dumps((None, RuntimeError(f"rank 0 failed with {type(error).__name__}: {error}")))
    return message
