"""Fitting again into a folder that holds clusters, so that their numbers last."""

import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.changes import in_current_format
from equipart.clusters.csv_files import CLUSTERS_FILE
from equipart.clusters.features import concatenate
from equipart.clusters.fit.fitter import Fitter
from equipart.clusters.history import History, clusters_by_id
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel, load_without_encoder
from equipart.clusters.outliers import count_strangers
from equipart.clusters.result import assign, feature_sketch
from equipart.common.console import say, warn
from equipart.common.run_files import MODEL_FILE, read_summary
from equipart.distributed import on_rank0
from equipart.errors import InputError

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
