"""Collectives on tensors, without gradients. Arguments follow torch's, and `src` and `dst` are global ranks."""

import zlib
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from equipart.distributed.state import get_rank, get_world_size, group_device, has_no_backend, host_group, is_alone
from equipart.distributed.work import Work, conclude, in_place

Op = ReduceOp | ReduceOp.RedOpType
_MAX_DIMENSIONS = 16


def barrier(group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Wait until every rank of the group has arrived. A gloo group does not touch the GPU."""
    if has_no_backend(group):
        return conclude(Work(), async_op)
    if group_device(group).type == "cpu":
        # torch's barrier picks a device for itself. No rank can finish a sum before all have begun it.
        return all_reduce(torch.zeros(1), group=group, async_op=async_op)
    return conclude(Work(dist.barrier(group, async_op=True, device_ids=[torch.cuda.current_device()])), async_op)


def broadcast(tensor: Tensor, src: int = 0, group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Overwrite `tensor` (any shape, the same on all ranks) with that of `src`."""
    if has_no_backend(group, src):
        return conclude(Work(), async_op)
    return conclude(in_place(tensor, lambda staged: dist.broadcast(staged, src, group, async_op=True)), async_op)


def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `tensor` (any shape, the same on all ranks) with the reduction over ranks."""
    if has_no_backend(group):
        return conclude(Work(), async_op)
    return conclude(in_place(tensor, lambda staged: dist.all_reduce(staged, op, group, async_op=True)), async_op)


def reduce(
    tensor: Tensor, dst: int = 0, op: Op = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `tensor` (any shape, the same on all ranks) on `dst` with the reduction. Other ranks keep theirs."""
    if has_no_backend(group, dst):
        return conclude(Work(), async_op)
    if get_rank() != dst:
        tensor = tensor.detach().clone()  # gloo leaves partial sums in it.
    return conclude(in_place(tensor, lambda staged: dist.reduce(staged, dst, op, group, async_op=True)), async_op)


def gather(tensor: Tensor, dst: int = 0, group: ProcessGroup | None = None, async_op: bool = False) -> Any:
    """The list of every rank's `tensor` (any shape, the same on all ranks) on `dst`, and None elsewhere.

    With `async_op`, a pair of that and a handle; the list is filled once the handle has been waited for.
    """
    mine = tensor.detach().contiguous()
    parts: list[Tensor] | None
    if has_no_backend(group, dst):
        parts, work = [mine.clone()], Work()
    else:
        parts = [torch.empty_like(mine) for _ in range(get_world_size(group))] if get_rank() == dst else None
        work = Work(dist.gather(mine, parts, dst, group, async_op=True))
    return (parts, work) if conclude(work, async_op) else parts


@overload
def all_gather(
    tensor: Tensor, uniform_size: bool = ..., group: ProcessGroup | None = ..., async_op: Literal[False] = ...
) -> list[Tensor]: ...
@overload
def all_gather(
    tensor: Tensor, uniform_size: bool = ..., group: ProcessGroup | None = ..., *, async_op: Literal[True]
) -> tuple[list[Tensor], Work]: ...
def all_gather(
    tensor: Tensor, uniform_size: bool = True, group: ProcessGroup | None = None, async_op: bool = False
) -> list[Tensor] | tuple[list[Tensor], Work]:
    """The list of every rank's `tensor`. Shapes may differ in any way if `uniform_size` is False.

    With `async_op`, a pair of the list and a handle; the list is filled once the handle has been waited for.
    """
    shapes = [tensor.shape] * get_world_size(group) if uniform_size else all_gather_shapes(tensor, group)
    parts, work = _start_all_gather(tensor, shapes, group)
    return (parts, work) if conclude(work, async_op) else parts


def all_gather_cat(tensor: Tensor, group: ProcessGroup | None = None, sizes: Sequence[int] | None = None) -> Tensor:
    """Every rank's `[rows, ...]` as one `[all rows, ...]`, in rank order and without a gradient.

    Ranks may hold different numbers of rows, or none. `sizes`, the rows of each rank, saves exchanging them.
    """
    parts, work = _start_all_gather(
        tensor, [torch.Size([rows, *tensor.shape[1:]]) for rows in row_counts(tensor, group, sizes)], group
    )
    work.wait()
    return torch.cat(parts)


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill `tensor` (any shape) with this rank's entry of the `scatter_list` of `src`, each of that shape."""
    alone = has_no_backend(group, src)
    parts = _one_per_rank(scatter_list, tensor, group) if get_rank() == src else None
    if alone and parts:
        tensor.detach().copy_(parts[0])
        return conclude(Work(), async_op)
    return conclude(in_place(tensor, lambda staged: dist.scatter(staged, parts, src, group, async_op=True)), async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill `output` (any shape) with the reduction over ranks of this rank's entry of `input_list`."""
    alone = has_no_backend(group)
    parts = _one_per_rank(input_list, output, group)
    if alone:
        output.detach().copy_(parts[0])
        return conclude(Work(), async_op)
    work = in_place(output, lambda staged: dist.reduce_scatter(staged, parts, op, group, async_op=True))
    return conclude(work, async_op)


def all_gather_ints(values: Sequence[int], group: ProcessGroup | None) -> list[list[int]]:
    """Every rank's `values`, of which all have as many. Only an NCCL subgroup takes them through the GPU."""
    if is_alone(group):
        return [list(values)]
    group = host_group(group)
    return torch.stack(all_gather(torch.tensor(values, device=group_device(group)), group=group)).tolist()


def all_gather_shapes(tensor: Tensor, group: ProcessGroup | None) -> list[torch.Size]:
    """The shape of every rank's `tensor`. Refuses mixed types, on which gloo would abort or give nonsense."""
    kind = zlib.crc32(str(tensor.dtype).encode())
    headers = all_gather_ints([kind, *tensor.shape, *[-1] * (_MAX_DIMENSIONS - tensor.ndim)], group)
    if others := [rank for rank, header in enumerate(headers) if header[0] != kind]:
        raise ValueError(f"cannot gather {tensor.dtype} from this rank with another type from rank {others[0]}")
    return [torch.Size(size for size in header[1:] if size >= 0) for header in headers]


def row_counts(tensor: Tensor, group: ProcessGroup | None, sizes: Sequence[int] | None) -> list[int]:
    """How many rows each rank's `[rows, ...]` has: `sizes` after a check, or else asked of the ranks."""
    if sizes is None:
        shapes = all_gather_shapes(tensor, group)
        if not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
            raise ValueError(f"cannot join the ranks' rows: their shapes are {[tuple(shape) for shape in shapes]}")
        return [shape[0] for shape in shapes]
    if len(sizes) != get_world_size(group) or sizes[get_rank(group)] != len(tensor):
        raise ValueError(
            f"sizes={list(sizes)} must list the rows of {get_world_size(group)} ranks, "
            f"and rank {get_rank(group)} holds {len(tensor)}"
        )
    return [int(size) for size in sizes]


def _start_all_gather(
    tensor: Tensor, shapes: Sequence[torch.Size], group: ProcessGroup | None
) -> tuple[list[Tensor], Work]:
    """Gather tensors of the given shapes as the rows of one buffer, since backends need equal sizes."""
    if has_no_backend(group):
        return [tensor.detach().clone()], Work()
    mine = tensor.detach().contiguous().view(-1)
    longest = max(shape.numel() for shape in shapes)
    if len(mine) < longest:
        mine = torch.cat([mine, mine.new_zeros(longest - len(mine))])
    rows = list(mine.new_empty(len(shapes), longest))
    work = Work(dist.all_gather(rows, mine, group, async_op=True) if longest else None)
    return [row[: shape.numel()].view(shape) for row, shape in zip(rows, shapes, strict=True)], work


def _one_per_rank(parts: Sequence[Tensor] | None, output: Tensor, group: ProcessGroup | None) -> list[Tensor]:
    if parts is None or len(parts) != get_world_size(group) or parts[get_rank(group)].shape != output.shape:
        shapes = None if parts is None else [tuple(part.shape) for part in parts]
        raise ValueError(f"expected a list of {get_world_size(group)} tensors like {tuple(output.shape)}, got {shapes}")
    return [part.detach().contiguous() for part in parts]
