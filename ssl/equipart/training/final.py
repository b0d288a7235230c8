"""The end of a run: its encoder, its clusters and report, or the cause of its failure. All is collective."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from equipart.clusters.embed import Features
from equipart.clusters.folder.history import carry_names_by_id
from equipart.clusters.folder.output import SKIPPED_FILE, warn_of_skipped, write_results
from equipart.clusters.inputs import UnusableFeatures
from equipart.clusters.model import describe_reading
from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.evaluation.health import ADVICE, spread
from equipart.models import Encoder, save_encoder
from equipart.storage.records import ENCODER_FILE
from equipart.training.baseline import compare_with_baseline, compare_with_frozen
from equipart.training.logging.logger import MetricsLogger
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder
from equipart.training.run_images import digest_scored_data
from equipart.training.scoring import choose_networks
from equipart_data.loading.loader import open_loader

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
        fields |= compare_with_frozen(run, run.frozen.dim, features, result)
    elif run.has_baseline:
        fields |= compare_with_baseline(run, folder, features, folder.summary | fields)
    del features  # The report takes their place in memory.

    result = result.with_duplicates()
    result.model.encoder = encoder
    column = {"image_column": run.settings.config["data"].get("image_column")}  # `data.suffixes` is for training alone.
    result.model.reading = describe_reading(run.inputs.images["train"], column)
    facts = {"Encoder": encoder.name, "Method": type(run.method).__name__, "Step": f"{step:,}"}
    fields["skipped"] = on_rank0(_write_results, folder, result, facts, scores)
    logger.amend_metrics(step, scorer.tag(scores))
    logger.log_clusters(step, result, run.settings.seed)
    return fields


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
    _, sample = run.scorer.gather(features, rows)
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
