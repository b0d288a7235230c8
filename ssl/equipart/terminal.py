"""What a person sees: a progress bar in a terminal, and plain lines in a log file."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from equipart.distributed import get_rank

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def warn(text: str) -> None:
    if get_rank() == 0:
        print(f"warning: {text}", file=sys.stderr, flush=True)


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {score:.4f}" for name, score in scores.items())


def format_seconds(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class ProgressDisplay:
    def __init__(self, start: int, total: int, unit: str = "step") -> None:
        self.total, self.unit, self._last_line = total, unit, -float("inf")
        self._is_live = get_rank() == 0 and sys.stdout.isatty()
        columns = BarColumn(None), TextColumn("{task.completed}/{task.total}  {task.description}")
        self._bar = Progress(*columns, expand=True, refresh_per_second=4)
        self._task = self._bar.add_task("", total=total, completed=start)

    def __enter__(self) -> "ProgressDisplay":
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def advance(self, step: int) -> None:
        if self._is_live:
            self._bar.update(self._task, completed=step)

    def show(self, step: int, text: str, *, always: bool = False) -> None:
        if self._is_live:
            self._bar.update(self._task, description=text)
        elif always or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{self.unit} {step}/{self.total}  {text}")


class ScanDisplay:
    """Counts the images that a scan has found. A short scan leaves nothing on the screen or in the log."""

    def __init__(self) -> None:
        self._status = Console().status("looking for images") if get_rank() == 0 and sys.stdout.isatty() else None
        self._last_line = time.monotonic()

    def __enter__(self) -> "ScanDisplay":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def found(self, count: int) -> None:
        text = f"looking for images: {count:,} so far"
        if self._status:
            self._status.update(text)
        elif time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(text)
