"""Whether training helped, for a run from pretrained weights or beside a frozen encoder. All is collective."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.embed import Features
from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.distributed import on_rank0
from equipart.distributed.groups import acting_alone
from equipart.errors import InputError
from equipart.evaluation.gain import MIN_IMAGES, gain_by_labels, gain_by_support, gain_over_frozen, support
from equipart.evaluation.health import ADVICE
from equipart.storage.records import BASELINE_FILE
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder

_BASELINE_IMAGES = 2048


def measure_baseline(run: Run, folder: RunFolder) -> dict[str, float]:
    """Before training pretrained weights: store a sample's features, and return the scores if there are labels."""
    has_labels = run.inputs.has_labels(run.inputs.scored_split)
    rows = _baseline_rows(run)
    with run.eval_mode():
        features = run.embed(run.result().encoder, None if has_labels else rows)
    indices, values = run.scorer.gather(features, rows)

    def save() -> None:
        with folder.files.write(BASELINE_FILE) as partial:
            save_tensors(partial, "baseline", {"indices": indices.cpu(), "features": values.float().cpu()}, {})

    on_rank0(save)
    return run.scorer.score(features, run.scorer.cluster(features)) if has_labels else {}  # The head is still random.


def compare_with_frozen(run: Run, frozen_dim: int, features: Features, result: Result) -> dict[str, Any]:
    """The summary's `gain` over the frozen encoder, whose features are the first `frozen_dim`, and its scores."""
    blend = result.model.blend
    is_used = blend is None or blend.spans[-1].stop > frozen_dim  # whether the clusters use the trained features
    joined = on_rank0(lambda: result.scores)
    fields: dict[str, Any] = {"precision": run.scorer.precision.name}
    if joined:
        frozen = replace(features, values=features.values[:, :frozen_dim])
        fields["initial"] = run.scorer.score(frozen, run.scorer.cluster(frozen) if is_used else result)
    return fields | {"gain": asdict(gain_over_frozen(is_used, fields.get("initial", {}), joined))}


def compare_with_baseline(run: Run, folder: RunFolder, features: Features, summary: dict[str, Any]) -> dict[str, Any]:
    """The final `summary`'s `gain` over the weights that the run began with, and a new `health` if it did harm."""
    figure = on_rank0(_measure_support, run, folder, *run.scorer.gather(features, _baseline_rows(run)))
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
