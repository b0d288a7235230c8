"""Starting this host's ranks as child processes, with the variables that torchrun would set.

torchrun stops the other ranks the moment one fails, and exits with 1 even after a clean stop. Here the survivors get
time to say what happened, and the status is theirs.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

_FORWARDED = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2


@dataclass(frozen=True)
class Hosts:
    """The hosts of a job, each of which runs `processes` ranks."""

    processes: int
    count: int
    index: int  # of this host
    address: str  # where the ranks meet
    port: int

    @classmethod
    def alone(cls, processes: int) -> "Hosts":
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
    """Run `command` as this host's ranks, pass signals on to them, and return the job's exit status.

    Once a rank has failed, the others have `grace` seconds to end before they are killed.
    """
    threads = {"OMP_NUM_THREADS": "1"} if hosts.processes > 1 else {}
    ranks: dict[int, subprocess.Popen[bytes]] = {}

    def forward(number: int, frame: object) -> None:
        for process in ranks.values():
            process.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in _FORWARDED}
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


def _wait(ranks: dict[int, subprocess.Popen[bytes]], grace: float) -> int:
    running, status, deadline = dict(ranks), 0, float("inf")
    while running and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank in [rank for rank, process in running.items() if process.poll() is not None]:
            code = running.pop(rank).returncode
            if code < 0:
                print(f"error: rank {rank} was ended by signal {-code} ({signal.strsignal(-code)})", file=sys.stderr)
            if code and not status:
                status, deadline = (code if code > 0 else 128 - code), time.monotonic() + grace
    return status
