"""How a signal ends a process that trains, and how a job from submitit returns to SLURM's queue.

Free of torch, so that a job can listen while torch is still loading.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2

_SECONDS_TO_STOP = 60  # Then a job is requeued as it is, before its time limit ends it for good.
_MOST_REQUEUES = 100  # A job whose time limit is too short for any progress must not return for ever.


class Stopped(SystemExit):
    """Ends the process with status 0. Hydra and submitit would take an Exception for a job's result."""


def run_or_exit(train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the summary that `train` returns, or exit if a signal came, so that no further job starts here.

    Training holds signals off once it has something to lose. Until then they end the process at once.
    """
    if _is_submitit_job():  # The names of SLURM's nodes need not resolve.
        os.environ.setdefault("MASTER_ADDR", os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
    listener, summary = _Listener(), {}
    try:
        summary = train()
    finally:
        signalled = listener.close()
        cut_short = stopped_by_signal(summary) or (signalled and not summary)
        leaving = cut_short or (signalled and not _is_submitit_job())  # submitit waits for a finished job's result.
        if leaving:
            for number in STOP_SIGNALS:  # Launchers repeat themselves, and a requeue sends TERM.
                signal.signal(number, signal.SIG_IGN)
        if cut_short:
            _requeue()
    if leaving:
        raise Stopped
    return summary


def stopped_by_signal(summary: dict[str, Any]) -> bool:
    return summary.get("stopped_by") in [number.name for number in STOP_SIGNALS]


class _Listener:
    """Hears of signals through the wake-up pipe, which works whatever handler training installs meanwhile."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._signalled, self._closed = False, threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()
        self._earlier_pipe = signal.set_wakeup_fd(self._writer)
        self._earlier_handlers = {number: signal.signal(number, _exit) for number in STOP_SIGNALS}

    def close(self) -> bool:
        """Return whether a signal came."""
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._earlier_pipe)
        self._closed.set()
        os.write(self._writer, b"\0")
        self._thread.join()
        os.close(self._reader)
        os.close(self._writer)
        return self._signalled

    def _listen(self) -> None:
        while not self._signalled and (number := os.read(self._reader, 1)[0]):
            self._signalled = number in STOP_SIGNALS
        if self._signalled and not self._closed.wait(_SECONDS_TO_STOP):
            _requeue()


def _exit(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def _is_submitit_job() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


def _requeue() -> None:
    variables = os.environ
    if not _is_submitit_job() or variables.get("SLURM_PROCID") != "0":
        return
    job = variables["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in variables:  # The plain number of one task stands for its whole array.
        job = f"{variables['SLURM_ARRAY_JOB_ID']}_{variables['SLURM_ARRAY_TASK_ID']}"
    # scancel and preemption send the same signal. After either the job is no longer RUNNING, and SLURM has decided.
    state = subprocess.run(["squeue", "--noheader", "--format=%T", f"--jobs={job}"], stdout=subprocess.PIPE, text=True)
    if state.stdout.strip() != "RUNNING":
        return
    if int(variables.get("SLURM_RESTART_COUNT", 0)) >= _MOST_REQUEUES:
        print(f"error: job {job} has been requeued {_MOST_REQUEUES} times; submit it again", file=sys.stderr)
        return
    print(f"requeueing job {job}", flush=True)
    subprocess.run(["scontrol", "requeue", job])
