"""The base of DeepCluster-v2 and SeLa-v2: label a memory bank before each epoch, then train on those labels."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from equipart.assign import hard_assignment_loss
from equipart.methods.bank import FeatureBank, cap_prototypes
from equipart.methods.base import Batch, Method, Setup
from equipart.models import Encoder, Head, Prototypes


class PseudoLabelMethod(Method):
    """A subclass defines `assign`. Head h is labelled from global view h of the bank, modulo the number of views."""

    labels: Tensor  # [heads, N]; -1 for an image that is not in the bank

    def __init__(
        self, encoder: Encoder, head: Head, setup: Setup, *, heads: int, prototypes: int, temperature: float
    ) -> None:
        super().__init__(encoder, head, setup)
        num_prototypes = cap_prototypes(prototypes, setup.num_images)
        self.prototypes = nn.ModuleList(Prototypes(num_prototypes, head.dim) for _ in range(heads))
        self.bank = FeatureBank(setup.large_views, setup.num_images, head.dim)
        self.register_buffer("labels", torch.full((heads, setup.num_images), -1))
        self.temperature = temperature

    @property
    def weights(self) -> list[Tensor]:
        """Each head's prototypes, `[K, D]`."""
        return list(self.prototypes.parameters())

    def assign(self, epoch: int, head: int, embeddings: Tensor) -> Tensor:
        """Compute one head's pseudo-labels. Every rank must call it.

        Args:
            epoch: zero-based epoch.
            head: index of the head.
            embeddings: this rank's shard of the bank, `[N_local, D]`.

        Returns:
            The shard's labels, `[N_local]`.
        """
        raise NotImplementedError

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        if epoch == 0:
            for batch in whole_data:
                self._update_bank(batch)
        for head in range(len(self.labels)):
            self.labels[head] = self.bank.label(head, partial(self.assign, epoch, head), self.setup.group)

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"][:, batch.mine]
        local_labels = self.labels[:, batch.indices[batch.mine]]  # [heads, B_local]
        per_head = [
            hard_assignment_loss(students, prototypes, labels, self.temperature, global_rows=batch.rows)
            for prototypes, labels in zip(self.weights, local_labels, strict=True)
        ]
        loss = batch.mean(torch.stack(per_head).mean(dim=0))
        self.log("loss/labels", loss)
        return loss

    def after_step(self, batch: Batch) -> None:
        self._update_bank(batch)

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.weights[0].T / self.temperature

    def _update_bank(self, batch: Batch) -> None:
        self.bank.write(batch.indices, batch.outputs["embeddings"][: self.setup.large_views])
