"""Global batch norm on GPUs, from the kernels behind torch's SyncBatchNorm.

That layer makes the host wait for the GPU each time, to drop the ranks that have no rows. Here such a rank reports a
count too small to matter, so nothing needs dropping.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from equipart.distributed.layout import memory_format_of
from equipart.distributed.state import get_world_size

_ALMOST_NONE = 1e-30  # The kernel divides by the count so far.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class CudaBatchNorm(torch.autograd.Function):
    """`input` is a dense `[rows, channels, ...]`. The other tensors are `[channels]`, in float32 or float64."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        momentum: float,
        eps: float,
        group: ProcessGroup | None,
    ) -> Tensor:
        channels, ranks = len(weight), get_world_size(group)
        count = input.numel() // channels
        local = torch.batch_norm_stats(input, eps) if count else (torch.zeros_like(weight), torch.ones_like(weight))
        mine = torch.cat([*local, weight.new_full((1,), count or _ALMOST_NONE)])
        table = mine.new_empty(ranks, len(mine))
        _all_gather_flat(table.view(-1), mine, group)
        means, inverse_stds, counts = table[:, :channels], table[:, channels:-1], table[:, -1].contiguous()

        # Fewer than two values in all have no variance, and must leave the estimates alone.
        earlier = [(running, running.clone()) for running in (running_mean, running_var) if count < 2]
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            input, means, inverse_stds, running_mean, running_var, momentum, eps, counts
        )
        for running, before in earlier:
            running.copy_(torch.where(counts.sum() > 1, running, before))

        ctx.save_for_backward(input, weight, mean, inverse_std, counts)
        ctx.group = group
        return torch.batch_norm_elemt(input, weight, bias, mean, inverse_std, eps) if count else torch.empty_like(input)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, counts = ctx.saved_tensors
        known = gradient.contiguous(memory_format=memory_format_of(input)), input, mean, inverse_std, weight
        if input.numel():
            total, centred_total, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*known, True, True, True)
        else:
            total, centred_total, grad_weight, grad_bias = (torch.zeros_like(weight) for _ in range(4))

        grad_input = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([total, centred_total])
            dist.all_reduce(sums, group=ctx.group)
            if input.numel():
                grad_input = torch.batch_norm_backward_elemt(*known, sums[0], sums[1], counts.int())
            else:
                grad_input = torch.empty_like(input)
        return grad_input, grad_weight, grad_bias, None, None, None, None, None
