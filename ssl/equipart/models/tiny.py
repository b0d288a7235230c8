"""An encoder for images of about 8 to 32 pixels, small enough to train on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from equipart.arguments import Count


class TinyNet(nn.Sequential):
    """3 x 3 convolutions with batch norm: [rows, channels, H, W] -> [rows, widths[-1] * grid**2].

    Pooling to a `grid` rather than a point keeps where a stroke is, which matters in centred images. With
    `fixed_stem`, a bank of fixed filters comes first, so that a short run need not learn edges.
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
    """[filters, channels, 3, 3]: all nine cosines of the brightness, and the coarse ones of two colour differences.

    Each comes with both signs, so that the ReLU after them loses nothing.
    """
    cosines = nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    colours = cosines if channels == 3 else torch.ones(1, channels)
    filters = torch.einsum("ac,yh,xw->ayxchw", colours, cosines, cosines)  # colour, vertical, horizontal frequency
    kept = [filters[0].flatten(0, 1)]
    if channels == 3:
        kept += [filters[1, :2, :2].flatten(0, 1), filters[2, :2, :2].flatten(0, 1)[:3]]
    return torch.cat([*kept, *(-part for part in kept)])


class FlattenCells(nn.Module):
    def forward(self, cells: Tensor) -> Tensor:
        """[rows, channels, H, W] -> [rows, H * W * channels]. `nn.Flatten`'s order makes pooling 7 times as slow."""
        return cells.permute(0, 2, 3, 1).flatten(1)
