"""The state of every run under a folder, from their files, their logs and SLURM's queue; and cancelling them."""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from equipart.common.console import warn
from equipart.common.nested import lookup
from equipart.common.signals import STOP_SIGNALS, stopped_by_signal
from equipart.errors import InputError
from equipart.launch.processes import describe_signal
from equipart.launch.sweep import slurm
from equipart.launch.sweep.evaluations import Scores, read_evaluations
from equipart.launch.sweep.jobs import ATTEMPT_MARK, CANCEL_FILE, JOB_FILE, LOG_FILE, Job
from equipart.storage.files import is_locked
from equipart.storage.records import CONFIG_FILE, SUMMARY_FILE, read_config, read_summary
from equipart.storage.scores import SCORES

LIVE = ("queued", "running")
_LogLister = Callable[[Path], dict[str, list[Path]]]

# The fields of a summary that are shown or compared. Any may be absent.
_NUMBER = (int, float)
_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["status", "error", "stopped_by", "verdict"], str),
    **dict.fromkeys(["step", "steps", "restarts"], int),
    **dict.fromkeys([*SCORES, "rank", "agreement"], _NUMBER),
    **dict.fromkeys(["health", "code", "data"], dict),
    **dict.fromkeys(["changes", "extended_from"], list),
}

_CANCEL_SECONDS = 90  # By default SLURM kills a job 30 s after SIGTERM.
_LOG_TAIL_BYTES = 1 << 20
_ATTEMPT = re.compile(rf"^{ATTEMPT_MARK}\d{{4}}-|^submitit INFO .* Starting with", re.MULTILINE)
_CANCELLED = re.compile(r"CANCELLED AT \S+( DUE TO SIGNAL \w+)? \*\*\*")
# In order of priority, causes before effects: a rank killed by the system makes the other ranks fail, and then srun.
_ERROR_PATTERNS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"error: (.*(?:oom.kill|DUE TO TIME LIMIT|DUE TO NODE FAILURE).*)",
        r"^error: (.+)|^Traceback \(most recent call last\):\n(?:[ \t].*\n)+(.+)",
        r"^(?:slurmstepd\S*|srun): error: (?!\*\*\*)(.+)",
    )
]


@dataclass
class RunState:
    run_dir: Path
    status: str = "failed"  # or queued, running, done, stopped, collapsed, cancelled
    reason: str | None = None  # why it is queued, stopped or failed
    summary: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    job: Job | None = None
    resolved: dict[str, Any] = field(default_factory=dict)  # a sweep run's config, after fitting to the data
    evaluations: Scores = field(default_factory=dict)  # those of `equipart eval` that still hold

    @property
    def has_results(self) -> bool:
        """Whether it is finished, even if its extension has not begun, or has stopped with results."""
        return self.has_ended and "clusters" in self.summary

    @property
    def has_ended(self) -> bool:
        return self.status in ("done", "stopped") or self.summary.get("status") == "done"

    @property
    def epochs(self) -> Any:
        return lookup(self.resolved or self.config, "train.epochs")

    @property
    def awaits_extension(self) -> bool:
        return self.job is not None and isinstance(self.epochs, int) and (self.job.extend or 0) > self.epochs

    @property
    def is_done(self) -> bool:
        return self.summary.get("status") == "done" and not self.awaits_extension

    @property
    def code(self) -> str:
        """Names the version of the code: a sweep's snapshot, or what the run hashed. Empty if it is not known."""
        hashes = self.summary.get("code")
        version = ""
        if self.job:
            version = self.job.code
        elif hashes:
            version = hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:10]
        return ", ".join([version, *self.code_changes])

    @property
    def code_changes(self) -> list[str]:
        changes = [each for each in self.summary.get("changes", []) if isinstance(each, dict)]
        changes = [each for each in changes if str(each.get("key")).endswith(".code")]
        return [f"{each['key']} {each.get('was')} until step {each.get('step')}" for each in changes]


def find_runs(folder: Path) -> list[Path]:
    """`folder` itself if it is a run, or the runs at any depth under it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found = []
    for parent, folders, files in os.walk(folder.absolute()):
        is_run = JOB_FILE in files or (SUMMARY_FILE in files and CONFIG_FILE in files)
        if is_run:
            found.append(Path(parent))
            folders.clear()  # Do not descend into a run.
        else:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
    return found


def survey(run_dirs: list[Path], *, need_queue: bool = False, with_scores: bool = False) -> list[RunState]:
    """Read each run's state. If squeue fails, warn and rely on the files, or with `need_queue` raise."""
    states = [RunState(run_dir) for run_dir in run_dirs]
    for state in states:
        try:
            state.job = Job.load(state.run_dir)
            state.summary = _read_checked_summary(state.run_dir)
            state.config = state.job.config if state.job else read_config(state.run_dir)
            if state.job and (state.run_dir / CONFIG_FILE).exists():
                state.resolved = read_config(state.run_dir)
        except (InputError, OSError) as error:
            state.reason = str(error)
    unfinished = [state.job for state in states if state.job and not state.is_done]
    try:
        queue = slurm.query_queue(unfinished)
    except InputError as error:
        if need_queue:
            raise
        warn(f"jobs in the queue may show as cancelled or failed, because {error}")
        queue = None
    list_logs = cache(slurm.list_logs)
    for state in states:
        if state.reason is None:
            try:
                _update_status(state, queue, list_logs)
            except (InputError, OSError) as error:
                state.reason = str(error)
    if with_scores:
        evaluations = read_evaluations({state.run_dir: state.summary for state in states})
        for state in states:
            state.evaluations = evaluations[state.run_dir]
    return states


def cancel_sweep(sweep_dir: Path) -> None:
    """Stop the sweep's jobs, and wait until they have saved and exited, so that the next command can resume them."""
    states = [state for state in survey(find_runs(sweep_dir), need_queue=True) if state.job]
    if not states:
        raise InputError(f"{sweep_dir} holds no sweep")
    live = {state.run_dir: state.job for state in states if state.job and state.status in LIVE}
    job_ids = list(slurm.query_queue(live.values()))
    if job_ids:
        slurm.cancel(job_ids)
    runners = {run_dir.parent / job.runner for run_dir, job in live.items() if job.runner}
    for runner in runners:
        if _is_runner_alive(runner):
            (runner / CANCEL_FILE).touch()
    deadline = time.monotonic() + _CANCEL_SECONDS
    while left := [state.run_dir for state in survey(list(live)) if state.status in LIVE]:
        if time.monotonic() > deadline:
            raise InputError(f"{len(left)} runs have not ended after {_CANCEL_SECONDS} s, among them {left[0]}")
        time.sleep(1)
    print(f"cancelled {len(live)} of {len(states)} runs; repeat the sweep's command to resume them")


def _read_checked_summary(run_dir: Path) -> dict[str, Any]:
    path = run_dir / SUMMARY_FILE
    summary = _check_fields(read_summary(run_dir), path)
    if summary and "status" not in summary:
        raise InputError(f"{path} is damaged: it has no status")
    return summary


def _check_fields(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """`fields` without those that are null or not finite, so that one bad run cannot break the whole table."""
    checked = {}
    for key, value in fields.items():
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            continue
        if not isinstance(value, _FIELD_TYPES.get(key, object)):
            raise InputError(f"{path} is damaged: {key} cannot be {value!r}")
        checked[key] = _check_fields(fields[key], path) if key == "health" else value
    return checked


def _update_status(state: RunState, queue: dict[str, tuple[str, str]] | None, list_logs: _LogLister) -> None:
    run_dir = state.run_dir
    job = state.job
    live = _live_status(run_dir, job, queue or {})
    # Read the summary after the liveness check, or a run that has just finished would look killed.
    state.summary = _read_checked_summary(run_dir)
    if state.is_done:
        state.status = "done"
    elif live:
        state.status, state.reason = live
    else:
        state.status, state.reason = _inactive_status(state, list_logs, has_queue=queue is not None)


def _inactive_status(state: RunState, list_logs: _LogLister, *, has_queue: bool) -> tuple[str, str | None]:
    """The status and the reason of an unfinished run that holds no lock and is in no queue."""
    job = state.job
    summary = state.summary
    status = summary.get("status")
    slurm_logs = list_logs(state.run_dir.parent).get(job.slurm_job, []) if job and job.slurm_job else []
    logged_error = find_first_error(state.run_dir, job, slurm_logs) if job else None
    if error := logged_error or summary.get("error"):
        return "failed", error
    if status == "running":
        has_locks = is_locked(state.run_dir) is not None
        has_left_queue = job is not None and bool(job.slurm_job) and has_queue
        if has_locks or has_left_queue:
            return "failed", "killed without a message"
        return "running", None  # Nothing shows otherwise on a file system without locks.
    if job and (status is None or stopped_by_signal(summary)):
        return "cancelled", None
    return str(status), summary.get("stopped_by")


def _live_status(run_dir: Path, job: Job | None, queue: dict[str, tuple[str, str]]) -> tuple[str, str | None] | None:
    """The status and the reason of a run that is running or queued. None for any other."""
    if is_locked(run_dir):
        return "running", None
    if job and job.slurm_job in queue:
        state, reason = queue[job.slurm_job]
        if state in ("RUNNING", "COMPLETING"):
            return "running", None
        return "queued", state.lower() if reason == "None" else reason
    if job and job.runner and job.exit_status is None and _is_runner_alive(run_dir.parent / job.runner):
        return "queued", None
    return None


def _is_runner_alive(folder: Path) -> bool:
    """Whether a local sweep still holds its folder. Without file locks, whether the folder exists."""
    return folder.is_dir() and is_locked(folder) is not False


def find_first_error(run_dir: Path, job: Job, slurm_logs: Sequence[Path]) -> str | None:
    """The cause of the last attempt's failure, by its logs. None if it succeeded, was cancelled or never started."""
    logs = [_read_last_attempt(path) for path in (run_dir / LOG_FILE, *slurm_logs) if path.is_file()]
    clean_statuses = {0}
    for number in STOP_SIGNALS:
        clean_statuses |= {-number, 128 + number}
    if job.exit_status in clean_statuses or any(map(_CANCELLED.search, logs)):
        return None
    for pattern in _ERROR_PATTERNS:
        for log in logs:
            if found := pattern.search(log):
                error = found[found.lastindex or 0].strip("* ")
                return f"{error}; raise slurm.memory_gb" if re.search("oom.kill", error) else error
    if job.exit_status is None:
        return None
    if job.exit_status < 0:
        return f"ended by {describe_signal(-job.exit_status)}"
    return f"ended with status {job.exit_status}"


def _read_last_attempt(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
    last_attempt = _ATTEMPT.split(text)[-1]
    return re.sub(r"(?m)^\[rank\d+\]: ?", "", last_attempt)  # torch prefixes each line of a traceback.
