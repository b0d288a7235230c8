"""Global batch norm on GPUs, from the kernels behind torch's SyncBatchNorm.

That layer syncs with the GPU in every call, to drop the ranks with an empty shard. Here such a rank reports a
negligible count, so nothing needs dropping.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from equipart.distributed.groups import get_world_size
from equipart.distributed.memory_format import memory_format_of

EMPTY_COUNT = 1e-30  # Not 0, because the kernel divides by the running total of the counts.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class CudaBatchNorm(torch.autograd.Function):
    """`input` is a dense `[B, C, ...]`. The other tensors are `[C]`, in float32 or float64."""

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
        channels = len(weight)
        count = input.numel() // channels
        if count:
            local_mean, local_inverse_std = torch.batch_norm_stats(input, eps)
        else:
            local_mean = torch.zeros_like(weight)
            local_inverse_std = torch.ones_like(weight)
        local_count = weight.new_full((1,), count or EMPTY_COUNT)
        local = torch.cat([local_mean, local_inverse_std, local_count])
        gathered = local.new_empty(get_world_size(group), len(local))  # [ranks, 2C + 1]
        _all_gather_flat(gathered.view(-1), local, group)
        means = gathered[:, :channels]
        inverse_stds = gathered[:, channels:-1]
        counts = gathered[:, -1].contiguous()

        # With fewer than two values over all ranks there is no variance, so the running statistics are restored.
        backups = []
        if count < 2:
            backups = [(running, running.clone()) for running in (running_mean, running_var)]
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            input, means, inverse_stds, running_mean, running_var, momentum, eps, counts
        )
        for running, backup in backups:
            running.copy_(torch.where(counts.sum() > 1, running, backup))

        ctx.save_for_backward(input, weight, mean, inverse_std, counts)
        ctx.group = group
        if not count:
            return torch.empty_like(input)
        return torch.batch_norm_elemt(input, weight, bias, mean, inverse_std, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, counts = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=memory_format_of(input))
        if input.numel():
            sum_dy, sum_dy_xmu, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
                gradient, input, mean, inverse_std, weight, True, True, True
            )
        else:
            sum_dy = torch.zeros_like(weight)
            sum_dy_xmu = torch.zeros_like(weight)
            grad_weight = torch.zeros_like(weight)
            grad_bias = torch.zeros_like(weight)

        grad_input = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([sum_dy, sum_dy_xmu])
            dist.all_reduce(sums, group=ctx.group)
            if input.numel():
                grad_input = torch.batch_norm_backward_elemt(
                    gradient, input, mean, inverse_std, weight, sums[0], sums[1], counts.int()
                )
            else:
                grad_input = torch.empty_like(input)
        return grad_input, grad_weight, grad_bias, None, None, None, None, None
