"""Batch norm's `num_batches_tracked`, in one kernel for a whole forward pass instead of one for each layer's call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_NAME = "num_batches_tracked"


def counting_layers(module: nn.Module) -> list[_BatchNorm]:
    """Those that never read their count. A layer without a momentum does."""
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    return [layer for layer in layers if layer.momentum is not None and layer.num_batches_tracked is not None]


@contextmanager
def count_on_host(layers: Sequence[_BatchNorm]) -> Iterator[None]:
    """In this block `layers` count in tensors on the host, which are then added to their own."""
    counters: list[Any] = [layer._buffers[_NAME] for layer in layers]
    calls = torch.zeros(len(layers), dtype=torch.long)
    for layer, stand_in in zip(layers, calls, strict=True):
        layer._buffers[_NAME] = stand_in
    try:
        yield
    finally:
        for layer, counter in zip(layers, counters, strict=True):
            layer._buffers[_NAME] = counter
    if layers:
        torch._foreach_add_(counters, calls.tolist())
