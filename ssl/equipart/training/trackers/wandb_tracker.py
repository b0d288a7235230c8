"""`logger=wandb`: Weights & Biases."""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np

from equipart.errors import InputError
from equipart.training.trackers.tracker import Tracker, import_client

# Without a limit, wandb's exit handler would wait for ever for a server that is away.
_UPLOAD_SECONDS = 45


class WandbTracker(Tracker):
    """Logs to Weights & Biases, and keeps the client's files in `run_dir/wandb`.

    Args:
        project: By default `WANDB_PROJECT`, or else "equipart".
        entity: The user or team that owns the project.
        name: The run's name. By default, that of its folder.
        group: A name that related runs share.
        tags: Labels for the run.
        mode: "offline" only writes files, for `wandb sync`. By default, wandb's own setting.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self._wandb = import_client("wandb")
        self._name = name
        self._mode = mode
        project = project or os.environ.get("WANDB_PROJECT", "equipart")
        self._options = {"project": project, "entity": entity, "group": group, "tags": tags}

    def start(self, run_dir: Path, config: dict[str, Any], run_id: str | None) -> str:
        """Resume the wandb run `run_id`, or begin one. Return its id."""
        wandb = self._wandb
        is_online = (self._mode or wandb.setup().settings.mode) == "online"
        # wandb would ask for a key, from this background thread.
        if is_online and wandb.run is None and not wandb.login(prompt=False, verify=False):
            raise InputError("wandb has no API key; run `wandb login`, or add logger.mode=offline")
        self._run = wandb.init(
            **self._options,
            name=self._name or run_dir.name,
            mode=self._mode,
            dir=run_dir,
            config=config,
            allow_val_change=True,
            id=run_id,
            resume="allow",
            reinit="create_new",  # A calling program keeps its own run.
            settings=wandb.Settings(console="off", quiet=True, finish_timeout=_UPLOAD_SECONDS),
        )
        # wandb drops what is logged at or below its own last step, so ours is a figure that serves as the x axis.
        self._run.define_metric("*", step_metric="step")
        return str(self._run.id)

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        """Add a row to the run's history."""
        self._run.log({"step": step, **values})

    def log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        """Add a picture to the run's history."""
        self._run.log({"step": step, name: self._wandb.Image(pixels)})

    def finish(self, status: str) -> None:
        """Put `status` in the run's summary, and upload what is left."""
        self._run.summary["status"] = status
        self._run.finish(exit_code=0 if status in ("done", "stopped") else 1)
