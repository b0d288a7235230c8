"""Number formats, and copies to the device that do not stall it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

PrecisionName = Literal["auto", "bf16", "fp16", "fp32", "fp64"]


@dataclass(frozen=True)
class Precision:
    device: torch.device
    compute: torch.dtype  # of images and activations

    @classmethod
    def choose(cls, name: PrecisionName, device: torch.device) -> "Precision":
        if name == "auto" and device.type == "cuda":
            name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        formats = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
        return cls(device, formats.get(name, torch.float32))

    @property
    def weights(self) -> torch.dtype:
        """Of parameters, embeddings and losses."""
        return torch.promote_types(self.compute, torch.float32)

    def autocast(self) -> torch.autocast:
        mixed = self.compute != self.weights
        return torch.autocast(self.device.type, self.compute if mixed else None, enabled=mixed)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host values of any shape to `device`. From unpinned memory, the copy would wait for all queued work."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
