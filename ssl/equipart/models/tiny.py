"""An encoder for images of about 8 to 32 pixels, small enough to train on a CPU."""

from collections.abc import Sequence

from torch import Tensor, nn

from equipart.arguments import Count


class TinyNet(nn.Sequential):
    """3 x 3 convolutions with batch norm: [rows, channels, H, W] -> [rows, widths[-1] * grid**2].

    Pooling to a `grid` rather than a point keeps where a stroke is, which matters in centred images.
    """

    def __init__(
        self,
        channels: int,
        widths: Sequence[Count] = (32, 64, 128),
        strides: Sequence[Count] = (2, 2, 2),
        grid: Count = 2,
    ) -> None:
        if len(widths) != len(strides):
            raise ValueError(f"widths has {len(widths)} layers and strides has {len(strides)}")
        layers: list[nn.Module] = []
        for width, stride in zip(widths, strides, strict=True):
            layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        super().__init__(*layers, nn.AdaptiveAvgPool2d(grid), FlattenCells())


class FlattenCells(nn.Module):
    def forward(self, cells: Tensor) -> Tensor:
        """[rows, channels, H, W] -> [rows, H * W * channels]. `nn.Flatten`'s order makes pooling 7 times as slow."""
        return cells.permute(0, 2, 3, 1).flatten(1)
