"""CAPI: from a few visible patches, the student predicts the clusters of a teacher's hidden ones.

Shapes: N global views on this rank, each of P patches, of which S are seen and M predicted; D features; K prototypes.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.assign import sinkhorn_potentials
from equipart.common.precision import upload
from equipart.common.validation import Count, Fraction, Positive, Several
from equipart.methods.base import Batch, Method, Setup, Views
from equipart.methods.masking import visible_blocks
from equipart.methods.teacher import Teacher
from equipart.models import Encoder, Network, Prototypes
from equipart.models.network import at_least_float32
from equipart.models.patches import PatchPredictor


class CAPI(Method):
    """Cluster and predict latent patches (Darcet et al. 2025, arXiv:2502.08769). It uses only the global views.

    Args:
        encoder: a ViT from timm or transformers, with learned or fixed positions that are added to its patches.
        setup: facts about the run.
        prototypes: number of clusters of patches.
        temperature: softmax temperature of the student, and of the clustering's own loss.
        eps: Sinkhorn's entropy regularisation; lower gives sharper targets.
        sinkhorn_iters: Sinkhorn iterations per step.
        momentum: the teacher's initial EMA momentum, which rises to 1.
        mask_ratio: the fraction of a view's patches that the student does not see.
        predicted_fraction: the fraction of those that it predicts.
        predictor_depth: number of cross-attention blocks in the predictor.
        clustering_rate_factor: learning-rate multiplier of the clustering.
    """

    min_global_views = 1
    local_outputs = ("predictions", "positions", "teacher_patches")

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        prototypes: Several = 16384,
        temperature: Positive = 0.12,
        eps: Positive = 0.06,
        sinkhorn_iters: Count = 3,
        momentum: Fraction = 0.999,
        mask_ratio: Fraction = 0.65,
        predicted_fraction: Fraction = 0.05,
        predictor_depth: Count = 6,
        clustering_rate_factor: Positive = 0.5,
    ) -> None:
        encoder.enable_patches(drop=True)
        super().__init__(encoder, nn.Identity(), setup)
        self.teacher = Teacher(self.student, momentum)
        self.predictor = PatchPredictor(encoder.dim, predictor_depth)
        self.prototypes = Prototypes(prototypes, encoder.dim)  # the student's, for its predictions
        # As published, these are far longer than 1, so the targets are nearly hard.
        self.clustering = nn.ParameterDict(
            {
                "weight": nn.Parameter(torch.randn(prototypes, encoder.dim)),
                "bias": nn.Parameter(torch.zeros(prototypes)),
            }
        )
        self.temperature = temperature
        self.eps = eps
        self.sinkhorn_iters = sinkhorn_iters
        self.mask_ratio = mask_ratio
        self.predicted_fraction = predicted_fraction
        self.clustering_rate_factor = clustering_rate_factor

    @property
    def result(self) -> Network:
        return self.teacher.network

    def forward(self, views: Views) -> dict[str, Tensor]:
        _, teacher_embeddings, teacher_tokens = self.teacher.network.forward_patches(views[:1])
        side = math.isqrt(teacher_tokens.shape[2])
        chosen = visible_blocks(views, side, self.mask_ratio, self.predicted_fraction)
        seen, predicted = (upload(each, views[0].device) for each in chosen)  # [V, B_local, S] and [V, B_local, M]
        features, embeddings, tokens = self.student.forward_patches(views[:1], visible=seen)
        predictions = self.predictor(*(each.flatten(0, 1) for each in (features, tokens, seen, predicted)), side=side)
        return {
            "embeddings": embeddings,
            "teacher": teacher_embeddings,  # for the health check
            "predictions": F.normalize(at_least_float32(predictions), dim=-1),
            "positions": predicted.flatten(0, 1),
            "teacher_patches": F.normalize(at_least_float32(teacher_tokens.flatten(0, 1)), dim=-1),
        }

    def loss(self, batch: Batch) -> Tensor:
        patches, positions = batch.local["teacher_patches"], batch.local["positions"]  # [N, P, D] and [N, M]
        weight, bias = self.clustering["weight"], self.clustering["bias"]
        # One problem for each position, so that no cluster can stand for a position. It cancels any bias.
        potentials = sinkhorn_potentials(
            patches.transpose(0, 1),
            weight.detach(),
            self.eps,
            self.sinkhorn_iters,
            group=self.setup.group,
            global_rows=batch.rows * self.setup.large_views,
        )
        scores = patches.take_along_dim(positions[..., None], dim=1) @ weight.T  # [N, M, K]
        targets = (scores.detach() / self.eps + potentials[positions]).softmax(dim=-1)

        def cross_entropy(logits: Tensor) -> Tensor:
            per_patch = -(targets * (logits / self.temperature).log_softmax(dim=-1)).sum(dim=-1)
            return batch.mean(per_patch.mean(dim=1)) / self.setup.large_views

        # The predicted patches are an even sample of all, so they train the clustering too.
        clustering = cross_entropy(scores + bias)
        prediction = cross_entropy(batch.local["predictions"] @ F.normalize(self.prototypes.weight, dim=-1).T)
        self.log("loss/clustering", clustering)
        self.log("loss/prediction", prediction)
        return prediction + clustering

    def after_step(self, batch: Batch) -> None:
        self.teacher.ema_update(self.student, batch.epoch / self.setup.epochs)

    def lr_multipliers(self) -> dict[nn.Module, float]:
        return {self.clustering: self.clustering_rate_factor}
