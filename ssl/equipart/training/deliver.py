"""What a run hands over at its end: clusters, the model that made them, and the bare encoder."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.tables import write_clusters, write_skipped
from equipart.distributed import all_gather_cat, on_rank0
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
    on_rank0(lambda: _write_files(run, assessment, records.path))
    if records.board is not None:
        records.board.amend(step, assessment.named_scores)
        _draw(run, assessment, records.board, step, sample, sampled)
    scores = {"split": assessment.scored_split, **assessment.scores} if assessment.scores else {}
    return {"clusters": run.setup.clusters, **scores}


def _write_files(run: Run, assessment: Assessment, run_dir: Path) -> None:
    rows, skipped = [], list(run.source.skipped)
    for name, split in assessment.splits.items():
        ids = run.source.splits[name].images.ids
        rows += [
            (ids[index], *rest)
            for index, *rest in zip(split.indices.tolist(), split.clusters.tolist(), split.scores.tolist(), strict=True)
        ]
        skipped += [(ids[index], reason) for index, reason in split.mine.failures]
    assessment.model.save(run_dir)
    save_encoder(assessment.model.encoder, run_dir / ENCODER_FILE)
    write_clusters(run_dir / "clusters.csv", rows)
    write_skipped(run_dir / "skipped.csv", skipped)
    if skipped:
        warn(f"{len(skipped)} files could not be used; {run_dir / 'skipped.csv'} says why")


def _draw(run: Run, assessment: Assessment, board: Board, step: int, sample: np.ndarray, embeddings: Tensor) -> None:
    """`sample` [rows] picks from the train split's readable images, and `embeddings` [rows, dim] are theirs."""
    train, split = assessment.splits["train"], run.source.splits["train"]
    indices = train.indices[sample]
    columns = {"cluster": train.clusters[sample].tolist(), "id": [split.images.ids[index] for index in indices]}
    if split.labels is not None:
        columns["label"] = [run.source.classes[label] if label >= 0 else "-" for label in split.labels[indices]]
    board.gallery(step, split.images, train.indices, train.clusters, train.scores)
    board.projector(step, split.images, indices, embeddings, columns)
