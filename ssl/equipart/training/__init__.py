"""Training runs."""

from equipart.training.config.compose import compose_settings
from equipart.training.loop import train
from equipart.training.trackers.mlflow_tracker import MlflowTracker
from equipart.training.trackers.tracker import Tracker
from equipart.training.trackers.wandb_tracker import WandbTracker

__all__ = ["MlflowTracker", "Tracker", "WandbTracker", "compose_settings", "train"]
