"""Setting up the process group and choosing this rank's device."""

import math
import os
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from equipart.distributed.environment import RankInfo, read_rank_info
from equipart.distributed.gpus import check_architecture, usable_gpus
from equipart.distributed.groups import is_dist_initialized, side_group
from equipart.distributed.interfaces import choose_gloo_interface, slurm_node_address
from equipart.distributed.rendezvous import name_ranks, rendezvous
from equipart.errors import InputError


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
        check_architecture(local_device)
    if info is None:
        return local_device

    if "SLURM_JOB_ID" in os.environ:
        info = replace(info, address=slurm_node_address(info.address))
    store = rendezvous(info, timeout)
    choose_gloo_interface(info.address, info.port)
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
