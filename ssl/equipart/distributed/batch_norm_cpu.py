"""Global batch norm on CPUs: one exchange in each direction, and torch's kernels for every pass over the data."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from equipart.distributed.layout import memory_format_of
from equipart.distributed.mailboxes import all_gather_stacked


class CpuBatchNorm(torch.autograd.Function):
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
        count, mean, variance = _global_statistics(input, weight.dtype, group)
        if count > 1:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)), momentum)
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.count, ctx.eps, ctx.group = max(count, 1), eps, group
        return _affine(input, weight, bias, mean, variance, eps)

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
            grad_weight, grad_bias = torch.zeros_like(mean), torch.zeros_like(mean)

        grad_input = None
        if ctx.needs_input_grad[0]:
            # The parameters' gradients stay this rank's own, as for any layer. The input's needs their sums.
            sums = all_gather_stacked(torch.stack([grad_weight, grad_bias]), ctx.group).sum(0)
            scale = weight * inverse_std
            slope, offset = sums.mul_(scale).div_(-ctx.count).unbind()
            grad_input = _affine(input, slope, offset, mean, variance, ctx.eps)
            grad_input.addcmul_(gradient, scale.view(-1, *[1] * (input.ndim - 2)))
        return grad_input, grad_weight, grad_bias, None, None, None, None, None


def _global_statistics(input: Tensor, dtype: torch.dtype, group: ProcessGroup | None) -> tuple[float, Tensor, Tensor]:
    """Over all ranks' `[rows, channels, ...]`: the values per channel, and their mean and variance `[channels]`."""
    channels = input.shape[1]
    mean = variance = input.new_zeros(channels, dtype=dtype)
    if input.numel():
        # Running statistics of this type, here only scratch space, make the kernel answer in it for 16-bit input.
        mean, variance = torch.batch_norm_update_stats(input, mean, variance, 0.0)
    table = all_gather_stacked(torch.cat([mean, variance, mean.new_full((1,), input.numel() // channels)]), group)

    # Combining means and variances, and not sums of squares, avoids cancellation when the mean is large.
    means, variances, counts = table.split_with_sizes([channels, channels, 1], dim=1)
    count = counts.sum().item()
    fractions = counts / max(count, 1)
    mean = (fractions * means).sum(0)
    offsets = means - mean
    return count, mean, variances.addcmul(offsets, offsets).mul_(fractions).sum(0)


def _affine(input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """`weight * (input - mean) / sqrt(variance + eps) + bias` in one pass over `[rows, channels, ...]`."""
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]
