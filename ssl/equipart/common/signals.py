"""What a stop signal means to the process of a training job: when it exits, and when it requeues itself on SLURM.

Saving first is the business of `distributed/stop.py`. This part imports no torch, so that it works while torch loads.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2

_STOP_TIMEOUT_SECONDS = 60  # A job that is slower to stop is requeued without saving, before its time limit kills it.
_SLURM_SECONDS = 60
_MAX_REQUEUES = 100  # Ends the loop if the time limit is too short for any progress.


class Stopped(SystemExit):
    """Exits with status 0. Not an `Exception`, which Hydra and submitit would record as the job's result."""


@contextmanager
def handle_signals(numbers: Iterable[signal.Signals], handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Call `handler` for these signals inside the block. Only the main thread can, so in another it does nothing."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main_thread}
    try:
        yield
    finally:
        for number, earlier_handler in previous.items():
            signal.signal(number, earlier_handler)


def stopped_by_signal(summary: dict[str, Any]) -> bool:
    return summary.get("stopped_by") in [number.name for number in STOP_SIGNALS]


def run_or_exit(train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the summary from `train`. After a stop signal, exit instead, so that this process starts no further job.

    A signal exits at once until training catches the signals itself, to save a checkpoint first.
    """
    if is_submitit_job():  # Use the address: SLURM's node names may not resolve.
        os.environ.setdefault("MASTER_ADDR", os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
    signalled = threading.Event()
    summary: dict[str, Any] = {}
    try:
        with _listen_for_stop(signalled), handle_signals(STOP_SIGNALS, _exit):
            summary = train()
    finally:
        interrupted = stopped_by_signal(summary) or (signalled.is_set() and not summary)
        # A submitit job that has finished must return, because submitit waits for its result.
        should_exit = interrupted or (signalled.is_set() and not is_submitit_job())
        if should_exit:
            for number in STOP_SIGNALS:  # Launchers send signals repeatedly, and a requeue sends SIGTERM.
                signal.signal(number, signal.SIG_IGN)
        if interrupted:
            _requeue()
    if should_exit:
        raise Stopped
    return summary


def is_submitit_job() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


@contextmanager
def _listen_for_stop(signalled: threading.Event) -> Iterator[None]:
    """Set `signalled` at a stop signal, and requeue the job if the block does not end in time after it.

    Python writes each signal's number to the wakeup pipe, whatever its handler, and even if the main thread is stuck.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    has_ended = threading.Event()

    def listen() -> None:
        while number := os.read(reader, 1)[0]:  # The block's end writes a 0.
            if number in STOP_SIGNALS:
                signalled.set()
                if not has_ended.wait(_STOP_TIMEOUT_SECONDS):
                    _requeue()
                return

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    previous_pipe = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_pipe)
        has_ended.set()
        os.write(writer, b"\0")
        thread.join()
        os.close(reader)
        os.close(writer)


def _exit(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def _requeue() -> None:
    env = os.environ
    if not is_submitit_job() or env.get("SLURM_PROCID") != "0":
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
