"""SeLa-v2: Sinkhorn on the whole memory bank gives the pseudo-labels, and the prototypes are learned."""

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import power_law_prior, sinkhorn_potentials
from equipart.common.validation import Count, NonNegative, Positive, Several
from equipart.distributed.stop import progress_bar
from equipart.methods.base import Batch, Setup
from equipart.methods.pseudo_labels import PseudoLabelMethod
from equipart.models import Encoder, Head

_CHUNK_SIZE = 8192


class SeLa(PseudoLabelMethod):
    """SeLa-v2 (Caron et al. 2020, arXiv:2006.09882), after SeLa (Asano et al. 2020, arXiv:1911.05371).

    SeLa-v2 has no official code, so this is a reconstruction from the papers.

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head.
        dim: embedding size.
        heads: number of independent sets of prototypes.
        prototypes: number of prototypes per head.
        temperature: softmax temperature of the predictions.
        eps: Sinkhorn's entropy regularisation.
        sinkhorn_iters: Sinkhorn iterations per head and epoch.
        prior_exponent: prototype k gets mass in proportion to `1 / k**prior_exponent`; 0 is uniform.
    """

    prior: Tensor  # [K]

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 2048,
        dim: Several = 128,
        heads: Count = 3,
        prototypes: Several = 3000,
        temperature: Positive = 0.1,
        eps: Positive = 0.04,
        sinkhorn_iters: Count = 30,
        prior_exponent: NonNegative = 0.0,
    ) -> None:
        head = Head([encoder.dim, hidden_dim, dim])
        super().__init__(encoder, head, setup, heads=heads, prototypes=prototypes, temperature=temperature)
        self.register_buffer("prior", power_law_prior(len(self.weights[0]), prior_exponent), persistent=False)
        self.eps = eps
        self.sinkhorn_iters = sinkhorn_iters

    def assign(self, epoch: int, head: int, embeddings: Tensor) -> Tensor:
        prototypes = self.weights[head]
        group = self.setup.group
        with progress_bar("Sinkhorn iteration", self.sinkhorn_iters, group=group) as bar:
            (potentials,) = sinkhorn_potentials(
                embeddings[None],
                prototypes,
                self.eps,
                self.sinkhorn_iters,
                group=group,
                prior=self.prior,
                global_rows=self.setup.num_images,
                callback=bar.update,
            )
        bias = potentials * self.eps
        labels = [F.linear(chunk, prototypes, bias).argmax(dim=1) for chunk in embeddings.split(_CHUNK_SIZE)]
        return torch.cat(labels)

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        for prototypes in self.weights:
            F.normalize(prototypes, dim=-1, out=prototypes)
