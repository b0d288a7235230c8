"""Groups of new images that lie apart from all stored ones, although each of them alone may look ordinary.

New and stored images are pooled, and linked with their nearest neighbours. A *region* is the images that a short walk
from a new one reaches most easily. It holds a new kind if too many of them are new. The sizes of the two samples do not
say how many are too many, since a batch may be all of one known kind. But then the stored images of that kind are
surrounded by new ones too. So a region is tested against the nearby stored images that have the most new neighbours.
"""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from equipart.clusters.embed import concatenate
from equipart.clusters.fit.graph import link_matrix
from equipart.clusters.outliers import OutlierModel, measure_distances, sample
from equipart.distributed.stop import progress

_MAX_TESTED = 4096
_MAX_PER_STORED = 4  # With more, every region would be nearly all new.
_COPY_RADIUS = 0.5  # of the typical reach
_LINKS = 10
_NEIGHBOURS = 5, 20  # the least and the most, among which the new ones are counted
_STORED_PER_NEIGHBOUR = 8  # A small set gets fewer neighbours, or most would be of another kind.
_STEPS = 3
_REGION_SIZES = np.array([8, 12, 16, 24, 32, 48, 64, 96, 128])
# A region's chance, times the number of regions' centres. It is high because the chance is that of the worst case.
_MAX_CHANCE = 0.3
_MEMBER_SHARE = 0.75  # of the worst case. An image with fewer new neighbours only borders on the group.
_MIN_SIZE = 5
_ROWS_AT_A_TIME = 1000


def find_new_kinds(model: OutlierModel, points: Tensor) -> list[np.ndarray]:
    """The ascending indices into `points` [N, S] of each kind that `model`'s references lack, the largest first.

    A bounded sample is tested, and every image follows the nearest of the pool.
    """
    if min(len(model.references), len(points)) < _REGION_SIZES[0]:
        return []
    tested = sample(points, min(_MAX_TESTED, _MAX_PER_STORED * len(model.references)))
    radius = _COPY_RADIUS * model.typical_reach
    stored, new = (_drop_copies(each.cpu().float(), radius) for each in (model.references, tested))
    if min(len(stored), len(new)) < _REGION_SIZES[0]:
        return []
    pool = torch.cat([stored, new])
    kinds = _test_regions(pool, len(stored))
    if (kinds < 0).all():
        return []
    chunks = progress(points.split(_ROWS_AT_A_TIME), "finding new kinds: chunk")
    nearest = (measure_distances(chunk.float(), pool).argmin(1, keepdim=True) for chunk in chunks)
    kinds = kinds[concatenate(nearest, len(points))[:, 0].numpy()]
    groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds[kinds >= 0])]
    return sorted((group for group in groups if len(group) >= _MIN_SIZE), key=len, reverse=True)


def _drop_copies(points: Tensor, radius: float) -> Tensor:
    """Those of `points` [N, S] that have no earlier one within `radius`: a burst is one observation."""
    return points[~(measure_distances(points, points) <= radius).tril(-1).any(1)]


def _test_regions(pool: Tensor, num_stored: int) -> np.ndarray:
    """The kind [P] of each of `pool` [P, S], or -1. The first `num_stored` are the stored ones."""
    from scipy.stats import binom  # Slow to import, and `cluster` does not need it.

    count = int(np.clip(num_stored // _STORED_PER_NEIGHBOUR, *_NEIGHBOURS))
    distances = measure_distances(pool, pool).fill_diagonal_(torch.inf)
    neighbours = distances.topk(count, largest=False).indices
    nearest_stored = distances[:, :num_stored].topk(count, largest=False).indices.numpy()
    del distances
    is_new = np.arange(len(pool)) >= num_stored
    new_shares = is_new[neighbours].mean(1)
    known_shares = new_shares[nearest_stored].max(1)  # how many new images a known kind has there, at most

    regions, is_reached = _walk(link_matrix(neighbours[:, :_LINKS]), num_stored)
    sizes = _REGION_SIZES[regions.shape[1] >= _REGION_SIZES]
    is_member = is_new[regions] & is_reached
    counts = is_member.cumsum(1)[:, sizes - 1]
    expected = (known_shares[regions] * is_member).cumsum(1)[:, sizes - 1] / counts.clip(1)
    chances = binom.sf(counts - 2, sizes - 1, expected.clip(is_new.mean(), 1))  # The centre is new in any case.

    is_apart = chances.min(1) * len(regions) < _MAX_CHANCE
    is_member &= is_apart[:, None] & (np.arange(regions.shape[1]) < sizes[chances.argmin(1), None])
    is_member &= (new_shares >= _MEMBER_SHARE * known_shares)[regions]
    centres, members = is_member.nonzero()[0] + num_stored, regions[is_member]
    overlaps = sparse.coo_array((np.ones(len(members)), (centres, members)), (len(pool), len(pool)))
    return np.where(np.isin(np.arange(len(pool)), members), connected_components(overlaps, directed=False)[1], -1)


def _walk(links: sparse.csr_array, first: int) -> tuple[np.ndarray, np.ndarray]:
    """From each of the M nodes from `first` on, the largest region [M, size], and whether a walk gets there at all."""
    num_nodes = links.shape[0]
    weights = sparse.diags_array(links.sum(1) ** -0.5)
    step = (sparse.eye_array(num_nodes) + 2 * weights @ links @ weights).astype(np.float32)
    visits = np.eye(num_nodes, num_nodes - first, -first, np.float32)
    for _ in range(_STEPS):
        visits = step @ visits
    visits *= weights.diagonal()[:, None]  # Or hubs would be in every region.
    nearest = torch.from_numpy(visits).T.topk(min(_REGION_SIZES[-1], num_nodes))
    return nearest.indices.numpy(), nearest.values.numpy() > 0
