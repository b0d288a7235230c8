"""Teachers: a moving average of the student, or another network that never changes."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.distributed.shards import local_part
from equipart.errors import InputError
from equipart.methods.base import Views
from equipart.models import Encoder, Network
from equipart.models.network import at_least_float32
from equipart_data.identity import crc32


class Teacher(nn.Module):
    """A copy of the student whose parameters are an exponential moving average (EMA) of the student's.

    Args:
        student: the network to copy.
        momentum: initial EMA momentum. It rises to 1 on a cosine schedule.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "follow"):
            raise InputError(f"{cls.__name__}.follow would never be called; rename it to ema_update")

    def __init__(self, student: Network, momentum: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(student).requires_grad_(False)
        self.momentum = momentum

    @torch.no_grad()
    def forward(self, large_views: Tensor) -> Tensor:
        """Embed images, without gradients.

        Args:
            large_views: the global views, `[V, B, C, H, W]`.

        Returns:
            The head's outputs, `[V, B, D]`.
        """
        _, embeddings = self.network([large_views])
        return embeddings

    @torch.no_grad()
    def ema_update(self, student: Network, progress: float) -> float:
        """Move the teacher's parameters towards the student's.

        Args:
            student: the network that was copied.
            progress: fraction of the run that is done, from 0 to 1.

        Returns:
            The student's weight in this update, which is one minus the current momentum.
        """
        weight = (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2
        averages = [local_part(parameter) for parameter in self.network.parameters()]
        latest = [local_part(parameter) for parameter in student.parameters()]
        torch._foreach_lerp_(averages, latest, weight)
        return weight

    def train(self, mode: bool = True) -> Self:
        """Set the mode of batch norm only: targets use batch statistics where the student does, but no dropout.

        Args:
            mode: True for training, False for evaluation.

        Returns:
            The teacher itself.
        """
        super().train(mode)
        for layer in self.modules():
            if not isinstance(layer, _BatchNorm):
                layer.training = False
        return self


class FrozenTeacher(nn.Module):
    """An encoder that never learns, and sees the student's global views at its own size and normalisation.

    It is no part of the state dict. A checkpoint keeps only its `checksum`, so a run cannot resume with another.

    Args:
        encoder: such as `setup.open_encoder("hf:facebook/dinov2-small")`.

    Attributes:
        dim: the feature size, D.
    """

    encoder: Encoder

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        # Not a submodule, so that nothing stores, shards or synchronises it, or sets it to training mode.
        vars(self)["encoder"] = encoder.requires_grad_(False).eval()
        self.dim = encoder.dim
        weights = encoder.backbone.state_dict().items()
        unused = encoder.unused_parameters  # They may be random.
        used = [weight for name, weight in weights if weight.is_floating_point() and name not in unused]
        # A sum is the same in any order, and a library may reorder its tensors.
        self.checksum = sum(crc32(weight.cpu().float().numpy()) for weight in used)

    @torch.no_grad()
    def forward(self, views: Views, *, whole: bool = False) -> Tensor:
        """Compute features, without gradients.

        Args:
            views: as `Method.forward` got them.
            whole: show the teacher each image once, as in evaluation, in place of its global views.

        Returns:
            Features `[V_global, B_local, D]`, or with `whole` `[1, B_local, D]`.
        """
        images = views.render(self.encoder.preprocessing, whole=whole)
        return at_least_float32(self.encoder(images.flatten(0, 1))).unflatten(0, images.shape[:2])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` goes through here."""
        self.encoder._apply(fn, recurse)
        return self
