"""Runs a sweep's jobs on this machine, a few at a time."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree
from typing import Self

from equipart.common.console import warn
from equipart.common.schema import TrainSettings
from equipart.common.signals import STOP_SIGNALS, handle_signals
from equipart.launch.processes import RANK_VARIABLES
from equipart.launch.sweep.jobs import CANCEL_FILE, LOG_FILE, Job, make_launch_folder, mark_attempt
from equipart.storage.files import lock_folder

_MAX_CONCURRENT_CPU_JOBS = 4


def allocate_slots(gpus: list[str], cores: int, ranks: int, at_once: int | None, jobs: int) -> list[dict[str, str]]:
    """Return the environment variables of each concurrent job slot. Slots share GPUs if there are too few."""
    capacity = len(gpus) // ranks if gpus else min(cores // ranks, _MAX_CONCURRENT_CPU_JOBS)
    num_slots = min(at_once or max(1, capacity), jobs)
    slots = []
    for slot in range(num_slots):
        threads = max(1, cores // (num_slots * ranks))
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        if gpus:
            devices = [gpus[(slot * ranks + rank) % len(gpus)] for rank in range(ranks)]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(devices))
        slots.append(variables)
    return slots


@dataclass(frozen=True)
class _RunningJob:
    process: subprocess.Popen[bytes]
    run_dir: Path
    job: Job

    def wait(self, since: float) -> None:
        """Record the exit status of a process that has ended, or that was asked to at the time `since`."""
        minutes = self.job.config["train"].get("timeout_minutes", TrainSettings.timeout_minutes)
        try:
            self.process.wait(since + 60 * minutes - time.monotonic())
        except subprocess.TimeoutExpired:
            warn(f"{self.run_dir.name} has not stopped within train.timeout_minutes={minutes}, so it is killed")
            os.killpg(self.process.pid, signal.SIGKILL)  # Its ranks and their workers too.
        self.job.exit_status = self.process.wait()
        try:
            self.job.save(self.run_dir)
        except OSError as error:  # The other runs go on.
            warn(f"the exit status {self.job.exit_status} of {self.run_dir.name} could not be stored: {error}")


class Runner:
    """Runs queued jobs as child processes. Use it as a context manager.

    Its locked folder tells other commands that the jobs are still pending. A file `cancel` in that folder stops them.
    """

    def __init__(self, sweep_dir: Path, code: Path, ranks: int) -> None:
        self.folder = make_launch_folder(sweep_dir, ".runner-")
        self._cleanup = ExitStack()
        self._code = code
        self._ranks = ranks
        self._waiting: deque[tuple[Path, Job]] = deque()
        self._stopping = False

    def __enter__(self) -> Self:
        self._cleanup.callback(rmtree, self.folder, ignore_errors=True)
        self._cleanup.enter_context(lock_folder(self.folder))
        # Jobs run in their own sessions and get no SIGHUP. Stop them when the terminal closes, except under nohup.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        self._cleanup.enter_context(handle_signals([*STOP_SIGNALS, *hangup], self._stop))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, run_dir: Path, job: Job) -> None:
        job.runner = self.folder.name
        job.save(run_dir)
        mark_attempt(run_dir, "queued")
        self._waiting.append((run_dir, job))

    def run(self, slots: list[dict[str, str]], on_end: Callable[[Path], None]) -> None:
        """Run all jobs. After a signal or a cancel request, return once the running jobs have saved and exited."""
        running: dict[int, _RunningJob] = {}
        try:
            while (running or self._waiting) and not self._is_cancelled():
                for slot, variables in enumerate(slots):
                    if slot in running and running[slot].process.poll() is not None:
                        ended = running.pop(slot)
                        ended.wait(time.monotonic())
                        on_end(ended.run_dir)
                    if slot not in running and self._waiting:
                        run_dir, job = self._waiting.popleft()
                        running[slot] = _RunningJob(self._start(run_dir, variables), run_dir, job)
                time.sleep(0.1)
        finally:
            for each in running.values():
                each.process.terminate()
            asked = time.monotonic()
            for each in running.values():
                each.wait(asked)

    def _start(self, run_dir: Path, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        # If the sweep itself runs inside a batch job, its runs must not inherit that job's rank.
        inherited = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
        python_path = os.pathsep.join(filter(None, [str(self._code), os.environ.get("PYTHONPATH")]))
        with (run_dir / LOG_FILE).open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "equipart.launch.sweep.worker", str(run_dir), str(self._ranks)],
                env=inherited | variables | {"PYTHONPATH": python_path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _is_cancelled(self) -> bool:
        return self._stopping or (self.folder / CANCEL_FILE).exists()

    def _stop(self, *_: object) -> None:
        self._stopping = True
