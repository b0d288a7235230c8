"""The one writer of results, for runs and `cluster`; and which folders `cluster` may write into."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.folder.store import EMBEDDINGS_FILE
from equipart.clusters.folder.tables import CLUSTERS_FILE, Names, write_table
from equipart.clusters.report.html import write_report
from equipart.clusters.result import Result
from equipart.common.console import warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.storage.files import writing_to
from equipart.storage.migrate import has_format_1_embeddings
from equipart.storage.records import CONFIG_FILE, MODEL_FILE, SUMMARY_FILE, read_summary
from equipart.storage.result_folder import ResultFolder

SKIPPED_FILE = "skipped.csv"
DUPLICATES_FILE = "duplicates.csv"
PAIRS_FILE = "duplicate_pairs.csv"
OUTLIERS_FILE = "outliers.csv"
REPORT_FILE = "report.html"
TABLES = (CLUSTERS_FILE, SKIPPED_FILE, DUPLICATES_FILE, PAIRS_FILE, OUTLIERS_FILE)
RESULT_FILES = (*TABLES, REPORT_FILE, MODEL_FILE)
KIND = "clusters"  # in summary.json, where a run has no kind


def write_results(
    result: Result,
    staging: Path,
    *,
    names: Names,
    title: str,
    facts: Mapping[str, str],
    scores: Mapping[str, float],
    choice: Choice | None = None,
) -> None:
    """Write the model, the tables and the report, whose head shows `title`, `facts`, `scores` and `choice`.

    `staging` is that of `ResultFolder.write_set`. For rank 0 alone.
    """
    result.model.outliers, outlier_scores = result.outliers
    result.model.save(staging)

    ids, found, duplicates = result.ids, result.assignments, result.duplicates
    assigned = zip(ids, found.clusters.numpy(), found.scores.numpy(), strict=True)
    outliers = zip(ids, outlier_scores.numpy(), result.is_outlier, strict=True)
    groups = ((ids[index], group) for group, members in enumerate(duplicates.groups) for index in members)
    pairs = zip(duplicates.pairs, duplicates.similarities, strict=True)
    named_pairs = ((ids[one], ids[other], similarity) for (one, other), similarity in pairs)
    write_table(staging / CLUSTERS_FILE, ("id", "cluster", "score"), assigned)
    write_table(staging / SKIPPED_FILE, ("id", "reason"), result.skipped)
    write_table(staging / OUTLIERS_FILE, ("id", "outlier_score", "is_outlier"), outliers)
    write_table(staging / DUPLICATES_FILE, ("id", "group"), groups)
    write_table(staging / PAIRS_FILE, ("id", "other_id", "similarity"), named_pairs)
    write_report(staging / REPORT_FILE, result, names, title=title, facts=facts, scores=scores, choice=choice)


def warn_of_skipped(result: Result, skipped_file: Path) -> None:
    if result.skipped:
        warn(f"{len(result.skipped):,} {result.inputs.noun} could not be used; {skipped_file} says why")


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
    if embeds and embeddings.exists() and not had_encoder and not has_format_1_embeddings(path):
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
