"""Carries out a plan, on the batch's device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from equipart_data.batch import ImageBatch, to_device
from equipart_data.colour import luma, recolour_
from equipart_data.geometry import resample, warp_
from equipart_data.plan import Plan


def render(batch: ImageBatch, plan: Plan, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Returns normalised pictures `[n, len(mean), size, size]`, channels last."""
    device = batch.pixels.device
    out = torch.empty(plan.boxes.shape[1], plan.size, plan.size, len(mean), dtype=dtype, device=device)
    out = out.permute(0, 3, 1, 2)
    if len(out):
        with torch.autocast(device.type, enabled=False):
            render_plain(batch, plan, mean, std, out)
    return out


def render_plain(batch: ImageBatch, plan: Plan, mean: Sequence[float], std: Sequence[float], out: Tensor) -> None:
    """Fills `out`, `[n, len(mean), size, size]`, with PyTorch's own operations."""
    pictures = resample(batch, plan, torch.promote_types(out.dtype, torch.float32))
    if len(mean) == 1:
        pictures = luma(pictures)
    warp_(pictures, plan)
    recolour_(pictures, plan.colour)
    centre, spread = to_device(np.array([mean, std]), out.device, pictures.dtype)[..., None, None]
    out.copy_((pictures - centre).div_(spread))
