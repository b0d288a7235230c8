"""Finding centroids, and choosing their number. `fitter.py` is the way in."""
