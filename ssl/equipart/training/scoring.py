"""Clustering features and scoring them against labels, for a run or for a bare encoder."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign import spherical_kmeans
from equipart.clusters.embed import Features, StoredFeatures, collect, concatenate, default_batch_size, embed
from equipart.clusters.fit.fitter import Fitter
from equipart.clusters.inputs import Inputs, check_mostly_readable
from equipart.clusters.model import ClusterModel, reading_options, sort_by_size, unfitted_model
from equipart.clusters.result import Result, assign
from equipart.common.console import warn
from equipart.common.precision import Precision
from equipart.common.schema import EvalSettings
from equipart.distributed import all_reduce, generalized_all_gather, get_world_size, on_rank0
from equipart.errors import memory_advice
from equipart.evaluation import knn_accuracy, linear_probe_accuracy
from equipart.models import Encoder
from equipart.training.config.limits import advice_for_clustering, advice_for_embedding
from equipart.training.run import Run
from equipart_data.images import DecodedImages

_KMEANS_ITERS = 50
_HELD_OUT = 5  # Without a test split, the probe is scored on every fifth image and fitted on the others.


@dataclass(frozen=True)
class Scorer:
    """All methods are collective. Each rank holds the features of its shard once, and the rest works in chunks."""

    inputs: Inputs
    clusters: int
    options: EvalSettings
    seed: int
    device: torch.device
    group: ProcessGroup | None  # over which the features are sharded
    rank0_group: ProcessGroup | None  # needed if `options.fits_as_cluster_does`

    @torch.no_grad()
    def cluster_and_score(
        self, model: ClusterModel, features: Features, *, linear_probe: bool, for_report: bool = False
    ) -> tuple[Result, dict[str, float]]:
        """Fit `model`'s centroids to the train split, and assign all splits. The scores are the same on all ranks."""
        train = features.part(self.inputs.split_slice(features.rows, "train"))
        k = self._count_clusters(features)
        with memory_advice(advice_for_clustering(k)):
            self._fit(model, train, k)
            result = assign(model, self.inputs, features.chunks(self.group), group=self.group, for_report=for_report)
            scores = on_rank0(lambda: result.scores)
            if scores:
                scores = scores | self.classifier_scores(features, linear_probe)
        return result, scores

    def _count_clusters(self, features: Features) -> int:
        """The wanted number of clusters, or one for each readable training image if those are fewer."""
        total = len(self.inputs.splits["train"])
        local_failures = [failure for failure in features.failures if failure[0] < total]
        failures = [failure for part in generalized_all_gather(local_failures, self.group) for failure in part]
        check_mostly_readable(self.inputs.ids, failures, total)
        readable = total - len(failures)
        if readable < self.clusters:
            warn(f"only {readable} training images can be read, so there are {readable} clusters, not {self.clusters}")
        return min(self.clusters, readable)

    def _fit(self, model: ClusterModel, train: Features, k: int) -> None:
        """Give `model` its `k` centroids, largest cluster first, and its projection if the method has one."""
        if model.head is not None:
            head = model.head
            train = Features(
                train.rows, concatenate((head(chunk.values) for chunk in train.chunks(self.group)), len(train.rows))
            )

        if self.options.fits_as_cluster_does:
            fitted = self._fit_on_rank0(train, k).to(train.values)
            model.blend, model.projection, model.centroids = fitted.blend, fitted.projection, fitted.centroids
            return
        centroids, clusters, _ = spherical_kmeans(
            train.values, k, _KMEANS_ITERS, group=self.group, seed=self.seed, restarts=self.options.kmeans_restarts
        )
        sizes = clusters.bincount(minlength=k)
        all_reduce(sizes, group=self.group)
        model.centroids = sort_by_size(centroids, sizes)

    def _fit_on_rank0(self, embeddings: Features, k: int) -> ClusterModel:
        """The model that `equipart cluster` would fit to all ranks' `embeddings`, on the CPU."""
        matrix = embeddings.gather_values(self.group)

        def fit() -> ClusterModel:
            stored = StoredFeatures.from_matrix(matrix)
            method = self.options.cluster_method
            return Fitter(stored, len(stored.rows), None, method, self.seed, self.device, self.rank0_group).fit(k).cpu()

        return on_rank0(fit)

    def classifier_scores(self, features: Features, linear_probe: bool) -> dict[str, float]:
        """kNN, and if asked the linear probe, on the encoder's features."""
        labels = torch.as_tensor(self.inputs.labels[features.rows], device=self.device)

        def count_labelled(labels: Tensor) -> int:
            return sum(generalized_all_gather(int((labels >= 0).sum()), self.group))

        part = self.inputs.split_slice(features.rows, "train")
        train = features.values[part], labels[part]
        if count_labelled(labels[part]) < 2:
            return {}
        test = None
        if self.inputs.scored_split != "train":
            test_part = self.inputs.split_slice(features.rows, self.inputs.scored_split)
            test = features.values[test_part], labels[test_part]
        scores = {
            "knn": knn_accuracy(
                train, test, k=self.options.knn_k, temperature=self.options.knn_temperature, group=self.group
            )
        }
        if not linear_probe:
            return scores

        if test is None:
            is_held_out = torch.as_tensor(features.rows[part] % _HELD_OUT == 0, device=self.device)
            train = features.values[part], labels[part].masked_fill(is_held_out, -1)
            test = features.values[part], labels[part].masked_fill(~is_held_out, -1)
        if count_labelled(train[1]) and count_labelled(test[1]):
            with torch.enable_grad():
                scores["linear"] = linear_probe_accuracy(train, test, group=self.group)
        return scores


# Embedding and clustering a run's images with its current networks. All functions are collective.


def embed_run(
    run: Run, after_batch: Callable[[], None] = lambda: None, *, rows: np.ndarray | None = None, is_final: bool = True
) -> Features:
    """This rank's shard of the features of `rows` [N], or of all images.

    The final pass reads the files themselves and computes as `predict` does, so that both give the same clusters. One
    on the way is cheaper: it may use the cache, and leaves the frozen encoder out.
    """
    encoder = _encoder(run, is_final)
    inputs = _without_cache(run.inputs) if is_final else run.inputs
    if rows is None:
        rows = np.arange(len(inputs))
    world_size = get_world_size(run.setup.group)
    batch_size = default_batch_size(encoder, run.device)
    if run.device.type == "cuda":  # No more than training has shown to fit.
        batch_size = min(batch_size, math.ceil(run.batches.micro_batch_size * run.setup.large_views / world_size))
    precision = final_precision(run)
    workers = run.settings.train.workers
    batches = embed(encoder, inputs, rows, precision, batch_size=batch_size, workers=workers, group=run.setup.group)

    def polled() -> Iterator[Features]:
        for batch in batches:
            yield batch
            after_batch()

    with memory_advice(advice_for_embedding(run.settings.config)), run.eval_mode(), closing(batches):
        return collect(polled(), capacity=len(rows) // world_size + len(inputs.splits))


def cluster_and_score(
    run: Run,
    features: Features,
    *,
    use_head: bool = True,
    is_final: bool = True,
    linear_probe: bool = False,
    for_report: bool = False,
) -> tuple[Result, dict[str, float]]:
    """Fit centroids to the train split, and assign all splits. The scores are the same on all ranks."""
    network = run.result()
    use_head = use_head and run.settings.eval.cluster_on == "head" and run.frozen is None
    model = unfitted_model(_encoder(run, is_final), network.head if use_head else None)
    model.reading = reading_options(run.inputs.images["train"])
    if (column := run.settings.config["data"].get("image_column")) is not None:
        model.reading["image_column"] = column
    with run.stop_request.honoured(), run.eval_mode():
        return make_scorer(run).cluster_and_score(model, features, linear_probe=linear_probe, for_report=for_report)


def make_scorer(run: Run) -> Scorer:
    settings = run.settings
    return Scorer(
        run.inputs, run.setup.clusters, settings.eval, settings.seed, run.device, run.setup.group, run.rank0_group
    )


def final_precision(run: Run) -> Precision:
    """Without autocast, except that a frozen encoder computes in bf16 where `equipart cluster` would."""
    is_bf16 = run.frozen is not None and run.precision.name == "bf16"
    return run.precision if is_bf16 else Precision(run.device, run.precision.weights)


def tagged_scores(run: Run, scores: dict[str, float]) -> dict[str, float]:
    """`scores` under their names in `metrics.jsonl` and TensorBoard."""
    return {f"scores_{run.inputs.scored_split}/{name}": score for name, score in scores.items()}


def _encoder(run: Run, is_final: bool) -> Encoder:
    return run.joined_encoder if is_final and run.frozen is not None else run.result().encoder


def _without_cache(inputs: Inputs) -> Inputs:
    """`data.cache` holds reduced copies, whose features differ from those of the files."""
    images = dict(inputs.images)
    for split, original in inputs.images.items():
        if isinstance(original, DecodedImages) and original.cache is not None:
            uncached = copy.copy(original)
            uncached.cache = None
            images[split] = uncached
    return replace(inputs, images=images)
