"""Messages and progress, from rank 0 alone: a bar in a terminal, and plain lines in a log file.

Both obey the level of the standard logger `equipart`, so a program can silence them.
"""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import ClassVar, Self

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_DRAWS = 0.1
_UNWRAPPED_WIDTH = 10_000  # for output that is not a terminal


class _ConsoleHandler(logging.Handler):
    """Looks the streams up for each message, since a progress bar or a sweep's job may have replaced them."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A log on a full disk, or a closed pipe, must not end the job.
            if record.levelno >= logging.WARNING:
                print(f"warning: {self.format(record)}", file=sys.stderr, flush=True)
            else:
                print(self.format(record), flush=True)


_logger = logging.getLogger("equipart")
_logger.addHandler(_ConsoleHandler())
_logger.propagate = False  # A handler on the root logger would print each message again.
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def say(text: str) -> None:
    if _is_rank0():
        _logger.info(text)


def warn(text: str) -> None:
    if _is_rank0():
        _logger.warning(text)


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {score:.4f}" for name, score in scores.items())


def format_seconds(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def print_table(header: list[str], rows: list[list[str]], colours: Mapping[str, str] | None = None) -> None:
    """Print a command's result, whatever the logger's level. `colours` are those of cells with a certain text."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, (colours or {}).get(cell, "")) for cell in row))  # Text, so that [4,8] is no markup.
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH).print(table)


class ProgressDisplay:
    """A context that shows how far a task has come. Tasks may be nested, and a short one leaves no trace.

    Args:
        unit: What is counted, such as "step".
        total: The final count, or None if it is unknown.
        start: The first count.
        delay: Seconds before a terminal gets its bar, since many tasks are over at once.
    """

    _bars: ClassVar[rich.progress.Progress | None] = None  # A terminal has room for one live display.

    def __init__(self, unit: str, total: int | None = None, start: int = 0, *, delay: float = 1) -> None:
        self.unit = unit
        self.total = total
        self._count = start
        self._text = ""
        self._last_line = time.monotonic()
        self._next_draw = self._last_line + delay
        self._has_terminal = _is_rank0() and sys.stdout.isatty() and _logger.isEnabledFor(logging.INFO)
        self._task: rich.progress.TaskID | None = None

    def __enter__(self) -> Self:
        self._draw_if_due()
        return self

    def __exit__(self, *_: object) -> None:
        if ProgressDisplay._bars is not None and self._task is not None:
            ProgressDisplay._bars.remove_task(self._task)
            if not ProgressDisplay._bars.tasks:
                ProgressDisplay._bars.stop()
                ProgressDisplay._bars = None

    def update(self, count: int, text: str | None = None, *, force: bool = False) -> None:
        """Show `count`, and `text` beside it. A log gets a line every ten seconds, and `force` prints one now."""
        self._count = count
        if text is not None:
            self._text = text
        self._draw_if_due()
        is_due = not self._has_terminal and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
        is_text_stale = text is None and bool(self._text)
        if force or (is_due and not is_text_stale):
            self._last_line = time.monotonic()
            say(self._line())

    def _draw_if_due(self) -> None:
        if not self._has_terminal or time.monotonic() < self._next_draw:
            return
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        if ProgressDisplay._bars is None:
            columns = rich.progress.BarColumn(None), rich.progress.TextColumn("{task.description}", markup=False)
            ProgressDisplay._bars = rich.progress.Progress(*columns, expand=True, transient=True, refresh_per_second=4)
            ProgressDisplay._bars.start()
        if self._task is None:
            self._task = ProgressDisplay._bars.add_task(self._line(), total=self.total, completed=self._count)
        ProgressDisplay._bars.update(self._task, total=self.total, completed=self._count, description=self._line())

    def _line(self) -> str:
        count = f"{self._count:,}" if self.total is None else f"{self._count}/{self.total}"
        return f"{self.unit} {count}  {self._text}".rstrip()


def _is_rank0() -> bool:
    dist = sys.modules.get("torch.distributed")  # Not imported here, so that `equipart status` is instant.
    return dist is None or not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
