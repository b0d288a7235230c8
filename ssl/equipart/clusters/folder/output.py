"""The one writer of results. For rank 0 alone."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.folder.history import carry_names_by_id
from equipart.clusters.folder.store import EMBEDDINGS_FILE, read_embeddings
from equipart.clusters.folder.tables import (
    CLUSTERS_FILE,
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
from equipart.storage.files import writing_to
from equipart.storage.records import CONFIG_FILE, MODEL_FILE, SUMMARY_FILE, read_summary
from equipart.storage.result_folder import ResultFolder

SKIPPED_FILE = "skipped.csv"
DUPLICATES_FILE = "duplicates.csv"
PAIRS_FILE = "duplicate_pairs.csv"
OUTLIERS_FILE = "outliers.csv"
REPORT_FILE = "report.html"
TABLES = (CLUSTERS_FILE, SKIPPED_FILE, DUPLICATES_FILE, PAIRS_FILE, OUTLIERS_FILE)
RESULT_FILES = (*TABLES, REPORT_FILE, MODEL_FILE)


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


@contextmanager
def lock_output_folder(path: Path, *, embeds: bool) -> Iterator[ResultFolder]:
    """Rank 0 locks `--out`, unless files there would be lost. `embeds` is true for images. Collective."""
    folder = ResultFolder(path)

    def lock() -> None:
        _check_replaceable(folder, embeds=embeds)
        stack.enter_context(folder.lock())

    with writing_to(path), ExitStack() as stack:
        on_rank0(lock)
        yield folder


OutputFolder = lock_output_folder  # until its caller has changed


def _check_replaceable(folder: ResultFolder, *, embeds: bool) -> None:
    path = folder.path
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file, and must be a folder")
    folder.finish_move()
    summary = read_summary(path, strict=False)
    if (path / CONFIG_FILE).exists() and (summary or folder.has_written(CONFIG_FILE)) and summary.get("kind") != KIND:
        raise InputError(f"{path} holds a training run; give it as --encoder, and another folder as --out")

    foreign = [] if holds_clusters(path) else [name for name in (*RESULT_FILES, SUMMARY_FILE) if (path / name).exists()]
    embeddings = path / EMBEDDINGS_FILE
    had_encoder = summary.get("encoder") or (embeddings.exists() and folder.has_written(EMBEDDINGS_FILE))
    if embeds and embeddings.exists() and not had_encoder and read_embeddings(embeddings) is None:
        foreign.append(EMBEDDINGS_FILE)
    if foreign:
        raise InputError(f"{path / foreign[0]} is not from `cluster` and would be lost; use another --out")
    if not embeds and had_encoder:
        raise InputError(f"{path} holds clusters of images, whose encoder would be lost; use another --out")


def holds_clusters(path: Path) -> bool:
    """Whether `cluster` has written results there, even if their summary is lost."""
    if read_summary(path, strict=False).get("kind") == KIND:
        return True
    folder = ResultFolder(path)
    return folder.has_written(SUMMARY_FILE) and not folder.has_written(CONFIG_FILE)
