"""The base class of what `logger._target_` names."""

import importlib
import io
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from equipart.common.console import warn
from equipart.errors import InputError
from equipart.storage.files import append_whole, atomic
from equipart.storage.ownership import keep_aside


class Tracker:
    """Sends what a run logs to an experiment tracker. Override any of the methods.

    Only rank 0 makes one, before the data is opened. The constructor may refuse its settings, and should not connect.
    The methods are called in order from one background thread, so they may block, and an exception is only a warning.
    """

    def start(self, run_dir: Path, config: dict[str, Any], run_id: str | None) -> str | None:
        """Open the tracker's run. If this raises, no other method is called until the run is resumed.

        Args:
            run_dir: The run's folder.
            config: The run's resolved settings, without `logger`.
            run_id: What this method returned for an earlier attempt at the run, if there was one.

        Returns:
            The tracker's id for the run, which is stored in `run_dir`; or None if it needs none.
        """
        return None

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        """Record figures. A step may come again: with the final scores, and when it is repeated after a kill.

        Args:
            step: The number of steps taken.
            values: By their names in `metrics.jsonl`. They may be NaN or infinite.
        """

    def log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        """Record a picture.

        Args:
            step: The number of steps taken.
            name: `views`, or `clusters/nearest`.
            pixels: uint8 `[H, W, 3]`.
        """

    def finish(self, status: str) -> None:
        """End this attempt.

        Args:
            status: `done`, `stopped`, `collapsed` or `failed`.
        """


def import_client(name: str) -> Any:
    """Import the client of a built-in tracker, whose module, extra and `logger=` option share one name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"logger={name} needs the extra '{name}'. Install it with: pip install {name}") from error


# The files of a run's history. What a full disk refuses is held back, and written once there is room.

METRICS_FILE = "metrics.jsonl"
TENSORBOARD_FOLDER = "tensorboard"


class MetricsFile:
    """`metrics.jsonl`, without whatever an earlier attempt logged after the step `start`.

    `expected_lines` is how many lines it had at that step, as far as is known.
    """

    def __init__(self, run_dir: Path, start: int, expected_lines: int = 0) -> None:
        self._path = run_dir / METRICS_FILE
        self._pending = b""
        content = _read(self._path)
        lines = content.split(b"\n")[:-1]  # A kill may have cut the last one short.
        steps = [_logged_step(line) for line in lines]
        kept = [line + b"\n" for line, step in zip(lines, steps, strict=True) if step is not None and step <= start]
        self.line_count = len(kept)
        if b"".join(kept) != content:
            with atomic(self._path) as partial:
                partial.write_bytes(b"".join(kept))
                if None in steps:
                    keep_aside(self._path)
        warn_of_lost_lines(self._path, expected_lines)

    def append(self, row: dict[str, Any]) -> None:
        self.line_count += 1
        self._pending += json.dumps(row).encode() + b"\n"
        self.flush()

    def amend_last(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        """Add `values` to the last line, if it is that of `step`. Return those that it did not have."""
        self.flush()
        lines = _read(self._path).splitlines(keepends=True)
        if not lines or _logged_step(lines[-1]) != step:
            return {}
        row = json.loads(lines[-1])
        lines[-1] = json.dumps(row | values).encode() + b"\n"
        with atomic(self._path) as partial:
            partial.write_bytes(b"".join(lines))
        return {name: value for name, value in values.items() if name not in row}

    def flush(self) -> None:
        if self._pending:
            append_whole(self._path, self._pending)
            self._pending = b""

    def close(self) -> None:
        self.flush()
        warn_of_lost_lines(self._path, self.line_count)


def warn_of_lost_lines(path: Path, expected: int) -> None:
    """Warn if the `metrics.jsonl` at `path` has fewer whole lines than `expected`."""
    count = sum(_logged_step(line) is not None for line in _read(path).split(b"\n"))
    if count < expected:
        warn(f"{path} has lost {expected - count:,} of its {expected:,} lines")


class TensorBoardWriter(SummaryWriter):
    """Writes in `flush` alone. The library's own writer has a thread, which the first failed write kills.

    TensorBoard hides what earlier writers logged from `first_step` on.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = _EventFile(folder)
        super().__init__(folder)
        self._events.add_event(Event(file_version="brain.Event:2"), first_step)
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def add_summary(self, summary: Any) -> None:
        self._events.add_summary(summary)

    def flush(self) -> None:
        self._events.flush()

    def _get_file_writer(self) -> FileWriter:
        return self._events


class _EventFile(FileWriter):
    def __init__(self, folder: Path) -> None:  # The base class's would start the thread.
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}.{os.getpid()}"
        self._pending = io.BytesIO()

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(self, event: Event, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = walltime or time.time()
        if step is not None:
            event.step = step
        RecordWriter(self._pending).write(event.SerializeToString())

    def flush(self) -> None:
        if self._pending.tell():
            self._path.parent.mkdir(exist_ok=True)
            append_whole(self._path, self._pending.getvalue())
            self._pending = io.BytesIO()


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _logged_step(line: bytes) -> int | None:
    """None for a line that is damaged, or is not ours."""
    try:
        step = json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return None
    return step if isinstance(step, int) else None
