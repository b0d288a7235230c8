"""The earlier face of `Stop`, until the loop has switched."""

import math
import time
from typing import Self

from equipart.distributed.stop import Interrupted, Stop

__all__ = ["Interrupted", "StopSignals"]


class StopSignals:
    def __init__(self, max_minutes: float | None, checkpoint_minutes: float | None) -> None:
        self.is_checkpoint_due = False
        self._stop = Stop(max_minutes)
        self._checkpoint_interval = 60 * (checkpoint_minutes or math.inf)
        self.restart_checkpoint_timer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.__exit__()

    @property
    def stop_reason(self) -> str | None:
        return self._stop.reason

    def defer(self, request: Stop) -> None:
        request._deadline = self._stop._deadline
        self._stop = request
        request.catch_signals(request._data_group)

    def poll(self) -> None:
        self.is_checkpoint_due = self._stop.poll(time.monotonic() > self._next_checkpoint)

    def raise_if_stopping(self) -> None:
        self.poll()
        if self.stop_reason:
            raise Interrupted

    def restart_checkpoint_timer(self) -> None:
        self._next_checkpoint = time.monotonic() + self._checkpoint_interval
