"""Exiting on a stop signal, and requeueing a submitit job on SLURM.

Does not import torch, so that signals are handled while torch is still loading.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2

_STOP_TIMEOUT_SECONDS = 60  # A job that is slower to stop is requeued without saving, before its time limit kills it.
_SLURM_SECONDS = 60
_MAX_REQUEUES = 100  # Ends the loop if the time limit is too short for any progress.


class Stopped(SystemExit):
    """Exits with status 0. Not an `Exception`, which Hydra and submitit would record as the job's result."""


def run_or_exit(train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the summary from `train`. After a stop signal, exit instead, so that this process starts no further job.

    A signal exits immediately until training installs its own handlers, which save a checkpoint first.
    """
    if _is_submitit_job():  # Use the address: SLURM's node names may not resolve.
        os.environ.setdefault("MASTER_ADDR", os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
    listener = _SignalListener()
    summary: dict[str, Any] = {}
    try:
        summary = train()
    finally:
        signalled = listener.close()
        interrupted = stopped_by_signal(summary) or (signalled and not summary)
        # A submitit job that has finished must return, because submitit waits for its result.
        should_exit = interrupted or (signalled and not _is_submitit_job())
        if should_exit:
            for number in STOP_SIGNALS:  # Launchers send signals repeatedly, and a requeue sends SIGTERM.
                signal.signal(number, signal.SIG_IGN)
        if interrupted:
            _requeue()
    if should_exit:
        raise Stopped
    return summary


def stopped_by_signal(summary: dict[str, Any]) -> bool:
    return summary.get("stopped_by") in [number.name for number in STOP_SIGNALS]


class _SignalListener:
    """Detects stop signals through `signal.set_wakeup_fd`, which works whatever handlers training installs."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._signalled = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()
        self._previous_fd = signal.set_wakeup_fd(self._writer)
        self._previous_handlers = {number: signal.signal(number, _exit) for number in STOP_SIGNALS}

    def close(self) -> bool:
        """Restore the previous handlers, and return whether a stop signal arrived."""
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._previous_fd)
        self._closed.set()
        os.write(self._writer, b"\0")
        self._thread.join()
        os.close(self._reader)
        os.close(self._writer)
        return self._signalled

    def _listen(self) -> None:
        while not self._signalled:
            number = os.read(self._reader, 1)[0]
            if number == 0:  # written by `close`
                return
            self._signalled = number in STOP_SIGNALS
        if not self._closed.wait(_STOP_TIMEOUT_SECONDS):
            _requeue()


def _exit(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def _is_submitit_job() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


def _requeue() -> None:
    env = os.environ
    if not _is_submitit_job() or env.get("SLURM_PROCID") != "0":
        return
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:  # One task's plain job id also refers to the whole array.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    # scancel and preemption send the same signal. Both take the job out of RUNNING, and SLURM then decides its fate.
    if _ask_slurm("squeue", "--noheader", "--format=%T", f"--jobs={job}") != "RUNNING":
        return
    if int(env.get("SLURM_RESTART_COUNT", 0)) >= _MAX_REQUEUES:
        print(f"error: job {job} has been requeued {_MAX_REQUEUES} times; submit it again", file=sys.stderr)
        return
    print(f"requeueing job {job}", flush=True)
    _ask_slurm("scontrol", "requeue", job)


def _ask_slurm(*command: str) -> str:
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_SLURM_SECONDS).stdout.strip()
    except subprocess.TimeoutExpired:
        print(f"error: {command[0]} did not answer within {_SLURM_SECONDS} s; submit the job again", file=sys.stderr)
        return ""
