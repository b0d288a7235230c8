"""Finding centroids, and choosing their number. `fitter.fit_clusters` is the way in."""
