"""Mixed precision, and host-to-device copies that do not stall the device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equipart.common.schema import PrecisionName

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}


@dataclass(frozen=True)
class Precision:
    device: torch.device
    compute: torch.dtype  # of images and activations

    @classmethod
    def choose(cls, name: PrecisionName, device: torch.device) -> "Precision":
        if name == "auto":
            name = fastest_precision(device)
        return cls(device, _DTYPES[name])

    @property
    def name(self) -> str:
        return next(name for name, dtype in _DTYPES.items() if dtype == self.compute)

    @property
    def weights(self) -> torch.dtype:
        """The dtype of parameters, embeddings and losses."""
        return torch.promote_types(self.compute, torch.float32)

    def autocast(self) -> torch.autocast:
        mixed = self.compute != self.weights
        return torch.autocast(self.device.type, self.compute if mixed else None, enabled=mixed)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Convolve in true float32. cuDNN's default TF32 keeps 10 bits, and its kernels change with the batch size."""
    was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


def fastest_precision(device: torch.device) -> PrecisionName:
    if has_fast_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("AVX512_CORE", "AVX512_CORE_VNNI"):  # It would emulate.
        return False
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host values of any shape to `device`. From unpinned memory, the copy would wait for all queued work."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
