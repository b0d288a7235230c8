"""What sits on an encoder: a head that makes embeddings, and prototypes to compare them with."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.models.encoder import Encoder


class Head(nn.Sequential):
    """A perceptron through the sizes `dims`, ending on the unit sphere."""

    def __init__(
        self, dims: Sequence[int], *, batch_norm: bool = True, activation: Literal["relu", "gelu"] = "relu"
    ) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(dims[:-1]):
            layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
            if batch_norm:
                layers.append(nn.BatchNorm1d(outputs))
            layers.append(nn.ReLU() if activation == "relu" else nn.GELU())
        super().__init__(*layers, nn.Linear(dims[-2], dims[-1]))
        self.dim = dims[-1]
        self.options: dict[str, Any] = {"dims": list(dims), "batch_norm": batch_norm, "activation": activation}

    def forward(self, features: Tensor) -> Tensor:
        """[rows, dims[0]] -> [rows, dims[-1]], in float32 even under autocast."""
        return F.normalize(at_least_float32(super().forward(features)), dim=-1)


class Network(nn.Module):
    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """One [views, rows, C, H, W] per size -> features [all views, rows, encoder.dim], embeddings [.., head.dim].

        The encoder runs once per size, and the head once over all views.
        """
        shape = sum(len(same_size) for same_size in views), views[0].shape[1]
        features = torch.cat([self.encoder(same_size.flatten(0, 1)) for same_size in views])
        return at_least_float32(features).unflatten(0, shape), self.head(features).unflatten(0, shape)


class Prototypes(nn.Module):
    """Learned unit vectors: `weight` is [count, dim]."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.randn(count, dim), dim=-1))

    @torch.no_grad()
    def renormalize(self) -> None:
        F.normalize(self.weight, dim=-1, out=self.weight)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
