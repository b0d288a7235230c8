"""An encoder for images of about 8 to 32 pixels, small enough to train on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from equipart.common.validation import Count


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
