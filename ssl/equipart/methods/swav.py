"""SwAV: each view predicts the Sinkhorn codes of the others."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from equipart.assign import Codes, power_law_prior, sinkhorn_potentials, swapped_prediction_loss
from equipart.common.validation import Count, Natural, NonNegative, Positive, Several
from equipart.distributed import get_rank, share
from equipart.methods.base import Batch, Method, Setup
from equipart.methods.contrastive import Neighbours, contrastive_loss
from equipart.methods.queue import Queue
from equipart.models import Encoder, Head, Prototypes


class SwAV(Method):
    """SwAV (Caron et al. 2020, arXiv:2006.09882), with two optional contrastive terms that are not in the paper.

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head.
        dim: embedding size.
        prototypes: number of prototypes.
        temperature: softmax temperature of the predictions.
        eps: Sinkhorn's entropy regularisation; lower gives sharper codes.
        sinkhorn_iters: Sinkhorn iterations per step.
        prior_exponent: prototype k gets mass in proportion to `1 / k**prior_exponent`; 0 is uniform.
        freeze_epochs: the prototypes are frozen for this many epochs.
        queue_length: past embeddings per global view that Sinkhorn balances along with the batch; 0 is no queue.
        queue_start_epoch: the epoch from which the queue is filled.
        code_weight: weight of SwAV's swapped-prediction loss.
        contrastive_weight: weight of `contrastive_loss`.
        contrastive_temperature: temperature of both contrastive terms.
        neighbour_weight: weight of the nearest-neighbour loss, `Neighbours`.
        neighbour_count: an image's positive is drawn from this many nearest neighbours.
        neighbour_start_epoch: the epoch from which the nearest-neighbour loss is added, raised to 1 if lower.
    """

    prior: Tensor  # [K]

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
        self.temperature = temperature
        self.eps = eps
        self.sinkhorn_iters = sinkhorn_iters
        self.freeze_epochs = freeze_epochs
        self.queue_start_epoch = queue_start_epoch
        self.code_weight = code_weight
        self.contrastive_weight = contrastive_weight
        self.contrastive_temperature = contrastive_temperature
        self.neighbours = Neighbours(setup, dim, neighbour_count) if neighbour_weight else None
        self.neighbour_weight = neighbour_weight
        self.neighbour_start_epoch = max(neighbour_start_epoch, 1)  # The first epoch fills the bank.
        self.phases = {
            "freeze_epochs": freeze_epochs,
            "queue_start_epoch": queue_start_epoch if queue_length else 0,
            "neighbour_start_epoch": self.neighbour_start_epoch if neighbour_weight else 0,
        }
        if queue_length > setup.num_images:
            warnings.warn(
                f"method.queue_length={queue_length} is longer than the data ({setup.num_images} images), "
                "so the queue will hold stale copies of the same images",
                stacklevel=2,
            )

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"][:, batch.mine]
        codes = self._compute_codes(students[: self.setup.large_views].detach(), batch)
        swapped = swapped_prediction_loss(
            students, self.prototypes.weight, codes, self.temperature, global_rows=batch.rows
        )
        self.log("loss/codes", batch.mean(swapped))
        per_sample = self.code_weight * swapped
        if self.contrastive_weight:
            contrastive = contrastive_loss(batch, self.setup.large_views, self.contrastive_temperature)
            self.log("loss/contrastive", batch.mean(contrastive))
            per_sample = per_sample + self.contrastive_weight * contrastive
        if self.neighbours is not None and batch.epoch >= self.neighbour_start_epoch:
            neighbour = self.neighbours.loss(batch, self.contrastive_temperature)
            self.log("loss/neighbours", batch.mean(neighbour))
            per_sample = per_sample + self.neighbour_weight * neighbour
        return batch.mean(per_sample)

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

    def _compute_codes(self, global_views: Tensor, batch: Batch) -> Codes:
        """Run Sinkhorn on each of `global_views [V_global, B_local, D]`, together with its queue."""
        prototypes = self.prototypes.weight.detach()
        queue_shard = share(self.queue.filled, get_rank(self.setup.group), batch.ranks)
        potentials = sinkhorn_potentials(
            torch.cat([global_views, self.queue.rows[:, queue_shard]], dim=1),
            prototypes,
            self.eps,
            self.sinkhorn_iters,
            group=self.setup.group,
            prior=self.prior,
            global_rows=batch.rows + self.queue.filled,
        )
        return Codes(global_views, prototypes, potentials, self.eps)
