"""From images to clusters: embed, fit, predict, report. See docs/clustering.md."""

from equipart.clusters.cluster_command import cluster
from equipart.clusters.export.formats import export
from equipart.clusters.model import ClusterModel
from equipart.clusters.predict_command import predict

__all__ = ["ClusterModel", "cluster", "export", "predict"]
