"""`equipart cluster` as a scikit-learn estimator, for embeddings in memory."""

import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self, get_args

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from equipart.clusters.commands.options import check_choice, check_enough_rows, parse_k
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.fit.fitter import FitOptions, MethodName, MetricName, compare_k, fit_clusters, is_euclidean
from equipart.clusters.model import ClusterModel
from equipart.distributed.groups import acting_alone
from equipart.errors import InputError
from equipart_data.sources.python import to_numpy


class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Clusters embeddings as `equipart cluster` does. It works in this process alone, also under torchrun.

    Args:
        n_clusters: The number of clusters, several to compare, or "auto".
        random_state: For the samples and the starts of k-means. A number gives the clusters of that `--seed`.
        method: "kmeans", "neighbours" for a neighbour-preserving projection first, or "auto".
        metric: "cosine" compares directions, and "euclidean" distances. "auto" is Euclidean for up to ten dimensions,
            unless the rows are unit vectors.
        warm_start: Whether `fit` starts from the last fit's clusters, so that they keep their numbers.
        device: Where to compute, such as "cpu" or "cuda".

    Attributes:
        labels_: The cluster [N] of each fitted row. Cluster 0 is the largest, except after a warm start.
        cluster_centers_: The mean [K, D] of each cluster's rows. `predict` follows `transform`, and not these.
        n_clusters_: K, which is of use if it was chosen.
        model_: The `ClusterModel`.
    """

    n_clusters_: int
    model_: ClusterModel

    def __init__(
        self,
        n_clusters: int | str | list[int] = 8,
        random_state: int | np.random.RandomState | None = None,
        *,
        method: MethodName = "auto",
        metric: MetricName = "auto",
        warm_start: bool = False,
        device: str = "cpu",
    ) -> None:
        self.n_clusters = n_clusters
        self.random_state = random_state
        self.method = method
        self.metric = metric
        self.warm_start = warm_start
        self.device = device

    @acting_alone()
    @torch.no_grad()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the clusters.

        Args:
            X: Embeddings [N, D]. Under the cosine, a row of zeros is not learnt from, and its cluster means nothing.
            y: Ignored.

        Returns:
            This estimator.
        """
        requested = parse_k(self.n_clusters, "n_clusters")
        check_choice("method", self.method, get_args(MethodName))
        check_choice("metric", self.metric, get_args(MetricName))
        is_warm = self.warm_start and hasattr(self, "model_")
        X = self._validate(X, reset=not is_warm)
        if is_warm and isinstance(requested, int) and requested != self.n_clusters_:
            raise InputError(f"warm_start needs the last fit's n_clusters, {self.n_clusters_}, not {requested}")

        euclidean = self.model_.points is not None if is_warm else is_euclidean(self.metric, self.method, X)
        features = StoredFeatures.from_matrix(X, allow_zero=euclidean)
        check_enough_rows(requested, len(features.rows), f"usable rows (n_samples={len(X)})", "n_clusters")
        options = FitOptions(self.method, self._seed(), torch.device(self.device), euclidean)
        if is_warm:
            model = fit_clusters(features, self.n_clusters_, options, start=self.model_)
        else:
            k = requested if isinstance(requested, int) else compare_k(features, requested, options).k
            model = fit_clusters(features, k, options)

        self.model_ = model
        self.n_clusters_ = self._n_features_out = len(model.centroids)
        self.labels_ = self._assign(X)
        self.cluster_centers_ = self._centres(X)
        if (occupied := len(np.unique(self.labels_))) < self.n_clusters_:
            message = f"only {occupied} of {self.n_clusters_} clusters are occupied: too many rows are equal"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Assign rows to the fitted clusters.

        Args:
            X: Embeddings [N, D].

        Returns:
            Each row's cluster [N], whatever the other rows are.
        """
        check_is_fitted(self)
        return self._assign(self._validate(X, reset=False))

    @torch.no_grad()
    def transform(self, X: Any) -> np.ndarray:
        """Measure how far rows are from the clusters.

        Args:
            X: Embeddings [N, D].

        Returns:
            Distances [N, K], of which `predict` takes the smallest: Euclidean ones to `cluster_centers_`, or one
            minus the cosine to each centroid after the projection.
        """
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        return np.concatenate([self.model_.distances(chunk).cpu().numpy() for chunk in self._chunks(X)])

    def _validate(self, X: Any, *, reset: bool) -> np.ndarray:
        checked: np.ndarray = validate_data(self, to_numpy(X) if isinstance(X, Tensor | list) else X, reset=reset)
        return checked

    def _seed(self) -> int:
        generator = check_random_state(self.random_state)
        return int(self.random_state if isinstance(self.random_state, Integral) else generator.randint(2**31))

    def _assign(self, X: np.ndarray) -> np.ndarray:
        return np.concatenate([self.model_.assign(chunk)[0].cpu().numpy() for chunk in self._chunks(X)])

    def _chunks(self, X: np.ndarray) -> Iterator[Tensor]:
        rows = np.arange(len(X))
        for chunk in StoredFeatures(X, rows, rows).chunks(self.model_.centroids.device):
            if not chunk.values.isfinite().all():
                raise InputError("X holds values that are too large for float32")
            yield chunk.values

    def _centres(self, X: np.ndarray) -> np.ndarray:
        """[K, D], with zeros for an empty cluster of directions."""
        if self.model_.points is not None:
            return self.model_.points.centres.cpu().numpy()
        sums = np.zeros((self.n_clusters_, X.shape[1]))
        np.add.at(sums, self.labels_, X)
        centres: np.ndarray = sums / np.bincount(self.labels_, minlength=len(sums)).clip(min=1)[:, None]
        return centres
