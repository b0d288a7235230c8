"""Encoders and heads, and their weights in and out."""

from equipart.models.encoder import Encoder, build_encoder, load_encoder, save_encoder
from equipart.models.network import Head, Network, Prototypes

__all__ = ["Encoder", "Head", "Network", "Prototypes", "build_encoder", "load_encoder", "save_encoder"]
