"""Encoders and methods that misbehave on purpose, or that lack batch norm."""

import torch
from torch import nn

from equipart.distributed import get_rank, get_world_size
from equipart.methods import DINO, DeepCluster, SwAV


class Constant(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.value = nn.Parameter(torch.ones(4))

    def forward(self, images):
        return self.value.expand(len(images), -1)


class Unnormalized(nn.Sequential):
    """No batch norm, a parameter that is never used, and a reshape that fails on zero rows, as in transformers."""

    def __init__(self, dropout=0.0, **_):
        super().__init__(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Dropout(dropout))
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, images):
        return super().forward(images).reshape(len(images), -1)


def _poisoned(base):
    class Poisoned(base):
        """The last rank's views are NaN in the sixth step, or from then on."""

        forever = False
        steps = 0

        def forward(self, views):
            if get_rank() == get_world_size() - 1 and (self.steps == 5 or (self.forever and self.steps > 5)):
                views = [same_size * torch.nan for same_size in views]
            return super().forward(views)

        def after_step(self, batch):
            super().after_step(batch)
            self.steps += 1

    return Poisoned


PoisonedSwAV, PoisonedDeepCluster, PoisonedDINO = map(_poisoned, (SwAV, DeepCluster, DINO))


class HopelessSwAV(PoisonedSwAV):
    forever = True
