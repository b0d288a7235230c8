"""BYOL: through a predictor, the student matches an EMA teacher's embedding of another view."""

from torch import Tensor, nn
from torch.nn import functional as F

from equipart.common.validation import Count, Fraction, Positive, Several
from equipart.methods.base import Batch, Method, Setup, Views
from equipart.methods.teacher import Teacher
from equipart.models import Encoder, Head


class BYOL(Method):
    """Bootstrap your own latent (Grill et al. 2020, arXiv:2006.07733).

    Args:
        encoder: the encoder to train.
        setup: facts about the run.
        hidden_dim: hidden size of the projection head and of the predictor.
        dim: embedding size.
        momentum: the teacher's initial EMA momentum, which rises to 1.
        predictor_rate_factor: learning-rate multiplier of the predictor.
    """

    _has_unit_embeddings = False  # The predictor sees the raw projection.

    def __init__(
        self,
        encoder: Encoder,
        setup: Setup,
        *,
        hidden_dim: Count = 4096,
        dim: Several = 256,
        momentum: Fraction = 0.996,
        predictor_rate_factor: Positive = 1.0,
    ) -> None:
        super().__init__(encoder, Head([encoder.dim, hidden_dim, dim], normalize=self._has_unit_embeddings), setup)
        self.predictor = Head([dim, hidden_dim, dim])
        self.teacher = Teacher(self.student, momentum)
        self.predictor_rate_factor = predictor_rate_factor

    def forward(self, views: Views) -> dict[str, Tensor]:
        _, embeddings = self.student(views)
        return {"embeddings": embeddings, "teacher": self.teacher(views[0])}

    def loss(self, batch: Batch) -> Tensor:
        return self._alignment(batch.outputs["embeddings"], F.normalize(self._targets(batch), dim=-1))

    def after_step(self, batch: Batch) -> None:
        self.teacher.ema_update(self.student, batch.epoch / self.setup.epochs)

    def lr_multipliers(self) -> dict[nn.Module, float]:
        return {self.predictor: self.predictor_rate_factor}

    def _targets(self, batch: Batch) -> Tensor:
        """`[V, B, D]`. A view's target is the teacher's embedding of a different, global view."""
        num_views = len(batch.outputs["embeddings"])
        return batch.outputs["teacher"].roll(-1, dims=0).repeat(num_views, 1, 1)[:num_views]

    def _alignment(self, students: Tensor, targets: Tensor) -> Tensor:
        """The mean squared distance from the predictions for `students [V, B, D]` to unit `targets [V, B, D]`."""
        predictions: Tensor = self.predictor(students.flatten(0, 1)).view_as(students)
        return (2 - 2 * (predictions * targets).sum(dim=-1)).mean()
