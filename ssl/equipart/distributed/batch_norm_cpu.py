"""Global batch norm on CPUs: one all-gather in forward and one in backward, around torch's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from equipart.distributed.mailboxes import all_gather_stacked
from equipart.distributed.memory_format import memory_format_of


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
