"""Setting up the process group and choosing this rank's device."""

import math
import os
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from equipart.distributed.environment import read_placement
from equipart.distributed.network import choose_gloo_interface, slurm_node_address
from equipart.distributed.rendezvous import meet, name_ranks
from equipart.distributed.state import is_dist_initialized, side_group
from equipart.errors import InputError


def initialize(*, device: str = "auto", backend: str | None = None, timeout: float = 1800) -> torch.device:
    """Join the job that torchrun or srun started, if any, and return this rank's device.

    `device` is "auto", "cpu" or "cuda". Unless `backend` says otherwise, it is NCCL when every rank has a GPU of its
    own and gloo if not. `timeout`, in seconds, limits the wait for the other ranks, now and in every collective.
    If a process group already exists, it is left as it is.
    """
    if not 0 < timeout < math.inf:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout}")
    gpus = usable_gpus(device, backend)
    place = None if is_dist_initialized() else read_placement()
    if gpus and place is not None:
        torch.cuda.set_device(place.local_rank % gpus)
    chosen = torch.device("cuda", torch.cuda.current_device()) if gpus else torch.device("cpu")
    if place is None:
        return chosen

    if "SLURM_JOB_ID" in os.environ:
        place = replace(place, address=slurm_node_address(place.address))
    store = meet(place, timeout)
    choose_gloo_interface(place.address, place.port)
    backend = _agree_on_backend(store, place.rank, place.world_size, chosen, backend)
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=limit)
    if backend == "nccl":
        side_group("host", limit)
    return chosen


def usable_gpus(device: str, backend: str | None) -> int:
    """How many GPUs this process may use. Refuses a device or a backend that cannot work here."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"the device must be auto, cpu or cuda, not {device!r}")
    if backend not in (None, "gloo", "nccl"):
        raise InputError(f"the backend must be gloo or nccl, not {backend!r}")
    gpus = 0 if device == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if not gpus and (device == "cuda" or backend == "nccl"):
        wanted = "the device cuda" if device == "cuda" else "the backend nccl"
        raise InputError(
            f"{wanted} needs a GPU, and " + ("the device is cpu" if device == "cpu" else "torch sees none")
        )
    return gpus


def _agree_on_backend(store: dist.Store, rank: int, world_size: int, device: torch.device, wanted: str | None) -> str:
    """Compares the GPUs' identities: counting them misleads when a scheduler shows each rank only its own."""
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
    gpus = store.multi_get([f"gpu/{other}" for other in range(world_size)])
    without_own = [other for other, gpu in enumerate(gpus) if not gpu or gpus.count(gpu) > 1]
    if wanted == "nccl" and without_own:
        raise InputError(
            f"nccl needs a GPU for each rank, but {name_ranks(without_own)} share; use gloo or fewer ranks"
        )
    return wanted or ("gloo" if without_own or not dist.is_nccl_available() else "nccl")
