"""Leaving a long computation early, on all ranks at once, when any of them has been asked to stop.

    with request.honoured():        # The caller can afford to lose this work.
        ...
        with stoppable(group):      # A loop, perhaps deep inside a library function.
            for ...:
                stop_point()

At a stop point, all ranks poll the request in one all-reduce on the host. A rank that has left the loop keeps answering
the polls of those still in it, so ranks need not pass equally many stop points. Outside `honoured`, nothing is polled.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup, ReduceOp

from equipart.distributed.collectives.tensors import all_reduce
from equipart.distributed.groups import get_global_gloo_group, get_world_size

T = TypeVar("T")

_SECONDS_BETWEEN_LONE_POLLS = 0.2


class Interrupted(Exception):
    """Raised on all ranks at once, to leave a long computation."""


@dataclass
class StopRequest:
    """`group` holds the ranks that share the data. If it is a subgroup, every such group must make the same calls."""

    group: ProcessGroup | None = None
    received: int = 0  # the number of a signal to this rank
    agreed: int = 0  # the same on all ranks: the signal for which `Interrupted` was raised

    def honoured(self) -> AbstractContextManager[None]:
        """A context in which stop points may raise `Interrupted`. All ranks must enter it."""
        return _set(_honoured_request, self)


@dataclass
class _Poller:
    request: StopRequest
    channel: ProcessGroup | None  # a gloo group of all ranks
    interval: float
    next_time: float = 0

    def poll(self, *, is_working: bool) -> bool:
        """Return whether any rank is still working. Finished work is never thrown away."""
        flags = torch.tensor([self.request.received, is_working])
        all_reduce(flags, ReduceOp.MAX, self.channel)
        signal_number, is_anyone_working = flags.tolist()
        if signal_number and is_anyone_working:
            self.request.agreed = signal_number
            raise Interrupted
        self.next_time = time.monotonic() + self.interval
        return bool(is_anyone_working)


_honoured_request: ContextVar[StopRequest | None] = ContextVar("honoured_request", default=None)
_open_poller: ContextVar[_Poller | None] = ContextVar("open_poller", default=None)


@contextmanager
def stoppable(
    group: ProcessGroup | None, *, has_collectives: bool = True, channel: ProcessGroup | None = None
) -> Iterator[None]:
    """A block with stop points, which all ranks of `group` enter. Inside another such block it adds nothing.

    If it `has_collectives`, the ranks of `group` must pass the same stop points between any two of them. If not, most
    stop points can skip their poll. `channel` is a gloo group of all ranks, for a timeout other than the usual one.
    """
    request = _honoured_request.get()
    # Of any other group it is unknown whether the remaining ranks will come here too.
    if request is None or _open_poller.get() or not (group is request.group or _is_everyone(group)):
        yield
        return
    interval = 0 if has_collectives or get_world_size() == 1 else _SECONDS_BETWEEN_LONE_POLLS
    poller = _Poller(request, channel or get_global_gloo_group(), interval)
    with _set(_open_poller, poller):
        yield
    while poller.poll(is_working=False):
        pass


def stop_point() -> None:
    """Raise `Interrupted` if the work should stop. Does nothing outside `stoppable` and `on_rank0`."""
    poller = _open_poller.get()
    if poller is not None and time.monotonic() >= poller.next_time:
        poller.poll(is_working=True)


def _is_everyone(group: ProcessGroup | None) -> bool:
    return get_world_size(group) == get_world_size()


@contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
