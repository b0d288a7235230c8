"""What DeepCluster-v2 and SeLa-v2 share: label the whole bank before each epoch, then learn those labels."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from equipart.assign import hard_assignment_loss
from equipart.methods.bank import FeatureBank, prototypes_for
from equipart.methods.base import Batch, Method, Setup
from equipart.models import Encoder, Head, Prototypes


class PseudoLabelMethod(Method):
    labels: Tensor  # [heads, images]

    def __init__(
        self, encoder: Encoder, head: Head, setup: Setup, *, heads: int, prototypes: int, temperature: float
    ) -> None:
        super().__init__(encoder, head, setup)
        count = prototypes_for(setup.num_images, prototypes)
        self.prototypes = nn.ModuleList(Prototypes(count, head.dim) for _ in range(heads))
        self.bank = FeatureBank(setup.large_views, setup.num_images, head.dim)
        self.register_buffer("labels", torch.full((heads, setup.num_images), -1))
        self.temperature = temperature

    @property
    def weights(self) -> list[Tensor]:
        """Each head's prototypes, [prototypes, dim]."""
        return list(self.prototypes.parameters())

    def assign(self, epoch: int, head: int, embeddings: Tensor) -> Tensor:
        """This rank's slice of the bank, [rows, dim] -> its labels, [rows]."""
        raise NotImplementedError

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        if epoch == 0:
            for batch in whole_data:
                self._remember(batch)
        for head in range(len(self.labels)):
            self.labels[head] = self.bank.label(head, partial(self.assign, epoch, head), self.setup.group)

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"][:, batch.mine]
        per_head = [
            hard_assignment_loss(students, weight, labels, self.temperature, global_rows=batch.rows)
            for weight, labels in zip(self.weights, self.labels[:, batch.indices[batch.mine]], strict=True)
        ]
        return batch.mean(torch.stack(per_head).mean(dim=0))

    def after_step(self, batch: Batch) -> None:
        self._remember(batch)

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.weights[0].T / self.temperature

    def _remember(self, batch: Batch) -> None:
        self.bank.write(batch.indices, batch.outputs["embeddings"][: self.setup.large_views])
