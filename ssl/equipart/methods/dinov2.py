"""DINOv2: DINO, and the student also predicts the teacher's codes for patches that it cannot see."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.assign import Codes, sinkhorn_potentials
from equipart.assign.loss import soft_assignment_loss
from equipart.common.precision import upload
from equipart.common.validation import Count, Fraction, NonNegative, Positive, Several
from equipart.errors import InputError
from equipart.methods.base import Batch, Setup, Views
from equipart.methods.dino import DINO
from equipart.methods.masking import block_masks
from equipart.models import Encoder, Head, Network, Prototypes


class DINOv2(DINO):
    """DINOv2 (Oquab et al. 2023, arXiv:2304.07193): `DINO` with the patch loss of iBOT (Zhou et al. 2021).

    Args:
        encoder: a ViT from timm or transformers.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head.
        dim: embedding size (the head's bottleneck).
        prototypes: number of prototypes.
        temperature: the student's softmax temperature.
        first_teacher_temperature: the teacher's temperature at the start of its warm-up.
        teacher_temperature: the teacher's temperature after its warm-up.
        teacher_warmup_epochs: length of that linear warm-up.
        momentum: the teacher's initial EMA momentum, which rises to 1.
        sinkhorn_iters: Sinkhorn iterations per step.
        koleo_weight: weight of the KoLeo regulariser on the encoder's features.
        freeze_epochs: the prototypes are frozen for this many epochs.
        patch_weight: weight of the loss on masked patches.
        mask_probability: probability that one of the student's global views is masked.
        mask_ratio: `[low, high]`, the range of the fraction of a masked view's patches that are hidden.
        separate_head: give the patches a head and prototypes of their own.
        head_warmup_epochs: the encoder is frozen for this long, so that random heads cannot harm trained weights.
    """

    local_outputs = ("patches", "teacher_patches", "patch_weights")
    teacher_patch_prototypes: Tensor  # [K, D], with `separate_head`

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 2048,
        dim: Several = 256,
        prototypes: Several = 65536,
        temperature: Positive = 0.1,
        first_teacher_temperature: Positive = 0.04,
        teacher_temperature: Positive = 0.07,
        teacher_warmup_epochs: NonNegative = 30.0,
        momentum: Fraction = 0.992,
        sinkhorn_iters: Count = 3,
        koleo_weight: NonNegative = 0.1,
        freeze_epochs: NonNegative = 1.0,
        patch_weight: NonNegative = 1.0,
        mask_probability: Fraction = 0.5,
        mask_ratio: Sequence[Fraction] = (0.1, 0.5),
        separate_head: bool = False,
        head_warmup_epochs: NonNegative = 0.0,
    ) -> None:
        if len(mask_ratio) != 2 or mask_ratio[0] > mask_ratio[1]:
            raise InputError(f"method.mask_ratio must be [low, high], not {list(mask_ratio)}")
        encoder.enable_patches()
        super().__init__(
            encoder,
            setup,
            hidden_dim=hidden_dim,
            dim=dim,
            prototypes=prototypes,
            temperature=temperature,
            first_teacher_temperature=first_teacher_temperature,
            teacher_temperature=teacher_temperature,
            teacher_warmup_epochs=teacher_warmup_epochs,
            momentum=momentum,
            sinkhorn_iters=sinkhorn_iters,
            koleo_weight=koleo_weight,
            freeze_epochs=freeze_epochs,
        )
        if separate_head:  # Inside the networks, so that the EMA and sharding cover it.
            patch_head = self._make_head(cast(Head, self.student.head).options["dims"], batch_norm=False)
            self.student.patch_head = patch_head
            self.teacher.network.patch_head = copy.deepcopy(patch_head).requires_grad_(False)
            self.patch_prototypes = Prototypes(prototypes, dim)
            self.register_buffer("teacher_patch_prototypes", self.patch_prototypes.weight.detach().clone())
        self.separate_head = separate_head
        self.patch_weight = patch_weight
        self.mask_probability = mask_probability
        self.mask_ratio = (mask_ratio[0], mask_ratio[1])
        self.head_warmup_epochs = head_warmup_epochs
        self.phases["head_warmup_epochs"] = head_warmup_epochs
        self._num_patches = 0  # in a global view; `forward` finds it

    def forward(self, views: Views) -> dict[str, Tensor]:
        device = views[0].device
        _, teacher_embeddings, teacher_tokens = self.teacher.network.forward_patches(views[:1])
        self._num_patches = teacher_tokens.shape[2]
        masks = block_masks(views, math.isqrt(self._num_patches), self.mask_probability, self.mask_ratio)
        features, embeddings, tokens = self.student.forward_patches(views, upload(masks, device))

        # Found on the host: indexing by a mask on the device would wait for its count.
        masked = upload(np.flatnonzero(masks), device)
        counts = masks.sum(axis=-1).flatten()
        patch_weights = 1 / (len(masks) * np.repeat(counts, counts))  # A view's patches share its weight.
        return {
            "embeddings": embeddings,
            "teacher": teacher_embeddings,
            "features": features[: self.setup.large_views],
            "patches": self._embed_patches(self.student, tokens, masked),
            "teacher_patches": self._embed_patches(self.teacher.network, teacher_tokens, masked),
            "patch_weights": upload(patch_weights, device).to(embeddings.dtype),
        }

    def loss(self, batch: Batch) -> Tensor:
        patch_loss = self._patch_loss(batch)
        self.log("loss/patches", patch_loss)
        return super().loss(batch) + self.patch_weight * patch_loss

    def frozen(self, epoch: float) -> Iterable[nn.Parameter]:
        yield from super().frozen(epoch)
        if self.separate_head and epoch < self.freeze_epochs:
            yield from self.patch_prototypes.parameters()
        if epoch < self.head_warmup_epochs:
            yield from self.student.encoder.parameters()

    def _make_head(self, dims: Sequence[int], *, batch_norm: bool) -> Head:
        """Without random biases, which would make all images' embeddings nearly equal at first."""
        head = super()._make_head(dims, batch_norm=batch_norm)
        for layer in head:
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        return head

    def _update_teacher_prototypes(self, ema_weight: float) -> None:
        super()._update_teacher_prototypes(ema_weight)
        if self.separate_head:
            self.teacher_patch_prototypes.lerp_(self.patch_prototypes.weight, ema_weight)

    def _embed_patches(self, network: Network, tokens: Tensor, masked: Tensor) -> Tensor:
        """Embeddings `[M, D]` of the `tokens [V_global, B_local, P, encoder.dim]` at the flat indices `masked [M]`."""
        head = network.get_submodule("patch_head" if self.separate_head else "head")
        embeddings: Tensor = head(tokens.flatten(0, 2).index_select(0, masked))
        return embeddings

    def _patch_loss(self, batch: Batch) -> Tensor:
        """One Sinkhorn problem over the masked patches of all ranks, of which each has its own number M."""
        student_prototypes = self.patch_prototypes if self.separate_head else self.prototypes
        teacher_prototypes = self.teacher_patch_prototypes if self.separate_head else self.teacher_prototypes
        prototypes = F.normalize(student_prototypes.weight, dim=-1)
        keys = F.normalize(teacher_prototypes, dim=-1)
        teachers = batch.local["teacher_patches"][None]  # [1, M, D]
        eps = self._teacher_temperature_at(batch.epoch)
        # All ranks must choose the same kernels, and none knows the true total.
        masked_fraction = self.mask_probability * sum(self.mask_ratio) / 2
        expected = round(masked_fraction * batch.rows * self.setup.large_views * self._num_patches)
        potentials = sinkhorn_potentials(
            teachers, keys, eps, self.sinkhorn_iters, group=self.setup.group, global_rows=expected
        )
        codes = Codes(teachers, keys, potentials, eps)
        students = batch.local["patches"][None]
        per_patch = soft_assignment_loss(students, prototypes, codes, self.temperature, global_rows=expected)
        return batch.mean(per_patch * batch.local["patch_weights"])
