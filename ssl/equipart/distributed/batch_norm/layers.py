"""Synchronised batch norm on CPU and GPU, with uneven or empty shards.

torch's SyncBatchNorm rejects CPU tensors, syncs with the GPU in every layer, and gives a rank with an empty shard no
parameter gradients.
"""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from equipart.distributed.batch_norm.eager import CpuBatchNorm, CudaBatchNorm, memory_format_of
from equipart.distributed.batch_norm.traced import traced_batch_norm
from equipart.distributed.groups import SharedGroup, get_rank, get_world_size, is_alone, new_group

Module = TypeVar("Module", bound=nn.Module)


def convert_batch_norm(module: Module, group: ProcessGroup | None = None) -> Module:
    """Make every batch norm in `module` use the statistics of all ranks, in place.

    Parameters, buffers and state_dict keys do not change. A group of one rank keeps torch's layers.

    Args:
        module: Any module, or a batch norm itself.
        group: The ranks that share their statistics. None means all ranks.

    Returns:
        `module`.
    """
    if is_alone(group):
        return module
    for layer in module.modules():
        if not isinstance(layer, _BatchNorm):
            continue
        if not isinstance(layer, GlobalBatchNorm | _RedirectMixin):
            layer_class: Any = type(layer)
            has_stock_forward = layer_class.forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
            layer.__class__ = GlobalBatchNorm if has_stock_forward else _make_redirected_class(layer_class)
        layer.ranks = SharedGroup(group)  # type: ignore[assignment]
    return module


def batch_norm_group(size: int) -> ProcessGroup | None:
    """This rank's group of `size` consecutive ranks, of which the last may be smaller. Every rank must call it."""
    ranks = range(get_world_size())
    if size >= len(ranks):
        return None
    groups = [new_group(ranks[first : first + size]) for first in ranks[::size]]
    return groups[get_rank() // size]


class GlobalBatchNorm(_BatchNorm):
    """The class that `convert_batch_norm` gives torch's layers. Takes `[B, C, ...]`, where B may be 0."""

    ranks: SharedGroup

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(f"expected [B, {self.num_features}, ...], got {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / int(self.num_batches_tracked)
        use_batch_stats = self.training or self.running_mean is None
        return _batch_norm(
            self.ranks.group,
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            use_batch_stats,
            momentum,
            self.eps,
        )


class _RedirectMixin(nn.Module):
    """Keeps a subclass's own forward method (timm's applies an activation too) and redirects its `F.batch_norm`."""

    ranks: SharedGroup

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _RedirectMode(self.ranks.group):
            return super().forward(*args, **kwargs)


@functools.cache
def _make_redirected_class(layer_class: type[nn.Module]) -> type[Any]:
    return type(f"Global{layer_class.__name__}", (_RedirectMixin, layer_class), {})


class _RedirectMode(TorchFunctionMode):
    """Replaces `F.batch_norm` with `_batch_norm`."""

    def __init__(self, group: ProcessGroup | None) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            return _batch_norm(self.group, *args, **kwargs)
        return func(*args, **kwargs)


def _batch_norm(
    group: ProcessGroup | None,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` over the `[B, C, ...]` inputs of all ranks. The other tensors are `[C]`."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
    dtype = torch.promote_types(input.dtype, torch.float32)

    def cast_or_fill(tensor: Tensor | None, default: float) -> Tensor:
        if tensor is None:
            return input.new_full((input.shape[1],), default, dtype=dtype)
        return tensor.to(dtype)

    weight = cast_or_fill(weight, 1)
    bias = cast_or_fill(bias, 0)
    mean = cast_or_fill(running_mean, 0)
    variance = cast_or_fill(running_var, 1)
    if torch.compiler.is_compiling():
        output = traced_batch_norm(input, weight, bias, mean, variance, momentum, eps, group)
    else:
        dense = input.contiguous(memory_format=memory_format_of(input))
        function = CudaBatchNorm if input.is_cuda else CpuBatchNorm
        output = function.apply(dense, weight, bias, mean, variance, momentum, eps, group)
    for running, updated in ((running_mean, mean), (running_var, variance)):
        if running is not None and running is not updated:
            running.copy_(updated)  # The cast made a copy.
    return output
