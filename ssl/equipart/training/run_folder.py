"""A run's folder: choosing and locking it, keeping its config and summary, and refusing to lose what it holds."""

import itertools
import json
import os
import socket
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from equipart.clusters.folder.output import RESULT_FILES
from equipart.common.console import say, warn
from equipart.common.nested import lookup
from equipart.common.schema import TrainSettings
from equipart.distributed import get_rank, on_rank0
from equipart.errors import InputError, RankFailure, describe_error
from equipart.storage.files import write_json, write_text
from equipart.storage.records import (
    BASELINE_FILE,
    CONFIG_FILE,
    ENCODER_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    SUMMARY_FILE,
    has_checkpoint,
)
from equipart.storage.result_folder import ResultFolder
from equipart.storage.scores import list_score_files
from equipart.storage.tensor_file import load_tensors
from equipart.training.checkpoints import Checkpoints
from equipart.training.code_version import code_hashes
from equipart.training.config.merge import check_against_run, find_differences, is_longer, list_changes
from equipart.training.config.request import Differences, Request
from equipart.training.config.settings import Settings
from equipart.training.config.stored import (
    REQUEST_FILE,
    config_before_edits,
    request_kept,
    stored_config,
    stored_summary,
)
from equipart.training.logging.sinks import METRICS_FILE, TENSORBOARD_FOLDER, warn_of_lost_lines
from equipart.training.run_images import RECORD_FILE
from equipart_data.sources.locations import hide_credentials

_PROJECTOR_FILE = f"{TENSORBOARD_FOLDER}/projector_config.pbtxt"
_RUN_FILES = (CONFIG_FILE, METRICS_FILE, RECORD_FILE, *RESULT_FILES, ENCODER_FILE, BASELINE_FILE, _PROJECTOR_FILE)
# The summary's fields that outlive an attempt.
_KEPT_ON_RESUME = ("loss", "skipped_steps", "unreadable", "initial", "health", "choices", "changes", "extended_from")


class _Opened(NamedTuple):
    request: Request  # to go on with
    changes: Differences  # from what the run had
    is_finished: bool = False
    finished_epochs: int | None = None


class RunFolder:
    """A collective context. Every rank knows the summary; rank 0 holds the lock, and alone touches the files.

    Attributes:
        files: The folder at `path`, for writing results.
        request: What the run goes on with: for a stored run, its own settings with those that were asked for.
        summary: The content of `summary.json`.
        is_resumed: Whether the folder holds a checkpoint or a finished run.
        is_finished: Whether the run is done, and none of its files has to be made again.
        finished_epochs: If this attempt extends a finished run, the length that the run had.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held = ExitStack()  # on rank 0: the lock, and a new run's request
        self._has_begun = False
        self._has_warned = False

    def __enter__(self) -> Self:
        try:
            self.path = on_rank0(lambda: Path(self._settings.run_dir or _choose_unnamed_folder(self._settings.config)))
            self.files = ResultFolder(self.path)
            self.summary, self.is_resumed = on_rank0(self._lock_and_read)
            self._code = on_rank0(code_hashes, self._settings)
            opening = self._open_stored_run if self.is_resumed else self._open_new_run
            self.request, self._changes, self.is_finished, self.finished_epochs = on_rank0(opening)
        except BaseException:
            self._held.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        try:
            if error is not None:
                self.fail(str(error) if isinstance(error, InputError | RankFailure) else describe_error(error))
        finally:
            self._held.__exit__(kind, error, trace)

    def begin(self, config: dict[str, Any], *, step: int, steps: int, data: dict[str, Any]) -> None:
        """Mark the run as running from `step`, drop the scores of an earlier stop, and store `config`."""
        kept: dict[str, Any] = {"choices": self.request.choices} if self.request.choices else {}
        if self.is_resumed:
            kept = {key: self.summary[key] for key in _KEPT_ON_RESUME if key in self.summary}
        if self.finished_epochs:
            on_rank0(self._keep_finished_run, step)
            kept["extended_from"] = self.extended_from
        for key, (was, now) in self._changes.items():
            say(f"from step {step}, {key} is {now}; it was {was}")
            kept.setdefault("changes", []).append({"step": step, "key": key, "was": was, "now": now})

        restarts = self.summary.get("restarts", -1) + 1
        self.summary = {"version": FORMAT_VERSION, "status": "running"}
        self.summary |= {"step": step, "steps": steps, "data": data, "code": self._code, "restarts": restarts, **kept}
        self.config_text = _as_yaml(config | {"run_dir": str(self.path)})
        on_rank0(self._write_beginning)
        self._has_begun = True

    @property
    def extended_from(self) -> list[int]:
        """The numbers of epochs after which the run has finished before, in rising order."""
        return sorted({*self.summary.get("extended_from", []), *filter(None, [self.finished_epochs])})

    def update(self, **fields: Any) -> None:
        """Change the summary, and write it."""
        self.summary |= fields
        on_rank0(self._write_summary)

    def try_to_write_summary(self) -> None:
        """For a report of progress, whose loss must not end the run. Not collective."""
        try:
            self._write_summary()
        except OSError as error:
            if not self._has_warned:
                warn(f"the summary was not updated, and training goes on: {error}")
            self._has_warned = True

    def fail(self, error: str) -> None:
        """Not collective. An attempt that has not begun, such as a refused one, leaves the folder as it was."""
        if self._has_begun and self.summary["status"] == "running":
            self.summary |= {"status": "failed", "error": hide_credentials(error)}
            with suppress(OSError):  # The disk may be the trouble, and the first error is the one to report.
                self._write_summary()

    def _write_summary(self) -> None:
        if get_rank() == 0:
            self.files.write_json(SUMMARY_FILE, self.summary)

    def _write_beginning(self) -> None:
        if self.finished_epochs:  # Both or neither, or a kill would leave a finished run with another length.
            with self.files.write_set() as staging:
                write_json(staging / SUMMARY_FILE, self.summary)
                write_text(staging / CONFIG_FILE, self.config_text)
        else:
            self._write_summary()
            self.files.write_text(CONFIG_FILE, self.config_text)
        (self.path / REQUEST_FILE).unlink(missing_ok=True)

    def _keep_finished_run(self, step: int) -> None:
        """Copy it whole into a subfolder, with the user's tables and its scores, before training replaces anything."""
        name = f"epochs_{self.finished_epochs}"
        patterns = [*_RUN_FILES, SUMMARY_FILE, "*.csv", f"checkpoints/step_{step:08d}.safetensors"]
        patterns.remove(_PROJECTOR_FILE)
        files = [path for pattern in patterns for path in self.path.glob(pattern)]
        self.files.keep_copy(name, [*files, *list_score_files(self.path)])
        if original := config_before_edits(self.path):  # The edit may be what extends it.
            ResultFolder(self.path / name).write_text(CONFIG_FILE, _as_yaml(original))
        say(f"the finished run is extended, and is kept as it was in {self.path / name}")

    def _lock_and_read(self) -> tuple[dict[str, Any], bool]:
        """The summary, and `is_resumed`."""
        self._held.enter_context(self.files.lock())
        summary, damage = stored_summary(self.path)
        if damage:
            warn(f"{damage}; it is made again from the checkpoint")
        return summary, has_checkpoint(self.path) or summary.get("status") == "done"

    def _open_new_run(self) -> _Opened:
        """A run that starts from step 0 is refused where that would lose something."""
        path = self.path
        found = [name for name in _RUN_FILES if (path / name).exists()]
        if found and not self.summary and not self.files.is_own(CONFIG_FILE):
            raise InputError(f"{path} holds files that a run would overwrite: {', '.join(found)}; use another run_dir")
        if ENCODER_FILE in found and not self.summary:
            raise InputError(f"{path} holds a trained encoder, but no {SUMMARY_FILE} or checkpoint; use a new run_dir")
        if step := self.summary.get("step"):
            if self.summary.get("status") in ("stopped", "collapsed"):
                raise InputError(f"{path} has lost its checkpoint of step {step}; restore it, or use a new run_dir")
            warn(f"{path} ended at step {step} with no checkpoint, so it starts again")

        request, _ = check_against_run(self._settings.request, path)
        self._held.enter_context(request_kept(path, request))
        return _Opened(request, {})

    def _open_stored_run(self) -> _Opened:
        stored, damage = stored_config(self.path)
        original = config_before_edits(self.path)
        edits = find_differences(original, stored) if original else {}
        if edits:
            warn(f"{self.path / CONFIG_FILE} has been edited: {list_changes(edits, '{} was {} and is now {}')}")
        request, changes = check_against_run(self._settings.request, self.path)
        if damage:
            warn(f"{damage}; it is made again from the checkpoint")

        code = self.summary.get("code", {})
        for part in sorted((code.keys() & self._code.keys()) - {"equipart"}):  # The rest of equipart keeps its results.
            if code[part] != self._code[part]:
                changes[f"{part}.code"] = code[part], self._code[part]

        is_done = self.summary.get("status") == "done"
        epochs = lookup(original or stored, "train.epochs", TrainSettings.epochs)
        if is_done and is_longer(epochs, lookup(request.config, "train.epochs")):
            if not has_checkpoint(self.path):
                raise InputError(f"{self.path} has no checkpoint to go on from; use it as encoder.weights of a new run")
            return _Opened(request, edits | changes, finished_epochs=epochs)

        is_finished = is_done and not damage and not self._must_remake_results()
        if is_finished and changes:
            warn(f"a finished run keeps its settings: {list_changes(changes, '{} is {}, not {}')}")
        return _Opened(request, edits | changes, is_finished)

    def _must_remake_results(self) -> bool:
        """Whether a finished run has lost some of its results, and can make them again. It says what it finds."""
        path = self.path
        lost = self.files.lost_results()
        for name, kind in {MODEL_FILE: "cluster model", ENCODER_FILE: "encoder"}.items():
            try:
                load_tensors(path / name, kind)
            except InputError:
                lost.append(name)
        names = ", ".join(dict.fromkeys(lost))
        if lost and has_checkpoint(path):
            warn(f"{path} has lost {names}, so its results are made again from the checkpoint")
            return True
        if lost:
            warn(f"{path} has lost {names}, and has no checkpoint to make its results again from")
            return False
        warn_of_lost_lines(path / METRICS_FILE, Checkpoints(path).newest_header().get("metrics_lines", 0))
        for name in RESULT_FILES:
            if self.files.has_written(name) and not self.files.is_own(name):
                say(f"{path / name} has changed since the run wrote it; to have it made again, move it away")
        return False


def _choose_unnamed_folder(config: dict[str, Any]) -> Path:
    """A new folder under `runs/`, or the one that an earlier attempt of this same launch made."""
    root = Path("runs").absolute()
    config_hash = zlib.crc32(json.dumps(config, sort_keys=True).encode())
    may_be_restart = {f"{launch} {config_hash}": restarted for launch, restarted in _launch_ids().items()}
    for path in sorted(root.glob("*/.launch"), reverse=True):
        if any(may_be_restart.get(line) for line in path.read_text().splitlines()):
            return path.parent

    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        folder = root / (stamp if number == 1 else f"{stamp}_{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    if may_be_restart:
        write_text(folder / ".launch", "\n".join(may_be_restart))
    return folder


def _launch_ids() -> dict[str, bool]:
    """What identifies this launch over its restarts, and whether this process may be a restart of it."""
    launches = {}
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # AGENT'S FOLDER/attempt_N/RANK/error.json
        launches[f"torchrun {socket.gethostname()} {os.getppid()} {Path(error_file).parent.parent.parent}"] = True
    if job := os.environ.get("SLURM_JOB_ID"):
        launches[f"slurm {job}"] = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    return launches


def _as_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
