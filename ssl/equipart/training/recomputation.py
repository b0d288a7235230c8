"""`train.activation_checkpointing`: each block keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from equipart.models.blocks import find_blocks
from equipart.models.drop_path import draws


def recompute_blocks(backbone: nn.Module) -> None:
    """In place, and without a wrapper module, which would rename the weights."""
    for block in find_blocks(backbone) or [backbone]:
        block.forward = partial(_checkpointed, block.forward)


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """For passes that must leave no trace in batch norm's buffers, such as the recomputation in a backward pass."""
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    buffers = [buffer for layer in layers for buffer in layer.buffers()]
    saved = [buffer.clone() for buffer in buffers]
    yield
    for buffer, values in zip(buffers, saved, strict=True):
        buffer.copy_(values)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    keys, count = draws.keys, draws.count

    def with_the_same_draws(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # A compiled graph repeats its own operations.
            draws.keys, draws.count = keys, count
        return forward(*args, **kwargs)

    return checkpoint(with_the_same_draws, *args, use_reentrant=False, **kwargs)
