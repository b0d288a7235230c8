"""New processes with torchrun's variables and no process group yet, for tests of starting, dying and hanging."""

import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from equipart.launch.processes import Hosts
from rank_pool import fork_server


@dataclass
class Ending:
    status: int | None  # None if the rank was still there when the others had ended
    result: object
    output: str


def _main(job, variables, path, folder):
    sys.path[:] = path
    os.environ.update(variables)
    with (folder / "output").open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    import torch

    torch.set_num_threads(1)
    try:
        (folder / "result").write_bytes(cloudpickle.dumps(cloudpickle.loads(job)()))
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def run_fresh(function, size, *, absent=(), stuck=(), variables=None, timeout=240):
    """Call `function` as each rank but the `absent` ones, and wait for all but the `stuck` ones. Endings by rank."""
    variables, job = variables or Hosts.alone(size).variables, cloudpickle.dumps(function)
    with tempfile.TemporaryDirectory() as root:
        folders = {rank: Path(tempfile.mkdtemp(dir=root)) for rank in range(size) if rank not in absent}
        processes = {
            rank: fork_server().Process(target=_main, args=(job, variables(rank), sys.path, folder))
            for rank, folder in folders.items()
        }
        for process in processes.values():
            process.start()
        deadline = time.monotonic() + timeout
        for rank in processes.keys() - set(stuck):
            processes[rank].join(deadline - time.monotonic())
        endings = {}
        for rank, process in processes.items():
            status, result = process.exitcode, folders[rank] / "result"
            process.kill()
            process.join()
            value = cloudpickle.loads(result.read_bytes()) if result.exists() else None
            endings[rank] = Ending(status, value, (folders[rank] / "output").read_text())
        return endings


def results(endings):
    for rank, ending in endings.items():
        assert ending.status == 0, f"rank {rank}:\n{ending.output}"
    return [ending.result for ending in endings.values()]


def as_separate_hosts(size):
    """NCCL refuses two ranks on one GPU unless it takes them for different hosts. Then it uses sockets."""
    hosts = Hosts.alone(size)
    return lambda rank: hosts.variables(rank) | {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
