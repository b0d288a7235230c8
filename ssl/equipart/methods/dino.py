"""DINO: the student predicts the soft assignments of an EMA teacher."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.assign import Codes, power_law_prior, sinkhorn_potentials, swapped_prediction_loss
from equipart.common.validation import Count, Fraction, NonNegative, Positive, Several
from equipart.methods.base import Batch, Method, Setup, Views
from equipart.methods.teacher import Teacher
from equipart.models import Encoder, Head, Network, Prototypes


class DINO(Method):
    """DINO (Caron et al. 2021, arXiv:2104.14294).

    Sinkhorn targets and the KoLeo regulariser are from DINOv2 (Oquab et al. 2023, arXiv:2304.07193).

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head.
        dim: embedding size (the head's bottleneck).
        head_batch_norm: whether the head has batch norm.
        prototypes: number of prototypes.
        temperature: the student's softmax temperature.
        first_teacher_temperature: the teacher's temperature at the start of its warm-up.
        teacher_temperature: the teacher's temperature after its warm-up.
        teacher_warmup_epochs: length of that linear warm-up.
        momentum: the teacher's initial EMA momentum, which rises to 1.
        targets: whether the teacher's scores are balanced by Sinkhorn or by centring.
        sinkhorn_iters: Sinkhorn iterations per step.
        prior_exponent: prototype k gets mass in proportion to `1 / k**prior_exponent`; 0 is uniform.
        centre_momentum: EMA momentum of the centre, with `targets="centre"`.
        koleo_weight: weight of the KoLeo regulariser on the encoder's features.
        freeze_epochs: the prototypes are frozen for this many epochs.
    """

    teacher_prototypes: Tensor  # [K, D]
    centre: Tensor  # [K]
    prior: Tensor  # [K]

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
        head = self._make_head([encoder.dim, hidden_dim, hidden_dim, dim], batch_norm=head_batch_norm)
        super().__init__(encoder, head, setup)
        self.prototypes = Prototypes(prototypes, dim)
        self.teacher = Teacher(self.student, momentum)
        self.register_buffer("teacher_prototypes", self.prototypes.weight.detach().clone())
        self.register_buffer("centre", torch.zeros(prototypes))
        self.register_buffer("prior", power_law_prior(prototypes, prior_exponent), persistent=False)
        self.temperature = temperature
        self.teacher_temperatures = (first_teacher_temperature, teacher_temperature)
        self.warmup_epochs = teacher_warmup_epochs
        self.targets = targets
        self.sinkhorn_iters = sinkhorn_iters
        self.centre_momentum = centre_momentum
        self.koleo_weight = koleo_weight
        self.freeze_epochs = freeze_epochs
        self.phases = {"freeze_epochs": freeze_epochs, "teacher_warmup_epochs": teacher_warmup_epochs}

    @property
    def result(self) -> Network:
        return self.teacher.network

    def forward(self, views: Views) -> dict[str, Tensor]:
        features, embeddings = self.student(views)
        outputs = {"embeddings": embeddings, "teacher": self.teacher(views[0])}
        if self.koleo_weight:
            outputs["features"] = features[: self.setup.large_views]
        return outputs

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"][:, batch.mine]
        prototypes = F.normalize(self.prototypes.weight, dim=-1)
        codes = self._compute_codes(batch)
        per_sample = swapped_prediction_loss(students, prototypes, codes, self.temperature, global_rows=batch.rows)
        loss = batch.mean(per_sample)
        self.log("loss/codes", loss)
        if self.koleo_weight:
            koleo = koleo_loss(batch.outputs["features"])
            self.log("loss/koleo", koleo)
            loss = loss + self.koleo_weight * koleo
        return loss

    def after_step(self, batch: Batch) -> None:
        if self.targets == "centre":
            self._update_centre(batch.outputs["teacher"])
        ema_weight = self.teacher.ema_update(self.student, batch.epoch / self.setup.epochs)
        self._update_teacher_prototypes(ema_weight)

    def frozen(self, epoch: float) -> Iterable[nn.Parameter]:
        return self.prototypes.parameters() if epoch < self.freeze_epochs else ()

    def logits(self, embeddings: Tensor) -> Tensor:
        _, final_temperature = self.teacher_temperatures
        return embeddings @ F.normalize(self.prototypes.weight, dim=-1).T / final_temperature

    def _make_head(self, dims: Sequence[int], *, batch_norm: bool) -> Head:
        return Head(dims, batch_norm=batch_norm, activation="gelu")

    def _update_teacher_prototypes(self, ema_weight: float) -> None:
        self.teacher_prototypes.lerp_(self.prototypes.weight, ema_weight)

    def _compute_codes(self, batch: Batch) -> Codes:
        """The teacher's soft targets. Sinkhorn balances all global views together, as one problem."""
        teachers = batch.outputs["teacher"][:, batch.mine]  # [V_global, B_local, D]
        prototypes = F.normalize(self.teacher_prototypes, dim=-1)
        temperature = self._teacher_temperature_at(batch.epoch)
        if self.targets == "centre":
            potentials = self.prior.log() - self.centre[None] / temperature
        else:
            potentials = sinkhorn_potentials(
                teachers.flatten(0, 1)[None],
                prototypes,
                temperature,
                self.sinkhorn_iters,
                group=self.setup.group,
                prior=self.prior,
                global_rows=batch.rows * len(teachers),
            )
        return Codes(teachers, prototypes, potentials.expand(len(teachers), -1), temperature)

    def _teacher_temperature_at(self, epoch: float) -> float:
        initial, final = self.teacher_temperatures
        if epoch >= self.warmup_epochs:
            return final
        return initial + (final - initial) * epoch / self.warmup_epochs

    def _update_centre(self, teachers: Tensor) -> None:
        """Move the centre towards the mean scores of `teachers [V, B, D]`, where they are finite."""
        mean_scores = F.normalize(self.teacher_prototypes, dim=-1) @ teachers.mean(dim=(0, 1))
        mean_scores = torch.where(mean_scores.isfinite(), mean_scores, self.centre)
        self.centre.lerp_(mean_scores, 1 - self.centre_momentum)


def koleo_loss(features: Tensor) -> Tensor:
    """The negative mean log distance from each of `features [V, B, D]` to its nearest neighbour in the same view."""
    features = F.normalize(features, dim=-1)
    with torch.no_grad():
        similarities = features @ features.mT
        similarities.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        nearest = similarities.argmax(dim=2, keepdim=True)
    distances = (features - features.take_along_dim(nearest, dim=1)).norm(dim=-1)
    return -(distances + 1e-8).log().mean()
