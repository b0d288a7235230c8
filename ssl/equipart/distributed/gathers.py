"""All-gathers without gradients, for tensors whose shapes may differ between ranks."""

import zlib
from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.groups import get_rank, get_world_size, group_device, has_no_backend, host_group, is_alone
from equipart.distributed.work import Work

_MAX_DIMENSIONS = 16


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
    """Collect every rank's `tensor` on all ranks.

    Args:
        tensor: Any shape.
        uniform_size: Whether all ranks pass the same shape. If False, shapes may differ in any way.
        group: The process group. None means all ranks.
        async_op: Return without waiting.

    Returns:
        The tensors in rank order. With `async_op`, a pair of that list and a handle; the list is valid after `wait()`.
    """
    shapes = [tensor.shape] * get_world_size(group) if uniform_size else _all_gather_shapes(tensor, group)
    gathered, work = _start_all_gather(tensor, shapes, group)
    if async_op:
        return gathered, work
    work.wait()
    return gathered


def all_gather_cat(tensor: Tensor, group: ProcessGroup | None = None, sizes: Sequence[int] | None = None) -> Tensor:
    """Concatenate every rank's `tensor` along dimension 0, without a gradient.

    Args:
        tensor: `[N_local, ...]`. `N_local` may differ between ranks, and may be 0.
        group: The process group. None means all ranks.
        sizes: Every rank's `N_local`. Passing it saves a collective.

    Returns:
        `[N, ...]`, in rank order.
    """
    shapes = [torch.Size([size, *tensor.shape[1:]]) for size in resolve_sizes(tensor, group, sizes)]
    gathered, work = _start_all_gather(tensor, shapes, group)
    work.wait()
    return torch.cat(gathered)


def all_gather_ints(values: Sequence[int], group: ProcessGroup | None) -> list[list[int]]:
    """Every rank's `values`, which must be equally long. They pass through the GPU only in an NCCL subgroup."""
    if is_alone(group):
        return [list(values)]
    group = host_group(group)
    local = torch.tensor(values, device=group_device(group))
    return torch.stack(all_gather(local, group=group)).tolist()


def resolve_sizes(tensor: Tensor, group: ProcessGroup | None, sizes: Sequence[int] | None) -> list[int]:
    """The length of every rank's `[N_local, ...]`: `sizes` after a check, or gathered if it is None."""
    if sizes is None:
        shapes = _all_gather_shapes(tensor, group)
        has_scalar = any(len(shape) == 0 for shape in shapes)
        if has_scalar or len({shape[1:] for shape in shapes}) > 1:
            raise ValueError(f"cannot join the ranks' rows: their shapes are {[tuple(shape) for shape in shapes]}")
        return [shape[0] for shape in shapes]
    if len(sizes) != get_world_size(group) or sizes[get_rank(group)] != len(tensor):
        raise ValueError(
            f"sizes={list(sizes)} must list the rows of {get_world_size(group)} ranks, "
            f"and rank {get_rank(group)} holds {len(tensor)}"
        )
    return [int(size) for size in sizes]


def _all_gather_shapes(tensor: Tensor, group: ProcessGroup | None) -> list[torch.Size]:
    """The shape of every rank's `tensor`. Rejects mixed dtypes, on which gloo aborts or returns garbage."""
    dtype_code = zlib.crc32(str(tensor.dtype).encode())
    padding = [-1] * (_MAX_DIMENSIONS - tensor.ndim)
    headers = all_gather_ints([dtype_code, *tensor.shape, *padding], group)
    shapes = []
    for rank, (code, *padded_shape) in enumerate(headers):
        if code != dtype_code:
            raise ValueError(f"cannot gather {tensor.dtype} from this rank with another type from rank {rank}")
        shapes.append(torch.Size(size for size in padded_shape if size >= 0))
    return shapes


def _start_all_gather(
    tensor: Tensor, shapes: Sequence[torch.Size], group: ProcessGroup | None
) -> tuple[list[Tensor], Work]:
    """Start gathering tensors of the given shapes. They are flattened and padded, since backends need equal sizes."""
    if has_no_backend(group):
        return [tensor.detach().clone()], Work()
    local = tensor.detach().contiguous().view(-1)
    max_numel = max(shape.numel() for shape in shapes)
    if len(local) < max_numel:
        local = torch.cat([local, local.new_zeros(max_numel - len(local))])
    buffers = list(local.new_empty(len(shapes), max_numel))
    work = Work(dist.all_gather(buffers, local, group, async_op=True)) if max_numel else Work()
    gathered = [buffer[: shape.numel()].view(shape) for buffer, shape in zip(buffers, shapes, strict=True)]
    return gathered, work
