"""The state of every run under a folder, from their files and SLURM's queue."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equipart.errors import InputError
from equipart.files import is_locked
from equipart.launch import slurm
from equipart.launch.failures import first_error
from equipart.launch.jobs import JOB_FILE, Job
from equipart.run_files import read_config, read_summary
from equipart.stopping import stopped_by_signal

LIVE = ("queued", "running")


@dataclass
class RunState:
    run_dir: Path
    status: str = "failed"  # or queued, running, done, stopped, collapsed, cancelled
    reason: str | None = None  # why it waits, stopped or failed
    summary: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    job: Job | None = None
    resolved: dict[str, Any] = field(default_factory=dict)  # the config of a sweep's run, once it is fitted to the data


def find_runs(folder: Path) -> list[Path]:
    """`folder` itself if it is a run, or the runs at any depth under it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found = []
    for parent, folders, files in os.walk(folder.absolute()):
        is_run = JOB_FILE in files or {"summary.json", "config.yaml"} <= set(files)
        found += [Path(parent)] * is_run
        folders[:] = [] if is_run else sorted(name for name in folders if not name.startswith("."))
    return found


def survey(run_dirs: list[Path], *, need_queue: bool = False) -> list[RunState]:
    """Where SLURM cannot be asked, the files must do, unless `need_queue`."""
    states = [RunState(run_dir) for run_dir in run_dirs]
    for state in states:
        try:
            state.job = Job.load(state.run_dir)
            state.summary = read_summary(state.run_dir)
        except InputError as error:
            state.reason = str(error)
    unfinished = [state.job for state in states if state.job and state.summary.get("status") != "done"]
    try:
        queue = slurm.queued(unfinished)
    except InputError as error:
        if need_queue:
            raise
        print(f"warning: jobs in the queue may show as cancelled or failed, because {error}", file=sys.stderr)
        queue = None
    for state in states:
        if state.reason is None:
            try:
                _judge(state, queue)
            except InputError as error:
                state.reason = str(error)
    return states


def _judge(state: RunState, queue: dict[str, tuple[str, str]] | None) -> None:
    run_dir, job = state.run_dir, state.job
    state.config = job.config if job else read_config(run_dir)
    if job and (run_dir / "config.yaml").exists():
        state.resolved = read_config(run_dir)
    live = _live_status(run_dir, job, queue or {})
    state.summary = summary = read_summary(run_dir)  # Only now, or a run that has just ended would look killed.
    status = summary.get("status")
    if status == "done":
        state.status = "done"
    elif live:
        state.status, state.reason = live
    elif error := (job and first_error(run_dir, job)) or summary.get("error"):
        state.status, state.reason = "failed", error
    elif status == "running" and is_locked(run_dir) is None and not (job and job.slurm_job and queue is not None):
        state.status = "running"
    elif status == "running":
        state.status, state.reason = "failed", "killed without a message"
    elif job and (status is None or stopped_by_signal(summary)):
        state.status = "cancelled"
    else:
        state.status, state.reason = str(status), summary.get("stopped_by")


def _live_status(run_dir: Path, job: Job | None, queue: dict[str, tuple[str, str]]) -> tuple[str, str | None] | None:
    if is_locked(run_dir):
        return "running", None
    if job and job.slurm_job in queue:
        state, reason = queue[job.slurm_job]
        if state in ("RUNNING", "COMPLETING"):
            return "running", None
        return "queued", state.lower() if reason == "None" else reason
    if job and job.runner and job.exit_status is None and is_runner_alive(run_dir.parent / job.runner):
        return "queued", None
    return None


def is_runner_alive(folder: Path) -> bool:
    return folder.is_dir() and is_locked(folder) is not False
