"""Fast allocation, matrix products and argmax on a CPU. On other devices these are the plain torch operations."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_ONEDNN_MULTIPLIES = 2**24
_MIN_HUGE_PAGE_ELEMENTS = 2**20
_CPU_INFO = Path("/proc/cpuinfo")
_IS_AMD = _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


def empty(rows: int, columns: int, like: Tensor) -> Tensor:
    """An uninitialised matrix with the dtype (float32 or float64) and device of `like`."""
    if not like.is_cpu or rows * columns < _MIN_HUGE_PAGE_ELEMENTS:
        return like.new_empty(rows, columns)
    # NumPy asks for huge pages. Page faults on small pages can cost more than the arithmetic.
    return torch.from_numpy(np.empty((rows, columns), f"f{like.element_size()}"))


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs [N, D] @ weight [K, D].T`, as a new contiguous `[N, K]`."""
    if _use_onednn(inputs, weight):
        return _onednn_linear(inputs, weight).contiguous()
    return torch.mm(inputs, weight.T, out=empty(len(inputs), len(weight), inputs))


def linear_into(inputs: Tensor, weight: Tensor, scratch: Tensor) -> Tensor:
    """Like `linear`, but the result may be a view of `scratch`, a flat buffer of at least N * K elements.

    Allocating for each block of a long loop would fault in new pages, and take 1.5 times as long.
    """
    if _use_onednn(inputs, weight):
        return _onednn_linear(inputs, weight)
    out = scratch[: len(inputs) * len(weight)].view(len(inputs), len(weight))
    return torch.mm(inputs, weight.T, out=out)


def _use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    is_large = inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLIES
    return _IS_AMD and inputs.is_cpu and inputs.dtype == torch.float32 and is_large


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """A channels-last 1 x 1 convolution runs in oneDNN, which uses AVX-512 on AMD processors. MKL does not."""
    image = inputs[None, :, None].permute(0, 3, 1, 2)  # [1, D, N, 1]
    with torch.autocast("cpu", enabled=False):
        return F.conv2d(image, weight[:, :, None, None])[0, :, :, 0].T


def row_maxima(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix.max(1)`: the values and indices, both `[N]`."""
    # NumPy's argmax is vectorised, and ten times as fast as torch's.
    indices = torch.from_numpy(matrix.numpy().argmax(1)) if matrix.is_cpu else matrix.argmax(1)
    return matrix.gather(1, indices[:, None])[:, 0], indices
