"""SeLa-v2: Sinkhorn over the whole bank gives the labels, and the prototypes are learned.

It has no official code. This is a reconstruction from Caron et al. 2020 (arXiv:2006.09882), after SeLa by
Asano et al. 2020 (arXiv:1911.05371).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.arguments import Count, NonNegative, Positive, Several
from equipart.assign import power_law_prior, sinkhorn_potentials
from equipart.methods.base import Batch, Setup
from equipart.methods.pseudo_labels import PseudoLabelMethod
from equipart.models import Encoder, Head

_ROWS_AT_ONCE = 8192


class SeLa(PseudoLabelMethod):
    prior: Tensor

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
        self.eps, self.sinkhorn_iters = eps, sinkhorn_iters

    def assign(self, epoch: int, head: int, embeddings: Tensor) -> Tensor:
        prototypes = self.weights[head]
        (potentials,) = sinkhorn_potentials(
            embeddings[None],
            prototypes,
            self.eps,
            self.sinkhorn_iters,
            group=self.setup.group,
            prior=self.prior,
            global_rows=self.setup.num_images,
        )
        bias = potentials * self.eps
        return torch.cat([F.linear(rows, prototypes, bias).argmax(dim=1) for rows in embeddings.split(_ROWS_AT_ONCE)])

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        for weight in self.weights:
            F.normalize(weight, dim=-1, out=weight)
