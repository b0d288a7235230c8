"""DINO: the student predicts a momentum teacher's codes. Caron et al. 2021, arXiv:2104.14294.

Sinkhorn targets and the KoLeo term are from DINOv2: Oquab et al. 2023, arXiv:2304.07193.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.arguments import Count, Fraction, NonNegative, Positive, Several
from equipart.assign import Codes, power_law_prior, sinkhorn_potentials, swapped_prediction_loss
from equipart.methods.base import Batch, Method, Setup
from equipart.methods.teacher import Teacher
from equipart.models import Encoder, Head, Network, Prototypes


class DINO(Method):
    teacher_prototypes: Tensor
    centre: Tensor
    prior: Tensor

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 2048,
        dim: Several = 256,
        head_batch_norm: bool = False,
        prototypes: Several = 65536,
        temperature: Positive = 0.1,
        first_teacher_temperature: Positive = 0.04,
        teacher_temperature: Positive = 0.07,
        teacher_warmup_epochs: NonNegative = 30.0,
        momentum: Fraction = 0.996,
        targets: Literal["sinkhorn", "centre"] = "sinkhorn",
        sinkhorn_iters: Count = 3,
        prior_exponent: NonNegative = 0.0,
        centre_momentum: Fraction = 0.9,
        koleo_weight: NonNegative = 0.1,
        freeze_epochs: NonNegative = 1.0,
    ) -> None:
        head = Head([encoder.dim, hidden_dim, hidden_dim, dim], batch_norm=head_batch_norm, activation="gelu")
        super().__init__(encoder, head, setup)
        self.prototypes = Prototypes(prototypes, dim)
        self.teacher = Teacher(self.student, momentum)
        self.register_buffer("teacher_prototypes", self.prototypes.weight.detach().clone())
        self.register_buffer("centre", torch.zeros(prototypes))
        self.register_buffer("prior", power_law_prior(prototypes, prior_exponent), persistent=False)
        self.temperature, self.teacher_temperatures = temperature, (first_teacher_temperature, teacher_temperature)
        self.targets, self.sinkhorn_iters, self.centre_momentum = targets, sinkhorn_iters, centre_momentum
        self.koleo_weight, self.freeze_epochs, self.warmup_epochs = koleo_weight, freeze_epochs, teacher_warmup_epochs
        self.phases = {"freeze_epochs": freeze_epochs, "teacher_warmup_epochs": teacher_warmup_epochs}

    @property
    def result(self) -> Network:
        return self.teacher.network

    def forward(self, views: Sequence[Tensor]) -> dict[str, Tensor]:
        features, embeddings = self.student(views)
        outputs = {"embeddings": embeddings, "teacher": self.teacher(views[0])}
        return outputs | ({"features": features[: self.setup.large_views]} if self.koleo_weight else {})

    def loss(self, batch: Batch) -> Tensor:
        students, prototypes = batch.outputs["embeddings"][:, batch.mine], F.normalize(self.prototypes.weight, dim=-1)
        per_row = swapped_prediction_loss(
            students, prototypes, self._codes(batch), self.temperature, global_rows=batch.rows
        )
        loss = batch.mean(per_row)
        return loss + self.koleo_weight * koleo(batch.outputs["features"]) if self.koleo_weight else loss

    def _codes(self, batch: Batch) -> Codes:
        targets, prototypes = batch.outputs["teacher"][:, batch.mine], F.normalize(self.teacher_prototypes, dim=-1)
        first, last = self.teacher_temperatures
        eps = last if batch.epoch >= self.warmup_epochs else first + (last - first) * batch.epoch / self.warmup_epochs
        if self.targets == "centre":
            potentials = self.prior.log() - self.centre[None] / eps
        else:
            potentials = sinkhorn_potentials(
                targets.flatten(0, 1)[None],
                prototypes,
                eps,
                self.sinkhorn_iters,
                group=self.setup.group,
                prior=self.prior,
                global_rows=batch.rows * len(targets),
            )
        return Codes(targets, prototypes, potentials.expand(len(targets), -1), eps)

    def after_step(self, batch: Batch) -> None:
        if self.targets == "centre":
            scores = F.normalize(self.teacher_prototypes, dim=-1) @ batch.outputs["teacher"].mean(dim=(0, 1))
            self.centre.lerp_(torch.where(scores.isfinite(), scores, self.centre), 1 - self.centre_momentum)
        rate = self.teacher.follow(self.student, batch.epoch / self.setup.epochs)
        self.teacher_prototypes.lerp_(self.prototypes.weight, rate)

    def frozen(self, epoch: float) -> Iterable[nn.Parameter]:
        return self.prototypes.parameters() if epoch < self.freeze_epochs else ()

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ F.normalize(self.prototypes.weight, dim=-1).T / self.teacher_temperatures[1]


def koleo(features: Tensor) -> Tensor:
    """Minus the mean log distance to the nearest other row of the same view: [views, rows, dim] -> scalar."""
    features = F.normalize(features, dim=-1)
    with torch.no_grad():
        similarity = features @ features.mT
        similarity.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        nearest = similarity.argmax(dim=2, keepdim=True)
    return -((features - features.take_along_dim(nearest, dim=1)).norm(dim=-1) + 1e-8).log().mean()
