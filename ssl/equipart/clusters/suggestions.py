"""The images whose labels would help most.

Those on the very border between two clusters would not: they are odd, and a label tells little of others. So each
suggestion is the image that is nearest to the most others that no label is near, where unsure ones count more.
"""

import numpy as np
import torch

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.result import Result

_SAMPLE_SIZE = 1500
_MAX_LABELS = 10_000


def suggest_labels(result: Result, count: int = 24) -> np.ndarray:
    """The indices of at most `count` images that have no label yet, the most helpful first."""
    found, generator = result.assignments, np.random.default_rng(0)
    sample = generator.permutation(np.flatnonzero(~result.is_labelled))[:_SAMPLE_SIZE]
    labelled = generator.permutation(np.flatnonzero(result.is_labelled))[:_MAX_LABELS]
    points, known = (unit_rows(found.embedding_sketch[indices].float()) for indices in (sample, labelled))
    cosines = points @ points.T
    covered = torch.cat([points @ known.T, points.new_zeros(len(points), 1)], dim=1).amax(1)
    doubts = 1.0 + found.margins[sample].argsort(descending=True, stable=True).argsort()

    chosen = []
    for _ in range(min(count, len(sample))):
        gain, best = ((cosines - covered).clamp(min=0) @ doubts).max(0)
        if gain <= 0:
            break
        chosen.append(int(best))
        covered = covered.maximum(cosines[best])
    return sample[chosen]
