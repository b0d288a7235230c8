"""Between whole tensors and FSDP2's shards, which are DTensors split along their first dimension.

Each function passes a plain tensor through, so that its caller need not know whether the run is sharded.
"""

from typing import TypeGuard, cast

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(tensor: Tensor) -> TypeGuard[DTensor]:
    return isinstance(tensor, DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's rows, which may be none. They share their memory with `tensor`."""
    return cast(DTensor, tensor.detach()).to_local() if is_sharded(tensor) else tensor


def gather_whole(tensor: Tensor) -> Tensor:
    """Collective."""
    return cast(DTensor, tensor.detach()).full_tensor() if is_sharded(tensor) else tensor


def split_like(weight: Tensor, whole: Tensor) -> Tensor:
    """`whole`, which every rank has, sharded as `weight` is. Nothing is sent."""
    if not is_sharded(weight):
        return whole
    return distribute_tensor(whole.contiguous(), weight.device_mesh, weight.placements, src_data_rank=None)


def join_like(weight: Tensor, part: Tensor) -> Tensor:
    """The inverse of `local_part`, for a tensor that is sharded as `weight` is. Nothing is sent."""
    if not is_sharded(weight):
        return part
    return DTensor.from_local(part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
