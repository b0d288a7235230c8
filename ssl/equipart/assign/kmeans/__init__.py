"""Distributed spherical k-means. `spherical.py` has the entry points."""
