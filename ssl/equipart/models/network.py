"""The projection head, the network of an encoder and a head, and the prototypes."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.models.encoder import Encoder


class Head(nn.Sequential):
    """A projection head: an MLP with L2-normalised outputs.

    Args:
        dims: the input size, any hidden sizes, and the output size.
        batch_norm: whether the hidden layers have batch norm.
        activation: the hidden layers' nonlinearity.
        normalize: with False, training gets the raw outputs. Clusters are still fitted to unit vectors.
    """

    def __init__(
        self,
        dims: Sequence[int],
        *,
        batch_norm: bool = True,
        activation: Literal["relu", "gelu"] = "relu",
        normalize: bool = True,
    ) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(dims[:-1]):
            layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
            if batch_norm:
                layers.append(nn.BatchNorm1d(outputs))
            layers.append(nn.ReLU() if activation == "relu" else nn.GELU())
        super().__init__(*layers, nn.Linear(dims[-2], dims[-1]))
        self.dim = dims[-1]
        self.normalize = normalize
        self.options: dict[str, Any] = {"dims": list(dims), "batch_norm": batch_norm, "activation": activation}

    def forward(self, features: Tensor) -> Tensor:
        """Project features.

        Args:
            features: `[B, dims[0]]`.

        Returns:
            Embeddings `[B, dims[-1]]`, in at least float32 even under autocast.
        """
        embeddings = at_least_float32(super().forward(features))
        return F.normalize(embeddings, dim=-1) if self.normalize else embeddings


class Network(nn.Module):
    """An encoder followed by a projection head.

    Args:
        encoder: maps images to features.
        head: any module that maps features to embeddings.
    """

    def __init__(self, encoder: Encoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def clustering_head(self) -> Head | None:
        """The head after which images can be clustered, if a result can store it without its code: a plain `Head`."""
        if not (isinstance(self.head, Head) and type(self.head).forward is Head.forward):
            return None
        head = copy.copy(self.head)  # It shares the layers.
        head.normalize = True
        return head

    def forward(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Embed multi-crop views. The encoder runs once per size, and the head once over all views.

        Args:
            views: one `[V_i, B, C, H, W]` per crop size.

        Returns:
            Features `[V, B, encoder.dim]` and embeddings `[V, B, D]`, where V is the sum of the V_i.
        """
        return self._project(views, [self.encoder(same_size.flatten(0, 1)) for same_size in views])

    def forward_patches(
        self, views: Sequence[Tensor], mask: Tensor | None = None, *, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`forward`, with the patch tokens of the global views. The encoder needs `enable_patches`.

        Args:
            views: one `[V_i, B, C, H, W]` per crop size, with the global views first.
            mask: bool `[V_0, B, P]`, true for the patches of the global views to hide.
            visible: `[V_0, B, S]`, the numbers of the only patches to keep. The tokens are then those S.

        Returns:
            The features and embeddings of `forward`, and the patch tokens `[V_0, B, P, encoder.dim]`.
        """
        mask, visible = (None if each is None else each.flatten(0, 1) for each in (mask, visible))
        global_features, tokens = self.encoder.forward_patches(views[0].flatten(0, 1), mask, visible=visible)
        local_features = [self.encoder(same_size.flatten(0, 1)) for same_size in views[1:]]
        features, embeddings = self._project(views, [global_features, *local_features])
        return features, embeddings, tokens.unflatten(0, views[0].shape[:2])

    def _project(self, views: Sequence[Tensor], features_by_size: list[Tensor]) -> tuple[Tensor, Tensor]:
        num_views = sum(len(same_size) for same_size in views)
        shape = (num_views, views[0].shape[1])
        features = torch.cat(features_by_size)
        return at_least_float32(features).unflatten(0, shape), at_least_float32(self.head(features)).unflatten(0, shape)


class Prototypes(nn.Module):
    """Learned unit vectors, in `weight [K, D]`.

    Args:
        count: K, the number of prototypes.
        dim: D, the embedding size.
    """

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.randn(count, dim), dim=-1))

    @torch.no_grad()
    def renormalize(self) -> None:
        """Restore unit length in place, after an optimiser step."""
        F.normalize(self.weight, dim=-1, out=self.weight)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
