"""`equipart cluster`: all ranks embed the images, and rank 0 fits the clusters and writes the results."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
import torchvision

from equipart.clusters.catalogue import Catalogue, Failures, open_catalogue
from equipart.clusters.disk import writing_to
from equipart.clusters.earlier import Earlier
from equipart.clusters.features import StoredFeatures, check_options, exact_float32, stream_features
from equipart.clusters.fit import Fitter, MethodName, Wanted, check_enough
from equipart.clusters.folder import FORMAT_VERSION, KIND, SUMMARY_FILE, OutputFolder
from equipart.clusters.model import ClusterModel, reading_of
from equipart.clusters.outcome import Outcome
from equipart.clusters.placement import Placement, place
from equipart.clusters.report import write_report
from equipart.clusters.store import EmbeddingStore
from equipart.devices import Precision, fastest_precision
from equipart.distributed import initialize, new_group, on_rank0
from equipart.errors import InputError
from equipart.evaluation import cluster_scores
from equipart.files import write_json
from equipart.models import build_encoder, load_encoder
from equipart.rank0 import made_on_rank0
from equipart.schema import PrecisionName
from equipart.terminal import format_scores, say, warn

DEFAULT_ENCODER = "hf:facebook/dinov2-small"


@torch.no_grad()
def cluster(
    source: str | Path,
    k: int | str | Sequence[int],
    out: str | Path,
    *,
    encoder: str | Path | None = None,
    head: bool = True,
    size: int | None = None,
    method: MethodName = "auto",
    seed: int = 0,
    labels: bool | None = None,
    background: str | None = None,
    value_range: Sequence[float] | str | None = None,
    max_pixels: int | None = None,
    batch_size: int | None = None,
    precision: PrecisionName | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Cluster `source` into the folder `out`, on all ranks together, and return what its `summary.json` holds.

    The arguments are those of `equipart cluster`, which docs/clustering.md describes.
    """
    source, out, wanted = Path(source).expanduser(), Path(out).expanduser(), parse_k(k)
    check_options(precision, size=size, batch_size=batch_size)
    if method not in get_args(MethodName):
        raise InputError(f"--method must be auto, neighbours or kmeans, not {method!r}")
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}")
    chosen = initialize(device=device)
    alone = new_group([0])

    earlier = on_rank0(lambda: Earlier.of(out))
    is_encoder_given = encoder is not None
    encoder, size = earlier.encoder_and_size(encoder, size, out)
    model = _stored_model(encoder)
    given = {"background": background, "value_range": value_range, "max_pixels": max_pixels}
    given = {key: value for key, value in given.items() if value is not None}
    name = model.encoder.name if model and model.encoder else str(encoder or DEFAULT_ENCODER)
    reading = (model.reading if model else {}) | earlier.kept_reading(name, given) | given
    catalogue = open_catalogue(source, reading | {"labels": labels})
    check_enough(wanted, len(catalogue.splits["train"]), _noun(catalogue))
    if not catalogue.images and is_encoder_given:
        raise InputError(f"{source} holds embeddings already, so --encoder has nothing to do; leave it out")

    with writing_to(out), ExitStack() as stack, exact_float32():
        folder = made_on_rank0(lambda: OutputFolder(out, embeds=bool(catalogue.images)))
        if folder is not None:
            stack.callback(folder.close)
        model = _prepare(model, catalogue, str(encoder or DEFAULT_ENCODER), size, head).to(chosen)
        store, failures = _embed(model, catalogue, out, precision, chosen, batch_size)

        def finish() -> dict[str, Any]:
            assert folder is not None
            features, unusable = _features(catalogue, store, folder.staging)
            train = np.flatnonzero(catalogue.in_split(features.rows, "train"))
            catalogue.check_mostly_usable(failures + unusable)
            check_enough(wanted, len(train), f"usable {_noun(catalogue)}")
            fitter = Fitter(features, train, model.head, method, seed, chosen, alone)
            outcome = _fit(model, fitter, wanted, catalogue, failures + unusable, source.absolute().name)
            summary = _summarise(outcome, model, source, seed, store.precision if store else None)
            model.save(folder.staging)
            outcome.write_tables(folder.staging)
            write_report(folder.staging, outcome)
            write_json(folder.staging / SUMMARY_FILE, summary)
            folder.commit()
            if store is not None:
                store.drop_journals()
            _conclude(outcome, out)
            return summary

        return on_rank0(finish)


def parse_k(k: int | str | Sequence[int]) -> Wanted:
    if isinstance(k, str) and k.strip().lower() == "auto":
        return None
    words = k.strip("[] ").replace(",", " ").split() if isinstance(k, str) else map(str, np.ravel(k))
    values = sorted({int(word) if word.isdecimal() else 0 for word in words})
    if not values or values[0] < (1 if len(values) == 1 else 2):
        raise InputError(
            f"--k must be a number of clusters, a list of them from 2 up such as 5,10,20, or auto; not {k}"
        )
    return values[0] if len(values) == 1 else values


def _stored_model(encoder: str | Path | None) -> ClusterModel | None:
    """The model in a folder or an encoder.safetensors, or None for the name of a published encoder."""
    if encoder is None or str(encoder).startswith(("hf:", "timm:")):
        return None
    path = Path(encoder).expanduser()
    if path.is_file():
        return ClusterModel(load_encoder(path), None, torch.empty(0, 0))
    if not path.exists() and str(encoder) in torchvision.models.list_models():
        return None
    if not path.exists():
        raise InputError(f"--encoder {encoder} is not a folder that exists, timm:NAME, hf:NAME or a torchvision model")
    model = ClusterModel.load(path)
    if model.encoder is None:
        raise InputError(f"{path} was made from embeddings, and has no encoder")
    return model


def _prepare(
    stored: ClusterModel | None, catalogue: Catalogue, name: str, size: int | None, head: bool
) -> ClusterModel:
    """The networks to embed with, without centroids yet."""
    if not catalogue.images:
        return ClusterModel(None, None, torch.empty(0, 0))
    if stored is None or stored.encoder is None:
        encoder = build_encoder(name, size=size, pretrained=True)
        # Hubs crop off the border, where nothing says that the subject is not.
        encoder.preprocessing = replace(encoder.preprocessing, crop_fraction=1.0)
    else:
        encoder = stored.encoder
        if size not in (None, encoder.preprocessing.size):
            raise InputError(f"--size is for published encoders; {name} works at {encoder.preprocessing.size} pixels")
    kept = stored.head if stored and head else None
    return ClusterModel(encoder, kept, torch.empty(0, 0), reading=reading_of(catalogue.images["train"])).eval()


def _embed(
    model: ClusterModel,
    catalogue: Catalogue,
    out: Path,
    asked: PrecisionName | None,
    device: torch.device,
    batch_size: int | None,
) -> tuple[EmbeddingStore | None, Failures]:
    """Compute the features that `out` does not hold yet. Only rank 0 gets the store."""
    if (encoder := model.encoder) is None:
        return None, []
    store = made_on_rank0(lambda: EmbeddingStore(out, catalogue, encoder, model.reading, _precisions(asked, device)))
    precision = Precision.choose(on_rank0(lambda: store.precision if store else "fp32"), device)
    missing = on_rank0(lambda: store.missing() if store else np.empty(0, int))
    total = len(catalogue.ids)
    how = f"{encoder.name} at {encoder.preprocessing.size} px, on {device.type} in {precision.name}"
    say(f"{total:,} images, {total - len(missing):,} of them embedded already; {how}")
    consume = store.append if store else lambda rows, features: None
    return store, stream_features(encoder, catalogue, missing, consume, precision, batch_size)


def _precisions(asked: PrecisionName | None, device: torch.device) -> list[PrecisionName]:
    """Those that will do, with the one for new embeddings first."""
    if asked not in (None, "auto"):
        return [asked]
    # Not fp16, in which some published encoders overflow.
    fastest: PrecisionName = "bf16" if fastest_precision(device) == "bf16" else "fp32"
    return [fastest] if asked else [fastest, "fp32", "bf16", "fp16"]


def _features(catalogue: Catalogue, store: EmbeddingStore | None, staging: Path) -> tuple[StoredFeatures, Failures]:
    if store is not None:
        return store.assemble(staging), []
    assert catalogue.matrix is not None
    return StoredFeatures.usable(catalogue.matrix)


def _fit(
    model: ClusterModel, fitter: Fitter, wanted: Wanted, catalogue: Catalogue, failures: Failures, title: str
) -> Outcome:
    """Give `model` its projection and centroids, and place every row."""
    choice = None
    if not isinstance(wanted, int):
        choice = fitter.choose(wanted)
        wanted = choice.k
    say(f"fitting {wanted:,} clusters to {len(fitter.train):,} {_noun(catalogue)}")
    model.projection, model.centroids = fitter.fit(wanted)
    rows = fitter.features.rows
    pieces = fitter.features.read(np.arange(len(rows)), fitter.device)
    placement = Placement.joined(place(some, model.embed(some), model.centroids).cpu() for some in pieces)
    scored = catalogue.in_split(rows, catalogue.scored_split())
    scores = cluster_scores(placement.clusters.numpy()[scored], catalogue.labels[rows][scored])
    facts = {"Encoder": model.encoder.name} if model.encoder else {}
    facts["Method"] = "k-means" if model.projection is None else "neighbour projection, then k-means"
    return Outcome(catalogue, rows, placement, failures, wanted, title, facts, scores, choice)


def _summarise(outcome: Outcome, model: ClusterModel, source: Path, seed: int, precision: str | None) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "kind": KIND,
        "status": "done",
        "source": str(source.absolute()),
        "root": outcome.catalogue.root,
        "encoder": model.encoder.name if model.encoder else None,
        "precision": precision,
        "method": "kmeans" if model.projection is None else "neighbours",
        "seed": seed,
        "images": len(outcome.rows),
        "skipped": len(outcome.skipped),
        "clusters": outcome.k,
        **({"split": outcome.catalogue.scored_split(), **outcome.scores} if outcome.scores else {}),
        **({"choice": asdict(outcome.choice)} if outcome.choice else {}),
    }


def _conclude(outcome: Outcome, out: Path) -> None:
    if choice := outcome.choice:
        say("    K  separation  stability   merit")
        for tried in choice.candidates:
            mark = "  <" if tried.k == choice.k else ""
            say(f"{tried.k:5}  {tried.separation:10.3f}  {tried.stability:9.3f}  {tried.merit:6.3f}{mark}")
        say(f"K = {choice.k}, with {choice.confidence} confidence: {choice.reason}")
    if (occupied := np.count_nonzero(outcome.sizes)) < outcome.k:
        warn(f"only {occupied} of {outcome.k} clusters are occupied: too many {_noun(outcome.catalogue)} are equal")
    if outcome.skipped:
        warn(f"{len(outcome.skipped):,} could not be used; {out / 'skipped.csv'} says why")
    if outcome.scores:
        say(f"against the labels of the {outcome.catalogue.scored_split()} split:  {format_scores(outcome.scores)}")
    say(f"clusters: {out / 'clusters.csv'}\nreport: {out / 'report.html'}")


def _noun(catalogue: Catalogue) -> str:
    noun = "images" if catalogue.images else "embeddings"
    return f"training {noun}" if len(catalogue.splits) > 1 else noun
