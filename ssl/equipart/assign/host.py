"""The quickest ways to allocate, multiply and find maxima on a CPU."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LARGE_PRODUCT = 2**24
_CPU_INFO = Path("/proc/cpuinfo")
_IS_AMD = _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


def empty(rows: int, columns: int, like: Tensor) -> Tensor:
    """A matrix with the dtype and device of `like`, which is float32 or float64."""
    if not like.is_cpu or rows * columns < 2**20:
        return like.new_empty(rows, columns)
    # NumPy asks for huge pages. Touching small ones for the first time can cost more than the work done on them.
    return torch.from_numpy(np.empty((rows, columns), f"f{like.element_size()}"))


def product(rows: Tensor, others: Tensor) -> Tensor:
    """`rows [n, D] @ others [K, D].T`, as a new contiguous matrix."""
    if _suits_onednn(rows, others):
        return _by_onednn(rows, others).contiguous()
    return torch.mm(rows, others.T, out=empty(len(rows), len(others), rows))


def products(rows: Tensor, others: Tensor, scratch: Tensor) -> Tensor:
    """The same, but it may overwrite the flat `scratch [n * K or more]`.

    A new matrix for each block of a long loop would be new pages too, and take half as long again.
    """
    if _suits_onednn(rows, others):
        return _by_onednn(rows, others)
    return torch.mm(rows, others.T, out=scratch[: len(rows) * len(others)].view(len(rows), len(others)))


def _suits_onednn(rows: Tensor, others: Tensor) -> bool:
    is_large = rows.is_cpu and rows.dtype == torch.float32 and rows.numel() * len(others) >= _LARGE_PRODUCT
    return is_large and _IS_AMD


def _by_onednn(rows: Tensor, others: Tensor) -> Tensor:
    """A channels-last 1 x 1 convolution goes to oneDNN, which uses AVX-512 on AMD's processors too. MKL does not."""
    with torch.autocast("cpu", enabled=False):
        return F.conv2d(rows[None, :, None].permute(0, 3, 1, 2), others[:, :, None, None])[0, :, :, 0].T


def row_maxima(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix.max(1)`: the values and places `[n]`."""
    # NumPy's argmax is vectorised, and ten times as fast as torch's.
    places = torch.from_numpy(matrix.numpy().argmax(1)) if matrix.is_cpu else matrix.argmax(1)
    return matrix.gather(1, places[:, None])[:, 0], places
