"""Collectives with gradients. Every rank must run the backward pass through each of them, even with no rows.

`all_gather_with_grad` is for data parallelism: each rank has its own loss and the objective is their sum (or, under
DDP, their mean). The `diff_` functions are for model parallelism: all ranks compute one loss alike, and it counts once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import all_gather_cat, all_gather_ints, all_reduce, row_counts
from equipart.distributed.state import get_rank, get_world_size, share

LinearMap = Callable[[Tensor], Tensor]


def all_gather_with_grad(
    tensor: Tensor, group: ProcessGroup | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """Every rank's `[rows, ...]` as one `[all rows, ...]`. Backward sums over ranks and takes this rank's rows.

    Ranks may hold different numbers of rows, or none. `sizes`, the rows of each rank, saves exchanging them.
    """
    counts = row_counts(tensor, group, sizes)
    # An empty share is often a bare `torch.empty`. It must still lead to a backward pass if the other shares do.
    if sizes is None and 0 in counts and [1] in all_gather_ints([int(tensor.requires_grad)], group):
        tensor = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
    gather, take = _gather_and_take(counts, group)
    return _Collective.apply(tensor, gather, lambda gradient: take(_summed(gradient, group)))


def diff_all_gather(tensor: Tensor, group: ProcessGroup | None = None, sizes: Sequence[int] | None = None) -> Tensor:
    """Every rank's `[rows, ...]` as one `[all rows, ...]`. Backward takes this rank's rows."""
    gather, take = _gather_and_take(row_counts(tensor, group, sizes), group)
    return _Collective.apply(tensor, gather, take)


def diff_scatter(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """This rank's `share` `[rows, ...]` of an `[all rows, ...]` that all ranks hold. Backward gathers."""
    ranks = get_world_size(group)
    shares = [share(len(tensor), rank, ranks) for rank in range(ranks)]
    gather, take = _gather_and_take([rows.stop - rows.start for rows in shares], group)
    return _Collective.apply(tensor, take, gather)


def diff_all_reduce(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """The sum over ranks of `tensor` (any shape, the same on all ranks). Backward passes through."""
    return _Collective.apply(tensor, lambda part: _summed(part, group), torch.clone)


def diff_copy(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """A copy of a `tensor` (any shape) that all ranks hold and each uses differently. Backward sums over ranks."""
    return _Collective.apply(tensor, torch.clone, lambda gradient: _summed(gradient, group))


class _Collective(torch.autograd.Function):
    """A linear map and the map that its gradient takes. Swapping the two gives the higher derivatives."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: LinearMap, backward: LinearMap) -> Tensor:
        ctx.maps = backward, forward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Collective.apply(gradient, *ctx.maps), None, None


def _gather_and_take(sizes: list[int], group: ProcessGroup | None) -> tuple[LinearMap, LinearMap]:
    rank = get_rank(group)
    start = sum(sizes[:rank])
    return lambda rows: all_gather_cat(rows, group, sizes), lambda whole: whole[start : start + sizes[rank]].clone()


def _summed(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    all_reduce(total, group=group)
    return total
