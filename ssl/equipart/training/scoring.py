"""Embedding, clustering and scoring images: for a run on its way and at its end, and for `equipart eval`.

All of it is collective. Each rank holds the features of its shard once, and the rest works in chunks.
"""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.clusters.embed import Features, collect, default_batch_size, embed
from equipart.clusters.fit.fitter import FitOptions, fit_shards
from equipart.clusters.inputs import Inputs, check_mostly_readable
from equipart.clusters.result import Result, assign
from equipart.common.console import warn
from equipart.common.precision import Precision
from equipart.common.schema import EvalSettings
from equipart.distributed import all_gather_cat, generalized_all_gather, get_world_size, on_rank0
from equipart.errors import memory_advice
from equipart.evaluation import knn_accuracy, linear_probe_accuracy
from equipart.models import Encoder, Head, Network
from equipart.models.encoder import join_encoders
from equipart.training.config.limits import advice_for_clustering

_HELD_OUT = 5  # Without a test split, the probe is scored on every fifth image and fitted on the others.


@dataclass(frozen=True)
class Scorer:
    """How `inputs` are scored: `embed` them, `cluster` the features, and `score` both against the labels."""

    inputs: Inputs
    clusters: int
    options: EvalSettings
    seed: int
    precision: Precision  # of the encoder
    group: ProcessGroup | None = None  # over which the features are sharded
    workers: int | None = None
    max_batch_size: float = math.inf  # on each rank

    def embed(self, encoder: Encoder, rows: np.ndarray | None = None, *, may_use_cache: bool = False) -> Features:
        """This rank's shard of the features of `rows` [N], or of all images.

        A cache holds reduced copies. Without it, the features are those that `predict` computes.
        """
        inputs = self.inputs
        if not may_use_cache:
            inputs = replace(inputs, images={split: each.without_cache() for split, each in inputs.images.items()})
        if rows is None:
            rows = np.arange(len(inputs))
        size = int(min(default_batch_size(encoder, self.precision.device), self.max_batch_size))
        batches = embed(encoder, inputs, rows, self.precision, batch_size=size, workers=self.workers, group=self.group)
        with closing(batches):
            return collect(batches, capacity=len(rows) // get_world_size(self.group) + len(inputs.splits))

    @torch.no_grad()
    def cluster(self, features: Features, head: Head | None = None, *, for_report: bool = False) -> Result:
        """Fit clusters to the train split, after the `head` if there is one, and assign all splits."""
        options = self.options
        restarts = None if options.fits_as_cluster_does else options.kmeans_restarts
        fit_options = FitOptions(options.cluster_method, self.seed, self.precision.device)
        train = features.part(self.inputs.split_slice(features.rows, "train"))
        k = self._count_clusters(features)
        with memory_advice(advice_for_clustering(k)):
            model = fit_shards(train, k, fit_options, head, self.group, plain_restarts=restarts)
            return assign(model, self.inputs, features.chunks(self.group), group=self.group, for_report=for_report)

    def score(self, features: Features, result: Result, *, linear_probe: bool = False) -> dict[str, float]:
        """The clusters' agreement with the labels, and classifiers' accuracy on `features`. Empty without labels."""
        agreement = on_rank0(lambda: result.scores)
        if not agreement:
            return {}
        with memory_advice(advice_for_clustering(result.k)):
            return agreement | self._classify(features, linear_probe)

    def gather(self, features: Features, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Those [N] of `rows` that have features on some rank, and the features [N, D]."""
        is_wanted = torch.as_tensor(np.isin(features.rows, rows), device=self.precision.device)
        found = torch.as_tensor(features.rows, device=self.precision.device)[is_wanted]
        return all_gather_cat(found, self.group), all_gather_cat(features.values[is_wanted], self.group)

    def tag(self, scores: dict[str, float]) -> dict[str, float]:
        """`scores` under their names in `metrics.jsonl` and TensorBoard."""
        return {f"scores_{self.inputs.scored_split}/{name}": score for name, score in scores.items()}

    def _count_clusters(self, features: Features) -> int:
        """The wanted number of clusters, or one for each readable training image if those are fewer."""
        total = len(self.inputs.splits["train"])
        local_failures = [(row, reason) for row, reason in features.failures if row < total]
        failures = [failure for part in generalized_all_gather(local_failures, self.group) for failure in part]
        check_mostly_readable(self.inputs.ids, failures, total)
        readable = total - len(failures)
        if readable < self.clusters:
            warn(f"only {readable} training images can be read, so there are {readable} clusters, not {self.clusters}")
        return min(self.clusters, readable)

    def _classify(self, features: Features, linear_probe: bool) -> dict[str, float]:
        """The accuracy of kNN, and if asked of the linear probe."""
        device = self.precision.device
        labels = torch.as_tensor(self.inputs.labels[features.rows], device=device)
        train_part = self.inputs.split_slice(features.rows, "train")
        test_part = self.inputs.split_slice(features.rows, self.inputs.scored_split)
        train = features.values[train_part], labels[train_part]
        test = features.values[test_part], labels[test_part]
        has_test = self.inputs.scored_split != "train"
        if self._count_labelled(train[1]) < 2:
            return {}
        k, temperature = self.options.knn_k, self.options.knn_temperature
        knn = knn_accuracy(train, test if has_test else None, k=k, temperature=temperature, group=self.group)
        if not linear_probe:
            return {"knn": knn}

        if not has_test:
            is_held_out = torch.as_tensor(features.rows[train_part] % _HELD_OUT == 0, device=device)
            train = train[0], train[1].masked_fill(is_held_out, -1)
            test = test[0], test[1].masked_fill(~is_held_out, -1)
        if not (self._count_labelled(train[1]) and self._count_labelled(test[1])):
            return {"knn": knn}
        with torch.enable_grad():
            return {"knn": knn, "linear": linear_probe_accuracy(train, test, group=self.group)}

    def _count_labelled(self, labels: Tensor) -> int:
        """Over all ranks' `labels` [N]."""
        return sum(generalized_all_gather(int((labels >= 0).sum()), self.group))


def choose_networks(network: Network, options: EvalSettings, frozen: Encoder | None) -> tuple[Encoder, Head | None]:
    """The encoder with which a run's images are embedded, and the head after which they are clustered, if any.

    A `frozen` encoder is joined to the trained one, and crops if that does.
    """
    encoder = network.encoder
    if frozen is not None:
        if encoder.preprocessing.crop_fraction is not None and frozen.preprocessing.crop_fraction is None:
            frozen.preprocessing = replace(frozen.preprocessing, crop_fraction=1.0)
        encoder = join_encoders([frozen, encoder])
    is_on_head = options.cluster_on == "head" and options.frozen_encoder is None
    return encoder, network.clustering_head() if is_on_head else None


def scoring_precision(training: Precision, options: EvalSettings) -> Precision:
    """A run's images are embedded without autocast, except that a frozen encoder keeps bf16, as in `cluster`."""
    is_bf16 = options.frozen_encoder is not None and training.name == "bf16"
    return training if is_bf16 else Precision(training.device, training.weights)
