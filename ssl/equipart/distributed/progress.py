"""The signs of progress that the watchdog reads."""

import threading
import time
from typing import Any, NamedTuple

import torch.distributed as dist

from equipart.distributed.groups import get_global_gloo_group

_num_other_exchanges = 0


def count_exchange() -> None:
    """Count communication that all ranks perform outside the world's groups, such as a halo exchange."""
    global _num_other_exchanges
    _num_other_exchanges += 1


class _Mark(NamedTuple):
    number: int
    label: str
    num_collectives: int  # started before the mark


class ProgressCounter:
    """Counts marks and collectives. On any backend, a rank that holds up the others has started fewer collectives."""

    def __init__(self) -> None:
        self._groups: set[Any] = {group for group in (dist.group.WORLD, get_global_gloo_group()) if group is not None}
        self._last_mark = _Mark(0, "", self._count_collectives())  # One object, because another thread reads it.

    def mark(self, label: str) -> None:
        self._last_mark = _Mark(self._last_mark.number + 1, label, self._count_collectives())

    def read(self) -> tuple[list[int], str]:
        """The position `[marks, collectives since the last mark]`, which orders the ranks, and the last label."""
        mark = self._last_mark
        return [mark.number, self._count_collectives() - mark.num_collectives], mark.label

    def _count_collectives(self) -> int:
        return _num_other_exchanges + sum(group._get_sequence_number_for_group() for group in self._groups)


class IdleTimer:
    """For how many `seconds` the thread that made it has used no processor time. Stays 0 where that is unknown."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._used = 0.0
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else time.CLOCK_MONOTONIC

    def update(self, elapsed: float) -> None:
        used = time.clock_gettime(self._clock)
        self.seconds = self.seconds + elapsed if used == self._used else 0
        self._used = used
