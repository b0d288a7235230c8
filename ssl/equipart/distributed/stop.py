"""Stopping a job on all ranks at once, between steps or in the middle of a long loop.

A signal to any rank only sets a flag in that rank's `Stop`. The ranks compare their flags in a poll, which is one
all-reduce on the host. A run polls after each step, and `progress` polls for the loops in between:

    with stop.interruptible():                             # The caller can afford to lose this work.
        for _ in progress(steps, "step", group=group):     # Perhaps deep in a library function; raises `Interrupted`.
            ...

Outside `interruptible`, `progress` only shows how far a loop has come.
"""

import math
import signal
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from equipart.common.console import ProgressDisplay
from equipart.common.signals import STOP_SIGNALS, handle_signals
from equipart.distributed.groups import get_global_gloo_group, get_world_size
from equipart_data.progress import show_progress_with

T = TypeVar("T")
LoopGroup = ProcessGroup | Literal["own"] | None  # None means all ranks, and "own" this rank alone.

_SECONDS_BETWEEN_UNEQUAL_POLLS = 0.2  # Such a poll waits for the rank with the longest item.


class Interrupted(Exception):
    """Raised on all ranks at once, to leave a long computation."""


class Stop:
    """Whether a job should stop, and why. A context, which restores the signal handlers. All ranks must make one.

    Attributes:
        reason: A signal's name or "train.max_minutes", once the ranks have agreed. It is the same on all.
    """

    def __init__(self, max_minutes: float | None = None) -> None:
        self.reason: str | None = None
        self._signal = 0  # the number of a signal to this rank
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._handlers = ExitStack()
        self._data_group: ProcessGroup | None = None
        # Noted by `interruptible`, since rank 0 may later act as if it were alone.
        self._world_size = 1
        self._channel: ProcessGroup | None = None
        self._next_unequal_poll: float | None = None  # a time inside `unequal_work`, and None outside

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def catch_signals(self, data_group: ProcessGroup | None = None) -> None:
        """From now on a signal only sets a flag, so that no step or save is cut short.

        `data_group` holds the ranks that share the data. If it is a subgroup, all such groups run the same loops.
        """
        self._data_group = data_group
        self._handlers.enter_context(handle_signals(STOP_SIGNALS, self._note_signal))

    def poll(self, wish: bool = False) -> bool:
        """Update `reason`, and return whether any rank passed a true `wish`. Collective, and waits for no device."""
        reason, is_wished = self._vote(wish, get_global_gloo_group(), obeys_deadline=True)
        self.reason = reason or self.reason
        return is_wished

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block in which `progress` may raise `Interrupted`. All ranks must enter it."""
        if _active_stop.get() is self:
            yield
            return
        self._world_size = get_world_size()
        self._channel = get_global_gloo_group()
        token = _active_stop.set(self)
        try:
            yield
        finally:
            _active_stop.reset(token)

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = number

    def _vote(self, wish: bool, channel: ProcessGroup | None, *, obeys_deadline: bool) -> tuple[str | None, bool]:
        """Any rank's reason to stop, and whether any rank has the `wish`."""
        votes = [self._signal, obeys_deadline and time.monotonic() > self._deadline, wish]
        if channel is not None:
            tensor = torch.tensor(votes)
            dist.all_reduce(tensor, dist.ReduceOp.MAX, channel)
            votes = tensor.tolist()
        number, is_late, is_wished = votes
        if number:
            return signal.Signals(number).name, bool(is_wished)
        return ("train.max_minutes" if is_late else None), bool(is_wished)

    def _interrupt_if_asked(self, *, is_working: bool, obeys_deadline: bool = False) -> bool:
        """Return whether any rank is still working. Work that is finished on all ranks is never thrown away."""
        reason, is_anyone_working = self._vote(is_working, self._channel, obeys_deadline=obeys_deadline)
        if reason and is_anyone_working:
            self.reason = reason
            raise Interrupted
        return is_anyone_working

    def _poll_in_loop(self, *, is_joint: bool, obeys_deadline: bool) -> None:
        """Poll if the other ranks will answer: they are in the same loop, or inside `unequal_work`."""
        if is_joint or self._world_size == 1:
            self._interrupt_if_asked(is_working=True, obeys_deadline=obeys_deadline)
        elif self._next_unequal_poll is not None and time.monotonic() >= self._next_unequal_poll:
            self._interrupt_if_asked(is_working=True, obeys_deadline=obeys_deadline)
            self._next_unequal_poll = time.monotonic() + _SECONDS_BETWEEN_UNEQUAL_POLLS

    def _is_joint(self, group: ProcessGroup | None) -> bool:
        """Whether all ranks come to a loop of `group`. Of a user's own subgroup, the remaining ranks may not."""
        if self._next_unequal_poll is not None:
            return False
        return get_world_size(group) == self._world_size or (group is not None and group is self._data_group)

    def _wait_for_others(self) -> None:
        """Answer the polls of the ranks that are still working."""
        while self._interrupt_if_asked(is_working=False):
            pass

    @contextmanager
    def _unequal_work(self, channel: ProcessGroup | None) -> Iterator[None]:
        usual_channel = self._channel
        self._channel = channel or usual_channel
        self._next_unequal_poll = 0
        try:
            yield
            self._wait_for_others()
        finally:
            self._channel = usual_channel
            self._next_unequal_poll = None


_active_stop: ContextVar[Stop | None] = ContextVar("active_stop", default=None)


class ProgressBar(ProgressDisplay):
    """A display that polls the stop at each update. `progress_bar` makes one."""

    def __init__(self, unit: str, total: int | None, group: LoopGroup, obeys_deadline: bool):
        super().__init__(unit, total)
        self._stop = _active_stop.get()
        self._is_joint = self._stop is not None and group != "own" and self._stop._is_joint(group)
        self._obeys_deadline = obeys_deadline

    def __exit__(self, error_type: object = None, *_: object) -> None:
        super().__exit__()
        # Each data group of a spatially sharded run may converge after another number of iterations.
        if error_type is None and self._stop is not None and self._is_joint:
            self._stop._wait_for_others()

    def update(self, count: int, text: str | None = None, *, force: bool = False) -> None:
        super().update(count, text, force=force)
        if self._stop is not None:
            self._stop._poll_in_loop(is_joint=self._is_joint, obeys_deadline=self._obeys_deadline)


def progress(
    items: Iterable[T], unit: str, total: int | None = None, *, group: LoopGroup = "own", obeys_deadline: bool = False
) -> Iterator[T]:
    """Yield `items`, show how many are done, and raise `Interrupted` before an item if the job should stop.

    Args:
        items: Any iterable.
        unit: What is counted, such as "image".
        total: The number of items, if they have no length.
        group: The ranks that run this loop together, with equally many items; None means all ranks. Its body may then
            call collectives. By default the loop is this rank's own, which is stopped only in a single process, in
            `on_rank0` and in `unequal_work`.
        obeys_deadline: Whether `train.max_minutes` ends the loop too, and not only a signal.
    """
    if total is None and isinstance(items, Sized):
        total = len(items)
    with ProgressBar(unit, total, group, obeys_deadline) as bar:
        for done, item in enumerate(items):
            bar.update(done)
            yield item


def progress_bar(
    unit: str, total: int | None = None, *, group: LoopGroup = "own", obeys_deadline: bool = False
) -> ProgressBar:
    """`progress` as a context, for a loop with a `break`, a callback or a text. Call `update(done)` on it."""
    return ProgressBar(unit, total, group, obeys_deadline)


def unequal_work(group: ProcessGroup | None, channel: ProcessGroup | None = None) -> AbstractContextManager[None]:
    """A block without collectives, in which each rank of `group` does its own amount of work, and can be stopped.

    A rank that has finished waits at the block's end, and answers the others' polls. `channel` is a gloo group of all
    ranks for those polls, if they need a longer timeout than the usual one.
    """
    stop = _active_stop.get()
    if stop is None or not stop._is_joint(group):
        return nullcontext()
    return stop._unequal_work(channel)


show_progress_with(progress_bar)
