"""Turns Hydra overrides and stored configs into a run's validated settings."""
