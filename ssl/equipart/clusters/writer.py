"""The one writer of results. For rank 0 alone."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from equipart.clusters.csv_files import (
    CLUSTERS_FILE,
    write_clusters,
    write_duplicate_pairs,
    write_duplicates,
    write_outliers,
    write_skipped,
)
from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.history import HISTORY_FILE, carry_names_by_id
from equipart.clusters.names import NAMES_FILE, Names
from equipart.clusters.report.html import write_report
from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.common.run_files import MODEL_FILE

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
