"""Encoders and methods that misbehave on purpose, or that lack batch norm."""

import torch
from torch import nn

from equipart.distributed import get_rank, get_world_size
from equipart.methods import DINO, DeepCluster, Method, SwAV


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


class BlindSpot(nn.Sequential):
    """In evaluation, an all-white image gets NaN features."""

    def __init__(self, **_):
        super().__init__(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    def forward(self, images):
        features = super().forward(images)
        is_white = images.flatten(1).amin(1) > 1.5
        return features if self.training else features.masked_fill(is_white[:, None], torch.nan)


class Wide(nn.Sequential):
    """Many features at almost no cost."""

    def __init__(self, dim=2048, **_):
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, dim))


class LosslessSwAV(SwAV):
    """Its gradient is zero."""

    def loss(self, batch):
        return 0 * super().loss(batch)


class CountingDeepCluster(DeepCluster):
    """Changes its state before k-means, so that starting an epoch twice shows."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.register_buffer("epochs_started", torch.zeros(()))

    def start_epoch(self, epoch, whole_data):
        self.epochs_started += 1
        super().start_epoch(epoch, whole_data)


class WarmingSwAV(SwAV):
    """Its extra state begins as a whole number."""

    warmth = 0

    def loss(self, batch):
        return (1 + self.warmth) * super().loss(batch)

    def after_step(self, batch):
        super().after_step(batch)
        self.warmth += 0.25

    def get_extra_state(self):
        return torch.tensor(self.warmth)

    def set_extra_state(self, state):
        self.warmth = state.item()


class WeightNormSwAV(SwAV):
    """Its head ends as DINO's does, with a matrix that autocast leaves in float32 until it is normalised."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        nn.utils.parametrizations.weight_norm(self.student.head[-1])


class Blocks(nn.Module):
    """A layer before, and one after, two numbered blocks."""

    def __init__(self, **_):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)
        self.blocks = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
        self.last = nn.Linear(4, 4)

    def forward(self, images):
        return self.last(self.blocks(self.stem(images).tanh()).mean((2, 3)))


class Optimistic(torch.optim.Optimizer):
    """Keeps each last gradient without copying it, and one tensor that belongs to no weight."""

    def __init__(self, params, lr: float):
        super().__init__(params, {"lr": lr, "weight_decay": 0})
        self.state["damping"] = torch.ones(2)

    @torch.no_grad()
    def step(self):
        damping = self.state["damping"].mul_(0.9).mean()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * damping * (2 * weight.grad - self.state[weight].get("last", 0))
                self.state[weight]["last"] = weight.grad


class Forgetful(torch.optim.Optimizer):
    """Keeps its state in lists, plain numbers and the groups, as Shampoo and Prodigy do."""

    def __init__(self, params, lr: float, memory: int = 2):
        super().__init__(params, {"lr": lr, "weight_decay": 0, "memory": memory, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["recent"] = [weight.grad.clone(), *state.get("recent", [])][: group["memory"]]
                state["damping"] = 0.9 * state.get("damping", 1.0)
                weight -= group["lr"] * state["damping"] / group["calls"] * sum(state["recent"])


class Speckle:
    def __init__(self, strength: float = 0.2):
        self.strength = strength

    def __call__(self, views, draws):
        return views * draws.uniform(1, 1, 1) + self.strength * draws.normal(*views.shape[1:])


class VICReg(Method):
    """Its head is no `Head`, and its outputs are not unit vectors."""

    def __init__(self, encoder, setup, hidden_dim, dim, **_):
        layers = nn.Linear(encoder.dim, hidden_dim), nn.BatchNorm1d(hidden_dim), nn.Tanh(), nn.Linear(hidden_dim, dim)
        super().__init__(encoder, nn.Sequential(*layers), setup)

    def loss(self, batch):
        first, second = batch.outputs["embeddings"][:2]
        covariance = first.T.cov()
        spread = (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean()
        return (first - second).square().mean() + spread + 0.04 * covariance.triu(1).square().sum()


class Lonely(Method):
    """One view, and nothing to compare it with."""

    min_global_views = 1

    def __init__(self, encoder, setup, **_):
        super().__init__(encoder, nn.Linear(encoder.dim, 4), setup)

    def loss(self, batch):
        return (batch.outputs["embeddings"][0].T.cov() - torch.eye(4)).square().mean()
