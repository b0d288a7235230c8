"""A run from pretrained weights is measured before its first step, and compared with that at its end."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.features import Features
from equipart.common.console import warn
from equipart.common.ownership import replacing
from equipart.common.run_files import BASELINE_FILE
from equipart.common.tensor_file import load_tensors, save_tensors
from equipart.distributed import all_gather_cat, on_rank0
from equipart.errors import InputError
from equipart.evaluation.gain import MIN_IMAGES, gain_by_labels, gain_by_support, support
from equipart.evaluation.health import ADVICE
from equipart.training.evaluation.scoring import cluster_and_score, embed_run
from equipart.training.run import Run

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
