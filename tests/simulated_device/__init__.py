"""A simulated CUDA device: real values, computed on the CPU, under CUDA's rules of placement.

    with simulated_device() as device:
        train(settings)  # with train.device=cuda
    device.waits, device.operations, device.peak_bytes

It finds tensors on the wrong side, and counts operations and host waits. It is no GPU: docs/architecture.md lists what
it cannot show. For a command in processes of its own, use `equipart(..., before=install)`.
"""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch._dynamo  # noqa: F401  Its tables of torch's functions must be made from the unpatched ones.
import torch.distributed as dist

from equipart.distributed.batch_norm import eager
from equipart_data.augment import render as warping
from simulated_device.device import Device
from simulated_device.rules import Rules
from simulated_device.runtime import cuda_patches, distributed_patches
from simulated_device.tensors import tensor_patches

_installed = ExitStack()
_CACHES = [value for module in (warping, eager) for value in vars(module).values() if hasattr(value, "cache_clear")]


@contextmanager
def simulated_device(backend="nccl"):
    """Yields the `Device`, with its counts.

    With "nccl" each rank has a device of its own, and a process group that already exists counts as NCCL's. With
    "gloo" the ranks share one device.
    """
    device = Device(count=1)
    if backend == "nccl" and dist.is_initialized():
        device = Device(count=dist.get_world_size(), index=dist.get_rank())
        device.nccl_groups.add(dist.group.WORLD.group_name)
    elif backend == "nccl":
        device = Device(count=int(os.environ.get("WORLD_SIZE", "1")))

    with ExitStack() as stack:
        for owner, replacements in [*tensor_patches(device), *cuda_patches(device), *distributed_patches(device)]:
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        stack.enter_context(mock.patch.dict(os.environ, EQUIPART_KERNELS="0"))
        for cached in _CACHES:
            cached.cache_clear()  # It is keyed by device, and a real GPU has the same name.
            stack.callback(cached.cache_clear)
        stack.enter_context(Rules(device))
        yield device


def install(backend="nccl"):
    """Simulate the device for the rest of this process."""
    return _installed.enter_context(simulated_device(backend))
