"""A SageMaker training container runs its command once on each host, and describes the job in variables."""

import json
import os
import sys

from equipart.distributed.environment import integer_variable, read_placement
from equipart.errors import InputError
from equipart.launch.processes import Hosts, run_ranks

_PORT = 29500


def sagemaker_hosts() -> Hosts | None:
    """One process per GPU, or per CPU without any. None outside SageMaker, and in a process that is a rank already."""
    if "SM_HOSTS" not in os.environ or "RANK" in os.environ or read_placement() is not None:
        return None
    try:
        names = json.loads(os.environ["SM_HOSTS"])
    except ValueError:
        names = None
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f'SM_HOSTS must be a JSON list such as ["algo-1", "algo-2"], not {os.environ["SM_HOSTS"]!r}')
    current = os.environ.get("SM_CURRENT_HOST")
    if current not in names:
        raise InputError(f"SM_CURRENT_HOST is {current!r}, which is not one of SM_HOSTS: {', '.join(names)}")
    processes = integer_variable(os.environ, "SM_NUM_GPUS", 0) or integer_variable(os.environ, "SM_NUM_CPUS", 0)
    if processes < 1:
        raise InputError("SM_NUM_GPUS or SM_NUM_CPUS must be at least 1")
    return Hosts(
        processes, len(names), names.index(current), names[0], integer_variable(os.environ, "MASTER_PORT", _PORT)
    )


def start_sagemaker_ranks(*, grace: float = 30) -> None:
    """In a SageMaker container, run the current command again as this host's ranks, and exit with their status.

    Anywhere else, and in those ranks, return at once.
    """
    if hosts := sagemaker_hosts():
        if interface := os.environ.get("SM_NETWORK_INTERFACE_NAME"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        sys.exit(run_ranks([sys.executable, *sys.orig_argv[1:]], hosts, grace=grace))
