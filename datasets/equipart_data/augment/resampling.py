"""Cropping and resizing in PyTorch, as two batched matrix products for each group of views.

A CPU takes images of one shape together, in groups that fit its cache. A GPU is held up by the number of operations
instead, so it takes views of any images together, in groups that are as large as memory allows.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from equipart_data.augment.parameters import ViewParameters
from equipart_data.loading.batch import ImageBatch, index_copy_, to_device

# The pixels and filter weights of a group total about this many elements.
_CPU_GROUP_ELEMENTS = 2**19
_GPU_GROUP_ELEMENTS = 2**27
_FAR_AWAY = 1e9  # a position outside every filter's support


def resample(batch: ImageBatch, params: ViewParameters, dtype: torch.dtype) -> Tensor:
    """Crops and resizes each box with Pillow's antialiasing filters. Returns `[N, C, size, size]` in 0..1."""
    num_views = params.boxes.shape[1]
    out = torch.empty(num_views, batch.channels, params.size, params.size, dtype=dtype, device=batch.pixels.device)
    if out.is_cpu:
        _resample_by_shape(batch, params, out)
    else:
        _resample_by_window(batch, params, out)
    return out.div_(255).clamp_(0, 1)


def _resample_by_shape(batch: ImageBatch, params: ViewParameters, out: Tensor) -> None:
    boxes = params.boxes.reshape(2, 2, -1, len(batch))  # [start or extent, y or x, V, B]
    views = out.unflatten(0, (-1, len(batch)))
    for indices, pixels in _group_by_shape(batch, params.size):
        boxes_by_view = boxes[..., indices].transpose(2, 0, 1, 3)
        for view, (starts, extents) in zip(views, boxes_by_view, strict=True):
            index_copy_(view, indices, _resize_boxes(pixels, starts, extents, params, out.dtype))


def _group_by_shape(batch: ImageBatch, size: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yields batch positions `[G]` and their uint8 images `[G, H, W, C]`."""
    one_shape = (batch.shapes == batch.shapes[:1]).all()
    images = [] if one_shape else list(batch)
    shape_keys = batch.shapes[:, 0] * 2**32 + batch.shapes[:, 1]
    for key in np.unique(shape_keys):
        members = np.flatnonzero(shape_keys == key)
        height, width = batch.shapes[members[0]].tolist()
        elements_per_image = height * width * batch.channels + size * (height + width)
        group_size = max(1, _CPU_GROUP_ELEMENTS // elements_per_image)
        for start in range(0, len(members), group_size):
            indices = members[start : start + group_size]
            if one_shape:
                yield indices, batch.pixels.view(-1, height, width, batch.channels)[start : start + group_size]
            else:
                yield indices, torch.stack([images[index] for index in indices])


def _resize_boxes(
    pixels: Tensor, starts: np.ndarray, extents: np.ndarray, params: ViewParameters, dtype: torch.dtype
) -> Tensor:
    """Resizes one box per image of `pixels` `[G, H, W, C]`, to `[G, C, size, size]` in 0..255.

    `starts` and `extents` are `[2, G]`, y before x.
    """
    window_starts, window_ends = _windows(starts, extents, params.size)
    origin = window_starts.min(axis=1)
    end = window_ends.max(axis=1)
    window = pixels[:, origin[0] : end[0], origin[1] : end[1]]
    window = window.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format)
    G, C, H, W = window.shape

    y_box, x_box = to_device(np.stack([starts - origin[:, None], extents], axis=1), pixels.device, dtype)
    y_weights = _filter_weights(y_box, torch.arange(0.5, H, dtype=dtype), params)
    x_weights = _filter_weights(x_box, torch.arange(0.5, W, dtype=dtype), params)
    resized_in_x = window.view(G, C * H, W) @ x_weights
    return y_weights.mT[:, None] @ resized_in_x.view(G, C, H, params.size)


def _resample_by_window(batch: ImageBatch, params: ViewParameters, out: Tensor) -> None:
    """Groups views by the size of their windows, largest first, so that little of a group is padding."""
    size = params.size
    starts, ends = _windows_in_images(batch, params, np.arange(len(out)))
    sides = (ends - starts).max(axis=0)
    remaining = np.argsort(-sides, kind="stable")
    while len(remaining):
        side = sides[remaining[0]]
        elements_per_view = batch.channels * side * (side + size) + 2 * side * size
        views, remaining = np.split(remaining, [max(1, _GPU_GROUP_ELEMENTS // elements_per_view)])
        index_copy_(out, views, _resize_windows(batch, params, views, out.dtype))


def _resize_windows(batch: ImageBatch, params: ViewParameters, views: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Makes the views numbered `views` `[G]`, as `[G, C, size, size]` in 0..255.

    Each window is padded to the group's H x W with whatever lies next to it in the batch, which gets no weight.
    """
    device = batch.pixels.device
    starts, ends = _windows_in_images(batch, params, views)
    G = len(views)
    C = batch.channels
    H, W = (ends - starts).max(axis=1).tolist()
    origins, row_starts = _locate_windows(batch, views % len(batch), starts, ends)

    box_starts, extents = params.boxes[:, views].reshape(2, 2, G)
    table = to_device(np.stack([box_starts - origins, extents, starts - origins, ends - origins]), device, dtype)
    inputs = torch.arange(0.5, max(H, W), dtype=dtype, device=device)
    is_inside = inputs.clamp(*table[2:, ..., None]) == inputs
    y_weights, x_weights = _filter_weights(table[:2], torch.where(is_inside, inputs, _FAR_AWAY), params)

    row_at = batch.pixels.unfold(0, W * C, C).unflatten(1, (W, C))  # the W pixels from any pixel on, with no copy
    resized = torch.zeros(G, params.size, C * params.size, dtype=dtype, device=device)
    strip_height = max(1, _GPU_GROUP_ELEMENTS // (G * W * C))  # Only a huge window needs several strips.
    for top in range(0, H, strip_height):
        rows = slice(top, min(top + strip_height, H))
        strip = row_at[row_starts[:, rows]].mT.to(dtype, memory_format=torch.contiguous_format)  # [G, rows, C, W]
        strip = strip.view(G, -1, W) @ x_weights[:, :W]
        resized.baddbmm_(y_weights[:, rows].mT, strip.view(G, -1, C * params.size))
    return resized.view(G, params.size, C, params.size).transpose(1, 2)


def _locate_windows(
    batch: ImageBatch, images: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """Places a window of each of `images` `[G]`, padded to the common H x W.

    Returns its top left corner in the image, `[2, G]`, and the pixel of the batch that starts each row, `[G, H]`.
    """
    device = batch.pixels.device
    H, W = (ends - starts).max(axis=1).tolist()
    offsets = batch.offsets()[images] // batch.channels
    widths = batch.shapes[images, 1]
    last_start = len(batch.pixels) // batch.channels - W
    # A window whose last row would run past the end of the batch is padded on the left instead.
    overruns = (offsets + (ends[0] - 1) * widths + starts[1] - last_start).clip(0)
    origins = np.stack([starts[0], starts[1] - overruns])
    first_rows, strides = to_device(np.stack([offsets + origins[0] * widths + origins[1], widths]), device)[..., None]
    return origins, torch.addcmul(first_rows, strides, torch.arange(H, device=device)).clamp_(max=last_start)


def _windows_in_images(batch: ImageBatch, params: ViewParameters, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`_windows` of the views numbered `views` `[G]`, cut off at the ends of their images."""
    starts, ends = _windows(params.boxes[:2, views], params.boxes[2:, views], params.size)
    return starts, np.minimum(ends, batch.shapes[views % len(batch)].T)


def _windows(starts: np.ndarray, extents: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the pixels that each box's filters reach start and end. All arrays are `[2, G]`, y before x."""
    margin = 2 * np.maximum(np.abs(extents) / size, 1)
    ends = starts + extents
    window_starts = (np.minimum(starts, ends) - margin).clip(0).astype(int)
    window_ends = (np.maximum(starts, ends) + margin).astype(int) + 1
    return window_starts, window_ends


def _filter_weights(boxes: Tensor, inputs: Tensor, params: ViewParameters) -> Tensor:
    """The weight of each source pixel in each output pixel along one axis, `[..., L, size]`.

    `boxes` `[2, ...]` holds the starts and extents, and `inputs` `[..., L]` the source pixels' centres.
    """
    start, extent = boxes[..., None, None]
    step = extent / params.size
    outputs = torch.arange(0.5, params.size, dtype=boxes.dtype, device=boxes.device)
    centres = start + step * outputs
    filter_scale = step.abs().clamp_(min=1)  # Downscaling widens the filter, which antialiases.
    distance = (inputs[..., None] - centres).abs_().div_(filter_scale)
    if params.bicubic:  # Keys' kernel with a = -0.5.
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = -0.5 * (distance - 1) * (2 - distance).clamp_(min=0).square_()
        weights = torch.where(distance < 1, near, far)
    else:
        weights = distance.neg_().add_(1).clamp_(min=0)
    return weights.div_(weights.sum(-2, keepdim=True))
