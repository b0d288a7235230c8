"""From images to clusters: embed, fit, predict, report. See docs/clustering.md."""

from equipart.clusters.commands.cluster import cluster
from equipart.clusters.commands.compare import compare
from equipart.clusters.commands.export import export
from equipart.clusters.commands.predict import predict
from equipart.clusters.commands.select import select
from equipart.clusters.commands.similar import similar
from equipart.clusters.model import ClusterModel

__all__ = ["ClusterModel", "cluster", "compare", "export", "predict", "select", "similar"]
