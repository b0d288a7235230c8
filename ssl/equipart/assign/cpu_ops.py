"""Fast allocation, matrix products, argmax and threads on a CPU. On other devices these are the plain operations."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

_MIN_ONEDNN_MULTIPLIES = 2**22
_MIN_HUGE_PAGE_ELEMENTS = 2**20
_CPU_INFO = Path("/proc/cpuinfo")
_IS_AMD = _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()

T = TypeVar("T")


def empty(rows: int, columns: int, like: Tensor) -> Tensor:
    """An uninitialised matrix with the dtype (float32 or float64) and device of `like`."""
    if not like.is_cpu or rows * columns < _MIN_HUGE_PAGE_ELEMENTS:
        return like.new_empty(rows, columns)
    # NumPy asks for huge pages. Page faults on small pages can cost more than the arithmetic.
    return torch.from_numpy(np.empty((rows, columns), f"f{like.element_size()}"))


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs [N, D] @ weight [K, D].T`, as a new contiguous `[N, K]`. That of int8 matrices is int32."""
    if inputs.dtype == torch.int8:
        return torch._int_mm(inputs, weight.T)
    is_large = inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLIES
    if _IS_AMD and inputs.is_cpu and inputs.dtype == torch.float32 and is_large and torch.backends.mkldnn.enabled:
        # oneDNN uses AVX-512 on AMD processors. MKL does not.
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight.contiguous(), None, "none", [], "")
    return torch.mm(inputs, weight.T, out=empty(len(inputs), len(weight), inputs))


def product_rounding(device: torch.device, dim: int) -> float:
    """A bound on the error of `linear` for float32 unit rows, even if the user lets torch multiply in fewer bits."""
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return (dim + 4) * 2**-24 + {"tf32": 2**-9, "bf16": 2**-6}.get(backend.fp32_precision, 0)


@cache
def has_fast_int8() -> bool:
    """Whether int8 products are exact and use VNNI. Without it torch loops, and oneDNN overflows or drops a bit."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
        return False
    extremes = torch.full((256, 128), 127, dtype=torch.int8, device="cpu")
    return bool((linear(extremes, extremes) == 128 * 127**2).all())


def row_maxima(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix.max(1)`: the values and indices, both `[N]`."""
    # NumPy's argmax is vectorised, and ten times as fast as torch's.
    indices = torch.from_numpy(matrix.numpy().argmax(1)) if matrix.is_cpu else matrix.argmax(1)
    return matrix.gather(1, indices[:, None])[:, 0], indices


class Threads:
    """Within this context, torch's threads serve `map`, and each operation keeps to the thread that calls it.

    That also spreads the work of NumPy and Numba, and keeps each thread's intermediate results in its own cache.
    """

    def __enter__(self) -> Self:
        # Once glibc has freed a block this large, it stops handing smaller ones back, to be faulted in again.
        np.empty(31 * 2**20, np.uint8)
        self.count = torch.get_num_threads()
        # OpenMP has a count for each thread, which starts at the number of cores.
        self._pool = ThreadPoolExecutor(self.count, initializer=torch.set_num_threads, initargs=(1,))
        if self.count > 1:
            torch.set_num_threads(1)
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()
        if self.count > 1:
            torch.set_num_threads(self.count)

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """The threads fetch the items themselves, since waking the caller for each result would take a core."""
        queue = iter(list(enumerate(items)))
        results: dict[int, T] = {}

        @torch.inference_mode(torch.is_inference_mode_enabled())  # Only then may it write to the caller's tensors.
        @torch.no_grad()
        def work() -> None:
            try:
                results.update((index, function(item)) for index, item in queue)
            finally:
                list(queue)  # After an error or an interrupt, the others stop too.

        helpers = [self._pool.submit(work) for _ in range(self.count - 1)]
        work()
        for helper in helpers:
            helper.result()
        return [results[index] for index in range(len(results))]
