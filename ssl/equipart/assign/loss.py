"""Cross-entropy between views' predictions over the prototypes and soft or hard assignments."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Codes:
    """Soft targets `softmax(embeddings @ prototypes.T / eps + potentials)`, kept as their factors."""

    embeddings: Tensor  # [T, rows, D]
    prototypes: Tensor  # [K, D]
    potentials: Tensor  # [T, K]
    eps: float

    @torch.no_grad()
    def dense(self) -> Tensor:
        """The targets as a matrix `[T, rows, K]`, without gradient."""
        return ((self.embeddings / self.eps) @ self.prototypes.T).add_(self.potentials[:, None]).softmax(-1)


def swapped_prediction_loss(
    students: Tensor, prototypes: Tensor, codes: Codes, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """The loss `[rows]` of `students [S, rows, D]` predicting the other views' codes over `prototypes [K, D]`."""
    views, targets = len(students), len(codes.embeddings)
    scaled = students / temperature
    normalisers = (scaled @ prototypes.T).logsumexp(-1)
    agreement = ((codes.dense() @ prototypes) * (scaled.sum(0) - scaled[:targets])).sum((0, 2))
    return (targets * normalisers.sum(0) - normalisers[:targets].sum(0) - agreement) / (targets * (views - 1))


def hard_assignment_loss(
    students: Tensor, prototypes: Tensor, labels: Tensor, temperature: float, *, global_rows: int | None = None
) -> Tensor:
    """The loss `[rows]` of `students [S, rows, D]` predicting `labels [rows]` over `prototypes [K, D]`; 0 for -1."""
    scaled = students / temperature
    agreement = (scaled.mean(0) * F.embedding(labels.clamp_min(0), prototypes)).sum(-1)
    return torch.where(labels >= 0, (scaled @ prototypes.T).logsumexp(-1).mean(0) - agreement, 0)
