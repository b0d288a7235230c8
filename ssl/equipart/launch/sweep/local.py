"""Running a sweep's jobs on this machine, a few at a time."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from shutil import rmtree
from typing import Self

from equipart.files import lock_folder
from equipart.launch.jobs import LOG_FILE, Job, mark_attempt
from equipart.stopping import STOP_SIGNALS

CANCEL_FILE = "cancel"  # in a runner's folder

_MOST_AT_ONCE_ON_CPUS = 4
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS", "SUBMITIT_EXECUTOR")


def share_machine(gpus: list[str], cores: int, ranks: int, at_once: int | None, jobs: int) -> list[dict[str, str]]:
    """The environment variables of each place in which a job can run. GPUs are shared if there are too few."""
    fitting = len(gpus) // ranks if gpus else min(cores // ranks, _MOST_AT_ONCE_ON_CPUS)
    count = min(at_once or max(1, fitting), jobs)
    places = []
    for place in range(count):
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // (count * ranks))))}
        if gpus:
            mine = dict.fromkeys(gpus[(place * ranks + rank) % len(gpus)] for rank in range(ranks))
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
        places.append(variables)
    return places


class Runner:
    """A context. Its locked folder tells other commands that its jobs are still due, and takes a request to cancel."""

    def __init__(self, sweep_dir: Path, code: Path, ranks: int) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=".runner-", dir=sweep_dir))
        self.folder.chmod(sweep_dir.stat().st_mode)
        self._lock = lock_folder(self.folder)
        self._code, self._ranks = code, ranks
        self._waiting: deque[tuple[Path, Job]] = deque()
        self._stopping = False

    def __enter__(self) -> Self:
        # Jobs have sessions of their own, so a closed terminal would leave them running unless nohup asks for that.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        self._earlier_handlers = {number: signal.signal(number, self._stop) for number in [*STOP_SIGNALS, *hangup]}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        self._lock.close()
        rmtree(self.folder, ignore_errors=True)

    def add(self, run_dir: Path, job: Job) -> None:
        job.runner = self.folder.name
        job.save(run_dir)
        mark_attempt(run_dir, "queued")
        self._waiting.append((run_dir, job))

    def run(self, places: list[dict[str, str]], on_end: Callable[[Path], None]) -> None:
        """Return when all jobs have ended or, after a signal or a request to cancel, have saved and stopped."""
        running: dict[int, tuple[subprocess.Popen[bytes], Path, Job]] = {}
        try:
            while (running or self._waiting) and not (self._stopping or (self.folder / CANCEL_FILE).exists()):
                for place, variables in enumerate(places):
                    if place in running and running[place][0].poll() is not None:
                        on_end(_finish(*running.pop(place)))
                    if place not in running and self._waiting:
                        run_dir, job = self._waiting.popleft()
                        running[place] = self._start(run_dir, variables), run_dir, job
                time.sleep(0.1)
        finally:
            for process, _, _ in running.values():
                process.terminate()
            for ending in running.values():
                _finish(*ending)

    def _start(self, run_dir: Path, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        # A sweep inside a batch job is not a rank of it.
        inherited = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        search = os.pathsep.join(filter(None, [str(self._code), os.environ.get("PYTHONPATH")]))
        with (run_dir / LOG_FILE).open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "equipart.launch.worker", str(run_dir), str(self._ranks)],
                env=inherited | variables | {"PYTHONPATH": search},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _stop(self, *_: object) -> None:
        self._stopping = True


def _finish(process: subprocess.Popen[bytes], run_dir: Path, job: Job) -> Path:
    job.exit_status = process.wait()
    job.save(run_dir)
    return run_dir
