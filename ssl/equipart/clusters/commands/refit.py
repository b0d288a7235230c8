"""Running `cluster` again into a folder: saying which settings have changed, and keeping the clusters' numbers."""

import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.embed import StoredFeatures, concatenate
from equipart.clusters.fit.fitter import FitOptions, first_sample_size, fit_clusters, sample_features
from equipart.clusters.fit.seeded import Seeds, follow_seeds
from equipart.clusters.folder.labels import Labels
from equipart.clusters.folder.tables import CLUSTERS_FILE
from equipart.clusters.model import ClusterModel, load_without_encoder
from equipart.clusters.outliers import count_strangers
from equipart.clusters.result import feature_sketch
from equipart.common.console import say, warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.models import Head
from equipart.storage.records import MODEL_FILE

Change = dict[str, Any]  # `key`, `was` and `now`

_FEATURE_SETTINGS = ("encoder", "weights", "size", "head", "within")  # With others, stored centroids mean nothing.
_SAMPLE_SIZE = 4096
_MIN_NEW_KIND = 0.1  # of an average cluster. Fewer images would not get a cluster in a new fit either.


def describe_networks(model: ClusterModel) -> dict[str, Any]:
    """The settings of its encoder and head, as the summary holds them."""
    if model.encoder is None:
        return {"encoder": None}
    _, weights = model.encoder.identity()
    # A sum is the same in any order, and a library may rename its tensors.
    checksum = sum(zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data) for tensor in weights)
    return {
        "encoder": model.encoder.name,
        "weights": f"{checksum % 2**32:08x}",
        "size": model.encoder.preprocessing.size,
        "crop_fraction": model.encoder.preprocessing.crop_fraction,
        "head": model.head is not None,
        "reading": model.reading,
    }


def announce_changes(earlier: dict[str, Any], settings: dict[str, Any]) -> list[Change]:
    """Print and return the `settings` that have another value in the `earlier` results."""
    earlier = _flatten(earlier)
    changes = []
    for key, now in _flatten(settings).items():
        if (was := earlier.get(key, now)) != now:
            say(f"{key} is now {now}; in the earlier results it was {was}")
            changes.append({"key": key, "was": was, "now": now})
    return changes


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """With the options for reading at the top, and lists for tuples, as in JSON."""
    flat = settings | ({"bands": None} | settings["reading"] if settings.get("reading") else {})
    flat.pop("reading", None)
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def load_earlier_model(folder: Path) -> ClusterModel | None:
    """Without its encoder. None if `folder` has no intact one."""
    try:
        return load_without_encoder(folder)
    except InputError:
        if (folder / CLUSTERS_FILE).exists():
            warn(f"{folder / MODEL_FILE} is missing or damaged, so the clusters are fitted and numbered anew")
        return None


def takes_features(model: ClusterModel, settings: dict[str, Any], dim: int) -> bool:
    """Whether it was fitted to features [N, `dim`] that were made with these `settings`."""
    return model.feature_dim == dim and all(model.fitted.get(key) == settings.get(key) for key in _FEATURE_SETTINGS)


def refit(
    train: StoredFeatures,
    k: int,
    options: FitOptions,
    head: Head | None,
    earlier: ClusterModel | None,
    is_known: np.ndarray,
    settings: dict[str, Any],
    labels: Labels,
    seeds: Seeds | None,
) -> ClusterModel:
    """Fit `k` clusters that follow the `seeds` of the `labels`, and keep the numbers of the `earlier` ones. Collective.

    `is_known` [N] tells the training images that were in the earlier results.
    """
    fitted = {key: settings.get(key) for key in _FEATURE_SETTINGS}
    fitted |= {"method": options.method, "seed": options.seed, "checksum": on_rank0(_checksum, train)}
    obstacle = earlier and on_rank0(_find_obstacle, earlier.to(options.device), train, k, options, is_known)
    if earlier and labels.has_lost:
        obstacle = obstacle or "a label was changed or taken back"
    if obstacle:
        say(f"fitting anew, as {obstacle}; each cluster takes the number of the stored one that it overlaps most")
    elif earlier:
        say("starting from the stored clusters, which keep their numbers; --fresh starts anew")

    start = None if obstacle else earlier
    # k-means may have stopped short of convergence, and the same command must give the same result.
    is_repeat = start is not None and fitted.items() <= start.fitted.items()
    model = start if start and is_repeat else fit_clusters(train, k, options, head=head, start=start)
    if seeds is not None and (labels.has_new or not is_repeat):
        model.pins = start.pins if start else None  # What is pinned already is no reason to move other images.
        follow_seeds(model, train, seeds, options)
    if earlier and obstacle:
        model.renumber(torch.tensor(on_rank0(_match_numbers, earlier, model, train, options)).argsort())
    model.fitted = fitted
    return model


def _find_obstacle(
    earlier: ClusterModel, train: StoredFeatures, k: int, options: FitOptions, is_known: np.ndarray
) -> str | None:
    """Why a fit cannot start from the `earlier` clusters."""
    if len(earlier.centroids) != k:
        return "K has changed"
    if (earlier.points is not None) != options.is_euclidean:
        return "the metric has changed"
    if (earlier.fitted.get("method"), earlier.fitted.get("seed")) != (options.method, options.seed):
        return "--method or --seed has changed"
    if not is_known.any():
        return "the data is new, and may be unlike what they were fitted to"

    def sketch_sample(mask: np.ndarray) -> Tensor:
        indices = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(mask))[:_SAMPLE_SIZE])
        sketches = (feature_sketch(earlier, chunk.values) for chunk in train.chunks(options.device, indices))
        return concatenate(sketches, len(indices)).cpu()

    known, new = sketch_sample(is_known), sketch_sample(~is_known)
    strangers = count_strangers(known, new) * int((~is_known).sum()) // max(len(new), 1)
    if strangers:
        warn(f"about {strangers:,} of the added images are of a new kind; raise --k to give it clusters of its own")
    return "some images are unlike what they were fitted to" if strangers > _MIN_NEW_KIND * len(is_known) / k else None


def _match_numbers(earlier: ClusterModel, model: ClusterModel, train: StoredFeatures, options: FitOptions) -> list[int]:
    """A number for each of `model`'s clusters. Those that overlap an `earlier` one most in a sample choose first."""
    k = len(model.centroids)
    sample = sample_features(train, first_sample_size(k), options)
    overlaps = Counter(zip(earlier.assign(sample)[0].tolist(), model.assign(sample)[0].tolist(), strict=True))
    numbers: dict[int, int] = {}
    unused = set(range(k))
    for (old, new), _ in overlaps.most_common():
        if old in unused and new not in numbers:
            numbers[new] = old
            unused.remove(old)
    left_over = iter(sorted(unused))
    return [numbers[new] if new in numbers else next(left_over) for new in range(k)]


def _checksum(features: StoredFeatures) -> str:
    checksum = 0
    for chunk in features.chunks(torch.device("cpu")):
        checksum = zlib.crc32(chunk.values.numpy().data, checksum)
    return f"{checksum:08x}"
