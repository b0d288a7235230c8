"""The sinks of a run's history. Each is a `Tracker`: `metrics.jsonl` for programs, and TensorBoard for people.

Both hold back what a full disk refuses, and write it once there is room. `trackers.py` has the remote sinks.
"""

import io
import json
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from equipart.common.console import warn
from equipart.common.schema import defining_settings
from equipart.storage.files import append_whole, atomic, keep_aside, writing_to

METRICS_FILE = "metrics.jsonl"
TENSORBOARD_FOLDER = "tensorboard"

_USAGE_BARS = 128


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


class MetricsFile(Tracker):
    """`metrics.jsonl`, with a line for each logged step. It drops what an earlier attempt logged after step `start`.

    `expected_lines` is how many lines it had at that step, as far as is known.
    """

    def __init__(self, run_dir: Path, start: int, expected_lines: int) -> None:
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

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self.line_count += 1
        self._pending += json.dumps({"step": step} | row).encode() + b"\n"
        self.flush()

    def amend_last_line(self, step: int, values: dict[str, float]) -> dict[str, float]:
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

    def finish(self, status: str) -> None:
        self.flush()
        warn_of_lost_lines(self._path, self.line_count)


def warn_of_lost_lines(path: Path, expected: int) -> None:
    """Warn if the `metrics.jsonl` at `path` has fewer whole lines than `expected`."""
    count = sum(_logged_step(line) is not None for line in _read(path).split(b"\n"))
    if count < expected:
        warn(f"{path} has lost {expected - count:,} of its {expected:,} lines")


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _logged_step(line: bytes) -> int | None:
    """None for a line that is damaged, or is not ours."""
    try:
        step = json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return None
    return step if isinstance(step, int) else None


class TensorBoard(Tracker):
    """The run's event file. TensorBoard hides what an earlier attempt logged after step `start`."""

    def __init__(self, run_dir: Path, start: int) -> None:
        self._folder = run_dir / TENSORBOARD_FOLDER
        self._events = _EventFile(self._folder)
        self._writer = _SummaryWriter(self._events)
        first_step = start + 1 if start else 0
        self._events.add_event(Event(file_version="brain.Event:2"), first_step)
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name if "/" in name else f"train/{name}", value, step)
        self.flush()

    def log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self._writer.add_image(name, pixels, step, dataformats="HWC")
        self.flush()

    def log_text(self, step: int, name: str, text: str) -> None:
        """Show `text` as it is, not as Markdown."""
        self._writer.add_text(name, "".join(f"    {line}\n" for line in text.splitlines()), step)
        self.flush()

    def log_hyperparameters(self, config: dict[str, Any]) -> None:
        values = {}
        for key, value in defining_settings(config).items():
            if key.endswith("._target_") and value is not None:
                values[key.removesuffix("._target_")] = str(value).rpartition(".")[2]
            elif value is not None:
                values[key] = str(value) if isinstance(value, list) else value
        # Given a list of columns, TensorBoard would show the first run's only; without one it joins all runs'.
        _, session, _ = hparams(values, {})
        self._events.add_summary(session)
        self.flush()

    def log_usage(self, step: int, fractions: Tensor) -> None:
        """Draw the prototypes' `fractions` [K] of the images in falling order, so that a flat shape is even use."""
        count = len(fractions)
        bars = fractions.sort(descending=True).values.tensor_split(min(count, _USAGE_BARS))
        self._writer.add_histogram_raw(
            "health/prototype_usage",
            min=0,
            max=count,
            num=1,
            sum=0,
            sum_squares=0,
            bucket_limits=np.linspace(0, count, len(bars) + 1)[1:].tolist(),
            bucket_counts=[float(bar.sum()) for bar in bars],
            global_step=step,
        )
        self.flush()

    def has_projector(self, step: int) -> bool:
        """Whether an earlier attempt has written the projector's files of `step`."""
        return (self._folder / f"{step:05d}").exists()

    def log_projector(self, step: int, embeddings: Tensor, sprites: Tensor, columns: dict[str, list[Any]]) -> None:
        """`embeddings` [N, D] with their `sprites` [N, 3, H, W], and N cells of metadata in each column."""
        rows = [[_tsv_cell(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
        with writing_to(self._folder):
            self._writer.add_embedding(embeddings, rows, sprites, step, "embeddings", list(columns))

    def flush(self) -> None:
        with writing_to(self._folder):
            self._events.flush()

    def finish(self, status: str) -> None:
        self.flush()


class _SummaryWriter(SummaryWriter):
    """Writes to our `_EventFile`. The library's own has a thread, which the first failed write kills."""

    def __init__(self, events: "_EventFile") -> None:
        self._events = events
        super().__init__(events.get_logdir())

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


def _tsv_cell(cell: object) -> str:
    """As valid UTF-8 without tabs or line breaks."""
    return " ".join(str(cell).split()).encode(errors="replace").decode()
