"""Calls a run's tracker from a thread, so that a slow or failing service can neither stall nor end training."""

import copy
import json
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from equipart.common.console import say, warn
from equipart.common.ownership import replace_json
from equipart.common.run_files import FORMAT_VERSION
from equipart.common.signals import stopped_by_signal
from equipart.distributed import on_rank0
from equipart.errors import InputError, describe_error
from equipart.training.run_folder import RunFolder
from equipart.training.trackers.tracker import Tracker
from equipart_data.sources.credentials import hide_credentials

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
