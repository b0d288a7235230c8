"""Embedding and clustering a run's images with its current networks. All functions are collective."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from equipart.clusters.embedding import default_batch_size, embed
from equipart.clusters.features import Features, collect
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import reading_options, unfitted_model
from equipart.clusters.result import Result
from equipart.common.precision import Precision
from equipart.distributed import get_world_size
from equipart.errors import memory_advice
from equipart.models import Encoder
from equipart.training.config.limits import advice_for_embedding
from equipart.training.evaluation.scorer import Scorer
from equipart.training.run import Run
from equipart_data.loading.images import DecodedImages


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
