"""Agreeing, among all ranks, on when to stop and when to save."""

import signal
import threading
import time
from typing import Any

import torch
from torch.distributed import ReduceOp

from equipart.distributed import all_reduce, get_global_gloo_group
from equipart.stopping import STOP_SIGNALS


class Interrupted(Exception):
    """Raised on all ranks at once, to leave a long pass over the data."""


class Requests:
    """A context. From `hold_signals` to its end, signals only set a flag, so that no step or save is cut short."""

    def __init__(self, max_minutes: float | None, checkpoint_minutes: float | None) -> None:
        self.stop: str | None = None  # what asked for a stop, once the ranks have agreed
        self.save = False
        self._signal = 0
        self._deadline = time.monotonic() + 60 * (max_minutes or float("inf"))
        self._save_interval = 60 * (checkpoint_minutes or float("inf"))
        self._next_save = time.monotonic() + self._save_interval
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Requests":
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def hold_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def poll(self) -> None:
        """Update `stop` and `save`. A collective on the host, which the device does not wait for."""
        now = time.monotonic()
        flags = torch.tensor([self._signal, now > self._deadline, now > self._next_save])
        all_reduce(flags, ReduceOp.MAX, get_global_gloo_group())
        number, late, save = flags.tolist()
        self.stop = signal.Signals(number).name if number else "train.max_minutes" if late else None
        self.save = bool(save)

    def raise_if_stopping(self) -> None:
        self.poll()
        if self.stop:
            raise Interrupted

    def saved(self) -> None:
        self._next_save = time.monotonic() + self._save_interval

    def _note(self, number: int, _: object) -> None:
        self._signal = number
