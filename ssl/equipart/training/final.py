"""The end of a run: its encoder, its clusters and report, and the verdict on what training did. All is collective."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.clusters.embed import Features
from equipart.clusters.folder.history import carry_names_by_id
from equipart.clusters.folder.output import SKIPPED_FILE, warn_of_skipped, write_results
from equipart.clusters.inputs import UnusableFeatures
from equipart.clusters.model import reading_options
from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.distributed import all_gather_cat, on_rank0
from equipart.distributed.groups import acting_alone
from equipart.errors import InputError
from equipart.evaluation.gain import MIN_IMAGES, gain_by_labels, gain_by_support, gain_over_frozen, support
from equipart.evaluation.health import ADVICE, spread
from equipart.models import Encoder, save_encoder
from equipart.storage.records import BASELINE_FILE, ENCODER_FILE
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart.training.logging.logger import MetricsLogger
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder
from equipart.training.run_images import digest_scored_data
from equipart.training.scoring import choose_networks
from equipart_data.loading.loader import open_loader

_BASELINE_IMAGES = 2048
_COLLAPSE_IMAGES = 64
_ROUNDING = 1e-5
_IDENTICAL = "The images are identical, so there is nothing to learn or to cluster. Check data.root."


def finish_run(run: Run, folder: RunFolder, logger: MetricsLogger, step: int) -> dict[str, Any]:
    """Write the results of the run after `step` steps, and return the fields to add to the summary."""
    scorer = run.scorer
    network = run.result()
    on_rank0(_write_encoder, folder, network.encoder)  # First, as clustering may run out of memory.

    with run.eval_mode():
        encoder, head = choose_networks(network, run.settings.eval, run.frozen)
        features = run.embed(encoder.to(run.device, run.precision.weights))
        try:
            result = scorer.cluster(features, head, for_report=True)
        except UnusableFeatures as error:  # Training never sees what its last step did to the encoder.
            raise diverged(run, folder, step, error.args[0]) from None
        scores = scorer.score(features, result, linear_probe=run.settings.eval.linear_probe)

    fields = _check_collapse(run, folder.summary, features)
    fields |= {"clusters": result.k, "root": run.inputs.root, "scored_data": digest_scored_data(run.inputs)}
    if scores:
        fields |= {"split": run.inputs.scored_split, **scores}
    if run.frozen is not None:
        fields |= _compare_with_frozen(run, run.frozen.dim, features, result)
    elif run.has_baseline:
        fields |= _compare_with_baseline(run, folder, features, folder.summary | fields)
    del features  # The report takes their place in memory.

    result = result.with_duplicates()
    result.model.encoder = encoder
    column = {"image_column": run.settings.config["data"].get("image_column")}  # `data.suffixes` is for training alone.
    result.model.reading = reading_options(run.inputs.images["train"], column)
    facts = {"Encoder": encoder.name, "Method": type(run.method).__name__, "Step": f"{step:,}"}
    fields["skipped"] = on_rank0(_write_results, folder, result, facts, scores)
    logger.amend_metrics(step, scorer.tag(scores))
    logger.log_clusters(step, result, run.settings.seed)
    return fields


def measure_baseline(run: Run, folder: RunFolder) -> dict[str, float]:
    """Before training pretrained weights: store a sample's features, and return the scores if there are labels."""
    has_labels = run.inputs.has_labels(run.inputs.scored_split)
    rows = _baseline_rows(run)
    with run.eval_mode():
        features = run.embed(run.result().encoder, None if has_labels else rows)
    indices, values = _gather_sample(run, features, rows)

    def save() -> None:
        with folder.files.write(BASELINE_FILE) as partial:
            save_tensors(partial, "baseline", {"indices": indices.cpu(), "features": values.float().cpu()}, {})

    on_rank0(save)
    return run.scorer.score(features, run.scorer.cluster(features)) if has_labels else {}  # The head is still random.


def diverged(run: Run, folder: RunFolder, step: int, symptom: str) -> InputError:
    """The error that ends the run after `step` steps. It also replaces the summary's verdict, which is out of date."""
    folder.summary.pop("health", None)
    if run.optimizer.skipped[0] >= step:
        origin = run.method.student.encoder.origin
        return InputError(
            f"{symptom}, and no step has changed the weights; check the method's settings and loss, "
            f"train.precision, and the encoder's weights ({origin})"
        )
    folder.summary["health"] = {"verdict": "diverged", "advice": ADVICE["diverged"]}
    return InputError(
        f"training has diverged: {symptom}; try a lower optim.lr, optim.grad_clip, or another train.precision, "
        "in a new run_dir"
    )


def _write_encoder(folder: RunFolder, encoder: Encoder) -> None:
    with folder.files.write(ENCODER_FILE) as partial:
        save_encoder(encoder, partial)


def _write_results(folder: RunFolder, result: Result, facts: dict[str, str], scores: dict[str, float]) -> int:
    """Return the number of skipped images."""
    with folder.files.write_set() as staging:
        names = carry_names_by_id(result, folder.path, staging)
        write_results(result, staging, names=names, title=folder.path.absolute().name, facts=facts, scores=scores)
    warn_of_skipped(result, folder.path / SKIPPED_FILE)
    return len(result.skipped)


def _check_collapse(run: Run, summary: dict[str, Any], features: Features) -> dict[str, Any]:
    """A new `health` for the summary if all images have the same features, which may be the images' own fault."""
    rows = np.unique(np.linspace(0, run.setup.num_images - 1, _COLLAPSE_IMAGES).astype(int))
    _, sample = _gather_sample(run, features, rows)
    if len(sample) < 2 or spread(F.normalize(sample.double())) > _ROUNDING:
        return {}
    health = summary.get("health", {})
    verdict, advice = "collapsed", ADVICE["collapsed"]
    if on_rank0(_are_identical, run, rows):
        verdict, advice = "stalled", _IDENTICAL
    if health.get("advice") != advice:
        warn(f"the run has {verdict}. {advice}")
    return {"health": health | {"verdict": verdict, "advice": advice}}


def _are_identical(run: Run, rows: np.ndarray) -> bool:
    """Whether the encoder gets the same pixels for all training images `rows` [N]."""
    preprocessing = run.method.student.encoder.preprocessing
    with open_loader(run.inputs.images["train"], torch.device("cpu"), preprocessing.size, workers=0) as loader:
        (batch,) = loader.load([rows])
    pixels = preprocessing(batch)
    return bool((pixels == pixels[:1]).all())


def _compare_with_frozen(run: Run, frozen_dim: int, features: Features, result: Result) -> dict[str, Any]:
    """The summary's `gain` over the frozen encoder, whose features are the first `frozen_dim`, and its scores."""
    blend = result.model.blend
    is_used = blend is None or blend.spans[-1].stop > frozen_dim  # whether the clusters use the trained features
    joined = on_rank0(lambda: result.scores)
    fields: dict[str, Any] = {"precision": run.scorer.precision.name}
    if joined:
        frozen = replace(features, values=features.values[:, :frozen_dim])
        fields["initial"] = run.scorer.score(frozen, run.scorer.cluster(frozen) if is_used else result)
    return fields | {"gain": asdict(gain_over_frozen(is_used, fields.get("initial", {}), joined))}


def _compare_with_baseline(run: Run, folder: RunFolder, features: Features, summary: dict[str, Any]) -> dict[str, Any]:
    """The final `summary`'s `gain` over the weights that the run began with, and a new `health` if it did harm."""
    figure = on_rank0(_measure_support, run, folder, *_gather_sample(run, features, _baseline_rows(run)))
    # Clusters of the head's output would tell as much of the head as of the encoder.
    names = ["knn", "nmi"] if run.settings.eval.cluster_on == "encoder" else ["knn"]
    if end := {name: summary[name] for name in names if name in summary and name in summary.get("initial", {})}:
        scored = run.inputs.splits[run.inputs.scored_split]
        gain = gain_by_labels(summary["initial"], end, int((run.inputs.labels[scored.start : scored.stop] >= 0).sum()))
    elif figure is not None:
        gain = gain_by_support(figure)
    else:
        warn(f"the run was not compared with its start, which takes labels, or {BASELINE_FILE} and {MIN_IMAGES} images")
        return {}

    fields: dict[str, Any] = {"gain": asdict(gain) | {"support": figure}}
    health = summary.get("health", {})
    if gain.outcome in ("worse", "drifted") and health.get("verdict") not in ("collapsed", "diverged"):
        fields["health"] = health | {"verdict": gain.outcome, "advice": ADVICE["worse"]}
    return fields


@acting_alone()
def _measure_support(run: Run, folder: RunFolder, indices: Tensor, features: Tensor) -> float | None:
    """Compare the final `features` [N, D] of the images `indices` [N] with the stored ones, if there are enough."""
    try:
        start, _ = load_tensors(folder.path / BASELINE_FILE, "baseline")
    except InputError:
        return None
    start_indices = start["indices"].to(run.device)
    before = start["features"].to(run.device)[torch.isin(start_indices, indices)]
    after = features[torch.isin(indices, start_indices)].float()
    return support(before, after, seed=run.settings.seed) if len(after) >= MIN_IMAGES else None


def _baseline_rows(run: Run) -> np.ndarray:
    total = run.setup.num_images
    return np.arange(0, total, math.ceil(total / _BASELINE_IMAGES))


def _gather_sample(run: Run, features: Features, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Those [N] of `rows` that have features on some rank, and the features [N, D]."""
    is_sampled = torch.as_tensor(np.isin(features.rows, rows), device=run.device)
    sampled_rows = torch.as_tensor(features.rows, device=run.device)[is_sampled]
    return all_gather_cat(sampled_rows, run.setup.group), all_gather_cat(features.values[is_sampled], run.setup.group)
