"""Where each image lies among the clusters, in few enough numbers to keep for all of them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from equipart.assign import nearest_centroid
from equipart.assign.features import unit_rows

_SKETCH_DIM = 128
_COSINES_AT_ONCE = 2**22


class Placement(NamedTuple):
    clusters: Tensor  # [rows]
    scores: Tensor  # [rows]: the cosine to the cluster's centroid
    rivals: Tensor  # [rows]: the second nearest centroid
    margins: Tensor  # [rows]: by how much its cosine is lower
    features: Tensor  # [rows, at most 128]: a random projection of the encoder's unit output, which keeps distances
    embeddings: Tensor  # [rows, at most 128]: the same for the space of the centroids

    @classmethod
    def joined(cls, parts: Iterable["Placement"]) -> "Placement":
        return cls(*(torch.cat(field) for field in zip(*parts, strict=True)))

    def cpu(self) -> "Placement":
        return Placement(*(field.cpu() for field in self))


@torch.no_grad()
def place(features: Tensor, embeddings: Tensor, centroids: Tensor) -> Placement:
    """The encoder's `features` [rows, any], their `embeddings` [rows, dim], and unit `centroids` [clusters, dim]."""
    clusters, scores = nearest_centroid(embeddings, centroids)
    embeddings, step = unit_rows(embeddings), max(1, _COSINES_AT_ONCE // len(centroids))
    seconds = [
        (some @ centroids.T).scatter_(1, own[:, None], -1.0).max(1)
        for some, own in zip(embeddings.split(step), clusters.split(step), strict=True)
    ]
    rival_scores, rivals = (torch.cat(field) for field in zip(*seconds, strict=True))
    return Placement(clusters, scores, rivals, scores - rival_scores, _sketch(unit_rows(features)), _sketch(embeddings))


def _sketch(rows: Tensor) -> Tensor:
    """[rows, dim] -> float32 [rows, at most 128]. Each dimension is added, with a random sign, to one of the 128."""
    dim = rows.shape[1]
    if dim <= _SKETCH_DIM:
        return rows.float()
    generator = torch.Generator().manual_seed(0)
    targets, signs = (
        torch.randperm(dim, generator=generator) % _SKETCH_DIM,
        torch.randn(dim, generator=generator).sign(),
    )
    mixing = torch.zeros(dim, _SKETCH_DIM).scatter_(1, targets[:, None], signs[:, None])
    return rows.float() @ mixing.to(rows.device)
