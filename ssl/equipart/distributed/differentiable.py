"""Collectives with gradients. Every rank must run the backward pass through each of them, even with an empty shard.

`all_gather_with_grad` is for data parallelism: each rank has its own loss, and the objective is their sum (their mean
under DDP). The `diff_` functions are for model parallelism: all ranks compute the same loss, and it counts once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import all_reduce
from equipart.distributed.gathers import all_gather_cat, all_gather_ints, resolve_sizes
from equipart.distributed.groups import get_rank, get_world_size, shard_sizes

LinearMap = Callable[[Tensor], Tensor]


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
    resolved_sizes = resolve_sizes(tensor, group, sizes)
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
    gather, take_shard = _make_gather_and_take(resolve_sizes(tensor, group, sizes), group)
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
