"""Running in a SageMaker container, which starts the command once per host and sets the `SM_*` variables."""

import json
import os
import shutil
import sys
from pathlib import Path

from equipart.distributed.startup.rendezvous import integer_variable, read_rank_info
from equipart.errors import InputError
from equipart.launch.processes import Hosts, run_ranks
from equipart.storage.result_folder import ResultFolder

_DEFAULT_PORT = 29500
_RESULT_FILES = (
    *("encoder.safetensors", "model.safetensors", "report.html", "config.yaml", "metrics.jsonl", "summary.json"),
    *("clusters.csv", "skipped.csv", "duplicates.csv", "duplicate_pairs.csv", "outliers.csv"),
)


def sagemaker_model_dir() -> Path | None:
    """The folder that SageMaker uploads when the job ends. All else is lost with the container."""
    folder = os.environ.get("SM_MODEL_DIR")
    return Path(folder).absolute() if folder else None


def copy_results(run_dir: Path, destination: Path) -> None:
    """Copy a run's results, without its checkpoints and curves."""
    for name in _RESULT_FILES:
        if (run_dir / name).is_file():
            with ResultFolder(destination).write(name) as partial:
                shutil.copyfile(run_dir / name, partial)


def sagemaker_hosts() -> Hosts | None:
    """The job's hosts, with one rank per GPU, or else per CPU. None outside SageMaker and inside a rank."""
    if "SM_HOSTS" not in os.environ or "RANK" in os.environ or read_rank_info() is not None:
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
    processes = integer_variable("SM_NUM_GPUS", 0) or integer_variable("SM_NUM_CPUS", 0)
    if processes < 1:
        raise InputError("SM_NUM_GPUS or SM_NUM_CPUS must be at least 1")
    port = integer_variable("MASTER_PORT", _DEFAULT_PORT)
    return Hosts(processes, len(names), names.index(current), names[0], port)


def start_sagemaker_ranks(*, grace: float = 30) -> None:
    """In a SageMaker container, run the current command again as this host's ranks, and exit with their status.

    Outside SageMaker, and inside those ranks, do nothing.
    """
    hosts = sagemaker_hosts()
    if hosts is None:
        return
    if interface := os.environ.get("SM_NETWORK_INTERFACE_NAME"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    sys.exit(run_ranks([sys.executable, *sys.orig_argv[1:]], hosts, grace=grace))
