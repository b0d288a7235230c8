"""SimCLR: each view picks out the other views of its image from those of the whole batch."""

from torch import Tensor

from equipart.common.validation import Count, Positive, Several
from equipart.methods.base import Batch, Method, Setup
from equipart.methods.contrastive import contrastive_loss
from equipart.models import Encoder, Head


class SimCLR(Method):
    """SimCLR (Chen et al. 2020, arXiv:2002.05709), with negatives from all ranks.

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head.
        dim: embedding size.
        temperature: divides the cosine similarities.
    """

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 2048,
        dim: Several = 128,
        temperature: Positive = 0.1,
    ) -> None:
        super().__init__(encoder, Head([encoder.dim, hidden_dim, dim]), setup)
        self.temperature = temperature

    def loss(self, batch: Batch) -> Tensor:
        return batch.mean(contrastive_loss(batch, self.setup.large_views, self.temperature, decoupled=False))
