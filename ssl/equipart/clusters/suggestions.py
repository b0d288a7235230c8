"""The images whose labels would help most."""

import numpy as np

from equipart.clusters.result import Result


def suggest_labels(result: Result, count: int = 24) -> np.ndarray:
    """The indices of at most `count` images that have no label yet, the most helpful first."""
    order = result.assignments.margins.argsort(stable=True).numpy()
    return order[~result.is_labelled[order]][:count]
