"""The contract between the training loop and a method."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from equipart.models import Encoder, Head, Network


@dataclass(frozen=True)
class Setup:
    """What a method may know of its run. Labels are not part of it."""

    num_images: int
    batch_size: int
    epochs: int
    clusters: int
    large_views: int  # How many views are global. They come first, have one size, and are at least two.
    seed: int = 0
    group: ProcessGroup | None = None  # the ranks that divide a batch among them


@dataclass(frozen=True)
class Batch:
    """A global batch. Only `mine` differs between ranks."""

    outputs: dict[str, Tensor]  # What `Method.forward` returned, gathered with gradient: each [views, rows, dim].
    indices: Tensor  # [rows]: each row's image
    mine: slice  # the rows for which this rank computes per-row terms
    ranks: int
    step: int
    epoch: float  # with its fraction

    @property
    def rows(self) -> int:
        return len(self.indices)

    def mean(self, per_row: Tensor) -> Tensor:
        """Turn a term over `mine`, [my rows], into this rank's loss.

        Gradients are averaged over ranks, so this is the mean over the global batch however the rows are divided.
        A term computed from all rows needs no such correction.
        """
        return per_row.sum() * (self.ranks / self.rows)


class Method(nn.Module):
    """A subclass takes `(encoder, setup, **settings)` and defines `loss`; the other hooks are optional.

    Its state dict is all that a checkpoint keeps of it, and must be the same on every rank. Batch norm inside a
    `Network` is made global; any other layer should see gathered rows only.
    """

    def __init__(self, encoder: Encoder, head: Head, setup: Setup) -> None:
        super().__init__()
        self.student = Network(encoder, head)
        self.setup = setup
        self.phases: dict[str, float] = {}  # setting -> the epoch at which it changes something, for warnings

    @property
    def result(self) -> Network:
        """The network to evaluate and hand over."""
        return self.student

    def forward(self, views: Sequence[Tensor]) -> dict[str, Tensor]:
        """This rank's views, one [views, rows, C, H, W] per size and role -> tensors [views, rows, dim] to gather.

        "embeddings", of unit length, must be among them.
        """
        return {"embeddings": self.student(views)[1]}

    def loss(self, batch: Batch) -> Tensor:
        """A scalar that depends on every trainable parameter. Runs without autocast, and changes no state."""
        raise NotImplementedError

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        """Runs without gradient. Iterating over `whole_data` embeds every training image once."""

    def after_step(self, batch: Batch) -> None:
        """Runs without gradient, also after a step that was skipped because its outputs are not finite."""

    def frozen(self, epoch: float) -> Iterable[nn.Parameter]:
        """Parameters that neither learn nor decay at this time."""
        return ()

    def rate_factors(self) -> dict[nn.Module, float]:
        """Parts that learn at a multiple of the common rate."""
        return {}

    def logits(self, embeddings: Tensor) -> Tensor | None:
        """[rows, dim] -> [rows, prototypes], for the health check. None if the method has no prototypes."""
        return None
