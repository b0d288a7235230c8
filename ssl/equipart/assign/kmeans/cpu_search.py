"""Finding nearest centroids on a CPU with little exact arithmetic. The labels are those of `DenseSearch`.

A screen gives rough scores, in int8 where that is fast and otherwise in float32. Only the rivals, which are within its
error of a row's best score, are compared in float64.

From the third pass, centroids that cannot be nearest are not even screened. The bounds are Elkan's (2003), but kept per
block of similar rows, so the remaining work is still a dense product. For each centroid, a block stores its margin: a
bound on how far its score exceeds the best, in any of the rows. A margin rises by at most the centroid's movement plus
the largest drop in a best score.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import cpu_ops
from equipart.assign.kmeans import loops
from equipart.assign.kmeans.loops import Coded
from equipart.assign.kmeans.search import exact_cosines
from equipart.assign.kmeans.unit_rows import UnitRows

_MIN_PRUNED_CLUSTERS = 256  # With fewer, reading the rows out of order costs more than it saves.
_MAX_INT8_DIM = 2**17  # Longer sums may overflow int32.
_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**18
_CHUNK_VALUES = 2**22
_MAX_KEPT_BYTES = 2**26, 2**29  # Of codes in float32, and in int8. More are made again in each pass.
_WINDOW_VALUES = 2**29  # Rows are reordered only within windows of this size, since the input may be on disk.
_REGROUPED_PASSES = (1, 16, 128)
_CENTROID_GROUPS = 32
_CANDIDATE_STEP = 64  # The vectorised loops take so many at a time, and oneDNN compiles a kernel for each shape.
_RIVAL_COST = 16  # Comparing a rival takes as long as this many scores in float32.
_MIN_DROP = 0.01
_DROP_PER_MOVEMENT = 0.7


class CpuSearch:
    """Like `DenseSearch`, but it keeps its labels, sums and bounds from one pass to the next."""

    def __init__(self, feats: UnitRows, centroids: Tensor, threads: cpu_ops.Threads) -> None:
        self._feats = feats
        self._threads = threads
        self._use_int8 = cpu_ops.has_fast_int8() and feats.dim <= _MAX_INT8_DIM
        self._rounding = cpu_ops.product_rounding(feats.device, feats.dim)
        self._coded: dict[int, Coded] = {}  # By block.
        self._centroids = centroids
        # Taking this from both sides shrinks the errors. With a bias, it shifts all of a row's scores alike.
        self._centre = centroids.mean(0)
        self._sums = np.zeros(centroids.shape)
        self._labels = np.full(feats.rows, -1)
        self._order = np.arange(feats.rows)
        self._prunes = len(centroids) >= _MIN_PRUNED_CLUSTERS
        size = _BLOCK_ROWS if self._prunes else max(_BLOCK_ROWS, _BLOCK_VALUES // (feats.dim + len(centroids)))
        self._blocks = [slice(start, start + size) for start in range(0, feats.rows, size)]
        self._floors = np.zeros(feats.rows)  # For each row in that order, a lower bound on its best score.
        self._margins = np.empty((0, len(centroids)), np.float32)  # For each block, once its rows are similar.
        self._passes_done = 0

    def assign(self, centroids: Tensor) -> tuple[Tensor, Tensor]:
        self._search(centroids)
        return torch.from_numpy(self._labels), self.cosines()

    def accumulate(self, centroids: Tensor) -> Tensor:
        old = self._labels.copy()
        self._search(centroids)
        movers = np.flatnonzero(old != self._labels)
        # Each sum has one thread, so it does not depend on their number.
        shares = np.arange(len(centroids)) % self._threads.count == np.arange(self._threads.count)[:, None]
        for rows in np.array_split(movers, 1 + len(movers) * self._feats.dim // _CHUNK_VALUES):
            self._threads.map(partial(loops.move, self._sums, old, self._labels, self._feats.locate(rows)), shares)
        # Adding and removing rows leaves rounding residue, which would make an empty cluster look occupied.
        self._sums[np.bincount(self._labels, self._feats.lengths.numpy() > 0, len(centroids)) == 0] = 0
        return torch.tensor(self._sums)

    def cosines(self) -> Tensor:
        cosines, labels = torch.empty_like(self._feats.lengths), torch.from_numpy(self._labels)

        def fill(rows: slice) -> None:
            cosines[rows] = exact_cosines(self._feats.take(rows), self._centroids, labels[rows])

        self._threads.map(fill, self._blocks)
        return cosines

    def _search(self, centroids: Tensor) -> None:
        if self._prunes and self._passes_done in _REGROUPED_PASSES:
            self._regroup()
        movement = torch.linalg.vector_norm(centroids - self._centroids, dim=1).numpy()
        self._margins += movement + 4 * self._rounding
        drop = _MIN_DROP + _DROP_PER_MOVEMENT * float(movement.mean())
        self._centroids = centroids
        biases = (centroids.double() - self._centre) @ self._centre.double()
        directions = UnitRows(centroids, len(centroids), None)
        directions.prepare()
        coded = self._encode(directions, np.arange(len(centroids)))
        search_block = partial(self._search_block, coded, biases.numpy(), drop)
        rivals = sum(self._threads.map(search_block, range(len(self._blocks))))
        if rivals * _RIVAL_COST > self._feats.rows * len(centroids):  # They are too close together for int8.
            self._use_int8, self._coded = False, {}
        self._passes_done += 1

    def _regroup(self) -> None:
        """Put rows with the same or similar centroids in one block, and those far from theirs beside each other."""
        places = _group_centroids(self._centroids).argsort(stable=True).argsort().numpy()[self._labels[self._order]]
        keys = np.empty(len(places))
        keys[self._order] = places + self._floors / 8 * (places % 2 * 2 - 1)  # Up in one cluster, down in the next.
        window = max(_BLOCK_ROWS, _WINDOW_VALUES // self._feats.dim)
        for start in range(0, len(keys), window):
            self._order[start : start + window] = keys[start : start + window].argsort() + start
        self._margins = np.full((len(self._blocks), len(self._centroids)), np.inf, np.float32)
        self._coded.clear()

    def _encode(self, rows: UnitRows, indices: np.ndarray) -> Coded:
        """The `rows` at `indices [N]`, less the centre."""
        if self._use_int8:
            return loops.quantise(rows.locate(indices), self._centre.numpy())
        codes = rows.take(torch.from_numpy(indices)).sub_(self._centre).float().numpy()
        steps, radius = np.ones(len(codes), np.float32), 1.01 * float(np.vecdot(codes, codes).max()) ** 0.5
        return Coded(codes, steps, steps * (self._rounding * radius / 2), radius)  # The products' rounding is shared.

    def _search_block(self, centroids: Coded, biases: np.ndarray, drop: float, block: int) -> int:
        """Update a block's labels, floors and margins, and return the number of rivals.

        `drop` is a guess at the largest in its floors. If that is too small, the block may be screened again.
        """
        indices, floors = self._order[self._blocks[block]], self._floors[self._blocks[block]]
        margins = self._margins[block] if len(self._margins) else np.full(len(biases), np.inf, np.float32)
        coded = self._coded.get(block) or self._encode(self._feats, indices)
        if self._passes_done and self._feats.rows * coded.codes[0].nbytes <= _MAX_KEPT_BYTES[self._use_int8]:
            self._coded[block] = coded
        is_complete = False
        while not is_complete:
            candidates, chosen = loops.choose(margins, drop, centroids.codes, _CANDIDATE_STEP if self._prunes else 1)
            products = cpu_ops.linear(torch.from_numpy(coded.codes), torch.from_numpy(chosen)).numpy()
            counts, rivals, is_complete = loops.screen(products, coded, centroids, biases, candidates, floors, margins)
        loops.decide(self._feats.locate(indices), counts, rivals, self._centroids.numpy(), self._labels)
        return len(rivals)


def _group_centroids(centroids: Tensor) -> Tensor:
    """Group similar centroids by a rough k-means, giving labels `[K]`. A poor grouping costs only time."""
    centres = centroids[:: max(1, len(centroids) // _CENTROID_GROUPS)][:_CENTROID_GROUPS]
    for _ in range(5):
        groups = cpu_ops.row_maxima(centroids @ centres.T)[1]
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, groups, centroids))
    return groups
