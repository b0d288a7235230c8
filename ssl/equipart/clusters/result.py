"""The one result of `train`, `eval`, `cluster` and `predict`: each image's cluster under a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.duplicates.finder import Duplicates, find_duplicates
from equipart.clusters.embed import Features, chunk_rows, gather_to_first
from equipart.clusters.folder.tables import safe_id
from equipart.clusters.inputs import Failures, Inputs
from equipart.clusters.model import ClusterModel
from equipart.clusters.outliers import OutlierModel, fit_outlier_model
from equipart.distributed import get_rank
from equipart.evaluation import cluster_scores

_WORKING_COPIES = 4  # of a chunk, while a run still holds all its features
_SKETCH_DIM = 128
_WIDE_DIM = 384  # With fewer, a sketch blurs the small differences that set a new kind apart.
_MATRICES: dict[tuple[int, int], Tensor] = {}  # of the sketches. An export would trace through functools.cache.


class Assignments(NamedTuple):
    """Where N images lie among the clusters, in few enough numbers to keep for all of them.

    A sketch is a random projection to at most 128 dimensions, or 384 for the wide one, which roughly keeps distances.
    """

    clusters: Tensor  # [N]
    scores: Tensor  # [N]: the cosine to the cluster's centroid
    outlier_scores: Tensor  # [N] under a stored model that has them, and else without columns
    wide_sketch: Tensor  # [N, W]: of all the encoder's spaces; only under such a model, or for the report
    # The rest is for the report, and has no columns where there is to be none.
    rivals: Tensor  # [N]: the second nearest centroid
    margins: Tensor  # [N]: by how much its cosine is lower
    feature_sketch: Tensor  # [N, S]: of the encoder's normalised output, or of points as they are
    embedding_sketch: Tensor  # [N, S]: of the space of the centroids; float16, as it is only drawn


@dataclass(frozen=True, eq=False)
class Result:
    """Rank 0's result has all images, on the CPU. The other ranks' have none."""

    inputs: Inputs
    model: ClusterModel
    rows: np.ndarray  # [N], ascending: the inputs' rows that have a cluster
    assignments: Assignments  # of those rows
    failures: Failures  # the other rows
    labels: Mapping[str, str] = field(default_factory=dict)  # all of labels.csv, as `read_labels` gives it
    _duplicates: Duplicates | None = None

    @property
    def k(self) -> int:
        return len(self.model.centroids)

    @cached_property
    def ids(self) -> list[str]:
        return [self.inputs.ids[row] for row in self.rows]

    @cached_property
    def skipped(self) -> list[tuple[str, str]]:
        """The (id, reason) of every image that has no cluster."""
        return self.inputs.list_skipped(self.failures)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Images per cluster, [K]."""
        return np.bincount(self.assignments.clusters.numpy(), minlength=self.k)

    @cached_property
    def is_labelled(self) -> np.ndarray:
        """[N]: named in labels.csv."""
        if not self.labels:
            return np.zeros(len(self.rows), bool)
        return np.fromiter((safe_id(name) in self.labels for name in self.ids), bool, len(self.rows))

    @cached_property
    def scored(self) -> np.ndarray:
        """The indices of the scored split, but for those that the user has named, which are right by construction."""
        indices = np.arange(len(self.rows))[self.inputs.split_slice(self.rows, self.inputs.scored_split)]
        return indices[~self.is_labelled[indices]]

    @cached_property
    def scores(self) -> dict[str, float]:
        """Agreement with the source's own labels. Empty without any."""
        clusters = self.assignments.clusters.numpy()
        return cluster_scores(clusters[self.scored], self.inputs.labels[self.rows[self.scored]])

    def with_duplicates(self, threshold: float | None = None) -> "Result":
        """This result, with its near-duplicates searched for. Collective."""
        found = find_duplicates(self.inputs, self.rows, self.assignments.feature_sketch, threshold)
        return replace(self, _duplicates=found)

    @property
    def duplicates(self) -> Duplicates:
        """By their indices into `rows`."""
        assert self._duplicates is not None, "call with_duplicates first"
        return self._duplicates

    @cached_property
    def outliers(self) -> tuple[OutlierModel, Tensor]:
        """The model, and each image's score [N]."""
        found = self.assignments
        num_train = self.inputs.split_slice(self.rows, "train").stop
        return fit_outlier_model(found.wide_sketch, found.clusters, self.k, num_train, self.duplicates.defects)

    @cached_property
    def is_outlier(self) -> np.ndarray:
        """[N]: unlike the other images."""
        model, scores = self.outliers
        return model.marks(scores, self.duplicates.defects)

    @cached_property
    def defects(self) -> dict[int, str]:
        """By index, what the pixels show of the images that are outliers for that reason."""
        marked = self.outliers[0].defects
        return {index: defect for index, defect in self.duplicates.defects.items() if defect in marked}


def assign(
    model: ClusterModel,
    inputs: Inputs,
    batches: Iterable[Features],
    *,
    group: ProcessGroup | None = None,
    for_report: bool = True,
) -> Result:
    """Assign a stream of features to `model`'s clusters, and gather the result on the first rank of `group`.

    Collective: all ranks must have equally many `batches`, and at least one.
    """
    capacity = len(inputs) if get_rank(group) == 0 else 0
    is_assigned = np.zeros(capacity, bool)
    columns: list[Tensor] = []
    failures: Failures = []
    for batch in batches:
        size = chunk_rows(_WORKING_COPIES * batch.values.shape[1])
        parts = (_assign_batch(model, part, for_report) for part in batch.values.split(size))
        local = [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]
        if not columns:
            columns = [torch.from_numpy(np.empty((capacity, *array.shape[1:]), array.dtype)) for array in local]
        for rows, arrays, batch_failures in gather_to_first((batch.rows, local, batch.failures), group):
            for column, array in zip(columns, arrays, strict=True):
                column.numpy()[rows] = array
            is_assigned[rows] = True
            failures += batch_failures

    rows = np.flatnonzero(is_assigned)
    assignments = Assignments(*(_keep_rows_(column, rows) for column in columns))
    return Result(inputs, model, rows, assignments, sorted(failures))


@torch.no_grad()
def _assign_batch(model: ClusterModel, features: Tensor, for_report: bool) -> Assignments:
    """`features` is [B, D]."""
    embeddings = model.embed(features)
    clusters, scores = model.assign(features, embeddings)
    nothing = scores.new_empty(len(scores), 0)
    wide = wide_sketch(model, features) if for_report or model.outliers else nothing
    outlier_scores = model.outliers.score(outlier_points(model, features), clusters) if model.outliers else nothing
    if not for_report:
        return Assignments(clusters, scores, outlier_scores, wide, nothing, nothing, nothing, nothing)

    embeddings = unit_rows(embeddings)
    margins = (embeddings * model.centroids[clusters]).sum(1)
    rivals = torch.empty_like(clusters)
    size = chunk_rows(len(model.centroids))
    for start in range(0, len(embeddings), size):
        chunk = slice(start, start + size)
        cosines = embeddings[chunk] @ model.centroids.T
        cosines.scatter_(1, clusters[chunk, None], -1.0)
        rival_cosines, rivals[chunk] = cosines.max(1)
        margins[chunk] -= rival_cosines
    sketch = feature_sketch(model, features)
    return Assignments(clusters, scores, outlier_scores, wide, rivals, margins, sketch, _sketch(embeddings).half())


def feature_sketch(model: ClusterModel, features: Tensor) -> Tensor:
    """[B, D] -> [B, S]. Of several spaces it takes the first, in which a retouched copy lies close to its original."""
    if model.blend is not None:
        features = features[:, model.blend.spans[0]]
    return _sketch(unit_rows(features) if model.points is None else features)


def wide_sketch(model: ClusterModel, features: Tensor) -> Tensor:
    """[B, D] -> [B, W], in which outliers and new kinds are sought. float16, but for points, which have any size."""
    return _sketch(unit_rows(features), _WIDE_DIM).half() if model.points is None else _sketch(features, _WIDE_DIM)


def outlier_points(model: ClusterModel, features: Tensor) -> Tensor:
    """`features` [B, D] in the space of the stored `model.outliers`. One without references knows the narrow sketch."""
    assert model.outliers is not None
    return (wide_sketch if len(model.outliers.references) else feature_sketch)(model, features)


def _sketch(points: Tensor, width: int = _SKETCH_DIM) -> Tensor:
    """[B, D] -> float32 [B, at most `width`]"""
    if points.shape[1] <= width:
        return points.float()
    shape = points.shape[1], width
    if shape not in _MATRICES:
        _MATRICES[shape] = _count_sketch_matrix(*shape)
    return points.float() @ _MATRICES[shape].to(points.device)


def _count_sketch_matrix(dim: int, width: int) -> Tensor:
    """[dim, width], which adds each dimension, with a random sign, to one of the `width`."""
    # Stored outlier models depend on this matrix, and NumPy promises that RandomState's numbers never change.
    generator = np.random.RandomState(0)
    targets = torch.from_numpy(generator.permutation(dim) % width)
    signs = torch.from_numpy(generator.choice([-1.0, 1.0], dim)).float()
    return torch.zeros(dim, width).scatter_(1, targets[:, None], signs[:, None])


def _keep_rows_(column: Tensor, rows: np.ndarray) -> Tensor:
    """`column[rows]` for ascending `rows` [N], in place, which saves a copy of the sketches."""
    size = chunk_rows(_SKETCH_DIM)
    for start in range(0, len(rows), size):
        chunk = rows[start : start + size]
        column[start : start + len(chunk)] = column[chunk]
    return column[: len(rows)]
