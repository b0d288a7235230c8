"""How `equipart cluster` finds centroids, and chooses their number."""
