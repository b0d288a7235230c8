"""The latest embedding of every training image, for methods that cluster the whole data set."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from equipart.distributed import all_gather_cat, get_rank, get_world_size, share


class FeatureBank(nn.Module):
    """Holds [views, images, dim], keyed by image and the same on every rank."""

    embeddings: Tensor
    written: Tensor

    def __init__(self, views: int, num_images: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("embeddings", torch.zeros(views, num_images, dim))
        self.register_buffer("written", torch.zeros(num_images, dtype=torch.bool))

    @torch.no_grad()
    def write(self, indices: Tensor, embeddings: Tensor) -> None:
        """Store the finite rows of the gathered embeddings [views, rows, dim] of the images `indices` [rows]."""
        finite = embeddings.isfinite().all(dim=2).all(dim=0)
        self.embeddings[:, indices] = torch.where(finite[:, None], embeddings, self.embeddings[:, indices])
        self.written[indices] |= finite

    def label(self, view: int, assign: Callable[[Tensor], Tensor], group: ProcessGroup | None = None) -> Tensor:
        """Label every image, [images], with -1 for those never written.

        `assign` turns this rank's slice of the written embeddings, [rows, dim], into their labels, [rows].
        """
        written = self.written.nonzero().squeeze(1)
        mine = written[share(len(written), get_rank(group), get_world_size(group))]
        labels = torch.full_like(self.written, -1, dtype=torch.long)
        labels[written] = all_gather_cat(assign(self.embeddings[view % len(self.embeddings), mine]).long(), group)
        return labels


def prototypes_for(num_images: int, wanted: int) -> int:
    """Hard labels need several images per prototype, and the presets cannot know how small a folder is."""
    if wanted <= num_images:
        return wanted
    used = max(2, num_images // 4)
    warnings.warn(f"method.prototypes={wanted} exceeds the {num_images} images; using {used}", stacklevel=2)
    return used
