"""Batch norm whose statistics are those of all ranks' rows together, on CPU and GPU.

torch's SyncBatchNorm refuses CPU tensors, makes the host wait for the GPU in every layer, and gives a rank with no rows
no gradient for the parameters.
"""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from equipart.distributed.batch_norm_cpu import CpuBatchNorm
from equipart.distributed.batch_norm_cuda import CudaBatchNorm
from equipart.distributed.layout import memory_format_of
from equipart.distributed.state import SharedGroup, is_alone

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
                kind: Any = type(layer)
                plain = kind.forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
                layer.__class__ = GlobalBatchNorm if plain else _redirected(kind)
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
        momentum = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / int(self.num_batches_tracked)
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


@torch._disable_dynamo  # `torch.compiler.disable`, without importing the compiler now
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
    """`F.batch_norm` over the `[rows, channels, ...]` of all ranks. The other tensors are `[channels]`."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
    dtype = torch.promote_types(input.dtype, torch.float32)

    def vector(given: Tensor | None, default: float) -> Tensor:
        return input.new_full(input.shape[1:2], default, dtype=dtype) if given is None else given.to(dtype)

    mean, variance = vector(running_mean, 0), vector(running_var, 1)
    dense = input.contiguous(memory_format=memory_format_of(input))
    function = CudaBatchNorm if input.is_cuda else CpuBatchNorm
    output = function.apply(dense, vector(weight, 1), vector(bias, 0), mean, variance, momentum, eps, group)
    for running, updated in ((running_mean, mean), (running_var, variance)):
        if running is not None and running is not updated:
            running.copy_(updated)
    return output
