"""Cropping, resizing and warping in plain PyTorch."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from equipart_data.batch import ImageBatch, put_rows_, to_device
from equipart_data.plan import ELASTIC_GRID, Plan

# Images of like shape are resized together, until their pixels and weights are about this many numbers:
# what a CPU's cache holds, and enough to make a launch worth its while elsewhere.
_CPU_GROUP, _DEVICE_GROUP = 2**19, 2**26
# Where launches cost more than arithmetic, shapes are padded to multiples of this, so that few groups remain.
_CPU_STEP, _DEVICE_STEP = 1, 128


def resample(batch: ImageBatch, plan: Plan, dtype: torch.dtype) -> Tensor:
    """Resizes each box with Pillow's antialiasing filters. Returns `[n, channels, size, size]` in 0..1."""
    device, size, channels = batch.pixels.device, plan.size, batch.channels
    boxes = plan.boxes.reshape(2, 2, -1, len(batch))  # start or extent, axis, view, row
    out = torch.empty(*boxes.shape[2:], channels, size, size, dtype=dtype, device=device)
    for rows, pixels in _groups(batch, size):
        for view, (starts, extents) in zip(out, boxes[..., rows].transpose(2, 0, 1, 3), strict=True):
            # Only the part of the images that the filters reach takes part in the products.
            margin = 2 * np.maximum(np.abs(extents) / size, 1)
            first = (np.minimum(starts, starts + extents) - margin).min(axis=1).clip(0).astype(int)
            last = (np.maximum(starts, starts + extents) + margin).max(axis=1).astype(int) + 1
            window = pixels[:, first[0] : last[0], first[1] : last[1]]
            planes = window.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format)
            count, _, height, width = planes.shape

            axes = np.stack([starts - first[:, None], extents, batch.shapes[rows].T - first[:, None]], axis=1)
            vertical, horizontal = to_device(axes, device, dtype)
            down, across = _weights(vertical, height, plan), _weights(horizontal, width, plan)
            narrow = planes.view(count, channels * height, width) @ across
            put_rows_(view, rows, down.mT[:, None] @ narrow.view(count, channels, height, size))
    return out.flatten(0, 1).div_(255).clamp_(0, 1)


def _groups(batch: ImageBatch, size: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Row numbers `[count]` and their uint8 images `[count, height, width, channels]`, padded below and right."""
    budget, multiple = (_CPU_GROUP, _CPU_STEP) if batch.pixels.is_cpu else (_DEVICE_GROUP, _DEVICE_STEP)
    images = list(batch) if (batch.shapes != batch.shapes[:1]).any() else None
    shape_keys = -(-batch.shapes // multiple) @ (2**32, 1)
    for key in np.unique(shape_keys):
        alike = np.flatnonzero(shape_keys == key)
        height, width = batch.shapes[alike].max(axis=0).tolist()
        step = max(1, budget // (height * width * batch.channels + size * (height + width)))
        for start in range(0, len(alike), step):
            rows = alike[start : start + step]
            if images is None:
                yield rows, batch.pixels.view(-1, height, width, batch.channels)[start : start + step]
            else:
                padded = batch.pixels.new_empty(len(rows), height, width, batch.channels)  # The padding gets no weight.
                for slot, row in zip(padded, rows, strict=True):
                    slot[: batch.shapes[row, 0], : batch.shapes[row, 1]] = images[row]
                yield rows, padded


def _weights(axis: Tensor, length: int, plan: Plan) -> Tensor:
    """`[boxes, length, size]`: how much each source pixel of an axis gives to each output pixel.

    `axis` `[3, boxes]` holds each box's start and extent, and where its image ends.
    """
    start, extent, end = axis[..., None, None]
    step = extent / plan.size
    outputs, inputs = (torch.arange(0.5, n, dtype=axis.dtype, device=axis.device) for n in (plan.size, length))
    sources = torch.where(inputs[:, None] < end, inputs[:, None], 1e9)  # Padding lies beyond every filter's reach.
    distance = (sources - (start + step * outputs)).abs_().div_(step.abs().clamp_(min=1))
    if plan.bicubic:  # Keys' kernel with a = -0.5.
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = -0.5 * (distance - 1) * (2 - distance).clamp_(min=0).square_()
        weights = torch.where(distance < 1, near, far)
    else:
        weights = distance.neg_().add_(1).clamp_(min=0)
    return weights.div_(weights.sum(1, keepdim=True))


def warp_(pictures: Tensor, plan: Plan) -> None:
    """Applies transpositions and warps to `[n, channels, size, size]`. What comes in from outside is black."""
    if plan.transposed is not None and len(plan.transposed):
        chosen = pictures.index_select(0, to_device(plan.transposed, pictures.device))
        put_rows_(pictures, plan.transposed, chosen.mT)
    for span, terms in plan.warps:
        basis = _warp_basis(plan.size, pictures.dtype, pictures.device)
        sources = to_device(terms.transpose(0, 2, 1), pictures.device, pictures.dtype) @ basis
        grid = sources.view(-1, 2, plan.size, plan.size).permute(0, 2, 3, 1).contiguous()
        pictures[span] = F.grid_sample(pictures[span], grid, align_corners=False)


@lru_cache(maxsize=16)
def _warp_basis(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[WARP_TERMS, size * size]`: each pixel's x, its y, 1, and how far it follows each point of the elastic grid."""
    axis = (torch.arange(size, dtype=torch.float64) + 0.5) * 2 / size - 1
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    points = torch.eye(ELASTIC_GRID**2, dtype=torch.float64).view(1, -1, ELASTIC_GRID, ELASTIC_GRID)
    bumps = F.interpolate(points, size=(size, size), mode="bicubic", align_corners=True)[0]
    return torch.cat([torch.stack([x, y, torch.ones_like(x)]), bumps]).flatten(1).to(device, dtype)
