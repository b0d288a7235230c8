"""torchvision's residual blocks on strips, and networks that take their own strip from whole images."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from equipart.distributed import share
from equipart.spatial.geometry import Heights, even_heights
from equipart.spatial.layers import Chain, Sharded, SpatialSequential


class Residual(Chain):
    """A residual block. `_layers` is its main branch."""

    relu: nn.ReLU
    downsample: nn.Module | None

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        output = super()._forward(strip, heights)
        if isinstance(self.downsample, Sharded):
            strip = self.downsample(strip, heights)
        elif self.downsample is not None:
            strip = self.downsample(strip)
        return self.relu(output.add_(strip))


class ShardedBasicBlock(Residual, BasicBlock):
    def _layers(self) -> Iterable[Any]:
        return self.conv1, self.bn1, self.relu, self.conv2, self.bn2


class ShardedBottleneck(Residual, Bottleneck):
    def _layers(self) -> Iterable[Any]:
        return self.conv1, self.bn1, self.relu, self.conv2, self.bn2, self.relu, self.conv3, self.bn3


class ShardedResNet(Chain, ResNet):
    fc: nn.Module

    def _layers(self) -> Iterable[Any]:
        stem = self.conv1, self.bn1, self.relu, self.maxpool
        return *stem, self.layer1, self.layer2, self.layer3, self.layer4, self.avgpool

    def _forward(self, strip: Tensor, heights: Heights) -> Tensor:
        pooled = super()._forward(strip, heights)
        return self.fc(torch.flatten(pooled, 1))


class FromWholeImages(Sharded):
    """A network that takes whole images and slices out this rank's strip."""

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """Map `[B, C, H, W]` to the network's output. Both are the same on all ranks of the group."""
        if images.ndim != 4:
            raise ValueError(f"expected images [B, C, H, W], got {list(images.shape)}")
        height = images.shape[2]
        shards = self.exchanger.shards
        strip = images[:, :, share(height, self.exchanger.rank, shards)]
        return super().forward(strip, even_heights(height, shards))


class WholeImageResNet(FromWholeImages, ShardedResNet):
    pass


class WholeImageSequential(FromWholeImages, SpatialSequential):
    pass
