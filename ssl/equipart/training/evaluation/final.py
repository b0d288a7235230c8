"""The end of a run: its encoder, and then its clusters, their report and the model that made them."""

from collections.abc import Callable
from typing import Any

from equipart.clusters.writer import SKIPPED_FILE, warn_of_skipped, write_results
from equipart.common.ownership import replacing
from equipart.common.staging import staged
from equipart.distributed import on_rank0
from equipart.models import save_encoder
from equipart.models.encoder import ENCODER_FILE
from equipart.training.evaluation.baseline import compare_with_baseline
from equipart.training.evaluation.failures import check_final_features
from equipart.training.evaluation.frozen import compare_with_frozen
from equipart.training.evaluation.scoring import cluster_and_score, embed_run, final_precision, tagged_scores
from equipart.training.loggers import Logger
from equipart.training.run import Run
from equipart.training.run_folder import RunFolder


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
