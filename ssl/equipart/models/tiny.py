"""An encoder for images of about 8 to 32 pixels, small enough to train on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equipart.common.validation import Count

_MAX_BATCH_LAST_SIDE = 48  # Larger maps have rows that are long enough.
_MIN_GROUP_SIZE = 16


class TinyNet(nn.Sequential):
    """3 x 3 convolutions with batch norm: `[B, C, H, W]` -> `[B, widths[-1] * grid**2]`.

    Args:
        channels: number of input channels.
        widths: output channels of each layer.
        strides: stride of each layer.
        grid: side of the pooled feature map. Above 1 it keeps coarse position, which matters in centred images.
        fixed_stem: start with fixed DCT filters, so that a short run need not learn edge detectors.
    """

    def __init__(
        self,
        channels: int,
        widths: Sequence[Count] = (32, 64, 128),
        strides: Sequence[Count] = (2, 2, 2),
        grid: Count = 2,
        fixed_stem: bool = False,
    ) -> None:
        if len(widths) != len(strides):
            raise ValueError(f"widths has {len(widths)} layers and strides has {len(strides)}")
        layers: list[nn.Module] = []
        if fixed_stem:
            filters = _dct_filters(channels)
            stem = nn.Conv2d(channels, len(filters), 3, 1, 1, bias=False)
            stem.weight = nn.Parameter(filters, requires_grad=False)
            channels = len(filters)
            # Frequencies are nearly uncorrelated, so giving each the same variance whitens the patches.
            layers += [stem, nn.BatchNorm2d(channels, affine=False), nn.ReLU(True)]
        for width, stride in zip(widths, strides, strict=True):
            layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        super().__init__(*layers, nn.AdaptiveAvgPool2d(grid), FlattenCells())
        self._outline = repr(self)

    def is_as_built(self) -> bool:
        """False if a method has changed or hooked its layers."""
        return repr(self) == self._outline and not any(part._forward_hooks or part._forward_pre_hooks for part in self)


class BatchLastNet(TinyNet):
    """The same network, which trains with its maps laid out as `[groups, H, W, images, C]`.

    oneDNN multiplies one row of a map at a time, and the few pixels in a small map's row leave the processor half idle.
    In this layout a row is one pixel of many images, and a 3-D convolution with a 3 x 3 x 1 kernel gives the same sums.
    """

    def forward(self, images: Tensor) -> Tensor:
        count = len(images)
        fastest = 64 if images.dtype == torch.bfloat16 else 32
        sizes = range(min(fastest, count // 2), _MIN_GROUP_SIZE - 1, -1)  # torch keeps a single group from oneDNN.
        size = next((size for size in sizes if count % size == 0), None)
        is_training = self[1].training  # Of a teacher, only batch norm is.
        if size is None or not is_training or max(images.shape[2:]) > _MAX_BATCH_LAST_SIDE:
            return super().forward(images)
        layers: list[Any] = list(self)
        maps = images.unflatten(0, (-1, size)).movedim(1, -1).contiguous(memory_format=torch.channels_last_3d)
        for conv, norm, relu in zip(layers[:-2:3], layers[1:-2:3], layers[2:-2:3], strict=True):
            maps = nn.functional.conv3d(maps, conv.weight[..., None], None, (*conv.stride, 1), (*conv.padding, 0))
            maps = relu(norm(maps.flatten(2, 3))).view_as(maps)
        # torch's pooling would send its gradient back in another layout.
        maps = maps.movedim(1, -1)
        rows, columns = (_pooling_windows(side, layers[-2].output_size) for side in maps.shape[1:3])
        return torch.cat([maps[:, row, column].mean((1, 2)) for row in rows for column in columns], -1).flatten(0, 1)


def use_batch_last(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Make each `TinyNet` in `module` a `BatchLastNet`, in place, where that is faster. With AVX2 it is slower."""
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if device.type == "cpu" and has_kernels and dtype in (torch.float32, torch.bfloat16):
        for part in module.modules():
            if type(part) is TinyNet and part.is_as_built():
                part.__class__ = BatchLastNet


def _pooling_windows(side: int, cells: int) -> list[slice]:
    """Those of `nn.AdaptiveAvgPool2d`, along one axis."""
    return [slice(cell * side // cells, math.ceil((cell + 1) * side / cells)) for cell in range(cells)]


def _dct_filters(channels: int) -> Tensor:
    """`[filters, C, 3, 3]`: all nine DCT basis functions of luminance, and the low frequencies of two chroma channels.

    Each comes with both signs, so that the ReLU after them loses nothing.
    """
    cosines = nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    colours = cosines if channels == 3 else torch.ones(1, channels)
    filters = torch.einsum("ac,yh,xw->ayxchw", colours, cosines, cosines)  # colour, vertical, horizontal frequency
    kept = [filters[0].flatten(0, 1)]
    if channels == 3:
        kept += [filters[1, :2, :2].flatten(0, 1), filters[2, :2, :2].flatten(0, 1)[:3]]
    positive = torch.cat(kept)
    return torch.cat([positive, -positive])


class FlattenCells(nn.Module):
    def forward(self, cells: Tensor) -> Tensor:
        """`[B, C, H, W]` -> `[B, H * W * C]`. `nn.Flatten`'s order makes pooling 7 times as slow."""
        return cells.permute(0, 2, 3, 1).flatten(1)
