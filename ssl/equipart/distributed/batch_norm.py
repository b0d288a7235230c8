"""Batch norm whose statistics are those of all ranks' rows together, on CPU and GPU.

torch's SyncBatchNorm refuses CPU tensors, makes the host wait for the GPU in every layer, and gives a rank with no rows
no gradient. This one takes one collective in each direction and leaves the passes over the data to torch's kernels.
"""

import functools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from equipart.distributed.state import SharedGroup, get_world_size, is_alone

Module = TypeVar("Module", bound=nn.Module)


def convert_batch_norm(module: Module, group: ProcessGroup | None = None) -> Module:
    """Make every batch norm in `module` use the statistics of the whole group, in place, and return `module`.

    Parameters, buffers and state_dict keys stay as they are. A group of one rank keeps torch's layers.
    """
    if is_alone(group):
        return module
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            if not isinstance(layer, GlobalBatchNorm | _Redirected):
                plain = type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
                layer.__class__ = GlobalBatchNorm if plain else _redirected(type(layer))
            layer.ranks = SharedGroup(group)  # type: ignore[assignment]
    return module


class GlobalBatchNorm(_BatchNorm):
    """What `convert_batch_norm` turns torch's layers into. Takes `[rows, channels, ...]`; rows may be 0."""

    ranks: SharedGroup

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(f"expected [rows, {self.num_features}, ...], got {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum: Tensor | float = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = self.num_batches_tracked.double().reciprocal()
        running = self.running_mean, self.running_var
        from_batch = self.training or self.running_mean is None
        return _batch_norm(self.ranks.group, input, *running, self.weight, self.bias, from_batch, momentum, self.eps)


class _Redirected(nn.Module):
    """Keeps a subclass's own forward method (timm's applies an activation too) and redirects its `F.batch_norm`."""

    ranks: SharedGroup

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(self.ranks.group):
            return super().forward(*args, **kwargs)


@functools.cache
def _redirected(kind: type[nn.Module]) -> type[Any]:
    return type(f"Global{kind.__name__}", (_Redirected, kind), {})


class _Redirect(TorchFunctionMode):
    def __init__(self, group: ProcessGroup | None) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return _batch_norm(self.group, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _batch_norm(
    group: ProcessGroup | None,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: Tensor | float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` over the `[rows, channels, ...]` of all ranks. The other tensors are `[channels]`."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
    input = input.contiguous(memory_format=memory_format_of(input))
    with torch.no_grad():
        count, mean, variance = _global_statistics(input, group)
        if running_mean is not None and running_var is not None:
            # Fewer than two values have no variance, so they leave the estimates alone.
            step = (count > 1).to(running_mean.dtype) * momentum
            running_mean.lerp_(mean.to(step.dtype), step)
            running_var.lerp_((variance * (count / (count - 1).clamp_(min=1))).to(step.dtype), step)
    weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
    bias = None if bias is None else bias.to(mean.dtype)
    return _Normalize.apply(input, weight, bias, count, mean, variance, eps, group)


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The dense layout that is nearest to that of `[rows, channels, ...]`, which may be a strided view."""
    if tensor.ndim in (4, 5) and tensor.stride(1) == 1 and not tensor.is_contiguous():
        return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _global_statistics(input: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """Over all ranks' `[rows, channels, ...]`: values per channel `[1]`, mean and biased variance `[channels]`."""
    channels = input.shape[1]
    mine = input.new_zeros(2 * channels + 1, dtype=torch.promote_types(input.dtype, torch.float32))
    if input.numel():
        # The running statistics are scratch space. Their type makes the kernel answer in float32 for 16-bit input.
        mean, variance = torch.batch_norm_update_stats(input, mine[:channels], mine[channels:-1], 0.0)
        mine = torch.cat([mean, variance, mean.new_full((1,), input.numel() // channels)])
    table = mine.new_empty(get_world_size(group), len(mine))
    dist.all_gather(list(table), mine, group)

    # Combining means and variances, and not sums of squares, avoids cancellation when the mean is large.
    means, variances, counts = table.split([channels, channels, 1], dim=1)
    count = counts.sum(0).clamp_(min=1)
    fractions = counts / count
    mean = (fractions * means).sum(0)
    offsets = means - mean
    return count, mean, (fractions * variances.addcmul(offsets, offsets)).sum(0)


class _Normalize(torch.autograd.Function):
    """Normalises `[rows, channels, ...]` by its global statistics `[channels]`, and differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        group: ProcessGroup | None,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, count, mean, variance)
        ctx.eps, ctx.group = eps, group
        return _affine(input, weight, bias, mean, variance, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, count, mean, variance = ctx.saved_tensors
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
            sums = torch.stack([grad_weight, grad_bias])
            dist.all_reduce(sums, group=ctx.group)
            scale = weight * inverse_std
            slope, offset = sums * (scale / -count)
            grad_input = _affine(input, slope, offset, mean, variance, ctx.eps)
            grad_input.addcmul_(gradient, scale.view(-1, *[1] * (input.ndim - 2)))
        return grad_input, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, None, None, None, None, None


def _affine(input: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """`weight * (input - mean) / sqrt(variance + eps) + bias` in one pass over `[rows, channels, ...]`."""
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]
