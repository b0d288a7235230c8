"""Messages between two ranks. `src` and `dst` are global ranks. Over gloo, CUDA tensors are staged on the CPU."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.groups import get_rank, global_ranks, group_device
from equipart.distributed.work import Work, start_in_place


def isend(tensor: Tensor, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> Work:
    """Start sending a tensor.

    Args:
        tensor: Any shape. It must not change until `wait()` has returned.
        dst: The receiver's global rank.
        group: The process group. None means all ranks.
        tag: Matches the send with a receive.

    Returns:
        A handle.
    """
    _check_peer(dst, group)
    staged = tensor.detach().to(group_device(group)).contiguous()
    return Work(dist.isend(staged, dst, group, tag))


def irecv(tensor: Tensor, src: int | None = None, group: ProcessGroup | None = None, tag: int = 0) -> Work:
    """Start receiving a tensor.

    Args:
        tensor: The output, in the sender's shape. It is valid after `wait()`.
        src: The sender's global rank. On gloo, None accepts any sender.
        group: The process group. None means all ranks.
        tag: Matches the receive with a send.

    Returns:
        A handle.
    """
    _check_peer(src, group)
    on_host = group_device(group).type == "cpu"
    return start_in_place(tensor, lambda staged: dist.irecv(staged, src, group, tag), on_host=on_host)


def send(tensor: Tensor, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> None:
    """Send a tensor.

    Args:
        tensor: Any shape.
        dst: The receiver's global rank.
        group: The process group. None means all ranks.
        tag: Matches the send with a receive.
    """
    isend(tensor, dst, group, tag).wait()


def recv(tensor: Tensor, src: int | None = None, group: ProcessGroup | None = None, tag: int = 0) -> int:
    """Receive a tensor.

    Args:
        tensor: The output, in the sender's shape.
        src: The sender's global rank. On gloo, None accepts any sender.
        group: The process group. None means all ranks.
        tag: Matches the receive with a send.

    Returns:
        The sender's global rank.
    """
    _check_peer(src, group)
    staged = tensor.detach().to(group_device(group)).contiguous()
    sender = dist.recv(staged, src, group, tag)
    tensor.detach().copy_(staged)
    return sender


def _check_peer(peer: int | None, group: ProcessGroup | None) -> None:
    others = [rank for rank in global_ranks(group) if rank != get_rank()]
    if not others or (peer is not None and peer not in others):
        raise ValueError(f"rank {get_rank()} has no peer {peer}: the other ranks of the group are {others}")
