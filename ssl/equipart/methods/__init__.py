"""Training methods, and the parts that they share."""

from equipart.methods.bank import FeatureBank
from equipart.methods.base import Batch, Method, Setup, Views
from equipart.methods.byol import BYOL
from equipart.methods.capi import CAPI
from equipart.methods.contrastive import Neighbours, contrastive_loss
from equipart.methods.deepcluster import DeepCluster
from equipart.methods.dino import DINO
from equipart.methods.dinov2 import DINOv2
from equipart.methods.distill import Distill
from equipart.methods.propos import ProPos
from equipart.methods.queue import Queue
from equipart.methods.sela import SeLa
from equipart.methods.simclr import SimCLR
from equipart.methods.swav import SwAV
from equipart.methods.teacher import FrozenTeacher, Teacher

__all__ = [
    "BYOL",
    "CAPI",
    "DINO",
    "Batch",
    "DINOv2",
    "DeepCluster",
    "Distill",
    "FeatureBank",
    "FrozenTeacher",
    "Method",
    "Neighbours",
    "ProPos",
    "Queue",
    "SeLa",
    "Setup",
    "SimCLR",
    "SwAV",
    "Teacher",
    "Views",
    "contrastive_loss",
]
