"""Encoders and heads, and loading and saving their weights."""

from equipart.models.encoder import Encoder, load_encoder, save_encoder
from equipart.models.factory import build_encoder
from equipart.models.network import Head, Network, Prototypes

__all__ = ["Encoder", "Head", "Network", "Prototypes", "build_encoder", "load_encoder", "save_encoder"]
