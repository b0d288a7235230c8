"""Assigning rows to prototypes: Sinkhorn, spherical k-means and the losses that train on their results."""

from equipart.assign.balance import power_law_prior, sinkhorn, sinkhorn_potentials
from equipart.assign.kmeans import nearest_centroid, spherical_kmeans
from equipart.assign.loss import Codes, hard_assignment_loss, swapped_prediction_loss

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
