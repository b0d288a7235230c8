"""SwAV: each view predicts the Sinkhorn codes of the others. Caron et al. 2020, arXiv:2006.09882."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from equipart.arguments import Count, Natural, NonNegative, Positive, Several
from equipart.assign import Codes, power_law_prior, sinkhorn_potentials, swapped_prediction_loss
from equipart.distributed import get_rank, share
from equipart.methods.base import Batch, Method, Setup
from equipart.methods.contrastive import Neighbours, contrastive_loss
from equipart.methods.queue import Queue
from equipart.models import Encoder, Head, Prototypes


class SwAV(Method):
    """`conf/method/swav.yaml` explains the arguments. Those from `code_weight` on add the terms of `contrastive.py`."""

    prior: Tensor

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 2048,
        dim: Several = 128,
        prototypes: Several = 3000,
        temperature: Positive = 0.1,
        eps: Positive = 0.05,
        sinkhorn_iters: Count = 3,
        prior_exponent: NonNegative = 0.0,
        freeze_epochs: NonNegative = 1.0,
        queue_length: Natural = 0,
        queue_start_epoch: NonNegative = 15.0,
        code_weight: NonNegative = 1.0,
        contrastive_weight: NonNegative = 0.0,
        contrastive_temperature: Positive = 0.2,
        neighbour_weight: NonNegative = 0.0,
        neighbour_count: Count = 10,
        neighbour_start_epoch: NonNegative = 1.0,
    ) -> None:
        super().__init__(encoder, Head([encoder.dim, hidden_dim, dim]), setup)
        self.prototypes = Prototypes(prototypes, dim)
        self.queue = Queue(setup.large_views, queue_length, dim)
        self.register_buffer("prior", power_law_prior(prototypes, prior_exponent), persistent=False)
        self.temperature, self.eps, self.sinkhorn_iters = temperature, eps, sinkhorn_iters
        self.freeze_epochs, self.queue_start_epoch = freeze_epochs, queue_start_epoch
        self.phases = {"freeze_epochs": freeze_epochs, "queue_start_epoch": queue_start_epoch if queue_length else 0}
        self.code_weight = code_weight
        self.contrastive_weight = contrastive_weight
        self.contrastive_temperature = contrastive_temperature
        self.neighbours = Neighbours(setup, dim, neighbour_count) if neighbour_weight else None
        self.neighbour_weight = neighbour_weight
        self.neighbour_start_epoch = max(neighbour_start_epoch, 1)  # The first epoch fills the bank.
        self.phases["neighbour_start_epoch"] = self.neighbour_start_epoch if neighbour_weight else 0
        if queue_length > setup.num_images:
            warnings.warn(
                f"method.queue_length={queue_length} is longer than the data ({setup.num_images} images), "
                "so the queue will hold stale copies of the same images",
                stacklevel=2,
            )

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"][:, batch.mine]
        codes = self._codes(students[: self.setup.large_views].detach(), batch)
        per_row = self.code_weight * swapped_prediction_loss(
            students, self.prototypes.weight, codes, self.temperature, global_rows=batch.rows
        )
        temperature = self.contrastive_temperature
        if self.contrastive_weight:
            per_row = per_row + self.contrastive_weight * contrastive_loss(batch, self.setup.large_views, temperature)
        if self.neighbours is not None and batch.epoch >= self.neighbour_start_epoch:
            per_row = per_row + self.neighbour_weight * self.neighbours.loss(batch, temperature)
        return batch.mean(per_row)

    def _codes(self, targets: Tensor, batch: Batch) -> Codes:
        """Balance each large view, [large views, my rows, dim], together with its queue."""
        group, prototypes = self.setup.group, self.prototypes.weight.detach()
        queued = self.queue.rows[:, share(self.queue.filled, get_rank(group), batch.ranks)]
        potentials = sinkhorn_potentials(
            torch.cat([targets, queued], dim=1),
            prototypes,
            self.eps,
            self.sinkhorn_iters,
            group=group,
            prior=self.prior,
            global_rows=batch.rows + self.queue.filled,
        )
        return Codes(targets, prototypes, potentials, self.eps)

    def after_step(self, batch: Batch) -> None:
        self.prototypes.renormalize()
        if self.neighbours is not None:
            self.neighbours.remember(batch)
        if self.queue.length and batch.epoch >= self.queue_start_epoch:
            self.queue.push(batch.outputs["embeddings"][: self.setup.large_views])

    def frozen(self, epoch: float) -> Iterable[nn.Parameter]:
        return self.prototypes.parameters() if epoch < self.freeze_epochs else ()

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.prototypes.weight.T / self.temperature
