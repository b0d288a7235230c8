"""The contract between the training loop and a method.

Shapes: V views, B images in the global batch, of which B_local are on this rank, D embedding dimensions, K prototypes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from equipart.errors import InputError
from equipart.models import Encoder, Network, build_encoder
from equipart_data import Preprocessing
from equipart_data.randomness import METHOD_STREAM, sample_keys, uniform


class EncoderOpener(Protocol):
    def __call__(self, name: str, size: int | None = None) -> Encoder: ...


def _open_published(name: str, size: int | None = None) -> Encoder:
    return build_encoder(name, size=size, pretrained=True)


@dataclass(frozen=True)
class Setup:
    """What a method may know about its run. It never sees the labels.

    Args:
        num_images: size of the training set.
        batch_size: global batch size.
        epochs: length of the run.
        clusters: number of clusters in the final result.
        large_views: number of global views, at least `Method.min_global_views`. They come first and have the same size.
        seed: the run's seed.
        group: the data-parallel ranks; None is the default group.
        open_encoder: `(name, size=None)` opens any encoder that `equipart cluster --encoder` takes, for the run's
            images. One of transformers gives only its pooled output. Every rank must call it.
    """

    num_images: int
    batch_size: int
    epochs: int
    clusters: int
    large_views: int
    seed: int = 0
    group: ProcessGroup | None = None
    open_encoder: EncoderOpener = _open_published


class Views(list[Tensor]):
    """What `Method.forward` gets: a list of this rank's views, and facts about them.

    Args:
        tensors: one `[V_i, B_local, C, H, W]` per size and role, with the global views first.
        roles: "global" or "local", for each of `tensors`.
        indices: dataset index of each image, `[B_local]`, on the host.
        step: zero-based optimiser step.
        epoch: fractional epoch.
        seed: for `uniform`; it differs from step to step, but not between ranks.
        renderer: does the work of `render`.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        *,
        roles: Sequence[str],
        indices: np.ndarray,
        step: int,
        epoch: float,
        seed: int,
        renderer: Callable[[Preprocessing, bool], Tensor] | None = None,
    ) -> None:
        super().__init__(tensors)
        self.roles = tuple(roles)
        self.indices = indices
        self.step = step
        self.epoch = epoch
        self.seed = seed
        self._renderer = renderer

    def render(self, preprocessing: Preprocessing, *, whole: bool = False) -> Tensor:
        """Make the global views again for another network: the same crops and colours, from the images themselves.

        Args:
            preprocessing: that network's size, S, and normalisation.
            whole: make one view without augmentation instead, as in evaluation.

        Returns:
            `[V_global, B_local, C, S, S]`, or with `whole` `[1, B_local, C, S, S]`.
        """
        if self._renderer is None:
            raise InputError("these views were made without their images, so they cannot be rendered again")
        return self._renderer(preprocessing, whole)

    def uniform(self, *shape: int, stream: int = 0) -> np.ndarray:
        """Draw random numbers for each image, which depend on neither its rank nor its micro-batch.

        Args:
            *shape: of one image's draws.
            stream: the same stream gives the same numbers within a step, and another gives independent ones.

        Returns:
            `[B_local, *shape]` on the host, uniform in (0, 1) with 16 bits each.
        """
        keys = sample_keys(METHOD_STREAM, self.seed, 0, self.indices)
        return uniform(keys, stream, math.prod(shape)).T.reshape(len(keys), *shape)


@dataclass(frozen=True)
class Batch:
    """A global batch. Only `mine` and `local` differ between ranks.

    Args:
        outputs: the results of `Method.forward`, gathered with gradients, each `[V, B, D]`.
        indices: dataset index of each image, `[B]`.
        mine: this rank's shard of the batch, for which it computes per-sample losses.
        ranks: number of data-parallel ranks.
        step: zero-based optimiser step.
        epoch: fractional epoch.
        local: the results named in `Method.local_outputs`, each `[N, ...]`, with micro-batches joined along N. They are
            of the images that this rank embedded, which with micro-batches are not those of `mine`.
    """

    outputs: dict[str, Tensor]
    indices: Tensor
    mine: slice
    ranks: int
    step: int
    epoch: float
    local: dict[str, Tensor] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """B, the number of images in the global batch."""
        return len(self.indices)

    def mean(self, per_row: Tensor) -> Tensor:
        """Reduce per-sample losses to this rank's loss. A loss computed from the whole batch does not need this.

        Args:
            per_row: the losses of the shard `mine`, `[B_local]`, or of the rows of `local`.

        Returns:
            A scalar whose average over the ranks is the mean over the global batch, even if shards are uneven.
        """
        return per_row.sum() * (self.ranks / self.rows)


class Method(nn.Module):
    """Base class of training methods. A subclass takes `(encoder, setup, **settings)` and defines `loss`.

    The other hooks are optional. A checkpoint keeps only the state dict, which must be the same on every rank. Batch
    norm inside a `Network` is synchronised across ranks; apply any other layer to the gathered batch only.

    Args:
        encoder: the student's encoder.
        head: the student's projection head, which may be any module from features `[N, encoder.dim]` to `[N, D]`.
        setup: facts about the run.

    Attributes:
        student: the encoder and head that are trained.
        phases: setting name -> the epoch at which it takes effect. One outside the run causes a warning.
        local_outputs: the names of those results of `forward` that stay on their rank, in `Batch.local`.
        min_global_views: the fewest that the method can learn from.
    """

    local_outputs: Sequence[str] = ()
    min_global_views = 2

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "rate_factors"):
            raise InputError(f"{cls.__name__}.rate_factors would never be called; rename it to lr_multipliers")

    def __init__(self, encoder: Encoder, head: nn.Module, setup: Setup) -> None:
        super().__init__()
        self.student = Network(encoder, head)
        self.setup = setup
        self.phases: dict[str, float] = {}
        self._logged_figures: dict[str, Tensor | float] = {}

    @property
    def result(self) -> Network:
        """The network to evaluate and save."""
        return self.student

    def forward(self, views: Views) -> dict[str, Tensor]:
        """Embed this rank's images.

        Args:
            views: one `[V_i, B_local, C, H, W]` per size and role, with the global views first.

        Returns:
            Tensors `[V, B_local, D]` to gather into `Batch.outputs`. They must include the head's "embeddings".
            If there is one view, the health check compares it with "teacher", provided that has the same shape.
            Those named in `local_outputs` are `[N, ...]` instead, where N may differ between ranks.
        """
        _, embeddings = self.student(views)
        return {"embeddings": embeddings}

    def loss(self, batch: Batch) -> Tensor:
        """Compute this rank's loss. Runs without autocast, and must change no state.

        Args:
            batch: the global batch.

        Returns:
            A scalar that depends on every trainable parameter.
        """
        raise NotImplementedError

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a figure, without waiting for the device. Every rank must log the same names.

        The next logged step has its latest value, averaged over the ranks, in `metrics.jsonl` and every logger.

        Args:
            name: such as "loss/patches". Loggers group figures by what comes before the slash.
            value: a number, or a tensor with one element.
        """
        if not isinstance(value, Tensor):
            self._logged_figures[name] = float(value)
        elif value.numel() == 1:
            self._logged_figures[name] = value.detach().reshape(()).clone()
        else:
            raise InputError(f"Method.log takes one number, but {name} has the shape {list(value.shape)}")

    def start_epoch(self, epoch: int, whole_data: Iterable[Batch]) -> None:
        """Called before each epoch, without gradients. A stop signal may cut it short, which undoes its changes.

        Args:
            epoch: zero-based epoch.
            whole_data: lazy batches. Iterating over them embeds every training image once.
        """

    def after_step(self, batch: Batch) -> None:
        """Called after each optimiser step, without gradients, even if non-finite outputs made it skip the update.

        Args:
            batch: the step's global batch.
        """

    def frozen(self, epoch: float) -> Iterable[nn.Parameter]:
        """Choose parameters to freeze temporarily.

        Args:
            epoch: fractional epoch.

        Returns:
            The parameters that get neither gradient updates nor weight decay at `epoch`.
        """
        return ()

    def lr_multipliers(self) -> dict[nn.Module, float]:
        """Return a learning-rate multiplier for each submodule that needs one."""
        return {}

    def logits(self, embeddings: Tensor) -> Tensor | None:
        """Score embeddings against the prototypes, for the health check.

        Args:
            embeddings: `[N, D]`, L2-normalised.

        Returns:
            Logits `[N, K]`, or None if the method has no prototypes.
        """
        return None


def take_logged(method: Method) -> dict[str, Tensor | float]:
    """What `method` has logged on this rank since the last call."""
    figures = method._logged_figures
    method._logged_figures = {}
    return figures
