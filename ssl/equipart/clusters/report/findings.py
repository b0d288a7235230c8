"""What a report says of a result besides its clusters. Images are known by their indices into the result's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from equipart.clusters.duplicates.finder import Duplicates
from equipart.clusters.result import Result
from equipart.clusters.suggestions import suggest_labels

NO_CLUSTER = -1  # The new kinds are -2, -3 and so on. The page's script counts the same way.


@dataclass(frozen=True, eq=False)
class Findings:
    places: np.ndarray  # [N]: the cluster in which each image is shown, or a negative number
    is_outlier: np.ndarray  # [N]
    outlier_scores: Tensor | None  # [N]; None under a model from before there were any
    threshold: float | None
    defects: Mapping[int, str]
    new_kinds: Sequence[np.ndarray] = ()
    duplicates: Duplicates | None = None  # None if they were not searched for
    suggestions: Sequence[int] = ()  # to label

    @classmethod
    def of_fit(cls, result: Result) -> Self:
        """Every image is in its cluster, as in clusters.csv."""
        model, scores = result.outliers
        places = result.assignments.clusters.numpy()
        suggestions = suggest_labels(result).tolist()
        return cls(
            places, result.is_outlier, scores, model.threshold, result.defects, (), result.duplicates, suggestions
        )

    @classmethod
    def of_prediction(
        cls, result: Result, is_outlier: np.ndarray, defects: Mapping[int, str], new_kinds: Sequence[np.ndarray]
    ) -> Self:
        """Outliers and new kinds are in no cluster."""
        places = np.where(is_outlier, NO_CLUSTER, result.assignments.clusters.numpy())
        for number, members in enumerate(new_kinds, 1):
            places[members] = NO_CLUSTER - number
        if result.model.outliers is None:
            return cls(places, is_outlier, None, None, defects, new_kinds)
        scores = result.assignments.outlier_scores
        return cls(places, is_outlier, scores, result.model.outliers.threshold, defects, new_kinds)

    @property
    def duplicate_groups(self) -> Sequence[np.ndarray]:
        return self.duplicates.groups if self.duplicates else ()

    def count_members(self, k: int) -> np.ndarray:
        """The images in each of `k` clusters, [k]."""
        return np.bincount(self.places[self.places >= 0], minlength=k)
