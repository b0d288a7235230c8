"""Arranging the ranks: who shares an image, how they exchange halos, and how their gradients are joined."""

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
    """This rank's spatial group and data group. Every rank must call it.

    A spatial group is `shards` consecutive ranks, which share each image. A data group holds the ranks that have the
    same strip of different images, and takes the place of the world for everything that splits or gathers the batch.
    """
    world = get_world_size()
    if shards < 1 or world % shards:
        raise InputError(
            f"{shards} ranks cannot share each image when the job has {world}: "
            f"parallel.spatial must divide the number of ranks"
        )
    spatial = [new_group(range(first, first + shards)) for first in range(0, world, shards)]
    data = [new_group(range(position, world, shards)) for position in range(shards)]
    return spatial[get_rank() // shards], data[get_rank() % shards]


def halo_exchanger(name: ExchangerName = "send_recv", group: ProcessGroup | None = None) -> HaloExchanger:
    """An exchanger for the ranks of `group`, whose first rank holds the top of each image."""
    if name not in _EXCHANGERS:
        raise InputError(f"the halo exchanger must be one of {', '.join(_EXCHANGERS)}, not {name!r}")
    if name == "no_communication":
        warnings.warn("the no_communication exchanger gives wrong results; it is a baseline for timing", stacklevel=2)
    return _EXCHANGERS[name](group)


def sum_gradients(module: nn.Module, group: ProcessGroup | None = None, *, in_fp32: bool = True) -> None:
    """Replace each parameter's gradient with its sum over the ranks, in one collective; for use without DDP.

    With `in_fp32`, 16-bit gradients are added in float32 and rounded once.
    """
    gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    if not gradients:
        return
    total = torch.cat([gradient.flatten() for gradient in gradients])
    total = total.to(torch.promote_types(total.dtype, torch.float32)) if in_fp32 else total
    all_reduce(total, group=group)
    for gradient, part in zip(gradients, total.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))
