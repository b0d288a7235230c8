"""Detecting whether a tensor is channels-last."""

import torch
from torch import Tensor


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The memory format closest to the strides of `tensor` `[B, C, ...]`, which may be a strided view."""
    if tensor.ndim in (4, 5) and tensor.stride(1) == 1 and not tensor.is_contiguous():
        return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format
