"""A copy of the student that trails it by an exponential moving average."""

import copy
import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.models import Network


class Teacher(nn.Module):
    """Its momentum rises from `momentum` to 1 along a cosine."""

    def __init__(self, student: Network, momentum: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(student).requires_grad_(False)
        self.momentum = momentum

    @torch.no_grad()
    def forward(self, large_views: Tensor) -> Tensor:
        """[views, rows, C, H, W] -> embeddings [views, rows, dim]"""
        return self.network([large_views])[1]

    @torch.no_grad()
    def follow(self, student: Network, progress: float) -> float:
        """Move towards `student`, and return by what share of the way. `progress` runs from 0 to 1."""
        rate = (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2
        torch._foreach_lerp_([*self.network.parameters()], [*student.parameters()], rate)
        return rate

    def train(self, mode: bool = True) -> Self:
        """Targets use batch statistics where the student does, but no dropout."""
        super().train(mode)
        for layer in self.modules():
            layer.training = layer.training and isinstance(layer, _BatchNorm)
        return self
