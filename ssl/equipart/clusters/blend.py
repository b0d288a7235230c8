"""The feature spaces that a model clusters in, where a row of features holds several."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equipart.assign.kmeans.unit_rows import unit_rows


class Blend(nn.Module):
    """Picks the `spans` of columns from features [N, `dim`], and joins them with equal weight.

    Each is given unit length before and after `mean` is subtracted and `scale` applied.
    """

    mean: Tensor  # [dim]
    scale: Tensor  # [dim]

    def __init__(self, dim: int, spans: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.dim = dim
        self.spans = [slice(start, stop) for start, stop in spans]
        self.options: dict[str, Any] = {"dim": dim, "spans": [list(span) for span in spans]}
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))

    def forward(self, features: Tensor) -> Tensor:
        """[N, dim] -> unit vectors [N, the spans' widths]"""
        return unit_rows(torch.cat(self.spaces(features), dim=1))

    def spaces(self, features: Tensor) -> list[Tensor]:
        """Unit vectors [N, width] for each span."""
        return [unit_rows((unit_rows(features[:, span]) - self.mean[span]) * self.scale[span]) for span in self.spans]
