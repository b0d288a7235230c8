"""Collectives and messages on tensors, without gradients.

Arguments follow torch's, and `src` and `dst` are global ranks. Over gloo, a message's CUDA tensor is staged on the CPU.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from equipart.distributed.groups import get_rank, get_world_size, global_ranks, group_device, has_no_backend

Op = ReduceOp | ReduceOp.RedOpType


class Work:
    """Like torch's handle: outputs are valid once `wait` has returned.

    Args:
        work: The backend's handle, or None if there is nothing to wait for.
        finish: Called once, after the backend is done.
    """

    def __init__(self, work: dist.Work | None = None, finish: Callable[[], object] | None = None) -> None:
        self._work = work
        self._finish = finish

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait for the result and return True. A `timeout` of zero means the group's timeout."""
        if self._work is not None:
            self._work.wait(timeout)
        if self._finish is not None:
            self._finish()
        self._work = None  # gloo hangs if a receive is waited for twice.
        self._finish = None
        return True

    def is_completed(self) -> bool:
        """Whether the outputs are valid. Does not block."""
        if self._work is not None and not self._work.is_completed():
            return False
        return self.wait()


def barrier(group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Wait until every rank has arrived. A gloo group does not touch the GPU.

    Args:
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        A handle with `async_op`, otherwise None.
    """
    if has_no_backend(group) or group_device(group).type == "cpu":
        # torch's barrier picks a device by itself. An all-reduce also blocks until every rank has joined.
        return all_reduce(torch.zeros(1), group=group, async_op=async_op)
    work = Work(dist.barrier(group, async_op=True, device_ids=[torch.cuda.current_device()]))
    return _wait_unless_async(work, async_op)


def broadcast(tensor: Tensor, src: int = 0, group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Overwrite `tensor` with that of rank `src`.

    Args:
        tensor: Any shape, the same on all ranks.
        src: The sender's global rank.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        A handle with `async_op`, otherwise None.
    """
    return _run_in_place(tensor, partial(dist.broadcast, src=src), group, src, async_op)


def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `tensor` with its reduction over ranks.

    Args:
        tensor: Any shape, the same on all ranks.
        op: The reduction.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        A handle with `async_op`, otherwise None.
    """
    return _run_in_place(tensor, partial(dist.all_reduce, op=op), group, None, async_op)


def reduce(
    tensor: Tensor, dst: int = 0, op: Op = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `tensor` on rank `dst` with its reduction over ranks. Other ranks keep theirs.

    Args:
        tensor: Any shape, the same on all ranks.
        dst: The receiver's global rank.
        op: The reduction.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        A handle with `async_op`, otherwise None.
    """
    if get_rank() != dst:
        tensor = tensor.detach().clone()  # gloo leaves partial sums in it.
    return _run_in_place(tensor, partial(dist.reduce, dst=dst, op=op), group, dst, async_op)


def gather(tensor: Tensor, dst: int = 0, group: ProcessGroup | None = None, async_op: bool = False) -> Any:
    """Collect every rank's `tensor` on rank `dst`.

    Args:
        tensor: Any shape, the same on all ranks.
        dst: The receiver's global rank.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        The list of tensors on `dst`, and None elsewhere. With `async_op`, a pair of that and a handle; the list is
        valid after `wait()`.
    """
    local = tensor.detach().contiguous()
    gathered: list[Tensor] | None = None
    if has_no_backend(group, dst):
        gathered = [local.clone()]
        work = Work()
    else:
        if get_rank() == dst:
            gathered = [torch.empty_like(local) for _ in range(get_world_size(group))]
        work = Work(dist.gather(local, gathered, dst, group, async_op=True))
    if async_op:
        return gathered, work
    work.wait()
    return gathered


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill `tensor` with this rank's entry of the `scatter_list` on rank `src`.

    Args:
        tensor: The output, of any shape.
        scatter_list: On `src`, one tensor per rank, each shaped like `tensor`. Ignored elsewhere.
        src: The sender's global rank.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        A handle with `async_op`, otherwise None.
    """
    is_single_process = has_no_backend(group, src)
    inputs = _prepare_inputs(scatter_list, tensor, group) if get_rank() == src else None
    if is_single_process and inputs:
        tensor.detach().copy_(inputs[0])
    return _run_in_place(tensor, partial(dist.scatter, scatter_list=inputs, src=src), group, src, async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill `output` on rank `i` with the reduction of `input_list[i]` over ranks.

    Args:
        output: Any shape.
        input_list: One tensor per rank, each shaped like `output`.
        op: The reduction.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        A handle with `async_op`, otherwise None.
    """
    is_single_process = has_no_backend(group)
    inputs = _prepare_inputs(input_list, output, group)
    if is_single_process:
        output.detach().copy_(inputs[0])
    return _run_in_place(output, partial(dist.reduce_scatter, input_list=inputs, op=op), group, None, async_op)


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
    return _start_in_place(tensor, lambda staged: dist.irecv(staged, src, group, tag), on_host=on_host)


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


def _run_in_place(
    tensor: Tensor, collective: Callable[..., Any], group: ProcessGroup | None, root: int | None, async_op: bool
) -> Work | None:
    """Call one of torch's collectives on `tensor` (any shape). In a single process there is nothing to do."""
    work = Work()
    if not has_no_backend(group, root):
        work = _start_in_place(tensor, partial(collective, group=group, async_op=True))
    return _wait_unless_async(work, async_op)


def _start_in_place(tensor: Tensor, start: Callable[[Tensor], dist.Work | None], *, on_host: bool = False) -> Work:
    """Start a collective that writes into `tensor` (any shape), through a contiguous copy if needed.

    gloo treats a strided view as dense, and silently reads and writes the elements in between.
    """
    target = tensor.detach()
    staged = target.cpu() if on_host else target
    staged = staged.contiguous()
    work = start(staged)
    if staged is target:
        return Work(work)
    return Work(work, lambda: target.copy_(staged))


def _wait_unless_async(work: Work, async_op: bool) -> Work | None:
    if async_op:
        return work
    work.wait()
    return None


def _prepare_inputs(inputs: Sequence[Tensor] | None, output: Tensor, group: ProcessGroup | None) -> list[Tensor]:
    """Check that there is one input per rank, and make them contiguous."""
    world_size = get_world_size(group)
    if inputs is None or len(inputs) != world_size or inputs[get_rank(group)].shape != output.shape:
        shapes = None if inputs is None else [tuple(tensor.shape) for tensor in inputs]
        raise ValueError(f"expected a list of {world_size} tensors like {tuple(output.shape)}, got {shapes}")
    return [tensor.detach().contiguous() for tensor in inputs]
