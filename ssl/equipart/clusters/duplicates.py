"""Near-duplicates, found without comparing all pairs.

Rows are halved along random directions until the parts are small, and compared within each part. Near-equal rows are
seldom parted, and several such trees make a miss rare.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F

_TREES, _LEAF_ROWS = 4, 512
_EDGES = 8  # from each row, in each tree
# Encoders differ in how near they put unrelated images, so the limit is relative to an ordinary neighbour's distance.
_ORDINARY_NEIGHBOUR, _SHARE = 12, 0.1
_LEAST_LIMIT, _MOST_LIMIT = 1e-5, 0.05  # in cosine distance


def near_duplicates(features: Tensor) -> list[np.ndarray]:
    """Groups of two or more indices into `features` [rows, dim], the largest group first."""
    if len(features) < 2:
        return []
    mean = features.mean(0)
    # If all rows are equal, only rounding would be left after centring.
    points = F.normalize(features - mean * (1 - 1e-3))
    generator = torch.Generator().manual_seed(0)
    edges, ordinary = [], []
    for _ in range(_TREES if len(points) > _LEAF_ROWS else 1):
        for leaf in _leaves(points, generator):
            members = points[leaf]
            cosines, nearest = (members @ members.T).fill_diagonal_(-2).topk(min(_ORDINARY_NEIGHBOUR, len(leaf) - 1))
            rows, ranks = (1 - cosines[:, :_EDGES] <= _MOST_LIMIT).nonzero().T
            edges.append((leaf[rows], leaf[nearest[rows, ranks]], 1 - cosines[rows, ranks], 1 - cosines[rows, -1]))
            ordinary.append(1 - cosines[:, -1])
    starts, ends, distances, local = (torch.cat(field) for field in zip(*edges, strict=True))
    # Where images lie densely the limit shrinks, though not to nothing: there may just be many copies.
    usual = torch.cat(ordinary).median()
    close = distances <= (_SHARE * local.clamp(_SHARE * usual, usual)).clamp(min=_LEAST_LIMIT)
    return _groups(starts[close].numpy(), ends[close].numpy(), len(points))


def _leaves(points: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Indices [at most 512] that together cover `points` [rows, dim]."""
    depth = (len(points) // _LEAF_ROWS).bit_length() + 1
    heights = torch.randn(depth, points.shape[1], generator=generator) @ points.T
    waiting = [(torch.arange(len(points)), 0)]
    while waiting:
        part, level = waiting.pop()
        if len(part) <= _LEAF_ROWS:
            yield part
            continue
        halves = part[heights[level, part].argsort()].tensor_split(2)
        waiting += [(half, level + 1) for half in halves]


def _groups(starts: np.ndarray, ends: np.ndarray, rows: int) -> list[np.ndarray]:
    """The connected parts of the graph with these edges [n], without the lone rows."""
    _, parts = connected_components(coo_array((np.ones(len(starts)), (starts, ends)), (rows, rows)), directed=False)
    members = np.flatnonzero(np.bincount(parts)[parts] > 1)
    members = members[np.argsort(parts[members], kind="stable")]
    groups = np.split(members, np.flatnonzero(np.diff(parts[members])) + 1) if len(members) else []
    return sorted(groups, key=len, reverse=True)
