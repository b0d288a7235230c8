"""Moved to checkpoints.py."""

from equipart.training.checkpoints import stored_config, stored_summary  # noqa: F401 MOVED
