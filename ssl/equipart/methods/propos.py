"""ProPos: the student matches an EMA teacher, and pushes the cluster means apart."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import spherical_kmeans
from equipart.common.precision import upload
from equipart.common.seeding import derive_seed
from equipart.common.validation import Count, Fraction, NonNegative, Positive, Several
from equipart.methods.bank import FeatureBank, cap_prototypes, fillable_prototypes
from equipart.methods.base import Batch, Setup
from equipart.methods.byol import BYOL
from equipart.models import Encoder, Network


class ProPos(BYOL):
    """Prototype scattering and positive sampling (Huang et al. 2022, arXiv:2111.11821).

    The loss is BYOL's, with noise on the student's embedding, plus a contrastive loss between cluster means. Before
    each epoch, spherical k-means on a memory bank of the teacher's embeddings gives the clusters.

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head and of the predictor.
        dim: embedding size.
        prototypes: number of k-means clusters; None is `setup.clusters`, as in the paper.
        momentum: the teacher's initial EMA momentum, which rises to 1.
        noise: standard deviation of the Gaussian noise on the student's embedding (positive sampling).
        predictor_rate_factor: learning-rate multiplier of the predictor.
        scatter_weight: weight of the prototype scattering loss.
        scatter_start_epoch: the epoch from which that loss is added.
        temperature: softmax temperature of that loss.
        kmeans_iters: k-means iterations per restart.
        kmeans_restarts: k-means restarts per epoch.
    """

    labels: Tensor  # [N]; -1 for an image that is not in the bank
    centroids: Tensor  # [K, D]
    _has_unit_embeddings = True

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
        super().__init__(
            encoder,
            setup,
            hidden_dim=hidden_dim,
            dim=dim,
            momentum=momentum,
            predictor_rate_factor=predictor_rate_factor,
        )
        self.bank = FeatureBank(1, setup.num_images, dim)
        num_clusters = cap_prototypes(prototypes or setup.clusters, setup.num_images)
        self.register_buffer("labels", torch.full((setup.num_images,), -1))
        self.register_buffer("centroids", torch.zeros(num_clusters, dim))
        self.noise = noise
        self.scatter_weight = scatter_weight
        self.scatter_start_epoch = scatter_start_epoch
        self.temperature = temperature
        self.kmeans_iters = kmeans_iters
        self.kmeans_restarts = kmeans_restarts
        self.phases = {"scatter_start_epoch": scatter_start_epoch}

    @property
    def result(self) -> Network:
        return self.teacher.network

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        if epoch == 0:
            for batch in whole_data:
                self._update_bank(batch)
        self.labels.copy_(self.bank.label(0, partial(self._fit_centroids, epoch), self.setup.group))

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"]  # [V, B, D]
        targets = self._targets(batch)
        num_global = self.setup.large_views
        generator = torch.Generator().manual_seed(derive_seed(self.setup.seed, batch.step))
        noise = upload(torch.randn(students.shape, generator=generator), students.device)
        alignment = self._alignment(students + self.noise * noise, targets)
        self.log("loss/alignment", alignment)
        if batch.epoch < self.scatter_start_epoch:
            return alignment

        clusters = torch.arange(len(self.centroids), device=students.device)
        members = self.labels[batch.indices] == clusters[:, None]
        scattering = scattering_loss(students[:num_global], targets[:num_global], members, self.temperature)
        self.log("loss/scattering", scattering)
        return alignment + self.scatter_weight * scattering

    def after_step(self, batch: Batch) -> None:
        self._update_bank(batch)
        super().after_step(batch)

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.centroids.T / self.temperature

    def _fit_centroids(self, epoch: int, embeddings: Tensor) -> Tensor:
        """Run k-means on this rank's shard of the bank, `[N_local, D]`, and return its labels `[N_local]`."""
        centroids, labels, _ = spherical_kmeans(
            embeddings,
            fillable_prototypes(self.bank, len(self.centroids)),
            self.kmeans_iters,
            group=self.setup.group,
            seed=derive_seed(self.setup.seed, epoch),
            restarts=self.kmeans_restarts,
        )
        self.centroids[: len(centroids)] = centroids
        return labels

    def _update_bank(self, batch: Batch) -> None:
        mean_view = batch.outputs["teacher"].mean(dim=0, keepdim=True)
        self.bank.write(batch.indices, F.normalize(mean_view, dim=-1))


def scattering_loss(students: Tensor, teachers: Tensor, members: Tensor, temperature: float) -> Tensor:
    """InfoNCE between cluster means. The positive is the teacher's mean, and the negatives the student's other means.

    `students` and `teachers` are `[V, B, D]`, and `members` is a bool `[K, B]`. Empty clusters are left out.
    """
    present = members.any(dim=1)
    weights = members.to(students.dtype)
    student_means = F.normalize(weights @ students, dim=-1)  # [V, K, D]
    teacher_means = F.normalize(weights @ teachers, dim=-1)
    positives = (student_means * teacher_means).sum(dim=-1) / temperature
    logits = student_means @ student_means.mT / temperature
    logits = logits.masked_fill(~present, -torch.inf).diagonal_scatter(positives, dim1=1, dim2=2)
    per_cluster = ((logits.logsumexp(dim=-1) - positives) * present).mean(dim=0)
    return per_cluster.sum() / present.sum().clamp(min=1)
