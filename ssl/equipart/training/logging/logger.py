"""The one object that a run logs to. It sends everything on to the sinks, of which only rank 0 has any."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import yaml
from torch import Tensor

from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.common.signals import stopped_by_signal
from equipart.distributed import on_rank0
from equipart.errors import InputError, describe_error
from equipart.training.logging.pictures import cluster_gallery, projector_data, view_grid
from equipart.training.logging.sinks import MetricsFile, TensorBoard, Tracker
from equipart.training.logging.trackers import BackgroundTracker
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder


def make_tracker(constructor: Callable[[], Tracker] | None) -> Tracker | None:
    """What `logger=` names on rank 0, and None on the others. Collective: all ranks get the constructor's error."""
    tracker = None

    def make() -> None:
        nonlocal tracker
        tracker = constructor() if constructor else None
        if constructor and not isinstance(tracker, Tracker):
            raise InputError(f"logger._target_ must give an equipart.training.Tracker, not a {type(tracker).__name__}")

    on_rank0(make)
    return tracker


class MetricsLogger:
    """A context, at whose end the sinks learn the run's status. Making one is collective; no method is, or raises.

    Args:
        folder: The run's folder.
        config: The run's resolved settings.
        tracker: From `make_tracker`.
        start: The step that this attempt starts from. What an earlier one logged after it is forgotten.
        expected_lines: How many lines `metrics.jsonl` had at that step.
    """

    def __init__(
        self, folder: RunFolder, config: dict[str, Any], tracker: Tracker | None, *, start: int, expected_lines: int
    ) -> None:
        self._folder = folder
        self._config = config
        self._reported: set[str] = set()
        self._sinks: list[Tracker] = []
        self._metrics: MetricsFile | None = None
        self._board: TensorBoard | None = None
        self._background: BackgroundTracker | None = None
        on_rank0(self._open_sinks, tracker, start, expected_lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        summary = self._folder.summary
        has_failed = summary["status"] == "running"  # An exception is on its way out.
        for sink in self._sinks:
            with self._only_warning():
                sink.finish("failed" if has_failed else summary["status"])
        if self._background:
            self._background.wait(is_hurried=has_failed or stopped_by_signal(summary))

    @property
    def line_count(self) -> int:
        """Of `metrics.jsonl`."""
        return self._metrics.line_count if self._metrics else 0

    def log_metrics(self, step: int, values: dict[str, float], *, only_plot: bool = False) -> None:
        """With `only_plot`, `metrics.jsonl` gets no line for them."""
        for sink in self._sinks:
            if values and not (only_plot and sink is self._metrics):
                with self._only_warning():
                    sink.log_metrics(step, dict(values))

    def amend_metrics(self, step: int, values: dict[str, float]) -> None:
        """Add to the figures of `step`, if that is the last one logged."""
        if self._metrics:
            with self._only_warning():
                self.log_metrics(step, self._metrics.amend_last_line(step, values), only_plot=True)

    def log_start(self, run: Run) -> None:
        """Log the settings, and the views of some images."""
        if not self._board:
            return
        self.log_text(0, "config", yaml.safe_dump(self._config, sort_keys=False))
        with self._only_warning():
            self._board.log_hyperparameters(self._config)
        with self._only_warning():
            if (grid := view_grid(run)) is not None:
                self._log_image(0, "views", grid)

    def log_text(self, step: int, name: str, text: str) -> None:
        if self._board:
            with self._only_warning():
                self._board.log_text(step, name, text)

    def log_usage(self, step: int, fractions: Tensor) -> None:
        """`fractions` [K] are the prototypes' shares of the images."""
        if self._board:
            with self._only_warning():
                self._board.log_usage(step, fractions)

    def log_clusters(self, step: int, result: Result, seed: int) -> None:
        """Show each cluster's most typical images, and a sample in the embedding projector."""
        if not self._board:
            return
        with self._only_warning():
            self._log_image(step, "clusters/nearest", cluster_gallery(result))
        with self._only_warning():
            if not self._board.has_projector(step):
                self._board.log_projector(step, *projector_data(result, seed))

    def flush(self) -> None:
        """Write out what a full disk has held back."""
        for file in (self._metrics, self._board):
            if file:
                with self._only_warning():
                    file.flush()

    def _open_sinks(self, tracker: Tracker | None, start: int, expected_lines: int) -> None:
        self._metrics = MetricsFile(self._folder.path, start, expected_lines)
        self._board = TensorBoard(self._folder.path, start)
        self._sinks = [self._metrics, self._board]
        if tracker is not None:
            self._background = BackgroundTracker(tracker, self._folder.path, self._config)
            self._sinks.append(self._background)

    def _log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        for sink in self._sinks:
            with self._only_warning():
                sink.log_image(step, name, pixels)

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
