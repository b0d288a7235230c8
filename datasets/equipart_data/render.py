"""Carries out a plan on the batch's device: with Triton kernels, or with PyTorch's own operations."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from equipart_data.batch import ImageBatch, to_device
from equipart_data.colour import luma, recolour_
from equipart_data.geometry import resample, warp_
from equipart_data.plan import SIGMA, Plan
from equipart_data.switch import use_kernels

RESAMPLE_BLOCK, RECOLOUR_BLOCK = 256, 1024  # pixels that a program holds at a time
RESAMPLE_WARPS, RECOLOUR_WARPS = 4, 8


def render(batch: ImageBatch, plan: Plan, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Returns normalised pictures `[n, len(mean), size, size]`, channels last."""
    device = batch.pixels.device
    out = torch.empty(plan.boxes.shape[1], plan.size, plan.size, len(mean), dtype=dtype, device=device)
    out = out.permute(0, 3, 1, 2)
    if len(out):
        with torch.autocast(device.type, enabled=False):
            if use_kernels(device, dtype):
                with torch.cuda.device(device):
                    render_fused(batch, plan, mean, std, out)
            else:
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
    out.copy_(pictures.sub_(centre).div_(spread) if pictures.shape[1] == len(mean) else (pictures - centre) / spread)


def render_fused(batch: ImageBatch, plan: Plan, mean: Sequence[float], std: Sequence[float], out: Tensor) -> None:
    """Fills `out`, `[n, len(mean), size, size]` and channels last, with one copy to the device and two kernels."""
    from equipart_data import kernels  # Triton is not installed everywhere.

    n, size, channels = len(out), plan.size, min(batch.channels, len(mean))
    columns = [plan.boxes, plan.colour, batch.offsets(), batch.shapes.T]
    table = to_device(np.concatenate(columns, axis=None, dtype=np.float64), out.device)
    pictures = torch.empty(n, channels, size, size, dtype=torch.float32, device=out.device)

    programs = n * -(-size * size // RESAMPLE_BLOCK)
    kernels.resample_kernel[programs,](
        *(batch.pixels, table, pictures, n, len(batch)),
        *(size, batch.channels, channels, plan.bicubic, RESAMPLE_BLOCK),
        num_warps=RESAMPLE_WARPS,
    )
    warp_(pictures, plan)
    scratch = torch.empty_like(pictures) if plan.colour[SIGMA].any() else pictures
    repeats = 3 // len(mean)
    kernels.recolour_kernel[n,](
        *(pictures, scratch, table, out, n, *(*mean,) * repeats, *(*std,) * repeats),
        *(size, channels, len(mean), RECOLOUR_BLOCK),
        num_warps=RECOLOUR_WARPS,
    )
