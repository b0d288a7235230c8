"""The end of a run: its encoder, and then its clusters, their report and the model that made them."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.clusters.embed import Features, open_loader
from equipart.clusters.folder.output import SKIPPED_FILE, warn_of_skipped, write_results
from equipart.clusters.inputs import BAD_EMBEDDING
from equipart.clusters.model import ClusterModel, unfitted_model
from equipart.common.console import warn
from equipart.distributed import all_gather_cat, generalized_all_gather, on_rank0
from equipart.errors import InputError
from equipart.evaluation.gain import MIN_IMAGES, gain_by_labels, gain_by_support, gain_over_frozen, support
from equipart.evaluation.health import ADVICE, spread
from equipart.models import save_encoder
from equipart.models.encoder import ENCODER_FILE
from equipart.storage.ownership import replacing
from equipart.storage.records import BASELINE_FILE
from equipart.storage.staging import staged
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart.training.logging.logger import Logger
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder
from equipart.training.scoring import cluster_and_score, embed_run, final_precision, make_scorer, tagged_scores


def finish_run(
    run: Run, folder: RunFolder, logger: Logger, step: int, after_batch: Callable[[], None]
) -> dict[str, Any]:
    """Write the results, and return the fields to add to the summary. Collective."""
    encoder = run.result().encoder

    def write_encoder() -> None:
        with replacing(folder.path / ENCODER_FILE) as partial:
            save_encoder(encoder, partial)

    on_rank0(write_encoder)  # First, as clustering may run out of memory.

    features = embed_run(run, after_batch)
    fields = check_final_features(run, folder, step, features)
    result, scores = cluster_and_score(run, features, linear_probe=run.settings.eval.linear_probe, for_report=True)
    fields |= {"clusters": result.k, "root": run.inputs.root}
    if scores:
        fields |= {"split": run.inputs.scored_split, **scores}
    if run.frozen is not None:
        fields |= {"precision": final_precision(run).name} | compare_with_frozen(run, features, result.model, scores)
    elif run.has_baseline:
        fields |= compare_with_baseline(run, folder.path, features, folder.summary | fields)
    del features  # The report takes their place in memory.
    with run.stop_request.honoured():
        result = result.with_duplicates()

    title = folder.path.absolute().name
    facts = {
        "Encoder": (result.model.encoder or encoder).name,
        "Method": type(run.method).__name__,
        "Step": f"{step:,}",
    }

    def write() -> int:
        with staged(folder.path) as staging:
            write_results(result, staging, title=title, facts=facts, scores=scores)
        return len(result.skipped)

    fields["skipped"] = on_rank0(write)
    warn_of_skipped(result, folder.path / SKIPPED_FILE)
    logger.amend_metrics(step, tagged_scores(run, scores))
    logger.log_clusters(step, result, run.settings.seed)
    return fields


# The cause, when a run's numbers are not finite or its features are the same for all images.

_COLLAPSE_SAMPLE_SIZE = 64
_ROUNDING = 1e-5
_IDENTICAL = "The images are identical, so there is nothing to learn or to cluster. Check data.root."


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


def check_final_features(run: Run, folder: RunFolder, step: int, features: Features) -> dict[str, Any]:
    """The fields to add to the summary. Training never sees what its last step did to the encoder. Collective."""
    unusable = sum(reason.startswith(BAD_EMBEDDING) for _, reason in features.failures)
    unusable, usable = np.sum(generalized_all_gather((unusable, len(features.rows)), run.setup.group), axis=0)
    if unusable > usable:
        symptom = f"the encoder gives NaN, infinity or only zeros for {unusable} of {unusable + usable} images"
        raise diverged(run, folder, step, symptom)

    rows = np.unique(np.linspace(0, run.setup.num_images - 1, _COLLAPSE_SAMPLE_SIZE).astype(int))
    is_sampled = torch.as_tensor(np.isin(features.rows, rows), device=run.device)
    sample = all_gather_cat(features.values[is_sampled], run.setup.group)
    if len(sample) < 2 or spread(F.normalize(sample.double())) > _ROUNDING:
        return {}
    health = folder.summary.get("health", {})
    verdict, advice = "collapsed", ADVICE["collapsed"]
    if on_rank0(lambda: _are_identical(run, rows)):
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


# A run from pretrained weights is measured before its first step, and compared with that at its end.

_SAMPLE_SIZE = 2048


def measure_baseline(run: Run, run_dir: Path, after_batch: Callable[[], None]) -> dict[str, float]:
    """Store the features of a sample of the training images, and return the scores if there are labels. Collective."""
    has_labels = run.inputs.has_labels(run.inputs.scored_split)
    features = embed_run(run, after_batch, rows=None if has_labels else _sample_rows(run))
    sample = _gather_sample(run, features)
    on_rank0(lambda: _save_sample(run_dir, sample))
    if not has_labels:
        return {}
    _, scores = cluster_and_score(run, features, use_head=False)  # The head is still random.
    return scores


def compare_with_baseline(run: Run, run_dir: Path, features: Features, summary: dict[str, Any]) -> dict[str, Any]:
    """The fields to add to the final `summary`: `gain`, and a new `health` if training did harm. Collective."""
    sample = _gather_sample(run, features)
    figure = on_rank0(lambda: _support(run, run_dir, sample))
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


def _save_sample(run_dir: Path, sample: dict[str, Tensor]) -> None:
    with replacing(run_dir / BASELINE_FILE) as partial:
        save_tensors(partial, "baseline", sample, {})


def _sample_rows(run: Run) -> np.ndarray:
    total = run.setup.num_images
    return np.arange(0, total, math.ceil(total / _SAMPLE_SIZE))


def _gather_sample(run: Run, features: Features) -> dict[str, Tensor]:
    """The `indices` [N] of the sample's readable images, and their float32 `features` [N, D], on the CPU."""
    is_sampled = torch.as_tensor(np.isin(features.rows, _sample_rows(run)), device=run.device)
    rows = torch.as_tensor(features.rows, device=run.device)
    return {
        "indices": all_gather_cat(rows[is_sampled], run.setup.group).cpu(),
        "features": all_gather_cat(features.values[is_sampled], run.setup.group).float().cpu(),
    }


def _support(run: Run, run_dir: Path, end: dict[str, Tensor]) -> float | None:
    try:
        start, _ = load_tensors(run_dir / BASELINE_FILE, "baseline")
    except InputError:
        return None
    before = start["features"][torch.isin(start["indices"], end["indices"])]
    after = end["features"][torch.isin(end["indices"], start["indices"])]
    if len(after) < MIN_IMAGES:
        return None
    return support(before.to(run.device), after.to(run.device), seed=run.settings.seed, group=run.rank0_group)


# `eval.frozen_encoder`: a run's clusters are those of `equipart cluster`, unless its own features add to them.


def compare_with_frozen(run: Run, features: Features, model: ClusterModel, scores: dict[str, float]) -> dict[str, Any]:
    """The fields to add to the summary. `model` was fitted to the joined `features`, and has `scores`. Collective."""
    assert run.frozen is not None
    frozen_dim = run.frozen.dim
    is_used = model.blend is None or model.blend.spans[-1].stop > frozen_dim
    initial: dict[str, float] = {}
    if scores:
        with run.stop_request.honoured():
            frozen_features = replace(features, values=features.values[:, :frozen_dim])
            scorer = make_scorer(run)
            if is_used:
                _, initial = scorer.cluster_and_score(unfitted_model(None, None), frozen_features, linear_probe=False)
            else:  # The clusters are the same.
                initial = {name: score for name, score in scores.items() if name != "linear"}
                initial |= scorer.classifier_scores(frozen_features, linear_probe=False)
    fields = {"gain": asdict(gain_over_frozen(is_used, initial, scores))}
    return fields | {"initial": initial} if initial else fields
