"""Stopping a job on all ranks at once, between steps or in the middle of a long loop.

A signal to any rank only sets a flag in that rank's `Stop`. The ranks compare their flags in a poll, which is one
all-reduce on the host, and goes on while they work. A run polls in each step, and `progress` in the loops between:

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
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from equipart.common.console import ProgressDisplay
from equipart.common.signals import STOP_SIGNALS, handle_signals
from equipart.distributed.collectives.tensors import Work
from equipart.distributed.groups import get_global_gloo_group, get_world_size
from equipart_data.progress import show_progress_with

T = TypeVar("T")
LoopGroup = ProcessGroup | Literal["own"] | None  # None means all ranks, and "own" this rank alone.

_SECONDS_BETWEEN_POLLS = 0.2  # in a loop
_MAX_ITEMS_BETWEEN_POLLS = 16  # A loop's items may become slower.


class Interrupted(Exception):
    """Raised on all ranks at once, to leave a long computation."""


class Votes(NamedTuple):
    """What one rank says in a poll, or the maximum over all ranks."""

    signal: int = 0  # its number
    is_late: bool = False
    is_save_due: bool = False
    is_working: bool = False
    is_slow: bool = False  # whether its last poll was long ago

    @property
    def reason(self) -> str | None:
        return signal.Signals(self.signal).name if self.signal else ("train.max_minutes" if self.is_late else None)


class Poll:
    """Starts an all-reduce on the gloo group `channel`, or with None on this rank alone. Only reading it waits.

    The caller's `flags`, bool [N], travel with the `votes`.
    """

    def __init__(self, channel: ProcessGroup | None, flags: Iterable[bool] = (), votes: Votes | None = None) -> None:
        self.began = time.monotonic()
        self._values = np.concatenate([votes or Votes(), np.asarray(flags)]).astype(np.uint8)
        self._work = Work()
        if channel is not None:  # torch's own function, since ours does nothing while rank 0 acts as if it were alone
            tensor = torch.from_numpy(self._values)
            self._work = Work(dist.all_reduce(tensor, dist.ReduceOp.MAX, channel, async_op=True))

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def votes(self) -> Votes:
        self._work.wait()
        return Votes(*self._values[: len(Votes._fields)].tolist())

    def flags(self) -> np.ndarray:
        """Bool [N]: those that any rank has set."""
        self._work.wait()
        return self._values[len(Votes._fields) :].astype(bool)


class Stop:
    """Whether a job should stop, and why. A context, which restores the signal handlers. All ranks must make one.

    Attributes:
        reason: A signal's name or "train.max_minutes", once the ranks have agreed. It is the same on all.
        save_time: When a checkpoint is due, by `time.monotonic`. The ranks must agree on that too.
    """

    def __init__(self, max_minutes: float | None = None) -> None:
        self.reason: str | None = None
        self.save_time = math.inf
        self._signal = 0  # the number of a signal to this rank
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._handlers = ExitStack()
        self._data_group: ProcessGroup | None = None
        self._poll = Poll(None)  # the latest
        # Noted by `interruptible`, since rank 0 may later act as if it were alone.
        self._world_size = 1
        self._channel: ProcessGroup | None = None
        self._is_work_unequal = False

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

    def start_poll(self, flags: Iterable[bool] = ()) -> Poll:
        """Collective, but waits for neither the other ranks nor the device. `flags` are as for `Poll`."""
        self._poll = Poll(get_global_gloo_group(), flags, self._own_votes(obeys_deadline=True))
        return self._poll

    def finish_poll(self) -> bool:
        """Update `reason` from the latest poll, and return whether a checkpoint is due. One process needs no poll."""
        votes = self._poll.votes() if get_world_size() > 1 else self._own_votes(obeys_deadline=True)
        self.reason = votes.reason or self.reason
        return bool(votes.is_save_due)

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
            self._poll.votes()  # None may be under way when the job ends.
        finally:
            _active_stop.reset(token)

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = number

    def _own_votes(self, *, obeys_deadline: bool, is_working: bool = False) -> Votes:
        now = time.monotonic()
        is_slow = now > self._poll.began + _SECONDS_BETWEEN_POLLS
        return Votes(self._signal, obeys_deadline and now > self._deadline, now > self.save_time, is_working, is_slow)

    def _interrupt_if_asked(self, *, is_working: bool, obeys_deadline: bool = False) -> Votes:
        """Start a poll, and return the votes of the one before it. Only if those ask to stop is the new one awaited.

        The new one decides, so that work which is finished on all ranks is never thrown away.
        """
        votes = self._own_votes(obeys_deadline=obeys_deadline, is_working=is_working)
        earlier = votes
        if self._world_size > 1:
            earlier = self._poll.votes()
            self._poll = Poll(self._channel, votes=votes)
            votes = self._poll.votes() if earlier.reason else Votes()
        if votes.reason and votes.is_working:
            self.reason = votes.reason
            raise Interrupted
        return earlier

    def _poll_in_own_loop(self, obeys_deadline: bool) -> None:
        """Poll if the other ranks will answer, which they do inside `unequal_work`."""
        is_due = self._is_work_unequal and time.monotonic() > self._poll.began + _SECONDS_BETWEEN_POLLS
        if self._world_size == 1 or (is_due and self._poll.is_completed()):
            self._interrupt_if_asked(is_working=True, obeys_deadline=obeys_deadline)

    def _is_joint(self, group: ProcessGroup | None) -> bool:
        """Whether all ranks come to a loop of `group`. Of a user's own subgroup, the remaining ranks may not."""
        if self._is_work_unequal or self._world_size == 1:
            return False
        return get_world_size(group) == self._world_size or (group is not None and group is self._data_group)

    def _wait_for_others(self) -> None:
        """Answer the polls of the ranks that are still working."""
        self._interrupt_if_asked(is_working=False)
        while self._poll.votes().is_working:
            self._interrupt_if_asked(is_working=False)

    @contextmanager
    def _unequal_work(self, channel: ProcessGroup | None) -> Iterator[None]:
        usual_channel = self._channel
        self._channel = channel or usual_channel
        self._is_work_unequal = True
        try:
            yield
            self._wait_for_others()
        finally:
            self._channel = usual_channel
            self._is_work_unequal = False


_active_stop: ContextVar[Stop | None] = ContextVar("active_stop", default=None)


class ProgressBar(ProgressDisplay):
    """A display that polls the stop as it is updated. `progress_bar` makes one."""

    def __init__(self, unit: str, total: int | None, group: LoopGroup, obeys_deadline: bool):
        super().__init__(unit, total)
        self._stop = _active_stop.get()
        self._is_joint = self._stop is not None and group != "own" and self._stop._is_joint(group)
        self._is_in_subgroup = self._is_joint and group != "own" and get_world_size(group) < get_world_size()
        self._obeys_deadline = obeys_deadline
        # The ranks of a joint loop must poll at the same items, so they count those, and no seconds.
        self._items_to_poll = 1
        self._items_between_polls = 0  # The first votes that it reads are not of this loop, and must not count.

    def __exit__(self, error_type: object = None, *_: object) -> None:
        super().__exit__()
        # Each data group of a spatially sharded run may converge after another number of iterations.
        if error_type is None and self._stop is not None and self._is_in_subgroup:
            self._stop._wait_for_others()

    def update(self, count: int, text: str | None = None, *, force: bool = False) -> None:
        super().update(count, text, force=force)
        if self._stop is None:
            return
        self._items_to_poll -= 1
        if not self._is_joint:
            self._stop._poll_in_own_loop(self._obeys_deadline)
        elif self._items_to_poll == 0:
            earlier = self._stop._interrupt_if_asked(is_working=True, obeys_deadline=self._obeys_deadline)
            items = self._items_between_polls // 2 if earlier.is_slow else self._items_between_polls * 2
            self._items_to_poll = self._items_between_polls = min(max(items, 1), _MAX_ITEMS_BETWEEN_POLLS)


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
