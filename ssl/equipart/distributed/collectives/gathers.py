"""All-gathers of tensors whose shapes may differ between ranks, and the collectives that have gradients.

Every rank must run the backward pass through those, even with an empty shard. `all_gather_with_grad` is for data
parallelism: each rank has its own loss, and the objective is their sum (their mean under DDP). The `diff_` functions
are for model parallelism: all ranks compute the same loss, and it counts once.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives.tensors import Work, all_reduce
from equipart.distributed.groups import (
    get_rank,
    get_world_size,
    group_device,
    has_no_backend,
    host_group,
    is_alone,
    shard_sizes,
)

_MAX_DIMENSIONS = 16
LinearMap = Callable[[Tensor], Tensor]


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
    shapes = [torch.Size([size, *tensor.shape[1:]]) for size in _resolve_sizes(tensor, group, sizes)]
    gathered, work = _start_all_gather(tensor, shapes, group)
    work.wait()
    return torch.cat(gathered)


def all_gather_with_grad(
    tensor: Tensor, group: ProcessGroup | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """Concatenate every rank's `tensor`. Backward sums the gradient over ranks and takes this rank's shard.

    Args:
        tensor: `[N_local, ...]`. `N_local` may differ between ranks, and may be 0.
        group: The process group. None means all ranks.
        sizes: Every rank's `N_local`. Passing it saves a collective.

    Returns:
        `[N, ...]`, in rank order.
    """
    resolved_sizes = _resolve_sizes(tensor, group, sizes)
    if sizes is None and 0 in resolved_sizes:
        # An empty shard is often a bare `torch.empty`. Its rank must still join the others' backward pass.
        flags = all_gather_ints([int(tensor.requires_grad)], group)
        any_requires_grad = any(flag for (flag,) in flags)
        if any_requires_grad and not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
    gather, take_shard = _make_gather_and_take(resolved_sizes, group)
    return _Collective.apply(tensor, gather, lambda gradient: take_shard(_sum_over_ranks(gradient, group)))


def diff_all_gather(tensor: Tensor, group: ProcessGroup | None = None, sizes: Sequence[int] | None = None) -> Tensor:
    """Concatenate every rank's `tensor`. Backward takes this rank's shard of the gradient, with no sum over ranks.

    Args:
        tensor: `[N_local, ...]`. `N_local` may differ between ranks, and may be 0.
        group: The process group. None means all ranks.
        sizes: Every rank's `N_local`. Passing it saves a collective.

    Returns:
        `[N, ...]`, in rank order.
    """
    gather, take_shard = _make_gather_and_take(_resolve_sizes(tensor, group, sizes), group)
    return _Collective.apply(tensor, gather, take_shard)


def diff_scatter(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Take this rank's shard of a replicated tensor. Backward gathers the gradient.

    Args:
        tensor: `[N, ...]`, the same on all ranks.
        group: The process group. None means all ranks.

    Returns:
        `[N_local, ...]`: a copy of the slice that `share` gives this rank.
    """
    sizes = shard_sizes(len(tensor), get_world_size(group))
    gather, take_shard = _make_gather_and_take(sizes, group)
    return _Collective.apply(tensor, take_shard, gather)


def diff_all_reduce(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Sum `tensor` over ranks. Backward is the identity.

    Args:
        tensor: Any shape, the same on all ranks.
        group: The process group. None means all ranks.

    Returns:
        The sum, as a new tensor.
    """
    return _Collective.apply(tensor, partial(_sum_over_ranks, group=group), torch.clone)


def diff_copy(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Copy a replicated tensor that each rank uses differently. Backward sums over ranks.

    Args:
        tensor: Any shape, with the same values on all ranks.
        group: The process group. None means all ranks.

    Returns:
        The copy.
    """
    return _Collective.apply(tensor, torch.clone, partial(_sum_over_ranks, group=group))


def all_gather_ints(values: Sequence[int], group: ProcessGroup | None) -> list[list[int]]:
    """Every rank's `values`, which must be equally long. They pass through the GPU only in an NCCL subgroup."""
    if is_alone(group):
        return [list(values)]
    group = host_group(group)
    local = torch.tensor(values, device=group_device(group))
    return torch.stack(all_gather(local, group=group)).tolist()


def _resolve_sizes(tensor: Tensor, group: ProcessGroup | None, sizes: Sequence[int] | None) -> list[int]:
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


class _Collective(torch.autograd.Function):
    """A pair of linear maps for the forward and backward passes. Swapping them gives the higher derivatives."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward_map: LinearMap, backward_map: LinearMap) -> Tensor:
        ctx.forward_map = forward_map
        ctx.backward_map = backward_map
        return forward_map(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Collective.apply(gradient, ctx.backward_map, ctx.forward_map), None, None


def _make_gather_and_take(sizes: list[int], group: ProcessGroup | None) -> tuple[LinearMap, LinearMap]:
    """The maps from `[N_local, ...]` to `[N, ...]` and back."""
    rank = get_rank(group)
    start = sum(sizes[:rank])

    def gather(shard: Tensor) -> Tensor:
        return all_gather_cat(shard, group, sizes)

    def take_shard(full: Tensor) -> Tensor:
        return full[start : start + sizes[rank]].clone()

    return gather, take_shard


def _sum_over_ranks(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    all_reduce(total, group=group)
    return total
