"""Collectives on Python objects. They are pickled, so use them only among ranks that trust each other."""

import pickle
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import barrier
from equipart.distributed.groups import (
    get_global_gloo_group,
    get_rank,
    get_world_size,
    host_group,
    is_alone,
    side_group,
)
from equipart.distributed.stopping import Interrupted, stoppable

T = TypeVar("T")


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
    if get_rank() != dst:
        dist.gather_object(data, None, dst=dst, group=host_group(group))
        return []
    gathered: list[Any] = [None] * get_world_size(group)
    dist.gather_object(data, gathered, dst=dst, group=host_group(group))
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


def on_rank0(function: Callable[[], T]) -> T:
    """Run `function` on rank 0 only, while the other ranks wait. Its exception is raised on every rank.

    Args:
        function: Takes no arguments and calls no collective. It may run longer than the process group's timeout.

    Returns:
        Its result, on every rank. The result must be picklable.
    """
    if is_alone(None):
        with stoppable(None):
            return function()
    barrier(get_global_gloo_group())  # A rank that never arrives is still subject to the usual timeout.
    # gloo detects a dead rank 0 at once, however long the timeout. `watch_ranks` detects a frozen or blocked one.
    wait_group = side_group("waiting for rank 0", timedelta(days=7))
    failure = None
    message = b""
    with stoppable(None, has_collectives=False, channel=wait_group):
        if get_rank() == 0:
            try:
                result = function()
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
