"""Assigning samples to prototypes: Sinkhorn, spherical k-means, and the losses that train on their results.

Shapes: B or N samples on this rank, D dimensions, K prototypes, V student views, T target views or Sinkhorn problems.
"""

from equipart.assign.kmeans.spherical import nearest_centroid, spherical_kmeans
from equipart.assign.loss import Codes, hard_assignment_loss, swapped_prediction_loss
from equipart.assign.sinkhorn import power_law_prior, sinkhorn, sinkhorn_potentials

__all__ = [
    "Codes",
    "hard_assignment_loss",
    "nearest_centroid",
    "power_law_prior",
    "sinkhorn",
    "sinkhorn_potentials",
    "spherical_kmeans",
    "swapped_prediction_loss",
]
