"""Timing parts of a step as the device sees them, without waiting for it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Adds up spans of the device's time.

    A GPU lags behind the host, so its spans lie between two events in its stream. They hold the work that was queued
    in between, and the time for which the GPU was idle, but not a delay on the host that earlier work hid.
    """

    def __init__(self, device: torch.device) -> None:
        self._uses_events = device.type == "cuda"
        self._seconds = 0.0
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._uses_events:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        start = _record_event()
        yield
        self._pending.append((start, _record_event()))
        self._add_finished_spans()

    @property
    def seconds(self) -> float:
        """The total of the spans that the device has finished: all of them, just after the host has waited for it."""
        self._add_finished_spans()
        return self._seconds

    def reset(self) -> None:
        self._seconds = 0.0
        self._pending.clear()

    def _add_finished_spans(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds += start.elapsed_time(end) / 1000


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
