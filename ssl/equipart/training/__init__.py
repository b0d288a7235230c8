"""Training runs."""

from equipart.training.config.compose import compose_settings
from equipart.training.logging.sinks import Tracker
from equipart.training.logging.trackers import MlflowTracker, WandbTracker
from equipart.training.loop import train

__all__ = ["MlflowTracker", "Tracker", "WandbTracker", "compose_settings", "train"]
