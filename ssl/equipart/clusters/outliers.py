"""Outlier scores: how far an image is from the mean of its cluster.

They are taken in the encoder's space, because a head or a projection may drop just what is odd about an image.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equipart.clusters.features import chunk_rows

_COVERAGE = 0.99  # the fraction of images like the fitted ones that stay under the threshold
_MIN_THRESHOLD = 1e-3  # If the fitted images are all equal, rounding must not make outliers.


class OutlierModel(NamedTuple):
    means: Tensor  # [K, S]
    threshold: float

    def score(self, points: Tensor, clusters: Tensor) -> Tensor:
        """[N], for `points` [N, S] that are assigned to `clusters` [N]."""
        size = chunk_rows(points.shape[1])
        chunks = zip(points.split(size), clusters.split(size), strict=True)
        means = self.means.to(points.device)
        return torch.cat([(chunk - means[own]).norm(dim=1) for chunk, own in chunks])

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors and its entries in the header of a model file."""
        return {"outlier_means": self.means}, {"outlier_threshold": self.threshold}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> "OutlierModel | None":
        return cls(tensors["outlier_means"], header["outlier_threshold"]) if "outlier_means" in tensors else None


def fit_outlier_model(
    points: Tensor, clusters: Tensor, rivals: Tensor, k: int, num_train: int
) -> tuple[OutlierModel, Tensor]:
    """Fit to the first `num_train` of `points` [N, S], and score all of them: [N].

    `clusters` [N] and `rivals` [N] are each point's nearest and second nearest of `k` clusters.
    """
    train = slice(num_train)
    sizes = clusters[train].bincount(minlength=k)
    sums = points.new_zeros(k, points.shape[1]).index_add_(0, clusters[train], points[train])
    model = OutlierModel(sums / sizes.clamp(min=1)[:, None], math.inf)
    scores = model.score(points, clusters)

    # Each point is left out of its mean, so that it scores as a new one would. One that is alone goes to its rival.
    own_sizes = sizes[clusters[train]]
    scores[train] *= own_sizes / (own_sizes - 1).clamp(min=1)
    alone = (own_sizes == 1).nonzero().flatten()
    scores[alone] = model.score(points[alone], rivals[alone])

    rank = min(num_train, math.ceil(_COVERAGE * (num_train + 1)))  # as in conformal prediction
    threshold = scores[train].kthvalue(rank).values.item()
    return OutlierModel(model.means, max(threshold, _MIN_THRESHOLD)), scores
