"""Child processes: this host's ranks, and jobs that may crash. Free of torch, so that a launcher starts at once."""

import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

from equipart.common.signals import STOP_SIGNALS, handle_signals
from equipart.errors import describe_error

T = TypeVar("T")

# These make a process a rank. A child that is to run alone must not inherit them.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS", "SUBMITIT_EXECUTOR")


@dataclass(frozen=True)
class Hosts:
    """The hosts of a job, each of which runs `processes` ranks."""

    processes: int
    count: int
    index: int  # of this host
    address: str  # of the rendezvous
    port: int

    @classmethod
    def alone(cls, processes: int) -> "Hosts":
        """A single host, with a free port on the loopback address."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return cls(processes, 1, 0, *probe.getsockname())

    def variables(self, local_rank: int) -> dict[str, str]:
        """The environment variables that torchrun would set."""
        values = {
            "RANK": self.index * self.processes + local_rank,
            "WORLD_SIZE": self.count * self.processes,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.processes,
            "GROUP_RANK": self.index,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
        }
        return {name: str(value) for name, value in values.items()}


def run_ranks(command: Sequence[str], hosts: Hosts, *, grace: float) -> int:
    """Run `command` as this host's ranks, forward signals to them, and return the job's exit status.

    Once a rank has failed, the others have `grace` seconds to report that before they are killed. torchrun would kill
    them at once, and it exits with 1 even after a clean stop.
    """
    threads = {"OMP_NUM_THREADS": "1"} if hosts.processes > 1 else {}
    ranks: dict[int, subprocess.Popen[bytes]] = {}

    def forward(number: int, frame: object) -> None:
        for process in ranks.values():
            process.send_signal(number)

    with handle_signals(STOP_SIGNALS, forward):
        try:
            for local_rank in range(hosts.processes):
                variables = hosts.variables(local_rank)
                ranks[int(variables["RANK"])] = subprocess.Popen(command, env=threads | dict(os.environ) | variables)
            return _wait(ranks, grace)
        finally:
            for process in ranks.values():
                process.kill()
                process.wait()


def describe_signal(number: int) -> str:
    name = signal.strsignal(number) if number in signal.valid_signals() else "unknown"
    text = f"signal {number} ({name})"
    if number == signal.SIGKILL:
        text += ", which Linux sends when memory runs out; if so, run fewer processes or set train.micro_batch_size"
    return text


def _wait(ranks: dict[int, subprocess.Popen[bytes]], grace: float) -> int:
    """Return the status of the first rank that fails, or 0."""
    running = dict(ranks)
    status = 0
    deadline = math.inf
    while running and time.monotonic() < deadline:
        time.sleep(0.05)
        exited = [rank for rank, process in running.items() if process.poll() is not None]
        for rank in exited:
            code = running.pop(rank).returncode
            if code < 0:
                print(f"error: rank {rank} was ended by {describe_signal(-code)}", file=sys.stderr)
            if code and not status:
                status = code if code > 0 else 128 - code  # A shell reports signal N as 128 + N.
                deadline = time.monotonic() + grace
    return status


@dataclass(frozen=True)
class Failure:
    reason: str


def run_isolated(
    jobs: Mapping[str, Callable[[], T]], prepare: Callable[[], None], timeout: float
) -> Generator[tuple[str, T | Failure], None, None]:
    """Yield the name and result of each picklable job, which has `timeout` seconds.

    A faulty GPU kernel can crash, hang or corrupt its process. So the jobs run in a child, which calls `prepare` first,
    and after a failure the remaining ones get a new child.
    """
    context = multiprocessing.get_context("spawn")
    remaining = dict(jobs)
    while remaining:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_run_jobs, args=(list(remaining.values()), prepare, sender))
        child.start()
        sender.close()
        try:
            for name in list(remaining):
                del remaining[name]
                try:
                    result = receiver.recv() if receiver.poll(timeout) else Failure(f"no result after {timeout:g} s")
                except EOFError:
                    child.join(timeout)
                    result = Failure(_describe_exit(child.exitcode or 0))
                yield name, result
                if isinstance(result, Failure):
                    break
        finally:
            child.kill()
            child.join()
            receiver.close()


def _run_jobs(jobs: list[Callable[[], object]], prepare: Callable[[], None], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports Ctrl-C.
    try:
        prepare()
        for job in jobs:
            sender.send(job())
    except Exception as error:
        if os.environ.get("EQUIPART_TRACEBACK"):
            traceback.print_exc()
        sender.send(Failure(describe_error(error)))


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited with status {status}"
