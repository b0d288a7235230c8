"""The EMA teacher of DINO and ProPos."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.distributed.shards import local_part
from equipart.errors import InputError
from equipart.models import Network


class Teacher(nn.Module):
    """A copy of the student whose parameters are an exponential moving average (EMA) of the student's.

    Args:
        student: the network to copy.
        momentum: initial EMA momentum. It rises to 1 on a cosine schedule.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "follow"):
            raise InputError(f"{cls.__name__}.follow would never be called; rename it to ema_update")

    def __init__(self, student: Network, momentum: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(student).requires_grad_(False)
        self.momentum = momentum

    @torch.no_grad()
    def forward(self, large_views: Tensor) -> Tensor:
        """Embed images, without gradients.

        Args:
            large_views: the global views, `[V, B, C, H, W]`.

        Returns:
            L2-normalised embeddings, `[V, B, D]`.
        """
        _, embeddings = self.network([large_views])
        return embeddings

    @torch.no_grad()
    def ema_update(self, student: Network, progress: float) -> float:
        """Move the teacher's parameters towards the student's.

        Args:
            student: the network that was copied.
            progress: fraction of the run that is done, from 0 to 1.

        Returns:
            The student's weight in this update, which is one minus the current momentum.
        """
        weight = (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2
        averages = [local_part(parameter) for parameter in self.network.parameters()]
        latest = [local_part(parameter) for parameter in student.parameters()]
        torch._foreach_lerp_(averages, latest, weight)
        return weight

    def train(self, mode: bool = True) -> Self:
        """Set the mode of batch norm only: targets use batch statistics where the student does, but no dropout.

        Args:
            mode: True for training, False for evaluation.

        Returns:
            The teacher itself.
        """
        super().train(mode)
        for layer in self.modules():
            if not isinstance(layer, _BatchNorm):
                layer.training = False
        return self
