"""ProPos: match a momentum teacher, and scatter the cluster means. Huang et al. 2022, arXiv:2111.11821."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.arguments import Count, Fraction, NonNegative, Positive, Several
from equipart.assign import spherical_kmeans
from equipart.devices import upload
from equipart.methods.bank import FeatureBank, prototypes_for
from equipart.methods.base import Batch, Method, Setup
from equipart.methods.teacher import Teacher
from equipart.models import Encoder, Head, Network
from equipart.randomness import derive_seed


class ProPos(Method):
    labels: Tensor  # [images]
    centroids: Tensor  # [clusters, dim]

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 4096,
        dim: Several = 256,
        prototypes: Several | None = None,
        momentum: Fraction = 0.996,
        noise: NonNegative = 0.001,
        predictor_rate_factor: Positive = 10.0,
        scatter_weight: NonNegative = 0.1,
        scatter_start_epoch: NonNegative = 50.0,
        temperature: Positive = 0.5,
        kmeans_iters: Count = 30,
        kmeans_restarts: Count = 3,
    ) -> None:
        super().__init__(encoder, Head([encoder.dim, hidden_dim, dim]), setup)
        self.predictor = Head([dim, hidden_dim, dim])
        self.teacher = Teacher(self.student, momentum)
        self.bank = FeatureBank(1, setup.num_images, dim)
        self.register_buffer("labels", torch.full((setup.num_images,), -1))
        self.register_buffer(
            "centroids", torch.zeros(prototypes_for(setup.num_images, prototypes or setup.clusters), dim)
        )
        self.noise, self.predictor_rate_factor, self.temperature = noise, predictor_rate_factor, temperature
        self.scatter_weight, self.scatter_start_epoch = scatter_weight, scatter_start_epoch
        self.kmeans_iters, self.kmeans_restarts = kmeans_iters, kmeans_restarts
        self.phases = {"scatter_start_epoch": scatter_start_epoch}

    @property
    def result(self) -> Network:
        return self.teacher.network

    def forward(self, views: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"embeddings": self.student(views)[1], "teacher": self.teacher(views[0])}

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        def assign(embeddings: Tensor) -> Tensor:
            centroids, labels, _ = spherical_kmeans(
                embeddings,
                len(self.centroids),
                self.kmeans_iters,
                group=self.setup.group,
                seed=derive_seed(self.setup.seed, epoch),
                restarts=self.kmeans_restarts,
            )
            self.centroids.copy_(centroids)
            return labels

        if epoch == 0:
            for batch in whole_data:
                self._remember(batch)
        self.labels.copy_(self.bank.label(0, assign, self.setup.group))

    def loss(self, batch: Batch) -> Tensor:
        students, teachers = batch.outputs["embeddings"], batch.outputs["teacher"]
        generator = torch.Generator().manual_seed(derive_seed(self.setup.seed, batch.step))
        noise = upload(torch.randn(students.shape, generator=generator), students.device)
        predictions = self.predictor((students + self.noise * noise).flatten(0, 1)).view_as(students)
        # Each view is matched with the teacher's embedding of another, large view.
        targets = torch.stack([teachers[(view + 1) % len(teachers)] for view in range(len(students))])
        loss = (2 - 2 * (predictions * targets).sum(dim=-1)).mean()
        if batch.epoch < self.scatter_start_epoch:
            return loss
        members = self.labels[batch.indices] == torch.arange(len(self.centroids), device=students.device)[:, None]
        large = len(teachers)
        return loss + self.scatter_weight * scattering(students[:large], targets[:large], members, self.temperature)

    def after_step(self, batch: Batch) -> None:
        self._remember(batch)
        self.teacher.follow(self.student, batch.epoch / self.setup.epochs)

    def rate_factors(self) -> dict[nn.Module, float]:
        return {self.predictor: self.predictor_rate_factor}

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.centroids.T / self.temperature

    def _remember(self, batch: Batch) -> None:
        self.bank.write(batch.indices, F.normalize(batch.outputs["teacher"].mean(dim=0, keepdim=True), dim=-1))


def scattering(students: Tensor, teachers: Tensor, members: Tensor, temperature: float) -> Tensor:
    """Pull each cluster's student mean to its teacher mean, and push it from the other student means.

    students, teachers: [views, rows, dim]; members: bool [clusters, rows]. Clusters without a row are left out.
    """
    present, weights = members.any(dim=1), members.to(students.dtype)
    ours, theirs = F.normalize(weights @ students, dim=-1), F.normalize(weights @ teachers, dim=-1)
    positive = (ours * theirs).sum(dim=-1) / temperature
    logits = (ours @ ours.mT / temperature).masked_fill(~present, -torch.inf).diagonal_scatter(positive, dim1=1, dim2=2)
    return ((logits.logsumexp(dim=-1) - positive) * present).mean(dim=0).sum() / present.sum().clamp(min=1)
