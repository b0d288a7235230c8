"""What a run hands over at its end: clusters, a report, the model that made them, and the bare encoder."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.catalogue import Catalogue
from equipart.clusters.model import ClusterModel, reading_of
from equipart.clusters.outcome import Outcome
from equipart.clusters.placement import Placement, place
from equipart.clusters.report import write_report
from equipart.distributed import all_gather_cat, get_rank, on_rank0
from equipart.models import save_encoder
from equipart.models.encoder import ENCODER_FILE
from equipart.terminal import warn
from equipart.training.assess import Assessment
from equipart.training.board import Board, projector_sample
from equipart.training.records import Records
from equipart.training.run import Run


def deliver(run: Run, assessment: Assessment, records: Records, step: int) -> dict[str, Any]:
    """Write the files, on all ranks together, and return what the summary gains."""
    train = assessment.splits["train"]
    sample = projector_sample(train.clusters, run.settings.seed)
    mine = torch.as_tensor(np.isin(train.mine.indices, train.indices[sample]), device=run.device)
    sampled = all_gather_cat(train.mine.embeddings[mine], run.setup.group)
    outcome = _outcome(run, assessment, records.path.absolute().name, step)
    root = on_rank0(lambda: _write_files(outcome, assessment.model, records.path))
    if records.board is not None:
        records.board.amend(step, assessment.named_scores)
        _draw(run, assessment, records.board, step, sample, sampled)
    scores = {"split": assessment.scored_split, **assessment.scores} if assessment.scores else {}
    return {"clusters": run.setup.clusters, "root": root, **scores}


def _outcome(run: Run, assessment: Assessment, title: str, step: int) -> Outcome | None:
    """All ranks' images, on rank 0. Collective."""
    catalogue, rows, placements, failures = Catalogue.of(run.source), [], [], []
    for name, split in assessment.splits.items():
        first, mine = catalogue.splits[name].start, split.mine
        rows.append(first + split.indices)
        failures += [(first + index, reason) for index, reason in mine.failures]
        placed = place(mine.features, mine.embeddings, assessment.model.centroids)
        gathered = Placement(*(all_gather_cat(field, run.setup.group) for field in placed))
        if get_rank() == 0:
            placements.append(gathered.cpu())
    if get_rank() != 0:
        return None
    facts = {"Encoder": run.method.result.encoder.name, "Method": type(run.method).__name__, "Step": f"{step:,}"}
    placement = Placement.joined(placements)
    return Outcome(
        catalogue, np.concatenate(rows), placement, failures, run.setup.clusters, title, facts, assessment.scores
    )


def _write_files(outcome: Outcome | None, model: ClusterModel, run_dir: Path) -> str | None:
    """Return the folder that the ids are relative to, if they name files."""
    assert outcome is not None and model.encoder is not None
    model.reading = reading_of(outcome.catalogue.images["train"])
    model.save(run_dir)
    save_encoder(model.encoder, run_dir / ENCODER_FILE)
    outcome.write_tables(run_dir)
    write_report(run_dir, outcome)
    if outcome.skipped:
        warn(f"{len(outcome.skipped)} files could not be used; {run_dir / 'skipped.csv'} says why")
    return outcome.catalogue.root


def _draw(run: Run, assessment: Assessment, board: Board, step: int, sample: np.ndarray, embeddings: Tensor) -> None:
    """`sample` [rows] picks from the train split's readable images, and `embeddings` [rows, dim] are theirs."""
    train, split = assessment.splits["train"], run.source.splits["train"]
    indices = train.indices[sample]
    columns = {"cluster": train.clusters[sample].tolist(), "id": [split.images.ids[index] for index in indices]}
    if split.labels is not None:
        columns["label"] = [run.source.classes[label] if label >= 0 else "-" for label in split.labels[indices]]
    board.gallery(step, split.images, train.indices, train.clusters, train.scores)
    board.projector(step, split.images, indices, embeddings, columns)
