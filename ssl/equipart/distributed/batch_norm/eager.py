"""Global batch norm outside `torch.compile`: one collective in forward and one in backward, around torch's kernels."""

from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from equipart.distributed.collectives.mailboxes import all_gather_stacked
from equipart.distributed.groups import get_world_size

EMPTY_COUNT = 1e-30  # Not 0, because the kernel divides by the running total of the counts.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The memory format closest to the strides of `tensor` `[B, C, ...]`, which may be a strided view."""
    if tensor.ndim in (4, 5) and tensor.stride(1) == 1 and not tensor.is_contiguous():
        return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


class CpuBatchNorm(torch.autograd.Function):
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
        count, mean, variance = _global_statistics(input, weight.dtype, group)
        if count > 1:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)), momentum)
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.count = max(count, 1)
        ctx.eps = eps
        ctx.group = group
        return _normalize(input, weight, bias, mean, variance, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=memory_format_of(input))
        inverse_std = (variance + ctx.eps).rsqrt_()
        if input.numel():
            _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward.default(
                gradient, input, weight, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
            )
        else:
            grad_weight = torch.zeros_like(mean)
            grad_bias = torch.zeros_like(mean)

        grad_input = None
        if ctx.needs_input_grad[0]:
            # Parameter gradients stay local, as in any layer, but the input gradient needs their sums over ranks.
            local = torch.stack([grad_weight, grad_bias])
            sums = all_gather_stacked(local, ctx.group).sum(0)  # [2, C]
            scale = weight * inverse_std
            slope, offset = sums.mul_(scale).div_(-ctx.count).unbind()
            grad_input = _normalize(input, slope, offset, mean, variance, ctx.eps)
            spatial_ones = [1] * (input.ndim - 2)
            grad_input.addcmul_(gradient, scale.view(-1, *spatial_ones))
        return grad_input, grad_weight, grad_bias, None, None, None, None, None


def _global_statistics(input: Tensor, dtype: torch.dtype, group: ProcessGroup | None) -> tuple[float, Tensor, Tensor]:
    """The count per channel, mean `[C]` and variance `[C]` of all ranks' `[B, C, ...]`."""
    channels = input.shape[1]
    zeros = input.new_zeros(channels, dtype=dtype)
    if input.numel():
        # Dummy running statistics make the kernel return `dtype` for 16-bit input.
        local_mean, local_variance = torch.batch_norm_update_stats(input, zeros, zeros, 0.0)
    else:
        local_mean = zeros
        local_variance = zeros
    local_count = local_mean.new_full((1,), input.numel() // channels)
    gathered = all_gather_stacked(torch.cat([local_mean, local_variance, local_count]), group)  # [ranks, 2C + 1]

    # Combining means and variances, rather than sums of squares, avoids cancellation when the mean is large.
    means, variances, counts = gathered.split_with_sizes([channels, channels, 1], dim=1)
    count = counts.sum().item()
    fractions = counts / max(count, 1)
    mean = (fractions * means).sum(0)
    offsets = means - mean
    variance = variances.addcmul(offsets, offsets).mul_(fractions).sum(0)
    return count, mean, variance


def _normalize(input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """`weight * (input - mean) / sqrt(variance + eps) + bias` in one pass over `[B, C, ...]`."""
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]


@lru_cache(maxsize=256)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[1]`. The layers' counts are the same in nearly every step, and filling one takes a kernel."""
    return torch.full((1,), value, dtype=dtype, device=device)


class CudaBatchNorm(torch.autograd.Function):
    """`CpuBatchNorm` for GPUs, from the kernels behind torch's SyncBatchNorm.

    That layer waits for the GPU in every call, to drop the ranks with an empty shard. Here such a rank reports a
    negligible count, so nothing needs dropping.
    """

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
        local_count = _constant(count or EMPTY_COUNT, weight.dtype, weight.device)
        local = torch.cat([local_mean, local_inverse_std, local_count])
        gathered = local.new_empty(get_world_size(group), len(local))  # [ranks, 2C + 1]
        _all_gather_flat(gathered.view(-1), local, group)
        means = gathered[:, :channels]
        inverse_stds = gathered[:, channels:-1]
        counts = gathered[:, -1]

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
