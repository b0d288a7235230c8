"""From images to clusters: embed, fit, predict, report."""

from equipart.clusters.model import ClusterModel

__all__ = ["ClusterModel"]
