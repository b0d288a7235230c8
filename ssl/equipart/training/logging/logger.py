"""A run's history: `metrics.jsonl` for programs, TensorBoard for people, and any tracker. Only rank 0 writes it."""

import copy
import json
import math
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.utils.tensorboard.summary import hparams

from equipart.clusters.result import Result
from equipart.common.console import say, warn
from equipart.common.schema import defining_settings
from equipart.common.signals import stopped_by_signal
from equipart.distributed import on_rank0
from equipart.errors import InputError, describe_error
from equipart.storage.files import writing_to
from equipart.storage.ownership import replace_json
from equipart.storage.records import FORMAT_VERSION
from equipart.training.logging.pictures import cluster_gallery, projector_data, view_grid
from equipart.training.logging.sinks import TENSORBOARD_FOLDER, MetricsFile, TensorBoardWriter, Tracker
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder
from equipart_data.sources.credentials import hide_credentials

_USAGE_BARS = 128


class Logger:
    """The logger of the ranks other than 0, which does nothing. No method is collective, and none raises."""

    @property
    def line_count(self) -> int:
        """Of `metrics.jsonl`."""
        return 0

    def log_start(self, run: Run) -> None:
        """Log the settings, and the views of some images."""

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Add a line to `metrics.jsonl`, and plot its values."""

    def amend_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Add to the line of `step`, if that is the last one."""

    def plot(self, step: int, values: Mapping[str, float]) -> None:
        """Show `values` in TensorBoard and the tracker, without a line in `metrics.jsonl`."""

    def log_text(self, step: int, tag: str, text: str) -> None:
        """Show `text` as it is, not as Markdown."""

    def log_usage(self, step: int, fractions: Tensor) -> None:
        """Draw the prototypes' `fractions` [K] of the images in falling order, so that a flat shape is even use."""

    def log_clusters(self, step: int, result: Result, seed: int) -> None:
        """Show each cluster's most typical images, and a sample in the embedding projector."""

    def flush(self) -> None:
        """Write out all that was logged."""

    def close(self) -> None:
        """Flush, and end."""


class MetricsLogger(Logger):
    """Rank 0's logger. It forgets whatever an earlier attempt logged after the step `start`."""

    def __init__(self, run_dir: Path, start: int, expected_lines: int, tracker: Tracker) -> None:
        self._tracker = tracker
        self._metrics = MetricsFile(run_dir, start, expected_lines)
        self._folder = run_dir / TENSORBOARD_FOLDER
        self._writer = TensorBoardWriter(self._folder, first_step=start + 1 if start else 0)
        self._reported: set[str] = set()

    @property
    def line_count(self) -> int:
        return self._metrics.line_count

    def log_start(self, run: Run) -> None:
        self.log_text(0, "config", yaml.safe_dump(run.settings.config, sort_keys=False))
        with self._tensorboard():
            self._log_hyperparameters(run.settings.config)
            grid = view_grid(run)
            if grid is not None:
                self._log_image(0, "views", (255 * grid).to(torch.uint8))

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._only_warning():
            self._metrics.append({"step": step} | row)
        self.plot(step, values)

    def amend_metrics(self, step: int, values: Mapping[str, float]) -> None:
        with self._only_warning():
            self.plot(step, self._metrics.amend_last(step, dict(values)))

    def plot(self, step: int, values: Mapping[str, float]) -> None:
        if values:
            self._tracker.log_metrics(step, dict(values))
        with self._tensorboard():
            for name, value in values.items():
                self._writer.add_scalar(name if "/" in name else f"train/{name}", value, step)

    def log_text(self, step: int, tag: str, text: str) -> None:
        code_block = "".join(f"    {line}\n" for line in text.splitlines())
        with self._tensorboard():
            self._writer.add_text(tag, code_block, step)

    def log_usage(self, step: int, fractions: Tensor) -> None:
        count = len(fractions)
        bins = fractions.sort(descending=True).values.tensor_split(min(count, _USAGE_BARS))
        with self._tensorboard():
            self._writer.add_histogram_raw(
                "health/prototype_usage",
                min=0,
                max=count,
                num=1,
                sum=0,
                sum_squares=0,
                bucket_limits=np.linspace(0, count, len(bins) + 1)[1:].tolist(),
                bucket_counts=[float(part.sum()) for part in bins],
                global_step=step,
            )

    def log_clusters(self, step: int, result: Result, seed: int) -> None:
        with self._tensorboard():
            self._log_image(step, "clusters/nearest", cluster_gallery(result))
        if (self._folder / f"{step:05d}").exists():  # The projector's files of an earlier attempt
            return
        with self._tensorboard():
            embeddings, sprites, columns = projector_data(result, seed)
            cells = [_table_row(row) for row in zip(*columns.values(), strict=True)]
            self._writer.add_embedding(embeddings, cells, sprites, step, "embeddings", list(columns))

    def flush(self) -> None:
        for file in (self._metrics, self._writer):
            with self._only_warning():
                file.flush()

    def close(self) -> None:
        self.flush()
        with self._only_warning():
            self._metrics.close()

    @contextmanager
    def _tensorboard(self) -> Iterator[None]:
        with self._only_warning(), writing_to(self._folder):
            yield
            self._writer.flush()

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        """Logging must never end a run. Each failure is reported once."""
        try:
            yield
        except Exception as error:
            message = describe_error(error)
            if message not in self._reported:
                self._reported.add(message)
                warn(f"logging failed, and training goes on: {message}")

    def _log_image(self, step: int, name: str, pixels: Tensor) -> None:
        """`pixels` is uint8 [3, H, W]."""
        self._tracker.log_image(step, name, pixels.permute(1, 2, 0).contiguous().cpu().numpy())
        self._writer.add_image(name, pixels, step)

    def _log_hyperparameters(self, config: dict[str, Any]) -> None:
        values = {}
        for key, value in defining_settings(config).items():
            if key.endswith("._target_") and value is not None:
                values[key.removesuffix("._target_")] = str(value).rpartition(".")[2]
            elif value is not None:
                values[key] = str(value) if isinstance(value, list) else value
        # Given a list of columns, TensorBoard would show the first run's only; without one it joins all runs'.
        _, session, _ = hparams(values, {})
        self._writer.add_summary(session)


def open_logger(run_dir: Path, start: int, expected_lines: int = 0, tracker: Tracker | None = None) -> Logger:
    """This rank's logger, for the steps after `start`. Collective."""
    logger = Logger()

    def open_files() -> None:
        nonlocal logger
        logger = MetricsLogger(run_dir, start, expected_lines, tracker or Tracker())

    on_rank0(open_files)
    return logger


def _table_row(cells: Sequence[object]) -> list[str]:
    """As valid UTF-8 without tabs or line breaks."""
    return [" ".join(str(cell).split()).encode(errors="replace").decode() for cell in cells]


# Calls a run's tracker from a thread, so that a slow or failing service can neither stall nor end training.

IDS_FILE = "logger_ids.json"
_MAX_WAITING_CALLS = 10_000
_SILENT_WAIT_SECONDS = 3
_WAIT_SECONDS = 60
_HURRIED_WAIT_SECONDS = 10  # after a signal or an error


def make_tracker(constructor: Callable[[], Tracker] | None) -> Tracker | None:
    """The tracker on rank 0, and None on the others. Collective: all ranks get the constructor's error."""
    tracker = None

    def make() -> None:
        nonlocal tracker
        tracker = constructor() if constructor else None
        if constructor and not isinstance(tracker, Tracker):
            raise InputError(f"logger._target_ must give an equipart.training.Tracker, not a {type(tracker).__name__}")

    on_rank0(make)
    return tracker


@contextmanager
def tracking(tracker: Tracker | None, folder: RunFolder, config: dict[str, Any]) -> Iterator[Tracker]:
    """Start `tracker`, and finish it with the run's status. Yields one whose methods neither wait nor raise."""
    if tracker is None:
        yield Tracker()
        return
    settings = {name: copy.deepcopy(node) for name, node in config.items() if name != "logger"}
    background = _BackgroundTracker(tracker, folder.path, settings)
    try:
        yield background
    finally:
        has_failed = folder.summary["status"] == "running"  # An exception is on its way out.
        background.finish("failed" if has_failed else folder.summary["status"])
        is_hurried = has_failed or stopped_by_signal(folder.summary)
        background.wait(_HURRIED_WAIT_SECONDS if is_hurried else _WAIT_SECONDS)


class _BackgroundTracker(Tracker):
    def __init__(self, tracker: Tracker, run_dir: Path, config: dict[str, Any]) -> None:
        self._tracker = tracker
        self._name = type(tracker).__name__
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._reported: set[type] = set()
        self._is_abandoned = False
        # A daemon, so that a call that never returns does not keep the process alive.
        self._thread = threading.Thread(target=self._serve, args=(run_dir, config), name="tracker", daemon=True)
        self._thread.start()

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        self._submit(partial(self._tracker.log_metrics, step, values))

    def log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self._submit(partial(self._tracker.log_image, step, name, pixels))

    def finish(self, status: str) -> None:
        self._calls.put(partial(self._tracker.finish, status))
        self._calls.put(None)

    def wait(self, seconds: float) -> None:
        """Let the tracker catch up, or else give it up."""
        self._thread.join(_SILENT_WAIT_SECONDS)
        if self._thread.is_alive():
            say(f"waiting up to {seconds:g} s for {self._name}")
            self._thread.join(seconds)
        if self._thread.is_alive():
            self._is_abandoned = True
            warn(f"{self._name} has not finished in time, and may lack figures; metrics.jsonl has them all")

    def _submit(self, call: Callable[[], None]) -> None:
        if self._is_abandoned:
            return
        if self._calls.qsize() < _MAX_WAITING_CALLS:
            self._calls.put(call)
        else:
            self._warn_once(queue.Full, f"{self._name} is too far behind, so figures are left out of it")

    def _serve(self, run_dir: Path, config: dict[str, Any]) -> None:
        try:
            run_id = self._tracker.start(run_dir, config, _read_ids(run_dir).get(self._name))
        except Exception as error:
            self._is_abandoned = True
            self._warn_once(
                type(error), f"{self._name} did not start, and training goes on without it: {describe_error(error)}"
            )
            return
        if run_id is not None:
            self._call(partial(_store_id, run_dir, self._name, str(run_id)))
        for call in iter(self._calls.get, None):
            self._call(call)

    def _call(self, call: Callable[[], None]) -> None:
        if self._is_abandoned:  # The run has ended, and its folder is no longer locked.
            return
        try:
            call()
        except Exception as error:
            self._warn_once(type(error), f"{self._name} failed, and training goes on: {describe_error(error)}")

    def _warn_once(self, kind: type, message: str) -> None:
        """By kind, as a service's messages often differ in a time or a request's id."""
        if kind not in self._reported:
            self._reported.add(kind)
            warn(hide_credentials(message))  # A client's error may quote its server's URL.


def _read_ids(run_dir: Path) -> dict[str, str]:
    """Each tracker's id for the run, by the name of its class. Empty if the file is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        ids = json.loads((run_dir / IDS_FILE).read_bytes())["ids"]
        return {name: str(run_id) for name, run_id in ids.items()}
    return {}


def _store_id(run_dir: Path, name: str, run_id: str) -> None:
    replace_json(run_dir / IDS_FILE, {"version": FORMAT_VERSION, "ids": _read_ids(run_dir) | {name: run_id}})
