"""`logger=wandb`: Weights & Biases."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from equipart.common.console import warn
from equipart.errors import InputError
from equipart.storage.records import flatten
from equipart.training.logging.sinks import Tracker, import_client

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


# `logger=mlflow`: MLflow.

_STATUSES = {"done": "FINISHED", "stopped": "KILLED", "collapsed": "FAILED", "failed": "FAILED"}


class MlflowTracker(Tracker):
    """Logs to the MLflow server or store that `MLFLOW_TRACKING_URI` names.

    The address is no setting: it may hold a password, and someone else's run must not choose where your token goes.

    Args:
        experiment: Its name. By default `MLFLOW_EXPERIMENT_NAME`, or else "equipart". It is created if it is missing.
        name: The run's name. By default, that of its folder.
    """

    def __init__(self, experiment: str | None = None, name: str | None = None) -> None:
        self._mlflow = import_client("mlflow")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "equipart")
        self._name = name

    def start(self, run_dir: Path, config: dict[str, Any], run_id: str | None) -> str:
        """Resume the MLflow run `run_id`, or begin one if the store does not have it. Return its id."""
        self._client = self._mlflow.MlflowClient()
        run = self._find_run(run_id) if run_id else None
        if run is None:
            run = self._client.create_run(self._experiment_id(), run_name=self._name or run_dir.name)
        else:
            self._client.update_run(run_id, status="RUNNING")
        self._run_id = str(run.info.run_id)
        # MLflow refuses a new value for a parameter, so one that changes on a resume keeps its first.
        settings = {key: str(value) for key, value in flatten(config).items() if key not in run.data.params}
        params = [self._mlflow.entities.Param(key, value) for key, value in settings.items()]
        self._client.log_batch(self._run_id, params=params, synchronous=True)
        return self._run_id

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        """Record the figures in one request."""
        milliseconds = int(1000 * time.time())
        metrics = [self._mlflow.entities.Metric(name, value, milliseconds, step) for name, value in values.items()]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        """Store the picture among the run's artifacts."""
        self._client.log_image(self._run_id, pixels, f"{name}_{step}.png")

    def finish(self, status: str) -> None:
        """End the run with MLflow's nearest status."""
        self._client.set_terminated(self._run_id, _STATUSES[status])

    def _find_run(self, run_id: str) -> Any:
        with self._allowing("RESOURCE_DOES_NOT_EXIST"):
            run = self._client.get_run(run_id)
            if run.info.lifecycle_stage == "active":
                return run
        warn(f"MLflow has no run {run_id}, so a new one begins")
        return None

    def _experiment_id(self) -> str:
        if self._client.get_experiment_by_name(self._experiment) is None:
            with self._allowing("RESOURCE_ALREADY_EXISTS"):  # Another job of a sweep was faster.
                self._client.create_experiment(self._experiment)
        return str(self._client.get_experiment_by_name(self._experiment).experiment_id)

    @contextmanager
    def _allowing(self, error_code: str) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            if error.error_code != error_code:
                raise
