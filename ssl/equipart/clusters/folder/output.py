"""The one writer of results. For rank 0 alone."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.folder.history import HISTORY_FILE, carry_names_by_id
from equipart.clusters.folder.store import EMBEDDINGS_FILE, read_embeddings
from equipart.clusters.folder.tables import (
    CLUSTERS_FILE,
    NAMES_FILE,
    Names,
    write_clusters,
    write_duplicate_pairs,
    write_duplicates,
    write_outliers,
    write_skipped,
)
from equipart.clusters.report.html import write_report
from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.storage.files import lock_folder
from equipart.storage.ownership import adopt, was_written
from equipart.storage.records import CONFIG_FILE, MODEL_FILE, SUMMARY_FILE, read_summary
from equipart.storage.staging import STAGING_FOLDER, check_staging_is_ours, complete_move
from equipart.storage.tensor_file import stored_kind

SKIPPED_FILE = "skipped.csv"
DUPLICATES_FILE = "duplicates.csv"
PAIRS_FILE = "duplicate_pairs.csv"
OUTLIERS_FILE = "outliers.csv"
REPORT_FILE = "report.html"
TABLES = (CLUSTERS_FILE, SKIPPED_FILE, DUPLICATES_FILE, PAIRS_FILE, OUTLIERS_FILE)
RESULT_FILES = (*TABLES, REPORT_FILE, MODEL_FILE)
STAGED_FILES = (*RESULT_FILES, NAMES_FILE, HISTORY_FILE)


def write_results(
    result: Result,
    staging: Path,
    *,
    title: str,
    facts: Mapping[str, str],
    scores: Mapping[str, float],
    choice: Choice | None = None,
    names: Names | None = None,
) -> None:
    """Write the model, the tables and the report, whose head shows `title`, `facts`, `scores` and `choice`.

    They go to `staging`, a folder inside the one whose results they will replace.
    Without `names`, that folder's follow the ids.
    """
    ids = result.ids
    result.model.outliers, outlier_scores = result.outliers
    result.model.save(staging)
    clusters = result.assignments.clusters.numpy()
    write_clusters(staging / CLUSTERS_FILE, zip(ids, clusters, result.assignments.scores.numpy(), strict=True))
    write_skipped(staging / SKIPPED_FILE, result.skipped)
    write_outliers(staging / OUTLIERS_FILE, zip(ids, outlier_scores.numpy(), result.is_outlier, strict=True))

    duplicates = result.duplicates
    write_duplicates(staging / DUPLICATES_FILE, ([ids[index] for index in group] for group in duplicates.groups))
    pairs = zip(duplicates.pairs, duplicates.similarities, strict=True)
    write_duplicate_pairs(staging / PAIRS_FILE, ((ids[one], ids[other], value) for (one, other), value in pairs))

    if names is None:
        names = carry_names_by_id(result, staging)
    write_report(staging / REPORT_FILE, result, names, title=title, facts=facts, scores=scores, choice=choice)


def warn_of_skipped(result: Result, skipped_file: Path) -> None:
    if result.skipped:
        warn(f"{len(result.skipped):,} {result.inputs.noun} could not be used; {skipped_file} says why")


def warn_of_empty_clusters(result: Result) -> None:
    occupied = np.count_nonzero(result.sizes)
    if occupied < result.k:
        warn(f"only {occupied} of {result.k} clusters are occupied: too many {result.inputs.noun} are equal")


# The output folder of `cluster`: locking it, and refusing one whose files would be lost.

KIND = "clusters"  # in summary.json, where a run has no kind


class OutputFolder:
    """A collective context in which rank 0 holds the folder's lock. `embeds` says whether the inputs are images."""

    def __init__(self, path: Path, *, embeds: bool) -> None:
        self.path = path
        self._embeds = embeds
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        on_rank0(self._open)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _open(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, and must be a folder")
        check_staging_is_ours(self.path, (*STAGED_FILES, SUMMARY_FILE, EMBEDDINGS_FILE))
        self._check_replaceable()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock.enter_context(lock_folder(self.path))
        complete_move(self.path)
        self._adopt_early_files()

    def _check_replaceable(self) -> None:
        summary = read_summary(self.path, strict=False)
        config = self.path / CONFIG_FILE
        if config.exists() and (summary or was_written(config)) and summary.get("kind") != KIND:
            raise InputError(f"{self.path} holds a training run; give it as --encoder, and another folder as --out")

        is_ours = holds_clusters(self.path) or any(self.path.glob(f"{STAGING_FOLDER}/*"))
        foreign = [] if is_ours else [name for name in (*RESULT_FILES, SUMMARY_FILE) if (self.path / name).exists()]
        embeddings = self.path / EMBEDDINGS_FILE
        had_encoder = summary.get("encoder") or (embeddings.exists() and was_written(embeddings))
        if self._embeds and embeddings.exists() and not had_encoder and read_embeddings(embeddings) is None:
            foreign.append(EMBEDDINGS_FILE)
        if foreign:
            raise InputError(f"{self.path / foreign[0]} is not from `cluster` and would be lost; use another --out")
        if not self._embeds and had_encoder:
            raise InputError(f"{self.path} holds clusters of images, whose encoder would be lost; use another --out")

    def _adopt_early_files(self) -> None:
        """A folder may have no record of its files. These show whose they are, while a table may have been edited."""
        if holds_clusters(self.path):
            adopt(self.path / SUMMARY_FILE)
        if holds_clusters(self.path) and stored_kind(self.path / MODEL_FILE) == "cluster model":
            adopt(self.path / MODEL_FILE)
        if stored_kind(self.path / HISTORY_FILE):
            adopt(self.path / HISTORY_FILE)
        if self._embeds and read_embeddings(self.path / EMBEDDINGS_FILE) is not None:
            adopt(self.path / EMBEDDINGS_FILE)


def holds_clusters(folder: Path) -> bool:
    """Whether `cluster` has written results there, even if their summary is lost."""
    if read_summary(folder, strict=False).get("kind") == KIND:
        return True
    return was_written(folder / SUMMARY_FILE) and not was_written(folder / CONFIG_FILE)
