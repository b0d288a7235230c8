"""torchvision's residual blocks on strips, and networks that cut their own strip from whole images."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from equipart.distributed import share
from equipart.spatial.geometry import Heights, even_heights
from equipart.spatial.layers import Chain, Sharded, SpatialSequential


class Residual(Chain):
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
        return self.fc(torch.flatten(super()._forward(strip, heights), 1))


class FromWholeImages(Sharded):
    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """`[rows, channels, H, W]`, the same on every rank of the chain -> the network's result, also the same."""
        if images.ndim != 4:
            raise ValueError(f"expected images [rows, channels, height, width], got {list(images.shape)}")
        height, rank, shards = images.shape[2], self.exchanger.rank, self.exchanger.shards
        return super().forward(images[:, :, share(height, rank, shards)], even_heights(height, shards))


class WholeImageResNet(FromWholeImages, ShardedResNet):
    pass


class WholeImageSequential(FromWholeImages, SpatialSequential):
    pass
