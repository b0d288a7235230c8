"""Clusters by Euclidean distance, for points of few dimensions such as UMAP's, whose directions mean nothing."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.features import chunk_rows
from equipart.errors import InputError

MetricName = Literal["auto", "cosine", "euclidean"]

_MAX_EUCLIDEAN_DIM = 10
_PROBED_ROWS = 10_000
_UNIT_TOLERANCE = 0.01  # leaves room for 16-bit rounding
_CAP_ANGLE = 0.25  # in radians, at which a typical centre lies from the cap's pole


def is_euclidean(metric: MetricName, method: str, matrix: np.ndarray) -> bool:
    """Under `auto`, whether `matrix` [N, D] has few dimensions, and rows that are not all unit vectors."""
    if metric == "euclidean" and method == "neighbours":
        raise InputError("the method neighbours compares directions; with the Euclidean metric, leave it out")
    if metric != "auto":
        return metric == "euclidean"
    if method == "neighbours" or matrix.shape[1] > _MAX_EUCLIDEAN_DIM:
        return False
    rows = matrix[:: len(matrix) // _PROBED_ROWS + 1].astype(np.float64)
    lengths = np.hypot.reduce(rows, axis=1, initial=0)
    lengths = lengths[np.isfinite(lengths) & (lengths > 0)]
    return not (len(lengths) and np.allclose(lengths, 1, atol=_UNIT_TOLERANCE))


class PointCentres(nn.Module):
    """The `centres` [K, D] of clusters of points. `spread` [] is the points' root mean square distance from them."""

    centres: Tensor
    spread: Tensor

    def __init__(self, centres: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("centres", centres)
        self.register_buffer("spread", spread)

    def distances(self, points: Tensor) -> Tensor:
        """[N, D] -> float64 [N, K]"""
        # A matrix product would lose the small distances between points that are far from the origin.
        return torch.cdist(points.double(), self.centres.double(), compute_mode="donot_use_mm_for_euclid_dist")

    def assign(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each of `points`' [N, D] nearest centre [N], and a score [N]: 1 at the centre, and 0.5 at `spread`."""
        nearest = [self.distances(chunk).min(1) for chunk in points.split(chunk_rows(len(self.centres)))]
        distances, clusters = (torch.cat(column) for column in zip(*nearest, strict=True))
        ratios = distances / self.spread.clamp(min=torch.finfo(torch.float32).tiny)
        return clusters, (1 / (1 + ratios.square())).float()

    def lift(self, points: Tensor) -> Tensor:
        """`points` [N, D] as unit vectors [N, D + 1] on a nearly flat cap, where angles stand for distances.

        The report and the choice of K compare directions, and get these.
        """
        centres = self.centres.double()
        middle = centres.median(0).values
        radius = (centres - middle).norm(dim=1).median() + self.spread
        offsets = (points - middle) * _CAP_ANGLE / torch.where(radius > 0, radius, 1)
        return unit_rows(F.pad(offsets, (0, 1), value=1)).float()
