"""The base class of what `logger._target_` names."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from equipart.errors import InputError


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
