"""Transposes, and affine and elastic warps, of views that have their final size."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from equipart_data.augment.parameters import ELASTIC_GRID, ViewParameters
from equipart_data.loading.batch import index_copy_, to_device


def warp_(views: Tensor, params: ViewParameters) -> None:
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
