"""Training runs."""

from equipart.training.config import compose_settings
from equipart.training.loop import train

__all__ = ["compose_settings", "train"]
