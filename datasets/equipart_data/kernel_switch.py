"""The switch for Triton kernels, shared by the augmentations and equipart's assignments."""

import os
import warnings
from functools import cache

import torch


def use_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to use the kernels. They need EQUIPART_KERNELS=1, because they have run only in Triton's interpreter."""
    enabled = os.environ.get("EQUIPART_KERNELS") == "1"
    return enabled and device.type == "cuda" and dtype != torch.float64 and _runs_triton(device)


@cache
def _runs_triton(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        warnings.warn("Triton kernels are not used: they need an NVIDIA GPU, Ampere or later", stacklevel=3)
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # Needs a C compiler, which slim containers lack.
    except Exception as error:
        warnings.warn(f"Triton kernels are not used: {error}", stacklevel=3)
        return False
    return True
