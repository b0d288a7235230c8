"""From images to clusters: embed, fit, predict, report. See docs/clustering.md."""

from equipart.clusters.exporting import export
from equipart.clusters.model import ClusterModel
from equipart.clusters.pipeline import cluster
from equipart.clusters.prediction import predict

__all__ = ["ClusterModel", "cluster", "export", "predict"]
