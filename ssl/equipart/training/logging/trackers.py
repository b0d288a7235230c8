"""Experiment trackers: Weights & Biases, MLflow, and the thread that keeps any tracker from stalling a run."""

import copy
import importlib
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from equipart.common.console import say, warn
from equipart.common.nested import flatten
from equipart.errors import InputError, describe_error
from equipart.storage.records import FORMAT_VERSION
from equipart.storage.result_folder import ResultFolder
from equipart.training.logging.sinks import Tracker
from equipart_data.sources.locations import hide_credentials

_IDS_FILE = "logger_ids.json"
_MAX_WAITING_CALLS = 10_000
_SILENT_WAIT_SECONDS = 3
_WAIT_SECONDS = 60
_HURRIED_WAIT_SECONDS = 10  # after a signal or an error
_WANDB_UPLOAD_SECONDS = 45  # Without a limit, wandb's exit handler would wait for ever for a server that is away.
_MLFLOW_STATUSES = {"done": "FINISHED", "stopped": "KILLED", "collapsed": "FAILED", "failed": "FAILED"}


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
        self._wandb = _import_client("wandb")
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
            settings=wandb.Settings(console="off", quiet=True, finish_timeout=_WANDB_UPLOAD_SECONDS),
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


class MlflowTracker(Tracker):
    """Logs to the MLflow server or store that `MLFLOW_TRACKING_URI` names.

    The address is no setting: it may hold a password, and someone else's run must not choose where your token goes.

    Args:
        experiment: Its name. By default `MLFLOW_EXPERIMENT_NAME`, or else "equipart". It is created if it is missing.
        name: The run's name. By default, that of its folder.
    """

    def __init__(self, experiment: str | None = None, name: str | None = None) -> None:
        self._mlflow = _import_client("mlflow")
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
        self._client.set_terminated(self._run_id, _MLFLOW_STATUSES[status])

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


def _import_client(name: str) -> Any:
    """Import the client of a built-in tracker, whose module, extra and `logger=` option share one name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"logger={name} needs the extra '{name}'. Install it with: pip install {name}") from error


class BackgroundTracker(Tracker):
    """Starts `tracker`, and calls it from a thread, so that a slow or failing service never holds up training."""

    def __init__(self, tracker: Tracker, run_dir: Path, config: dict[str, Any]) -> None:
        self._tracker = tracker
        self._name = type(tracker).__name__
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._reported: set[type] = set()
        self._is_abandoned = False
        settings = {name: copy.deepcopy(node) for name, node in config.items() if name != "logger"}
        # A daemon, so that a call that never returns does not keep the process alive.
        self._thread = threading.Thread(target=self._serve, args=(run_dir, settings), name="tracker", daemon=True)
        self._thread.start()

    def log_metrics(self, step: int, values: dict[str, float]) -> None:
        self._submit(partial(self._tracker.log_metrics, step, values))

    def log_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self._submit(partial(self._tracker.log_image, step, name, pixels))

    def finish(self, status: str) -> None:
        self._calls.put(partial(self._tracker.finish, status))
        self._calls.put(None)

    def wait(self, *, is_hurried: bool) -> None:
        """Let the tracker catch up, or else give it up."""
        seconds = _HURRIED_WAIT_SECONDS if is_hurried else _WAIT_SECONDS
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
        ids = json.loads((run_dir / _IDS_FILE).read_bytes())["ids"]
        return {name: str(run_id) for name, run_id in ids.items()}
    return {}


def _store_id(run_dir: Path, name: str, run_id: str) -> None:
    ResultFolder(run_dir).write_json(_IDS_FILE, {"version": FORMAT_VERSION, "ids": _read_ids(run_dir) | {name: run_id}})
