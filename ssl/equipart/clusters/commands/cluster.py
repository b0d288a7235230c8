"""`equipart cluster`, in five phases: all ranks open, embed, fit and assign, and rank 0 writes the results."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.clusters.commands.encoders import EncoderChoice
from equipart.clusters.commands.options import ClusterOptions, check_enough_rows
from equipart.clusters.commands.refit import (
    Change,
    announce_changes,
    describe_networks,
    load_earlier_model,
    refit,
    takes_features,
)
from equipart.clusters.commands.within import ParentCluster, check_unchanged
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.fit.fitter import FitOptions, MethodName, MetricName, compare_k, is_euclidean
from equipart.clusters.folder.edits import check_edits, gather_labels, is_labels_file
from equipart.clusters.folder.history import History, carry_names, recall_history
from equipart.clusters.folder.labels import Labels
from equipart.clusters.folder.output import (
    KIND,
    REPORT_FILE,
    SKIPPED_FILE,
    lock_output_folder,
    warn_of_skipped,
    write_results,
)
from equipart.clusters.folder.store import Identities, embed_missing, identify, open_store, write_embeddings
from equipart.clusters.folder.tables import CLUSTERS_FILE, LABELS_FILE
from equipart.clusters.inputs import (
    InMemory,
    Inputs,
    SourceArgument,
    check_mostly_readable,
    open_inputs,
    resolve_source,
)
from equipart.clusters.model import ClusterModel
from equipart.clusters.result import Result, assign
from equipart.common.console import format_scores, say, warn
from equipart.common.precision import fastest_precision
from equipart.common.schema import PrecisionName
from equipart.distributed import on_rank0
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError, memory_advice
from equipart.storage.files import write_json
from equipart.storage.records import FORMAT_VERSION, SUMMARY_FILE, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart_data.sources.locations import absolute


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
        encoder: "hf:NAME", "timm:NAME", a torchvision model, a run, an export or a checkpoint. By default DINOv2-small.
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
    options = ClusterOptions.parse(**locals())
    with watched_job(device) as torch_device, torch.no_grad():
        job = _open(options, torch_device)
        with lock_output_folder(options.out, embeds=job.inputs.matrix is None) as folder:
            on_rank0(check_edits, options.out, job.source)
            embedded = _embed(job)
            fitted = _fit(job, embedded)
            result = _assign(job, embedded, fitted.model)
            return on_rank0(_write, job, folder, embedded, fitted, result)


@dataclass(frozen=True)
class _Job:
    options: ClusterOptions
    device: torch.device
    source: str | Path | InMemory
    inputs: Inputs
    parent: ParentCluster | None  # of --within
    encoders: EncoderChoice
    is_euclidean: bool


@dataclass(frozen=True)
class _Embedded:
    networks: ClusterModel  # the encoder and the head, if there are any
    features: StoredFeatures
    identities: Identities
    settings: dict[str, Any]  # that decide the result, as the summary holds them
    changes: list[Change]  # from those of the earlier results
    earlier: ClusterModel | None  # their model, if it takes these features
    earlier_labels: dict[str, str]  # that it was fitted to


@dataclass(frozen=True)
class _Fitted:
    model: ClusterModel
    choice: Choice | None  # how K was chosen, if there was a choice
    history: History
    labels: Labels


def _open(options: ClusterOptions, device: torch.device) -> _Job:
    """Phase 1: open the source, and fill in what is left out from the earlier results. It writes nothing."""
    parent = None
    if options.within is not None:
        parent = on_rank0(ParentCluster.read, options.within, options.out)
        options = parent.fill_options(options)
    if options.source is None:
        raise InputError("give a SOURCE, or --within DIR:CLUSTER to split a cluster of an earlier result")
    source = resolve_source(options.source)
    encoders = EncoderChoice.resolve(options)
    reading = encoders.reading | {"labels": options.labels, "image_root": options.root, "fresh": options.fresh}
    has_encoder = bool(options.encoders) or encoders.encoders[0].stored is not None
    inputs = open_inputs(source, reading, table_dim=0 if has_encoder else None)
    if parent is not None:
        inputs = parent.select(inputs)

    check_enough_rows(options.k, int(inputs.is_wanted[inputs.splits["train"]].sum()), _train_noun(inputs))
    if inputs.matrix is not None and options.encoders:
        raise InputError(f"{source} holds embeddings already, so --encoder has nothing to do; leave it out")
    if inputs.matrix is None and options.metric == "euclidean":
        raise InputError(f"--metric euclidean is for embeddings, and {source} holds images; leave it out")
    euclidean = inputs.matrix is not None and is_euclidean(options.metric, options.method, inputs.matrix)
    return _Job(options, device, source, inputs, parent, encoders, euclidean)


def _embed(job: _Job) -> _Embedded:
    """Phase 2: the features of every usable image, from the store or the encoder. All ranks get the same."""
    options, inputs, parent = job.options, job.inputs, job.parent
    out = options.out
    networks = job.encoders.build(inputs, use_head=options.head).to(job.device)
    if parent is not None:  # Compare its images by the parent's own manifests, even with --fresh.
        identities = identify(inputs, parent.folder, out, fresh=False)
        on_rank0(check_unchanged, parent.folder, inputs, identities.keys)
    if parent is None or options.fresh:
        identities = identify(inputs, out, out, fresh=options.fresh)

    store = None
    if networks.encoder is not None:
        lender = parent.folder if parent else None
        precisions = _list_precisions(options.precision, job.device)
        store = on_rank0(open_store, out, lender, networks, inputs, identities.keys, precisions, fresh=options.fresh)
    settings = {
        "source": None if isinstance(job.source, InMemory) else absolute(job.source),
        "within": str(parent) if parent else None,
        "precision": store.precision if store else None,
        "seed": options.seed,
        **describe_networks(networks),
    }
    # Changes are announced before the long work, so that a slip can be interrupted.
    earlier = on_rank0(load_earlier_model, out)
    summary = on_rank0(read_summary, out, strict=False)
    was = earlier.fitted if earlier else {}
    changes = announce_changes(was | summary, settings)

    if inputs.matrix is not None:
        features = StoredFeatures.from_matrix(inputs.matrix, allow_zero=job.is_euclidean).select(inputs.is_wanted)
    else:
        assert store is not None and networks.encoder is not None
        features = embed_missing(store, networks.encoder, inputs, identities.keys, job.device, options.batch_size)
    check_mostly_readable(inputs.ids, features.failures, len(inputs))
    if earlier is not None and not takes_features(earlier, settings, features.matrix.shape[1]):
        earlier = None
    return _Embedded(networks, features, identities, settings, changes, earlier, was.get("labels", {}))


@memory_advice("lower --k, or use --method kmeans")
def _fit(job: _Job, embedded: _Embedded) -> _Fitted:
    """Phase 3: the model, from the features and from what the earlier results and the user know of the images."""
    options, inputs, features = job.options, job.inputs, embedded.features
    part = inputs.split_slice(features.rows, "train")
    train = StoredFeatures(features.matrix, features.positions[part], features.rows[part])
    check_enough_rows(options.k, len(train.rows), f"usable {_train_noun(inputs)}")

    earlier = embedded.earlier
    # With other features, the earlier model cannot tell whether an id still stands for the same picture.
    is_embedded_alike = all(change["key"] in ("source", "seed", "suffixes") for change in embedded.changes)
    out, identities = options.out, embedded.identities
    history = on_rank0(recall_history, out, inputs, features, identities, earlier if is_embedded_alike else None)
    labels = Labels()
    if not is_labels_file(job.source, out):
        labels = on_rank0(
            gather_labels, out, inputs, features.rows, identities.contents, history, embedded.earlier_labels
        )

    fit_options = FitOptions(options.method, options.seed, job.device, job.is_euclidean)
    head = embedded.networks.head
    k, choice = options.k, None
    if not isinstance(k, int):
        choice = on_rank0(compare_k, train, k, fit_options, head, fewest=len(labels.names))
        k = choice.k
    labels.check_enough_clusters(k)
    following = f", following {len(labels.rows):,} labels with {len(labels.names):,} names" if labels.rows else ""
    say(f"fitting {k:,} clusters to {len(train.rows):,} {_train_noun(inputs)}{following}")
    is_known = history.clusters_of(identities.contents[train.rows]) >= 0
    earlier, seeds = None if options.fresh else earlier, labels.seeds(features, k)
    model = refit(train, k, fit_options, head, earlier, is_known, embedded.settings, labels, seeds)
    model.encoder = embedded.networks.encoder
    model.reading = embedded.networks.reading
    return _Fitted(model, choice, history, labels)


def _assign(job: _Job, embedded: _Embedded, model: ClusterModel) -> Result:
    """Phase 4: every image's cluster, and the near-duplicates. Only rank 0's result holds them."""
    result = assign(model, job.inputs, embedded.features.chunks(job.device, is_shared=True))
    return result.with_duplicates(job.options.duplicate_threshold)


def _write(job: _Job, folder: ResultFolder, embedded: _Embedded, fitted: _Fitted, result: Result) -> dict[str, Any]:
    """Phase 5, on rank 0: replace the folder's results, all at once. Returns the summary."""
    out, choice = folder.path, fitted.choice
    title = Path(str(job.source)).absolute().name
    is_new = ~np.isin(embedded.identities.contents[result.rows], fitted.history.contents)
    labelled = fitted.labels.name_clusters(result, is_new)
    with folder.write_set() as staging:
        if job.inputs.matrix is None:
            write_embeddings(embedded.features, out, staging)
        names = carry_names(result, labelled, fitted.history, embedded.identities, out, staging)
        result = replace(result, labels=fitted.labels.renew(result, names, out, staging))
        result.model.fitted["labels"] = result.labels
        summary = _summarize(result, choice, embedded.settings)
        outcome = {key: summary[key] for key in ("method", "metric", "duplicate_threshold")}
        summary["changes"] = embedded.changes + announce_changes(read_summary(out, strict=False), outcome)
        facts = _list_facts(result.model)
        write_results(result, staging, title=title, facts=facts, scores=result.scores, choice=choice, names=names)
        write_json(staging / SUMMARY_FILE, summary)
    _print_outcome(result, choice, out)
    return read_summary(out)


def _list_precisions(requested: PrecisionName | None, device: torch.device) -> list[PrecisionName]:
    """The precisions whose stored embeddings may be reused. The first is for new ones."""
    if requested not in (None, "auto"):
        return [requested]
    # Not fp16, in which some published encoders overflow.
    fastest: PrecisionName = "bf16" if fastest_precision(device) == "bf16" else "fp32"
    if requested == "auto":
        return [fastest]
    return [fastest, "fp32", "bf16", "fp16"]


def _list_facts(model: ClusterModel) -> dict[str, str]:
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
    if result.labels:
        summary["labelled"] = int(result.is_labelled.sum())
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
    if (blend := result.model.blend) and len(blend.spans) > 1:
        columns = ", ".join(f"{span.start}:{span.stop}" for span in blend.spans)
        say(f"the data supports {len(blend.spans)} feature spaces, in the columns {columns} of {blend.dim}")
    if (occupied := np.count_nonzero(result.sizes)) < result.k:
        cause = f"too many {result.inputs.noun} are equal{' or labelled' if result.labels else ''}"
        warn(f"only {occupied} of {result.k} clusters are occupied: {cause}")
    warn_of_skipped(result, out / SKIPPED_FILE)
    if result.scores:
        others = f", but for those in {LABELS_FILE}" if result.labels else ""
        say(f"against the labels of the {result.inputs.scored_split} split{others}:  {format_scores(result.scores)}")
    say(f"clusters: {out / CLUSTERS_FILE}")
    say(f"report: {out / REPORT_FILE}")


def _train_noun(inputs: Inputs) -> str:
    return f"training {inputs.noun}" if len(inputs.splits) > 1 else inputs.noun
