"""Renders views from their parameters on the batch's device, with PyTorch operations or Triton kernels."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from equipart_data.augment.colour import luma, recolour_
from equipart_data.augment.parameters import BLUR_SIGMA, ELASTIC_GRID, ViewParameters
from equipart_data.augment.resampling import resample
from equipart_data.errors import DataError
from equipart_data.kernel_switch import use_kernels
from equipart_data.loading.batch import ImageBatch, index_copy_, to_device

_KERNEL_CHANNELS = {1, 3}
# Launch settings of the kernels. A block is the number of pixels that a program processes at a time.
_RESAMPLE_BLOCK = 256
_RESAMPLE_WARPS = 4
_RECOLOUR_BLOCK = 1024
_RECOLOUR_WARPS = 8


def render(
    batch: ImageBatch, params: ViewParameters, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype
) -> Tensor:
    """Returns normalised views `[N, C, H, W]` in channels-last format, with C = `len(mean)`."""
    if batch.channels != len(mean) and 1 not in (batch.channels, len(mean)):
        raise DataError(f"the images have {batch.channels} channels, but the encoder's mean and std have {len(mean)}")
    device = batch.pixels.device
    num_views = params.boxes.shape[1]
    out = torch.empty(num_views, params.size, params.size, len(mean), dtype=dtype, device=device)
    out = out.permute(0, 3, 1, 2)
    if num_views == 0:
        return out
    with torch.autocast(device.type, enabled=False):
        if {batch.channels, len(mean)} <= _KERNEL_CHANNELS and use_kernels(device, dtype):
            with torch.cuda.device(device):
                render_triton(batch, params, mean, std, out)
        else:
            _render_torch(batch, params, mean, std, out)
    return out


def _render_torch(
    batch: ImageBatch, params: ViewParameters, mean: Sequence[float], std: Sequence[float], out: Tensor
) -> None:
    """Fills `out` `[N, C, H, W]` with PyTorch operations."""
    views = resample(batch, params, torch.promote_types(out.dtype, torch.float32))
    if len(mean) == 1:
        views = luma(views)
    _warp_(views, params)
    recolour_(views, params.colour)
    channel_mean, channel_std = to_device(np.array([mean, std]), out.device, views.dtype)[..., None, None]
    if views.shape[1] == len(mean):
        out.copy_(views.sub_(channel_mean).div_(channel_std))
    else:  # Grey is broadcast to all channels, which cannot be done in place.
        out.copy_((views - channel_mean) / channel_std)


def render_triton(
    batch: ImageBatch, params: ViewParameters, mean: Sequence[float], std: Sequence[float], out: Tensor
) -> None:
    """Fills channels-last `out` `[N, C, H, W]` with one host-to-device copy and two kernels."""
    from equipart_data.augment import kernels  # Triton is not installed everywhere.

    num_views = len(out)
    size = params.size
    channels = min(batch.channels, len(mean))
    table_parts = [params.boxes, params.colour, batch.offsets(), batch.shapes.T]
    table = to_device(np.concatenate(table_parts, axis=None, dtype=np.float64), out.device)
    views = torch.empty(num_views, channels, size, size, dtype=torch.float32, device=out.device)

    blocks_per_view = math.ceil(size * size / _RESAMPLE_BLOCK)
    kernels.resample_kernel[(num_views * blocks_per_view,)](
        batch.pixels,
        table,
        views,
        num_views,
        len(batch),
        SIZE=size,
        SOURCE_CHANNELS=batch.channels,
        CHANNELS=channels,
        BICUBIC=params.bicubic,
        BLOCK=_RESAMPLE_BLOCK,
        num_warps=_RESAMPLE_WARPS,
    )
    _warp_(views, params)

    scratch = torch.empty_like(views) if params.colour[BLUR_SIGMA].any() else views  # Only the blur writes to it.
    repeats = 3 // len(mean)
    rgb_mean = list(mean) * repeats
    rgb_std = list(std) * repeats
    kernels.recolour_kernel[(num_views,)](
        views,
        scratch,
        table,
        out,
        num_views,
        *rgb_mean,
        *rgb_std,
        SIZE=size,
        CHANNELS=channels,
        OUT_CHANNELS=len(mean),
        BLOCK=_RECOLOUR_BLOCK,
        num_warps=_RECOLOUR_WARPS,
    )


def _warp_(views: Tensor, params: ViewParameters) -> None:
    """Transposes and warps `views` `[N, C, H, W]` in place. Pixels from outside a view are black."""
    if params.transposed is not None and len(params.transposed):
        selected = views.index_select(0, to_device(params.transposed, views.device))
        index_copy_(views, params.transposed, selected.mT)
    for span, coefficients in params.warps:
        basis = _warp_basis(params.size, views.dtype, views.device)
        sources = to_device(coefficients.transpose(0, 2, 1), views.device, views.dtype) @ basis
        grid = sources.view(-1, 2, params.size, params.size).permute(0, 2, 3, 1).contiguous()
        views[span] = F.grid_sample(views[span], grid, align_corners=False)


@lru_cache(maxsize=16)
def _warp_basis(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[WARP_TERMS, size * size]`: each pixel's x, its y, 1, and its bicubic weight for each elastic control point."""
    axis = (torch.arange(size, dtype=torch.float64) + 0.5) * 2 / size - 1
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    affine = torch.stack([x, y, torch.ones_like(x)])
    control_points = torch.eye(ELASTIC_GRID**2, dtype=torch.float64).view(1, -1, ELASTIC_GRID, ELASTIC_GRID)
    elastic = F.interpolate(control_points, size=(size, size), mode="bicubic", align_corners=True)[0]
    return to_device(torch.cat([affine, elastic]).flatten(1).numpy(), device, dtype)
