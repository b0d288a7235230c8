"""Distillation: the student predicts a frozen teacher's features."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.common.validation import Count
from equipart.methods.bank import FeatureBank
from equipart.methods.base import Batch, Method, Setup, Views
from equipart.methods.teacher import FrozenTeacher
from equipart.models import Encoder, Head


class Distill(Method):
    """Feature distillation by cosine. Both networks see the same views (Beyer et al. 2022, arXiv:2106.05237).

    Args:
        encoder: the student, of any architecture.
        setup: facts about the run.
        teacher: as for `equipart cluster --encoder`.
        teacher_size: the side of the teacher's images; None is its own.
        hidden_dim: hidden size of the head that maps the student's features to the teacher's; None is a linear map.
        cache_targets: the teacher sees each image only once, and whole. Its features are the target of every view.
    """

    min_global_views = 1

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        teacher: str = "hf:facebook/dinov2-small",
        teacher_size: Count | None = None,
        hidden_dim: Count | None = None,
        cache_targets: bool = False,
    ) -> None:
        frozen = FrozenTeacher(setup.open_encoder(teacher, teacher_size))
        super().__init__(encoder, Head([encoder.dim, *([hidden_dim] if hidden_dim else []), frozen.dim]), setup)
        self.teacher = frozen
        self.bank = FeatureBank(1, setup.num_images, frozen.dim) if cache_targets else None
        self._is_filling = False

    def forward(self, views: Views) -> dict[str, Tensor]:
        if self._is_filling:
            return {"teacher": F.normalize(self.teacher(views, whole=True), dim=-1)}
        _, embeddings = self.student(views)
        if self.bank is not None:
            return {"embeddings": embeddings, "teacher": self.bank.read(views.indices)}
        return {"embeddings": embeddings, "teacher": F.normalize(self.teacher(views), dim=-1)}

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        if self.bank is None or epoch > 0:
            return
        self._is_filling = True
        try:
            for batch in whole_data:
                self.bank.write(batch.indices, batch.outputs["teacher"])
        finally:
            self._is_filling = False

    def loss(self, batch: Batch) -> Tensor:
        students = batch.outputs["embeddings"][:, batch.mine]  # [V, B_local, D]
        teachers = batch.outputs["teacher"][:, batch.mine]
        # A view that the teacher has not seen predicts the mean of those that it has.
        others = teachers.mean(dim=0).expand(len(students) - len(teachers), -1, -1)
        cosines = (students * torch.cat([teachers, others])).sum(dim=-1)
        return batch.mean(2 - 2 * cosines.mean(dim=0))
