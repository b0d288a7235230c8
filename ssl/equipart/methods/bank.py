"""A memory bank: the latest embedding of every training image, for methods that cluster the whole dataset."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from equipart.common.console import warn
from equipart.common.precision import upload
from equipart.distributed import all_gather_cat, get_rank, get_world_size, share
from equipart.errors import InputError


class FeatureBank(nn.Module):
    """A memory bank `[V, N, D]`, indexed by image and replicated on every rank.

    Args:
        views: V, the number of embeddings stored per image.
        num_images: N, the size of the training set.
        dim: D, the embedding size.
    """

    embeddings: Tensor  # [V, N, D]
    written: Tensor  # [N], bool

    def __init__(self, views: int, num_images: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("embeddings", torch.zeros(views, num_images, dim))
        self.register_buffer("written", torch.zeros(num_images, dtype=torch.bool))

    @torch.no_grad()
    def write(self, indices: Tensor, embeddings: Tensor) -> None:
        """Store a global batch. An image with a non-finite embedding keeps its previous entry.

        Args:
            indices: dataset index of each image, `[B]`.
            embeddings: gathered embeddings, `[V, B, D]`.
        """
        finite = torch.linalg.vector_norm(embeddings, torch.inf, dim=(0, 2)) < torch.inf
        self.embeddings[:, indices] = torch.where(finite[:, None], embeddings, self.embeddings[:, indices])
        self.written[indices] |= finite

    def read(self, indices: np.ndarray) -> Tensor:
        """Look up images' entries, which are zero if they were never written.

        Args:
            indices: dataset index of each image, `[B]`, on the host.

        Returns:
            Embeddings `[V, B, D]`.
        """
        return self.embeddings[:, upload(indices, self.embeddings.device)]

    def label(self, view: int, assign: Callable[[Tensor], Tensor], group: ProcessGroup | None = None) -> Tensor:
        """Label the stored embeddings, one shard per rank. Every rank of `group` must call it.

        Args:
            view: which stored view to label, modulo V.
            assign: maps this rank's shard `[N_local, D]` to its labels `[N_local]`.
            group: the ranks that split the work; None is the default group.

        Returns:
            The labels `[N]` of all images, with -1 for those never written.
        """
        written = self.written.nonzero().squeeze(1)
        shard = share(len(written), get_rank(group), get_world_size(group))
        local_labels = assign(self.embeddings[view % len(self.embeddings), written[shard]])
        labels = torch.full_like(self.written, -1, dtype=torch.long)
        labels[written] = all_gather_cat(local_labels.long(), group)
        return labels


def fillable_prototypes(bank: FeatureBank, count: int) -> int:
    """How many of `count` prototypes k-means can place: unreadable images may leave `bank` with fewer entries."""
    written = int(bank.written.sum())
    if written == 0:
        raise InputError("no training image could be embedded: they are unreadable, or their embeddings are not finite")
    if written < count:
        warn(f"only {written} images could be embedded, so {count - written} of the {count} prototypes get none")
    return min(count, written)


def cap_prototypes(requested: int, num_images: int) -> int:
    """Use fewer prototypes if a preset asks for more than there are images: hard labels need several images each."""
    if requested <= num_images:
        return requested
    capped = max(2, num_images // 4)
    warnings.warn(f"method.prototypes={requested} exceeds the {num_images} images; using {capped}", stacklevel=2)
    return capped
