"""Messages between two ranks. `src` and `dst` are global ranks. gloo carries CUDA tensors through the host."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.state import get_rank, global_ranks, group_device
from equipart.distributed.work import Work, in_place


def isend(tensor: Tensor, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> Work:
    """Start sending `tensor` (any shape), which must not change until the handle has been waited for."""
    _check_peer(dst, group)
    return Work(dist.isend(tensor.detach().to(group_device(group)).contiguous(), dst, group, tag))


def irecv(tensor: Tensor, src: int | None = None, group: ProcessGroup | None = None, tag: int = 0) -> Work:
    """Start receiving into `tensor` (the sender's shape). On gloo, `src=None` takes any sender."""
    _check_peer(src, group)
    on_host = group_device(group).type == "cpu"
    return in_place(tensor, lambda staged: dist.irecv(staged, src, group, tag), on_host=on_host)


def send(tensor: Tensor, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> None:
    """Send `tensor` (any shape)."""
    isend(tensor, dst, group, tag).wait()


def recv(tensor: Tensor, src: int | None = None, group: ProcessGroup | None = None, tag: int = 0) -> int:
    """Receive into `tensor` (the sender's shape) and return the sender. On gloo, `src=None` takes any sender."""
    _check_peer(src, group)
    staged = tensor.detach().to(group_device(group)).contiguous()
    sender = dist.recv(staged, src, group, tag)
    tensor.detach().copy_(staged)
    return sender


def _check_peer(peer: int | None, group: ProcessGroup | None) -> None:
    others = [rank for rank in global_ranks(group) if rank != get_rank()]
    if not others or (peer is not None and peer not in others):
        raise ValueError(f"rank {get_rank()} has no peer {peer}: the other ranks of the group are {others}")
