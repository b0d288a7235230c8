"""Starts this host's ranks as child processes, with the environment variables that torchrun would set.

torchrun kills the other ranks as soon as one fails, and exits with 1 even after a clean stop. This launcher gives the
surviving ranks time to report the failure, and returns the ranks' own exit status.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from equipart.common.signals import STOP_SIGNALS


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

    Once a rank has failed, the others have `grace` seconds to exit before they are killed.
    """
    threads = {"OMP_NUM_THREADS": "1"} if hosts.processes > 1 else {}
    ranks: dict[int, subprocess.Popen[bytes]] = {}

    def forward(number: int, frame: object) -> None:
        for process in ranks.values():
            process.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    try:
        for local_rank in range(hosts.processes):
            variables = hosts.variables(local_rank)
            ranks[int(variables["RANK"])] = subprocess.Popen(command, env=threads | dict(os.environ) | variables)
        return _wait(ranks, grace)
    finally:
        for process in ranks.values():
            process.kill()
            process.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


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
