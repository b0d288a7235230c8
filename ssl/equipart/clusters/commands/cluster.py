"""`equipart cluster`: all ranks embed, fit and assign, and rank 0 writes the results."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
import torch

from equipart.clusters.commands.encoders import EncoderChoice
from equipart.clusters.commands.options import RequestedK, check_choice, check_enough_rows, check_positive, parse_k
from equipart.clusters.commands.refit import (
    announce_changes,
    earlier_model,
    fit_again,
    in_current_format,
    recall,
    result_settings,
)
from equipart.clusters.commands.within import ParentCluster
from equipart.clusters.embed import StoredFeatures, embed
from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.fit.fitter import Fitter, MethodName
from equipart.clusters.folder.history import carry_names
from equipart.clusters.folder.output import (
    CLUSTERS_FILE,
    KIND,
    REPORT_FILE,
    SKIPPED_FILE,
    OutputFolder,
    warn_of_empty_clusters,
    warn_of_skipped,
    write_results,
)
from equipart.clusters.folder.store import EMBEDDINGS_FILE, Contents, EmbeddingStore
from equipart.clusters.folder.tables import read_names
from equipart.clusters.inputs import (
    Failures,
    Inputs,
    SourceArgument,
    check_mostly_readable,
    open_inputs,
    resolve_source,
)
from equipart.clusters.model import ClusterModel, MetricName, is_euclidean
from equipart.clusters.result import Result, assign
from equipart.common.console import format_scores, say
from equipart.common.precision import Precision, fastest_precision
from equipart.common.schema import PrecisionName
from equipart.common.validation import check_limit
from equipart.distributed import generalized_all_gather, generalized_gather, initialize, new_group, on_rank0
from equipart.distributed.watchdog import watched_command
from equipart.errors import InputError, memory_advice
from equipart.storage.files import write_json, writing_to
from equipart.storage.records import FORMAT_VERSION, SUMMARY_FILE, read_summary
from equipart.storage.staging import staged

T = TypeVar("T")

_MAX_SIZE = 8192


@watched_command
@torch.no_grad()
def cluster(
    source: SourceArgument | None,
    k: int | str | Sequence[int],
    out: str | Path,
    *,
    encoder: str | Path | Sequence[str | Path] | None = None,
    head: bool = True,
    size: int | Sequence[int] | None = None,
    method: MethodName = "auto",
    metric: MetricName = "auto",
    seed: int = 0,
    fresh: bool = False,
    within: str | None = None,
    duplicate_threshold: float | None = None,
    root: str | Path | None = None,
    image_column: str | None = None,
    labels: bool | None = None,
    background: str | None = None,
    value_range: Sequence[float] | str | None = None,
    bands: Sequence[int] | str | None = None,
    max_pixels: int | None = None,
    suffixes: Sequence[str] | None = None,
    batch_size: int | None = None,
    precision: PrecisionName | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Cluster images or embeddings, and write the tables and the report. Under torchrun, every rank must call it.

    `encoder`, `size`, `precision` and the options for reading files default to those of the results in `out`.

    Args:
        source: Images in a folder, a table, shards, an object store or an array; or a file of embeddings [N, D].
            Also an array of images or of embeddings itself, or a list of paths. With `within`, None for its source.
        k: The number of clusters, several to compare, or "auto".
        out: The folder for the results. Embeddings in it are reused.
        encoder: "hf:NAME", "timm:NAME", a torchvision model, a run or its encoder.safetensors. By default DINOv2-small.
            Of several, the later ones are used as far as they improve on the first.
        head: For a run, whether to cluster the output of its head rather than of its encoder.
        size: Pixels a side, for a published encoder. With several encoders, one size for all or one for each.
        method: "kmeans", "neighbours" for a neighbour-preserving projection first, or "auto".
        metric: For embeddings: "cosine", "euclidean", or "auto" for Euclidean with up to ten dimensions.
        seed: For the samples and the starts of k-means.
        fresh: Whether to ignore the clusters in `out`, and to read and measure all images again.
        within: "DIR:CLUSTER", to split only that cluster of an earlier result, given by its number or name.
        duplicate_threshold: The similarity from which two images are near-duplicates. By default 0.8, or 0.9 for
            embeddings without pictures.
        root: The folder in which to look for the files that a table or embeddings name. By default, the file's own.
        image_column: Of several columns or WebDataset fields of images, the one to use.
        labels: Whether the top folders are classes to score against. By default, if they look like classes.
        background: The colour behind transparent pixels. By default white, or grey behind a white figure.
        value_range: Black and white in deep images, "image" for each one's own, or by default "source" to measure them.
        bands: "all", or the numbers of the bands to read, from 0. By default, what a viewer shows.
        max_pixels: Larger images are skipped.
        suffixes: Only files with these are read, such as ["jpg", "png"].
        batch_size: Images at a time on each rank. By default it follows the device and the images' size.
        precision: Of the encoder: "fp32", "bf16", "fp16", or "auto" for bf16 where the hardware has it.
        device: "auto", "cpu" or "cuda".

    Returns:
        The content of `out/summary.json`.
    """
    out = Path(out).expanduser()
    requested = parse_k(k)
    check_choice("--precision", precision or "auto", ("auto", "fp32", "bf16", "fp16"))
    check_choice("--method", method, get_args(MethodName))
    check_choice("--metric", metric, get_args(MetricName))
    encoders = [str(each) for each in _as_list(encoder)]
    sizes = _as_list(size)
    for side in sizes:
        check_positive("--size", side)
        check_limit("--size", side, _MAX_SIZE)
    check_positive("--batch-size", batch_size)
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}")
    if duplicate_threshold is not None and not 0.5 <= duplicate_threshold <= 1:
        raise InputError(f"--duplicate-threshold must be from 0.5 to 1, not {duplicate_threshold}")

    torch_device = initialize(device=device)
    parent = None if within is None else on_rank0(lambda: ParentCluster.read(within, out))
    if parent is not None and parent.has_encoder and not encoders:
        encoders = [str(parent.folder)]
    if parent is not None and source is None:
        source = parent.source
        root = root or parent.root
    if source is None:
        raise InputError("give a SOURCE, or --within DIR:CLUSTER to split a cluster of an earlier result")
    origin = resolve_source(source)
    rank0_group = new_group([0])
    reading = {"background": background, "value_range": value_range, "bands": bands, "max_pixels": max_pixels}
    choice = EncoderChoice.resolve(
        encoders, sizes, reading | {"suffixes": suffixes, "image_column": image_column}, out, fresh=fresh
    )
    has_encoder = bool(encoders) or choice.encoders[0].stored is not None
    options = choice.reading | {"labels": labels, "image_root": root, "fresh": fresh}
    inputs = open_inputs(origin, options, table_dim=0 if has_encoder else None)
    if parent is not None:
        inputs = parent.select(inputs)
    check_enough_rows(requested, int(inputs.is_wanted[inputs.splits["train"]].sum()), _train_noun(inputs))
    if inputs.matrix is not None and encoders:
        raise InputError(f"{origin} holds embeddings already, so --encoder has nothing to do; leave it out")
    if inputs.matrix is None and metric == "euclidean":
        raise InputError(f"--metric euclidean is for embeddings, and {origin} holds images; leave it out")
    euclidean = inputs.matrix is not None and is_euclidean(metric, method, inputs.matrix)

    with writing_to(out), OutputFolder(out, embeds=inputs.matrix is None):
        on_rank0(lambda: read_names(out))  # A file that cannot be read would be left with outdated numbers.
        model = choice.build(inputs, use_head=head).to(torch_device)
        contents = _kept_on_rank0(lambda: Contents.read(inputs, parent.folder if parent else out, fresh=fresh))
        if parent is not None:
            on_rank0(lambda: parent.check_contents(inputs))
        store = None
        stored_precision = None
        if model.encoder is not None:
            store = EmbeddingStore(out, inputs, model.encoder, model.reading, parent.folder if parent else None)
            precisions = _acceptable_precisions(precision, torch_device)
            stored_precision = on_rank0(lambda: store.open(precisions, contents().numbers, fresh=fresh))
        earlier = on_rank0(lambda: in_current_format(read_summary(out, strict=False), out))
        settings = result_settings(model, origin, stored_precision, seed, str(parent) if parent else None)
        changes = announce_changes(earlier, settings)
        if store is not None and stored_precision is not None:
            _embed_missing(store, Precision.choose(stored_precision, torch_device), batch_size)

        with ExitStack() as staging_context:  # Only rank 0's holds anything.
            staging = on_rank0(lambda: staging_context.enter_context(staged(out)))
            features = _read_features(inputs, store, staging, euclidean)
            num_train = inputs.split_slice(features.rows, "train").stop
            check_enough_rows(requested, num_train, f"usable {_train_noun(inputs)}")
            fitter = Fitter(
                features,
                num_train,
                model.head,
                method,
                seed,
                torch_device,
                rank0_group,
                is_shared=True,
                is_euclidean=euclidean,
            )
            stored = on_rank0(lambda: earlier_model(out, settings, features.matrix.shape[1]))
            is_embedded_alike = all(change["key"] in ("source", "seed", "suffixes") for change in changes)
            judge = stored if is_embedded_alike else None
            history = _kept_on_rank0(lambda: recall(out, fitter, inputs, contents().numbers[features.rows], judge))
            is_known = _kept_on_rank0(lambda: history().clusters_of(contents().numbers[features.rows]) >= 0)
            fitted, k_choice = _fit(fitter, requested, None if fresh else stored, is_known, inputs, settings)
            fitted.encoder = model.encoder
            fitted.reading = model.reading
            result = assign(fitted, inputs, features.chunks(torch_device, is_shared=True))
            result = result.with_duplicates(duplicate_threshold)

            def write() -> dict[str, Any]:
                summary = _summarize(result, k_choice, settings)
                outcome = {key: summary[key] for key in ("method", "metric", "duplicate_threshold")}
                summary["changes"] = changes + announce_changes(earlier, outcome)
                title = Path(str(origin)).absolute().name
                names = carry_names(result, staging, history(), contents().numbers[result.rows])
                facts = _facts(fitted)
                write_results(
                    result, staging, title=title, facts=facts, scores=result.scores, choice=k_choice, names=names
                )
                write_json(staging / SUMMARY_FILE, summary)
                if store is not None:
                    store.keep_unused()
                staging_context.close()
                contents().save(out)
                if store is not None:
                    store.drop_copies()
                _print_outcome(result, k_choice, out)
                return read_summary(out)

            return on_rank0(write)


def _kept_on_rank0(compute: Callable[[], T]) -> Callable[[], T]:
    """As `on_rank0`, for a result that is too large to send. Only rank 0 may call what this returns."""
    results: list[T] = []
    on_rank0(lambda: results.append(compute()))
    return lambda: results[0]


def _as_list(value: Any) -> list[Any]:
    """A flag that may be given any number of times."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [value] if value not in (None, "") else []


@memory_advice("lower --batch-size or --size, or choose a smaller --encoder")
def _embed_missing(store: EmbeddingStore, precision: Precision, batch_size: int | None) -> None:
    """Compute the features that `store` does not hold yet. Collective."""
    encoder = store.encoder
    missing = on_rank0(store.missing_rows)
    total = store.inputs.is_wanted.sum()
    how = f"{encoder.name} at {encoder.preprocessing.size} px, on {precision.device.type} in {precision.name}"
    if encoder.preprocessing.crop_fraction is not None:
        how += ". It was stored with a centre crop, and sees only that"
    say(f"{total:,} images, {total - len(missing):,} of them embedded already; {how}")
    for batch in embed(encoder, store.inputs, missing, precision, batch_size=batch_size):
        gathered = generalized_gather(replace(batch, values=batch.values.cpu()))
        on_rank0(partial(store.append, gathered))


def _acceptable_precisions(requested: PrecisionName | None, device: torch.device) -> list[PrecisionName]:
    """The precisions whose stored embeddings may be reused. The first is for new ones."""
    if requested not in (None, "auto"):
        return [requested]
    # Not fp16, in which some published encoders overflow.
    fastest: PrecisionName = "bf16" if fastest_precision(device) == "bf16" else "fp32"
    if requested == "auto":
        return [fastest]
    return [fastest, "fp32", "bf16", "fp16"]


def _read_features(inputs: Inputs, store: EmbeddingStore | None, staging: Path, euclidean: bool) -> StoredFeatures:
    """The same features on all ranks. Collective."""
    if store is None:
        assert inputs.matrix is not None
        features = StoredFeatures.from_matrix(inputs.matrix, allow_zero=euclidean).select(inputs.is_wanted)
        check_mostly_readable(inputs.ids, features.failures, len(inputs))
        return features

    def assemble() -> tuple[Path, np.ndarray, np.ndarray, Failures]:
        features = store.assemble(staging)
        check_mostly_readable(inputs.ids, features.failures, len(inputs))
        folder = staging if (staging / EMBEDDINGS_FILE).exists() else staging.parent
        return folder / EMBEDDINGS_FILE, features.positions, features.rows, features.failures

    path, positions, rows, failures = on_rank0(assemble)
    is_visible = generalized_all_gather(path.exists())
    if not all(is_visible):
        raise InputError(f"rank {is_visible.index(False)} cannot see {path}; all ranks must share --out")
    return StoredFeatures(np.load(path, mmap_mode="r"), positions, rows, failures)


@memory_advice("lower --k, or use --method kmeans")
def _fit(
    fitter: Fitter,
    k: RequestedK,
    earlier: ClusterModel | None,
    is_known: Callable[[], np.ndarray],
    inputs: Inputs,
    settings: dict[str, Any],
) -> tuple[ClusterModel, Choice | None]:
    """The model, and how K was chosen if there was a choice."""
    choice = None
    if not isinstance(k, int):
        choice = fitter.choose_k(k)
        k = choice.k
    say(f"fitting {k:,} clusters to {fitter.num_train:,} {_train_noun(inputs)}")
    return fit_again(fitter, k, earlier, is_known, settings), choice


def _facts(model: ClusterModel) -> dict[str, str]:
    facts = {"Encoder": model.encoder.name} if model.encoder else {}
    facts["Method"] = "k-means" if model.projection is None else "neighbour projection, then k-means"
    if model.points is not None:
        facts["Method"] = "k-means, by distance"
    return facts


def _summarize(result: Result, choice: Choice | None, settings: dict[str, Any]) -> dict[str, Any]:
    model = result.model
    summary: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "kind": KIND,
        "status": "done",
        **settings,
        "root": result.inputs.root,
        "method": "kmeans" if model.projection is None else "neighbours",
        "metric": "cosine" if model.points is None else "euclidean",
        "images": len(result.rows),
        "skipped": len(result.skipped),
        "clusters": result.k,
        "duplicate_threshold": result.duplicates.threshold,
    }
    if model.blend is not None:
        summary["spaces"] = model.blend.options["spans"]
    if result.scores:
        summary |= {"split": result.inputs.scored_split, **result.scores}
    if choice is not None:
        summary["choice"] = asdict(choice)
    return summary


def _print_outcome(result: Result, choice: Choice | None, out: Path) -> None:
    if choice is not None:
        say("    K  separation  stability   merit")
        for tried in choice.candidates:
            mark = "  <" if tried.k == choice.k else ""
            say(f"{tried.k:5}  {tried.separation:10.3f}  {tried.stability:9.3f}  {tried.merit:6.3f}{mark}")
        say(f"K = {choice.k}, with {choice.confidence} confidence: {choice.reason}")
    if blend := result.model.blend:
        columns = ", ".join(f"{span.start}:{span.stop}" for span in blend.spans)
        say(f"the features hold several spaces, and the data supports those in the columns {columns} of {blend.dim}")
    warn_of_empty_clusters(result)
    warn_of_skipped(result, out / SKIPPED_FILE)
    if result.scores:
        say(f"against the labels of the {result.inputs.scored_split} split:  {format_scores(result.scores)}")
    say(f"clusters: {out / CLUSTERS_FILE}")
    say(f"report: {out / REPORT_FILE}")


def _train_noun(inputs: Inputs) -> str:
    return f"training {inputs.noun}" if len(inputs.splits) > 1 else inputs.noun
