"""A queue of recent embeddings, which gives Sinkhorn more samples than a small batch has."""

import torch
from torch import Tensor, nn


class Queue(nn.Module):
    """A FIFO queue of gathered embeddings, newest first, replicated on every rank.

    Args:
        views: V, the number of views, each with its own entries.
        length: capacity per view.
        dim: D, the embedding size.
    """

    storage: Tensor  # [V, length, D]

    def __init__(self, views: int, length: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("storage", torch.zeros(views, length, dim))
        self.length = length
        self.filled = 0

    @property
    def rows(self) -> Tensor:
        """The entries pushed so far, `[V, filled, D]`."""
        return self.storage[:, : self.filled]

    @torch.no_grad()
    def push(self, embeddings: Tensor) -> None:
        """Add a batch and drop the oldest entries. A batch with any non-finite value is ignored.

        On a GPU the host does not learn of that. Until the queue is full, such a batch therefore adds zeros as its
        oldest entries, which later batches push out.

        Args:
            embeddings: gathered embeddings, `[V, B, D]`.
        """
        finite = embeddings.isfinite().all()
        if not finite.is_cpu or finite:  # Reading it from a device would wait.
            self.filled = min(self.length, self.filled + embeddings.shape[1])
        pushed = torch.cat([embeddings, self.storage], dim=1)[:, : self.length]
        self.storage.copy_(torch.where(finite, pushed, self.storage))

    def get_extra_state(self) -> Tensor:
        """Return `filled` as a tensor, for the state dict."""
        return torch.tensor(self.filled)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore `filled`.

        Args:
            state: the result of `get_extra_state`.
        """
        self.filled = int(state)
