"""Spatial parallelism: ranks split each image by height and exchange the rows at their borders, the halos."""

from equipart.spatial.convert import SpatialBottleneck, convert_layers, convert_network
from equipart.spatial.exchangers import HaloExchanger
from equipart.spatial.groups import halo_exchanger, spatial_groups, sum_gradients

__all__ = [
    "HaloExchanger",
    "SpatialBottleneck",
    "convert_layers",
    "convert_network",
    "halo_exchanger",
    "spatial_groups",
    "sum_gradients",
]
