"""Global batch norm in plain operations and functional collectives, which `torch.compile` fuses into one graph.

The ranks exchange the same values as in `CudaBatchNorm`, so a GPU that falls back to eager mode stays in step.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.batch_norm.eager import EMPTY_COUNT

_collectives = torch.ops._c10d_functional  # The compiler keeps these in the order in which they are called.


def traced_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    group: ProcessGroup | None,
) -> Tensor:
    """`input` is `[B, C, ...]`. The other tensors are `[C]`, in float32 or float64."""
    group = dist.group.WORLD if group is None else group
    assert group is not None
    count, mean, variance = _global_statistics(input.detach().to(weight.dtype), eps, group)
    for running, latest in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        running.copy_(torch.where(count > 1, running.lerp(latest, momentum), running))
    return _Normalize.apply(input, weight, bias, mean, (variance + eps).rsqrt(), count, group.group_name)


def _global_statistics(input: Tensor, eps: float, group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """The count per channel `[]`, mean `[C]` and variance `[C]` of all ranks' `[B, C, ...]`."""
    channels = input.shape[1]
    if input.numel():
        local_variance, local_mean = torch.var_mean(input, _all_but_channels(input), correction=0)
    else:
        local_mean = input.new_zeros(channels)
        local_variance = input.new_ones(channels)
    local_count = input.new_full((1,), input.numel() // channels or EMPTY_COUNT)
    local = torch.cat([local_mean, (local_variance + eps).rsqrt(), local_count])
    gathered = _collectives.wait_tensor(_collectives.all_gather_into_tensor(local, group.size(), group.group_name))

    means, inverse_stds, counts = gathered.view(-1, len(local)).split([channels, channels, 1], dim=1)
    variances = (inverse_stds**-2 - eps).clamp(min=0)
    count = counts.sum()
    fractions = counts / count
    mean = (fractions * means).sum(0)
    variance = (fractions * (variances + (means - mean) ** 2)).sum(0)
    return count, mean, variance


class _Normalize(torch.autograd.Function):
    """Normalises `input [B, C, ...]`. Its gradient accounts for how `mean` and `inverse_std` depend on all ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        count: Tensor,
        group_name: str,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, inverse_std, count)
        ctx.group_name = group_name
        centred = input - _expand(mean, input)
        output = centred * _expand(weight * inverse_std, input) + _expand(bias, input)
        # If the cast returned `output` itself, torch 2.11's compiler would pass zeros to `backward`.
        return output.to(input.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, count = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        centred = input - _expand(mean, input)
        sum_dy = gradient.sum(_all_but_channels(input))
        sum_dy_xmu = (gradient * centred).sum(_all_but_channels(input))

        grad_input = None
        if ctx.needs_input_grad[0]:
            # Not `stack`: Inductor would keep both sums in the stacked buffer, which the all-reduce then overwrites.
            is_first_row = torch.arange(2, device=input.device)[:, None] == 0
            sums = _collectives.all_reduce(torch.where(is_first_row, sum_dy, sum_dy_xmu), "sum", ctx.group_name)
            mean_dy, mean_dy_xmu = _collectives.wait_tensor(sums) / count
            projected = gradient - _expand(mean_dy, input) - centred * _expand(mean_dy_xmu * inverse_std**2, input)
            grad_input = (projected * _expand(weight * inverse_std, input)).to(input.dtype)
        return grad_input, sum_dy_xmu * inverse_std, sum_dy, None, None, None, None


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.ndim)]


def _expand(per_channel: Tensor, input: Tensor) -> Tensor:
    """View `[C]` so that it broadcasts against `input [B, C, ...]`."""
    return per_channel.view(-1, *[1] * (input.ndim - 2))
