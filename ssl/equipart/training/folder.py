"""A run's folder: choosing it, locking it, and refusing to mix two runs in it."""

import itertools
import json
import os
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from equipart.errors import InputError
from equipart.files import lock_folder, write_json, write_text
from equipart.run_files import FORMAT_VERSION, has_progress, read_config, read_summary
from equipart.schema import mark_of
from equipart.terminal import say, warn
from equipart.training.settings import Settings
from equipart.training.stored import Differences, differences, resumed, retuned

_LASTING = ("loss", "skipped_steps", "initial", "health", "choices", "changes")  # in the summary
_MOST_LISTED = 5


class RunFolder:
    """For rank 0 alone. Holds the lock until `close`; the system drops it if the process dies.

    `config` is what the run goes on with: for a stored run, its own settings with those that were asked for.
    """

    def __init__(self, settings: Settings) -> None:
        self.path = Path(settings.run_dir or _unnamed_folder(settings.config))
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(self.path)
        self._request = settings.request
        self._changes: Differences = {}
        self.config = settings.config
        try:
            self.summary = read_summary(self.path)
            self.has_progress = has_progress(self.path)
            if self.has_progress:
                self._take_stored_settings()
            else:
                self._check_nothing_is_lost()
        except BaseException:
            self.close()
            raise

    def check_same_data(self, data: dict[str, Any]) -> None:
        was = self.summary.get("data", data)
        if self.has_progress and was != data:
            raise InputError(
                f"{self.path} was trained on other images: {was['images']} with fingerprint {was['fingerprint']}, "
                f"and now there are {data['images']} with fingerprint {data['fingerprint']}. Use a new run_dir"
            )

    def begin(self, config: dict[str, Any], **fields: Any) -> None:
        """Mark the run as running, drop the scores of an earlier stop, and store `config`."""
        restarts = self.summary.get("restarts", -1) + 1
        kept = {key: self.summary[key] for key in _LASTING if key in self.summary and self.has_progress}
        if not self.has_progress and self._request.choices:
            kept["choices"] = self._request.choices
        for key, (was, now) in self._changes.items():
            say(f"from step {fields['step']}, {key} is {now}; it was {was}")
            kept["changes"] = [*kept.get("changes", []), {"step": fields["step"], "key": key, "was": was, "now": now}]
        self.summary = {"version": FORMAT_VERSION, "status": "running"}
        self.update(**fields, restarts=restarts, **kept)
        stored = config | {"run_dir": str(self.path)}
        write_text(self.path / "config.yaml", yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))

    def update(self, **fields: Any) -> None:
        self.summary |= fields
        write_json(self.path / "summary.json", self.summary)

    def fail(self, error: str) -> None:
        if self.summary["status"] == "running":
            with suppress(OSError):  # The disk may be the trouble, and the first error is the one to report.
                self.update(status="failed", error=error)

    def close(self) -> None:
        self._lock.close()

    def _check_nothing_is_lost(self) -> None:
        if not self.summary and any((self.path / name).exists() for name in ("config.yaml", "clusters.csv")):
            raise InputError(f"{self.path} holds files that a run would overwrite; use another run_dir")
        step = self.summary.get("step")
        if step and self.summary["status"] in ("stopped", "collapsed"):
            raise InputError(f"{self.path} has lost its checkpoint of step {step}; restore it, or use a new run_dir")
        if step:
            warn(f"{self.path} ended at step {step} with no checkpoint, so it starts again")

    def _take_stored_settings(self) -> None:
        stored = read_config(self.path)
        self.config = resumed(stored, self.summary.get("choices", {}), self._request)
        self._changes = differences(stored, self.config)
        if refused := {key: values for key, values in self._changes.items() if mark_of(key).on_resume == "fixed"}:
            raise InputError(
                f"{self.path} holds a run with other settings: {_listed(refused, '{} was {} and is now {}')}. "
                "Repeat its settings to continue it, or use a new run_dir"
            )
        if self.summary.get("status") == "done" and self._changes:
            warn(f"a finished run keeps its settings: {_listed(self._changes, '{} is {}, not {}')}")
        if newer := retuned(stored, self._request):
            say(f"the run keeps its stored settings: {_listed(newer, '{} is {}, where a new run would get {}')}")


def _listed(changes: Differences, wording: str) -> str:
    items = [wording.format(key, *values) for key, values in changes.items()]
    more = f"; and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + more


def _unnamed_folder(config: dict[str, Any]) -> Path:
    """A new folder under `runs/`, or the one that an earlier attempt of this very launch made."""
    root = Path("runs").absolute()
    settings = zlib.crc32(json.dumps(config, sort_keys=True).encode())
    marks = {f"{launch} {settings}": restarted for launch, restarted in _launches().items()}
    for path in sorted(root.glob("*/.launch"), reverse=True):
        if any(marks.get(line) for line in path.read_text().splitlines()):
            return path.parent
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        folder = root / (stamp if number == 1 else f"{stamp}_{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    if marks:
        write_text(folder / ".launch", "\n".join(marks))
    return folder


def _launches() -> dict[str, bool]:
    """What identifies this launch over its restarts, and whether this process may be a restart of it."""
    launches = {}
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # AGENT'S FOLDER/attempt_N/RANK/error.json
        launches[f"torchrun {socket.gethostname()} {os.getppid()} {Path(error_file).parent.parent.parent}"] = True
    if job := os.environ.get("SLURM_JOB_ID"):
        launches[f"slurm {job}"] = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    return launches
