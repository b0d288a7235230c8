"""Clustering a run's images with its current network, and scoring the result where there are labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipart.assign import nearest_centroid, spherical_kmeans
from equipart.assign.features import unit_rows
from equipart.clusters import ClusterModel
from equipart.clusters.embed import Embedded, check_mostly_readable, embed
from equipart.clusters.features import StoredFeatures
from equipart.clusters.fit import Fitter, check_enough
from equipart.distributed import all_gather_cat, on_rank0, reduce_dict
from equipart.errors import InputError
from equipart.evaluation import cluster_scores, knn_accuracy, linear_probe_accuracy
from equipart.models import Head
from equipart.training.run import Run

_KMEANS_ITERS = 50
_HELD_OUT = 5  # Without a test split, the probe is scored on every fifth image and fitted on the others.


@dataclass(frozen=True)
class Assigned:
    """One split: this rank's embeddings, and all ranks' readable images, each array [rows]."""

    mine: Embedded
    indices: np.ndarray
    clusters: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class Assessment:
    model: ClusterModel
    splits: dict[str, Assigned]
    scored_split: str
    scores: dict[str, float]  # empty without labels

    @property
    def named_scores(self) -> dict[str, float]:
        return {f"scores_{self.scored_split}/{name}": score for name, score in self.scores.items()}


def scored_split(run: Run) -> str:
    test = run.source.splits.get("test")
    return "test" if test is not None and test.labels is not None and (test.labels >= 0).any() else "train"


def assess(
    run: Run, after_batch: Callable[[], None] = lambda: None, *, use_head: bool = True, linear_probe: bool = False
) -> Assessment:
    """Fit centroids on the train split and assign every split. Collective; changes nothing in the run."""
    settings, group, network = run.settings, run.setup.group, run.method.result
    head = network.head if use_head and settings.eval.cluster_on == "head" else None
    run.method.eval()
    try:
        batch_size = run.feed.piece_size * run.setup.large_views
        embedded = {
            name: embed(
                network.encoder,
                head,
                loader,
                run.precision,
                batch_size=batch_size,
                group=group,
                after_batch=after_batch,
            )
            for name, loader in run.loaders.items()
        }
    finally:
        run.method.train()
    train, readable = embedded["train"], run.setup.num_images - len(embedded["train"].failures)
    check_mostly_readable(run.loaders["train"].images.ids, train.failures, run.setup.num_images)
    if readable < run.setup.clusters:
        raise InputError(f"clusters={run.setup.clusters} is more than the {readable} readable training images")

    model = ClusterModel(network.encoder, head, torch.empty(0, 0))
    model.projection, model.centroids = _fit(run, train.embeddings)
    if model.projection is not None:
        embedded = {
            name: replace(mine, embeddings=model.projection(unit_rows(mine.embeddings)))
            for name, mine in embedded.items()
        }
    splits = {}
    for name, mine in embedded.items():
        parts = torch.as_tensor(mine.indices, device=run.device), *nearest_centroid(mine.embeddings, model.centroids)
        splits[name] = Assigned(mine, *(all_gather_cat(part, group).cpu().numpy() for part in parts))
    scored = scored_split(run)
    return Assessment(model, splits, scored, _scores(run, splits, scored, linear_probe))


def _fit(run: Run, embeddings: Tensor) -> tuple[Head | None, Tensor]:
    """From this rank's `embeddings` [rows, dim]: the projection, if one is used, and centroids [clusters, any]."""
    options, seed, group = run.settings.eval, run.settings.seed, run.setup.group
    if options.cluster_method == "kmeans":
        centroids, _, _ = spherical_kmeans(
            embeddings, run.setup.clusters, _KMEANS_ITERS, group=group, seed=seed, restarts=options.kmeans_restarts
        )
        return None, centroids
    matrix = all_gather_cat(embeddings, group).float().cpu().numpy()

    def fit() -> tuple[Head | None, Tensor]:
        features, _ = StoredFeatures.usable(matrix)
        check_enough(run.setup.clusters, len(features.rows), "usable embeddings")
        everything = np.arange(len(features.rows))
        fitter = Fitter(features, everything, None, options.cluster_method, seed, run.device, run.rank0_alone)
        projection, centroids = fitter.fit(run.setup.clusters)
        return projection and projection.cpu(), centroids.cpu()

    projection, centroids = on_rank0(fit)
    return projection and projection.to(embeddings), centroids.to(embeddings)


def _scores(run: Run, splits: dict[str, Assigned], scored: str, linear_probe: bool) -> dict[str, float]:
    labels, group = run.source.splits[scored].labels, run.setup.group
    if labels is None:
        return {}
    scores = cluster_scores(splits[scored].clusters, labels[splits[scored].indices])

    def labelled(
        name: str, keep: Callable[[np.ndarray], np.ndarray] = lambda indices: indices >= 0
    ) -> tuple[Tensor, Tensor]:
        mine, known = splits[name].mine, run.source.splits[name].labels
        truth = np.full(len(mine.indices), -1) if known is None else known[mine.indices]
        rows = torch.as_tensor((truth >= 0) & keep(mine.indices), device=run.device)
        return mine.features[rows], torch.as_tensor(truth, device=run.device)[rows]

    def count(part: tuple[Tensor, Tensor]) -> int:
        return int(reduce_dict({"rows": len(part[1])}, group, "sum")["rows"])

    train, test = labelled("train"), labelled("test") if scored == "test" else None
    if not scores or count(train) < 2:
        return scores
    options = run.settings.eval
    scores["knn"] = knn_accuracy(train, test, k=options.knn_k, temperature=options.knn_temperature, group=group)
    if linear_probe:
        if test is None:
            train = labelled("train", lambda indices: indices % _HELD_OUT != 0)
            test = labelled("train", lambda indices: indices % _HELD_OUT == 0)
        if count(train) and count(test):
            scores["linear"] = linear_probe_accuracy(train, test, group=group)
    return scores
