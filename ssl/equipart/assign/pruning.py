"""Skipping the centroids that cannot be nearest, on a CPU (Yinyang k-means; Ding et al. 2015).

Similar centroids form a family. Each row remembers a bound on its cosine to each family, which rises by as much as any
member moves. A family whose bound stays under what the row's own centroid is sure to score need not be multiplied.
The assignments are those of a full search.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import host

MIN_CLUSTERS = 256
MIN_ROWS = 8192
_FAMILIES = 16
_MAX_OPEN_SHARE = 0.5  # Past this, picking out rows costs more than it saves.


class Bounds:
    def __init__(self, rows: int, centroids: Tensor) -> None:
        family = _find_families(centroids)
        self._order = family.argsort(stable=True)
        self._sizes = family.unique(return_counts=True)[1].tolist()
        self._centroids = centroids[self._order]
        self._ceilings = host.empty(len(self._sizes), rows, centroids).fill_(torch.inf)
        self._floors = centroids.new_zeros(rows)
        self._winners = torch.zeros(rows, dtype=torch.long)  # Places in `_order`.
        self._iteration, self._last_pruned = 0, -1

    def move_to(self, centroids: Tensor) -> None:
        """Loosen the bounds for the new unit `centroids [K, D]`."""
        centroids = centroids[self._order]
        rounding = centroids.shape[1] * torch.finfo(centroids.dtype).eps
        moves = torch.linalg.vector_norm(centroids - self._centroids, dim=1) + rounding
        self._ceilings += torch.stack([members.max() for members in moves.split(self._sizes)])[:, None]
        self._floors -= moves[self._winners]
        self._centroids = centroids
        self._iteration += 1

    def nearest(self, place: slice, units: Tensor) -> tuple[Tensor, Tensor]:
        """The best cosines and labels `[n]` for the `units [n, D]` at `place` among the rows."""
        ceilings, floors, winners = self._ceilings[:, place], self._floors[place], self._winners[place]
        is_open = ceilings >= floors
        if is_open.count_nonzero() > _MAX_OPEN_SHARE * is_open.numel():
            self._search_all(units, ceilings, floors, winners)
        else:
            self._search_open(units, is_open, ceilings, floors, winners)
            self._last_pruned = self._iteration
        return floors, self._order[winners]

    def _search_all(self, units: Tensor, ceilings: Tensor, floors: Tensor, winners: Tensor) -> None:
        # Fresh bounds cost a fifth of a search. While they do not pay, try them only in iterations 2, 4, 8 and so on.
        retry = self._iteration > 1 and self._iteration.bit_count() == 1
        refresh = retry or self._last_pruned >= self._iteration - 1
        ceilings.fill_(torch.inf)
        step = max(256, 2**20 // len(self._centroids))
        for start in range(0, len(units), step):
            block = slice(start, start + step)
            cosines = host.products(units[block], self._centroids)
            floors[block], winners[block] = host.row_maxima(cosines)
            if refresh:
                ceilings[:, block] = torch.stack([members.amax(1) for members in cosines.split(self._sizes, 1)])

    def _search_open(self, units: Tensor, is_open: Tensor, ceilings: Tensor, floors: Tensor, winners: Tensor) -> None:
        floors.fill_(-torch.inf)
        first = 0
        for members, wanted, ceiling in zip(self._centroids.split(self._sizes), is_open, ceilings, strict=True):
            for rows in wanted.nonzero()[:, 0].split(max(256, 2**21 // len(members))):
                cosines, places = host.row_maxima(units.index_select(0, rows) @ members.T)
                ceiling[rows] = cosines
                best = floors[rows]
                winners[rows] = torch.where(cosines > best, places + first, winners[rows])
                floors[rows] = torch.maximum(cosines, best)
            first += len(members)


def _find_families(centroids: Tensor) -> Tensor:
    """A family `[K]` for each centroid, by a rough k-means. A poor one costs only time."""
    heads = centroids[:: len(centroids) // _FAMILIES][:_FAMILIES]
    for _ in range(5):
        family = host.row_maxima(centroids @ heads.T)[1]
        heads = F.normalize(torch.zeros_like(heads).index_add_(0, family, centroids))
    return family
