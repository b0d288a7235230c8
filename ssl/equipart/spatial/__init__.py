"""Spatial parallelism: each rank holds a horizontal strip of every image, and exchanges its border rows (halos)."""

from equipart.spatial.convert import SpatialBottleneck, convert_layers, convert_network
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.rank_layout import halo_exchanger, spatial_groups, sum_gradients

__all__ = [
    "HaloExchanger",
    "SpatialBottleneck",
    "convert_layers",
    "convert_network",
    "halo_exchanger",
    "spatial_groups",
    "sum_gradients",
]
