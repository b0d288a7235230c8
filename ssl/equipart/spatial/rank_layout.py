"""Setting up spatial parallelism: process groups, the choice of exchanger, and gradient sums."""

import warnings
from typing import Literal

import torch
from torch import nn
from torch.distributed import ProcessGroup

from equipart.distributed import all_reduce, get_rank, get_world_size, new_group
from equipart.errors import InputError
from equipart.spatial.exchangers import AllGatherExchanger, HaloExchanger, NoCommunicationExchanger, SendRecvExchanger
from equipart.spatial.peer_memory import PeerMemoryExchanger

ExchangerName = Literal["send_recv", "all_gather", "peer_memory", "no_communication"]

_EXCHANGERS: dict[str, type[HaloExchanger]] = {
    "send_recv": SendRecvExchanger,
    "all_gather": AllGatherExchanger,
    "peer_memory": PeerMemoryExchanger,
    "no_communication": NoCommunicationExchanger,
}


def spatial_groups(shards: int) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """Create the process groups for spatial and data parallelism. Every rank must call it.

    Args:
        shards: The number of ranks that share each image. It must divide the world size.

    Returns:
        This rank's `(spatial_group, data_group)`, both None in a single process. The spatial group is `shards`
        consecutive ranks. The data group holds the ranks with the same strip of different images; use it instead of
        the world to split or gather the batch.
    """
    world_size = get_world_size()
    if shards < 1 or world_size % shards:
        raise InputError(
            f"{shards} ranks cannot share each image when the job has {world_size}: "
            f"parallel.spatial must divide the number of ranks"
        )
    spatial = [new_group(range(first, first + shards)) for first in range(0, world_size, shards)]
    data = [new_group(range(position, world_size, shards)) for position in range(shards)]
    return spatial[get_rank() // shards], data[get_rank() % shards]


def halo_exchanger(name: ExchangerName = "send_recv", group: ProcessGroup | None = None) -> HaloExchanger:
    """Create a halo exchanger.

    Args:
        name: "send_recv" (messages between neighbours), "all_gather" (one collective), "peer_memory" (shared memory or
            CUDA IPC, on one host) or "no_communication" (a timing baseline that gives wrong results).
        group: The ranks that share each image, top strip first. None means all ranks.

    Returns:
        An exchanger, which all layers of a network can share.
    """
    if name not in _EXCHANGERS:
        raise InputError(f"the halo exchanger must be one of {', '.join(_EXCHANGERS)}, not {name!r}")
    if name == "no_communication":
        warnings.warn("the no_communication exchanger gives wrong results; it is a baseline for timing", stacklevel=2)
    return _EXCHANGERS[name](group)


def sum_gradients(module: nn.Module, group: ProcessGroup | None = None, *, in_fp32: bool = True) -> None:
    """Replace each parameter's gradient with its sum over ranks, in one all-reduce. For use without DDP.

    Args:
        module: A module after its backward pass.
        group: The process group. None means all ranks.
        in_fp32: Add 16-bit gradients in float32, and round once.
    """
    gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    if not gradients:
        return
    total = torch.cat([gradient.flatten() for gradient in gradients])
    if in_fp32:
        total = total.to(torch.promote_types(total.dtype, torch.float32))
    all_reduce(total, group=group)
    chunks = total.split([gradient.numel() for gradient in gradients])
    for gradient, chunk in zip(gradients, chunks, strict=True):
        gradient.copy_(chunk.view(gradient.shape))
