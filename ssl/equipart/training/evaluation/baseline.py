"""A run from pretrained weights is measured before its first step, and compared with that at its end."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.embed import embed
from equipart.distributed import all_gather_cat, on_rank0
from equipart.errors import InputError
from equipart.evaluation.gain import FEWEST_IMAGES, gain_by_labels, gain_by_support, support
from equipart.evaluation.health import ADVICE
from equipart.tensor_file import load_tensors, save_tensors
from equipart.terminal import warn
from equipart.training.recipe import is_pretrained
from equipart.training.run import Run

_FILE = "baseline.safetensors"
_SAMPLE = 2048


def save_baseline(run: Run, run_dir: Path, after_batch: Callable[[], None]) -> None:
    """Store the starting features of a sample of the training images. Collective."""
    indices, features = _sample_features(run, after_batch)
    on_rank0(lambda: save_tensors(run_dir / _FILE, "baseline", {"indices": indices, "features": features}, {}))


def compare_with_start(
    run: Run, run_dir: Path, summary: dict[str, Any], after_batch: Callable[[], None]
) -> dict[str, Any]:
    """What the final `summary` gains: `gain`, and a `health` that is not "learning" after a loss. Collective."""
    if not is_pretrained(run.settings.config["encoder"]):
        return {}
    indices, features = _sample_features(run, after_batch)
    figure = on_rank0(lambda: _support(run, run_dir, indices, features))
    if summary.get("initial") and "nmi" in summary:
        gain = gain_by_labels(summary["initial"], summary)
    elif figure is not None:
        gain = gain_by_support(figure)
    else:
        warn(f"the run was not compared with its start, which takes labels, or {_FILE} and {FEWEST_IMAGES} images")
        return {}
    fields: dict[str, Any] = {"gain": asdict(gain) | {"support": figure}}
    health = summary.get("health", {})
    if gain.outcome in ("worse", "drifted") and health.get("verdict") != "collapsed":
        fields["health"] = health | {"verdict": gain.outcome, "advice": ADVICE["worse"]}
    return fields


def _sample_features(run: Run, after_batch: Callable[[], None]) -> tuple[Tensor, Tensor]:
    """The readable images [rows] of a fixed sample, and their float32 features [rows, dim], on the host."""
    total, group = run.setup.num_images, run.setup.group
    run.method.eval()
    try:
        mine = embed(
            run.method.result.encoder,
            None,
            run.loaders["train"],
            run.precision,
            batch_size=run.feed.piece_size * run.setup.large_views,
            group=group,
            after_batch=after_batch,
            indices=np.arange(0, total, math.ceil(total / _SAMPLE)),
        )
    finally:
        run.method.train()
    indices = all_gather_cat(torch.as_tensor(mine.indices, device=run.device), group)
    return indices.cpu(), all_gather_cat(mine.features, group).float().cpu()


def _support(run: Run, run_dir: Path, indices: Tensor, features: Tensor) -> float | None:
    try:
        start, _ = load_tensors(run_dir / _FILE, "baseline")
    except InputError:
        return None
    before = start["features"][torch.isin(start["indices"], indices)]
    after = features[torch.isin(indices, start["indices"])]
    if len(after) < FEWEST_IMAGES:
        return None
    return support(before.to(run.device), after.to(run.device), seed=run.settings.seed, group=run.rank0_alone)
