"""The newest embeddings, which make a small batch look large to Sinkhorn."""

import torch
from torch import Tensor, nn


class Queue(nn.Module):
    """Holds up to `length` gathered rows per view, newest first, the same on every rank."""

    storage: Tensor

    def __init__(self, views: int, length: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("storage", torch.zeros(views, length, dim))
        self.length, self.filled = length, 0

    @property
    def rows(self) -> Tensor:
        """[views, filled, dim]: never the zeros that the queue began with."""
        return self.storage[:, : self.filled]

    @torch.no_grad()
    def push(self, embeddings: Tensor) -> None:
        """Add [views, rows, dim], unless any of it is not finite."""
        finite = embeddings.isfinite().all()
        if self.filled < self.length and finite:  # Reading `finite` waits for the device, but only until full.
            self.filled = min(self.length, self.filled + embeddings.shape[1])
        pushed = torch.cat([embeddings, self.storage], dim=1)[:, : self.length]
        self.storage.copy_(torch.where(finite, pushed, self.storage))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.filled)

    def set_extra_state(self, state: Tensor) -> None:
        self.filled = int(state)
