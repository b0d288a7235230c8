"""Clustering and scoring a run: during training, at its end, and in `equipart eval`."""
