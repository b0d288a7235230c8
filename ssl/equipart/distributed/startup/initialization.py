"""Joining a job: this rank's device, the backend and the process group; and why a GPU cannot be used."""

import math
import os
import re
import subprocess
import warnings
from dataclasses import replace
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from equipart.common.console import warn
from equipart.distributed.groups import is_dist_initialized, side_group
from equipart.distributed.startup.rendezvous import (
    RankInfo,
    ask_scontrol,
    choose_gloo_interface,
    name_ranks,
    read_rank_info,
    rendezvous,
    slurm_node_address,
)
from equipart.errors import InputError

_MIN_DRIVERS = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version
_GRANTED_GPUS = ("SLURM_GPUS_ON_NODE", "SM_NUM_GPUS")  # how many a scheduler gave to this job
_BUILDS = "https://pytorch.org/get-started/locally"
_USE_CPU = "choose the CPU with train.device=cpu or --device cpu"
_QUERY_SECONDS = 20  # nvidia-smi hangs on a broken GPU.


def initialize(*, device: str = "auto", backend: str | None = None, timeout: float = 1800) -> torch.device:
    """Join the job that torchrun or srun started, if any. An existing process group is left as it is.

    Args:
        device: "auto", "cpu" or "cuda".
        backend: "gloo" or "nccl". None picks NCCL if every rank has its own GPU, and gloo otherwise.
        timeout: Seconds to wait for the other ranks, at start-up and in every collective.

    Returns:
        This rank's device.
    """
    if not 0 < timeout < math.inf:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout}")
    num_gpus = usable_gpus(device, backend)
    info = None if is_dist_initialized() else read_rank_info()
    if num_gpus and info is not None:
        torch.cuda.set_device(info.local_rank % num_gpus)
    local_device = torch.device("cuda", torch.cuda.current_device()) if num_gpus else torch.device("cpu")
    if num_gpus:
        _check_architecture(local_device)
    if info is None:
        return local_device

    info = replace(info, address=slurm_node_address(info.address))
    store = rendezvous(info, timeout)
    choose_gloo_interface(store, info)
    backend = _agree_on_backend(store, info, local_device, backend)
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=info.rank, world_size=info.world_size, timeout=limit)
    if backend == "nccl":
        side_group("host", limit)
    return local_device


def _agree_on_backend(store: dist.Store, info: RankInfo, device: torch.device, requested: str | None) -> str:
    """Pick the backend from the GPUs' UUIDs. A device count misleads when a scheduler shows each rank only its own."""
    local_uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    store.set(f"gpu/{info.rank}", local_uuid)
    uuids = store.multi_get([f"gpu/{rank}" for rank in range(info.world_size)])
    without_own_gpu = [rank for rank, uuid in enumerate(uuids) if not uuid or uuids.count(uuid) > 1]
    if requested == "nccl" and without_own_gpu:
        raise InputError(
            f"nccl needs a GPU for each rank, but {name_ranks(without_own_gpu)} share; use gloo or fewer ranks"
        )
    if requested:
        return requested
    return "gloo" if without_own_gpu or not dist.is_nccl_available() else "nccl"


def usable_gpus(device: str, backend: str | None) -> int:
    """The number of GPUs that this process may use. Rejects a device or backend that cannot work here."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"the device must be auto, cpu or cuda, not {device!r}")
    if backend not in (None, "gloo", "nccl"):
        raise InputError(f"the backend must be gloo or nccl, not {backend!r}")
    if device == "cpu":
        if backend == "nccl":
            raise InputError("the backend nccl needs a GPU, and the device is cpu")
        return 0

    with warnings.catch_warnings(record=True) as caught:  # Only a warning says why CUDA did not start.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    problem = None if is_hidden else _find_problem([str(warning.message) for warning in caught])
    reason = problem or "torch sees none"
    if device == "cuda" or backend == "nccl":
        setting = "the device cuda" if device == "cuda" else "the backend nccl"
        raise InputError(f"{setting} needs a GPU, and {reason}")
    if not is_hidden:
        _refuse_to_waste_gpus(reason)
    if problem:
        _warn_once(f"RUNNING ON THE CPU, which is many times slower: {problem}; or {_USE_CPU}")
    return 0


def _refuse_to_waste_gpus(reason: str) -> None:
    """Stop a job to which a scheduler gave GPUs, of which this process can use none."""
    for name in _GRANTED_GPUS:
        if os.environ.get(name, "0") not in ("", "0"):
            raise InputError(f"this job was given GPUs ({name}={os.environ[name]}), but {reason}; or {_USE_CPU}")
    # A step gets none of the GPUs that came with --exclusive. Only the steps of a batch job inherit this variable.
    is_listed = os.environ.get("SLURM_JOB_GPUS")
    if is_listed or re.search(r"\bgpu:", ask_scontrol("job", os.environ.get("SLURM_JOB_ID", ""), "JOB_GRES") or ""):
        raise InputError(f"this job holds GPUs, but {reason}. Give srun --gpus-per-node=N; or {_USE_CPU}")


def _check_architecture(device: torch.device) -> None:
    """Refuse a GPU that is older than all that torch was built for. torch counts it, and fails in its first kernel."""
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    gpu = torch.cuda.get_device_properties(device)
    if 10 * gpu.major + gpu.minor < min(built_for, default=0):
        raise InputError(
            f"torch {torch.__version__} needs compute capability {min(built_for) / 10}, and the {gpu.name} has "
            f"{gpu.major}.{gpu.minor}. Install a torch built for an older CUDA ({_BUILDS}), or {_USE_CPU}"
        )


def _find_problem(torch_warnings: list[str]) -> str | None:
    """Why torch cannot use this machine's GPU, with the remedy. None if there is no sign of one."""
    name, driver = _query_driver()
    if not name and not torch_warnings:
        return None
    start = f"torch {torch.__version__} cannot use this machine's {name or 'GPU'}"
    cuda = torch.version.cuda
    if cuda is None:
        return f"{start}, as it was built without CUDA. Install one with CUDA ({_BUILDS})"
    needed = _MIN_DRIVERS.get(cuda.partition(".")[0])
    if needed and driver and driver < needed:
        cause = f"the NVIDIA driver is {driver}"
    elif torch_warnings:
        cause = re.split(r"\.\s|\n", torch_warnings[0])[0]
    else:
        return f"{start}. Check CUDA_VISIBLE_DEVICES, and that the process may open /dev/nvidia*"
    remedy = f"install driver {needed} or newer" if needed else "update the driver"
    return (
        f"{start} ({cause}). For its CUDA {cuda}, {remedy} and reboot, or install a torch for an older one ({_BUILDS})"
    )


def _query_driver() -> tuple[str | None, int | None]:
    """The first GPU's name and the driver's major version, as the driver itself reports them."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None, None
    found = re.match(r"(.+), (\d+)\.", output)
    return (found[1], int(found[2])) if found else (None, None)


@cache
def _warn_once(text: str) -> None:
    warn(text)
