"""The settings that decide `cluster`'s result, and how they differ from those of the results that it replaces."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.embed import concatenate
from equipart.clusters.fit.fitter import Fitter
from equipart.clusters.folder.history import History, clusters_by_id
from equipart.clusters.folder.tables import CLUSTERS_FILE
from equipart.clusters.inputs import InMemory, Inputs
from equipart.clusters.model import ClusterModel, load_without_encoder
from equipart.clusters.outliers import count_strangers
from equipart.clusters.result import assign, feature_sketch
from equipart.common.console import say, warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.storage.records import MODEL_FILE, read_summary
from equipart.storage.tensor_file import load_tensors, read_header, under_prefix
from equipart_data.sources.shards.storage import absolute


def result_settings(
    model: ClusterModel, source: str | Path | InMemory, precision: str | None, seed: int, within: str | None
) -> dict[str, Any]:
    """As the summary holds them."""
    location = None if isinstance(source, InMemory) else absolute(source)
    settings = {"source": location, "within": within, "encoder": None, "precision": precision, "seed": seed}
    if model.encoder is None:
        return settings
    return settings | {
        "encoder": model.encoder.name,
        "weights": _weights_checksum(model.encoder.identity()[1]),
        "size": model.encoder.preprocessing.size,
        "crop_fraction": model.encoder.preprocessing.crop_fraction,
        "head": model.head is not None,
        "reading": model.reading,
    }


def in_current_format(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The `settings` that `folder` stored. Format 1 lacks the crop, and its checksum follows the weights' order."""
    if "weights" not in settings or read_header(folder / MODEL_FILE).get("version") != 1:
        return settings
    try:
        tensors, header = load_tensors(folder / MODEL_FILE, "cluster model")
    except InputError:
        return {key: value for key, value in settings.items() if key != "weights"}
    weights = _weights_checksum(under_prefix("encoder.", tensors).values())
    return settings | {"weights": weights, "crop_fraction": header.get("preprocessing", {}).get("crop_fraction")}


def announce_changes(earlier: dict[str, Any], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Print and return the `settings` that have another value in the `earlier` summary."""
    old = _flat(earlier)
    changes = []
    for key, now in _flat(settings).items():
        was = old.get(key, now)
        if was != now:
            say(f"{key} is now {now}; in the earlier results it was {was}")
            changes.append({"key": key, "was": was, "now": now})
    return changes


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """With the options for reading at the top, and lists for tuples, as in JSON."""
    flat = settings | ({"bands": None} | settings["reading"] if settings.get("reading") else {})
    flat.pop("reading", None)
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def _weights_checksum(weights: Iterable[torch.Tensor]) -> str:
    """The same in any order, since a library may rename its tensors."""
    total = sum(zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data) for tensor in weights)
    return f"{total % 2**32:08x}"


# Fitting again into a folder that holds clusters, so that their numbers last.

_SPACE_SETTINGS = ("encoder", "weights", "size", "head", "within")
_SAMPLE_SIZE = 4096
_MIN_NEW_KIND = 0.1  # of an average cluster. Fewer images would not get a cluster in a new fit either.


def earlier_model(folder: Path, settings: dict[str, Any], dim: int) -> ClusterModel | None:
    """Without its encoder. None unless `folder` has one for features [N, `dim`] that are made with these `settings`."""
    try:
        model = load_without_encoder(folder)
    except InputError:
        if (folder / CLUSTERS_FILE).exists():
            warn(f"{folder / MODEL_FILE} is missing or damaged, so the clusters are fitted and numbered anew")
        return None
    # A model of format 1 may have no record of its own.
    model.fitted = in_current_format(model.fitted or read_summary(folder, strict=False), folder)
    model.fitted.pop("crop_fraction", None)
    is_same = all(model.fitted.get(key) == settings.get(key) for key in _SPACE_SETTINGS)
    return model if is_same and model.feature_dim == dim else None


def recall(folder: Path, fitter: Fitter, inputs: Inputs, contents: np.ndarray, model: ClusterModel | None) -> History:
    """What `folder` knows of the `fitter`'s images, which have these `contents` [N]. For rank 0 alone.

    An image whose content is unknown may have been saved again, so its id counts if the earlier `model` bears that out.
    """
    stored = History.load(folder)
    history = stored or History.of(contents[:0], contents[:0])
    unknown = np.flatnonzero(~np.isin(contents, history.contents))
    if not len(unknown) or not (folder / CLUSTERS_FILE).exists() or (stored and model is None):
        return history
    again = None
    if model is not None:
        batches = fitter.features.chunks(torch.device("cpu"), unknown)
        again = assign(model, inputs, batches, group=fitter.lone_group, for_report=False)
    ids = [inputs.ids[row] for row in fitter.features.rows[unknown]]
    return history.joined(History.of(contents[unknown], clusters_by_id(folder, ids, again)))


def fit_again(
    fitter: Fitter, k: int, earlier: ClusterModel | None, is_known: Callable[[], np.ndarray], settings: dict[str, Any]
) -> ClusterModel:
    """`k` clusters that keep the `earlier` ones' numbers. Collective.

    On rank 0, `is_known` tells the images [N] that those had.
    """
    fitted = {key: settings.get(key) for key in _SPACE_SETTINGS}
    fitted |= {"method": fitter.method, "seed": fitter.seed, "checksum": on_rank0(lambda: _checksum(fitter))}
    if earlier is None:
        model = fitter.fit(k)
    else:
        stored = earlier.to(fitter.device)
        obstacle = on_rank0(lambda: _obstacle(stored, fitter, k, is_known()))
        if obstacle is None:
            say("starting from the stored clusters, which keep their numbers; --fresh starts anew")
            # k-means may have stopped short of convergence, and the same command must give the same result.
            model = stored if stored.fitted == fitted else fitter.resume(stored)
        else:
            say(f"fitting anew, as {obstacle}; each cluster takes the number of the stored one that it overlaps most")
            model = fitter.fit(k)
            numbers = on_rank0(lambda: _matching_numbers(stored, model, fitter.first_sample(k)))
            model.renumber(torch.tensor(numbers).argsort())
    model.fitted = fitted
    return model


def _obstacle(stored: ClusterModel, fitter: Fitter, k: int, is_known: np.ndarray) -> str | None:
    """Why a fit cannot start from the `stored` clusters."""
    if len(stored.centroids) != k:
        return "K has changed"
    if (stored.points is not None) != fitter.is_euclidean:
        return "the metric has changed"
    if (stored.fitted.get("method", "auto"), stored.fitted.get("seed")) != (fitter.method, fitter.seed):
        return "--method or --seed has changed"
    is_known = is_known[: fitter.num_train]
    if not is_known.any():
        return "the data is new, and may be unlike what they were fitted to"

    known, new = (_sketches(stored, fitter, np.flatnonzero(mask)) for mask in (is_known, ~is_known))
    strangers = count_strangers(known, new) * int((~is_known).sum()) // max(len(new), 1)
    if strangers:
        warn(f"about {strangers:,} of the added images are of a new kind; raise --k to give it clusters of its own")
    return "some images are unlike what they were fitted to" if strangers > _MIN_NEW_KIND * len(is_known) / k else None


def _sketches(model: ClusterModel, fitter: Fitter, indices: np.ndarray) -> Tensor:
    """[n, S] of a sample of the features with these `indices` [N]."""
    indices = np.sort(np.random.default_rng(0).permutation(indices)[:_SAMPLE_SIZE])
    chunks = fitter.features.chunks(fitter.device, indices)
    return concatenate((feature_sketch(model, chunk.values) for chunk in chunks), len(indices)).cpu()


def _matching_numbers(earlier: ClusterModel, model: ClusterModel, sample: Tensor) -> list[int]:
    """A number for each of `model`'s clusters. The largest overlaps in `sample` [N, D] choose first."""
    k = len(model.centroids)
    overlaps = Counter(zip(earlier.assign(sample)[0].tolist(), model.assign(sample)[0].tolist(), strict=True))
    numbers: dict[int, int] = {}
    unused = set(range(k))
    for (old, new), _ in overlaps.most_common():
        if old in unused and new not in numbers:
            numbers[new] = old
            unused.remove(old)
    left_over = iter(sorted(unused))
    return [numbers[new] if new in numbers else next(left_over) for new in range(k)]


def _checksum(fitter: Fitter) -> str:
    checksum = 0
    for chunk in fitter.features.chunks(torch.device("cpu"), np.arange(fitter.num_train)):
        checksum = zlib.crc32(chunk.values.numpy().data, checksum)
    return f"{checksum:08x}"
