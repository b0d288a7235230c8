"""Where a step's time goes: a stopwatch that does not wait for the device, and the trace of `train.profile`."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import profile, schedule

from equipart.common.console import say, warn
from equipart.distributed import get_rank
from equipart.storage.result_folder import ResultFolder

_WARMUP_STEPS = 10  # for compilation, cuDNN's search and the loader to fill
_TRACED_STEPS = 5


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


@contextmanager
def profile_steps(run_dir: Path, device: torch.device, steps: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of the `steps` steps to come."""
    if get_rank() != 0:
        yield lambda: None
        return

    def write(profiler: profile) -> None:
        folder = run_dir / "profile"
        column = "device_time_total" if device.type == "cuda" else "cpu_time_total"
        table = profiler.key_averages().table(sort_by=column, row_limit=50, max_name_column_width=70)
        try:
            with ResultFolder(folder).write_set() as staging:
                profiler.export_chrome_trace(str(staging / "trace.json"))
                (staging / "table.txt").write_text(table, encoding="utf-8")
        except (OSError, RuntimeError) as error:
            warn(f"the profile was not saved, and training goes on: {error}")
        else:
            say(f"wrote {folder / 'table.txt'}, and trace.json for Perfetto or chrome://tracing")

    warmup = max(0, min(_WARMUP_STEPS, steps - _TRACED_STEPS))
    plan = schedule(wait=max(0, warmup - 1), warmup=min(1, warmup), active=_TRACED_STEPS, repeat=1)
    with profile(schedule=plan, on_trace_ready=write) as profiler:
        yield profiler.step
