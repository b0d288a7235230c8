"""Agreeing, among all ranks, on when to stop and when to save."""

import math
import signal
import threading
import time
from typing import Any, Self

import torch
from torch.distributed import ReduceOp

from equipart.common.signals import STOP_SIGNALS
from equipart.distributed import all_reduce, get_global_gloo_group
from equipart.distributed.stop import Interrupted, StopRequest

__all__ = ["Interrupted", "StopSignals"]


class StopSignals:
    """A context. From `defer` to its end, signals only set a flag, so that no step or save is cut short."""

    def __init__(self, max_minutes: float | None, checkpoint_minutes: float | None) -> None:
        self.is_checkpoint_due = False
        self._request = StopRequest()
        self._is_late = False
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._checkpoint_interval = 60 * (checkpoint_minutes or math.inf)
        self._previous_handlers: dict[signal.Signals, Any] = {}
        self.restart_checkpoint_timer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    @property
    def stop_reason(self) -> str | None:
        """A signal's name or a setting, once the ranks have agreed."""
        if self._request.agreed:
            return signal.Signals(self._request.agreed).name
        return "train.max_minutes" if self._is_late else None

    def defer(self, request: StopRequest) -> None:
        """Record signals in `request`, through which they reach k-means and the other long computations."""
        self._request = request
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._record) for number in STOP_SIGNALS}

    def poll(self) -> None:
        """Update `stop_reason` and `is_checkpoint_due`. A collective on the host, which does not stall the device."""
        now = time.monotonic()
        flags = torch.tensor([self._request.received, now > self._deadline, now > self._next_checkpoint])
        all_reduce(flags, ReduceOp.MAX, get_global_gloo_group())
        self._request.agreed, is_late, is_checkpoint_due = flags.tolist()
        self._is_late = bool(is_late)
        self.is_checkpoint_due = bool(is_checkpoint_due)

    def raise_if_stopping(self) -> None:
        self.poll()
        if self.stop_reason:
            raise Interrupted

    def restart_checkpoint_timer(self) -> None:
        self._next_checkpoint = time.monotonic() + self._checkpoint_interval

    def _record(self, number: int, _: object) -> None:
        self._request.received = number
