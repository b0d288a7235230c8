"""The cause, when a run's numbers are not finite or its features are the same for all images."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from equipart.clusters.embedding import open_loader
from equipart.clusters.features import Features
from equipart.clusters.inputs import BAD_EMBEDDING
from equipart.common.console import warn
from equipart.distributed import all_gather_cat, generalized_all_gather, on_rank0
from equipart.errors import InputError
from equipart.evaluation.health import ADVICE, spread
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder

_SAMPLE_SIZE = 64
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

    rows = np.unique(np.linspace(0, run.setup.num_images - 1, _SAMPLE_SIZE).astype(int))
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
