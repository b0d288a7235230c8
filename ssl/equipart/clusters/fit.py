"""From stored features to centroids. Everything but the last k-means iterations works on a bounded sample."""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import nearest_centroid, spherical_kmeans
from equipart.clusters.choice import Choice, choose_k, ladder, separation
from equipart.clusters.features import StoredFeatures
from equipart.clusters.merging import best_of_merges
from equipart.clusters.model import ClusterModel
from equipart.clusters.neighbours import fit_projection
from equipart.errors import InputError
from equipart.models import Head

MethodName = Literal["auto", "neighbours", "kmeans"]
Wanted = int | list[int] | None  # a number of clusters, several to compare, or None for auto

_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER, _MOST_PROJECTION_ROWS = 10_000, 10, 50_000
_COMPARED_ROWS = 3_000
_FINAL_VALUES = 2**27  # 512 MiB of embeddings
_ITERS, _FINAL_ITERS = 50, 20
_MOST_RESTARTS, _RESTARTED_CLUSTERS = 20, 1000  # With many clusters, the luck of a start averages out.
# Under `auto`, features are left as they are if there are too few to learn from, or if k-means parts them cleanly:
# whitening would then only raise the noise inside a large group above the gaps to the rare ones.
_FEWEST_FOR_NEIGHBOURS = 100
_SEPARATED = 0.5
_ROUNDING = 1e-10


def check_enough(wanted: Wanted, rows: int, what: str) -> None:
    if isinstance(wanted, int) and wanted > rows:
        raise InputError(f"--k {wanted} is more than the {rows} {what}")
    if not isinstance(wanted, int) and 2 * (most := max(wanted or [2])) > rows:
        raise InputError(f"comparing K = {most} takes at least {2 * most} {what}, and there are {rows}; give one K")


@dataclass(frozen=True)
class Fitter:
    """Works in this process alone: under a process group, `group` must hold just this rank."""

    features: StoredFeatures
    train: np.ndarray  # [n]: which of the features to learn from
    head: Head | None
    method: MethodName
    seed: int
    device: torch.device
    group: ProcessGroup | None

    def choose(self, values: list[int] | None) -> Choice:
        candidates = values or ladder(len(self.train))
        sample = self._sample(max(candidates))
        rows = max(_COMPARED_ROWS, 2 * _SAMPLE_ROWS_PER_CLUSTER * max(candidates))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Empty clusters are to be expected in a trial.
            projection = self._projection(sample, candidates)
            compared = self._draw(rows, self._untrained(projection))
            return choose_k(compared, candidates, refine=values is None, seed=self.seed, group=self.group)

    def fit(self, k: int) -> tuple[Head | None, Tensor]:
        """The projection, if one is used, and centroids [k, dim] in order of falling cluster size."""
        sample = self._sample(k)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # The caller sees empty clusters in the result.
            projection = self._projection(sample, [k])
            sample = sample if projection is None else projection(sample)
            restarts = max(1, min(_MOST_RESTARTS, _RESTARTED_CLUSTERS // k))
            centroids = spherical_kmeans(sample, k, _ITERS, seed=self.seed, restarts=restarts, group=self.group)[0]
            if projection is not None:
                centroids = best_of_merges(sample, centroids, seed=self.seed, group=self.group)
            if len(self.train) > len(sample):
                more = self._draw(max(len(sample), _FINAL_VALUES // sample.shape[1]), self._untrained(projection))
                centroids, clusters, _ = spherical_kmeans(more, k, _FINAL_ITERS, init=centroids, group=self.group)
            else:
                clusters = nearest_centroid(sample, centroids)[0]
        return projection, centroids[clusters.bincount(minlength=k).argsort(descending=True, stable=True)]

    def _projection(self, sample: Tensor, candidates: list[int]) -> Head | None:
        if self.method == "kmeans" or len(sample) < (_FEWEST_FOR_NEIGHBOURS if self.method == "auto" else 2):
            return None
        if sample.var(0).sum() < _ROUNDING:  # Centring equal rows would leave nothing to cluster.
            return None
        some = self._thinned(sample, max(_COMPARED_ROWS, _SAMPLE_ROWS_PER_CLUSTER * max(candidates)))
        for k in candidates if self.method == "auto" else []:
            if separation(some, spherical_kmeans(some, k, seed=self.seed, group=self.group)[0]) >= _SEPARATED:
                return None
        return fit_projection(self._thinned(sample, _MOST_PROJECTION_ROWS))

    def _sample(self, k: int) -> Tensor:
        return self._draw(max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * k), self._untrained(None))

    def _untrained(self, projection: Head | None) -> ClusterModel:
        return ClusterModel(None, self.head, torch.empty(0, 0), projection=projection)

    def _draw(self, rows: int, model: ClusterModel) -> Tensor:
        """The embeddings [at most `rows`, dim] of a seeded sample."""
        which = self.train[self._some_of(len(self.train), rows)]
        return torch.cat([model.embed(features) for features in self.features.read(which, self.device)])

    def _thinned(self, sample: Tensor, rows: int) -> Tensor:
        return sample[torch.from_numpy(self._some_of(len(sample), rows))]

    def _some_of(self, total: int, rows: int) -> np.ndarray:
        return np.sort(np.random.default_rng(self.seed).choice(total, min(rows, total), replace=False))
