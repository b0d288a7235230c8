"""Fitting again into a folder that holds clusters, so that their numbers last."""

import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.csv_files import CLUSTERS_FILE
from equipart.clusters.fit.fitter import Fitter
from equipart.clusters.model import ClusterModel, load_without_encoder
from equipart.common.console import say, warn
from equipart.common.run_files import MODEL_FILE, read_summary
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart_data import DataError
from equipart_data.sources.text_files import read_table

Moves = Counter[tuple[int, int]]  # how many images of a sample have each (earlier cluster, new cluster)

_SPACE_SETTINGS = ("encoder", "weights", "size", "head", "within")
_LOW_QUANTILE = 0.05
_ROUNDING = 1e-4


@dataclass(frozen=True)
class EarlierFit:
    """A folder's clusters, which were fitted to features of the present kind."""

    model: ClusterModel  # without its encoder
    seed: int | None
    low_score: float  # 95% of the images had a higher one

    @classmethod
    def read(cls, folder: Path, settings: dict[str, Any], dim: int) -> "EarlierFit | None":
        """None unless `folder` has a model for features [N, `dim`] that are made with these `settings`."""
        try:
            model = load_without_encoder(folder)
        except InputError:
            if (folder / CLUSTERS_FILE).exists():
                warn(f"{folder / MODEL_FILE} is missing or damaged, so the clusters are fitted and numbered anew")
            return None
        stored = model.fitted or read_summary(folder, strict=False)  # A model of format 1 has no record of its own.
        if any(stored.get(key) != settings.get(key) for key in _SPACE_SETTINGS) or model.feature_dim != dim:
            return None
        return cls(model, stored.get("seed"), _low_score(folder))

    def obstacle(self, fitter: Fitter, k: int, sample: Tensor) -> str | None:
        """Why a fit cannot start from these clusters, given a `sample` [N, D] of its features."""
        if len(self.model.centroids) != k:
            return "K has changed"
        if (self.model.points is not None) != fitter.is_euclidean:
            return "the metric has changed"
        if (self.model.fitted.get("method", "auto"), self.seed) != (fitter.method, fitter.seed):
            return "--method or --seed has changed"
        if self.model.assign(sample)[1].median() < self.low_score - _ROUNDING:
            return "most of the data is unlike what they were fitted to"
        return None


def fit_again(
    fitter: Fitter, k: int, earlier: EarlierFit | None, settings: dict[str, Any]
) -> tuple[ClusterModel, Moves | None]:
    """`k` clusters that keep the `earlier` ones' numbers, and how the images moved between the two. Collective."""
    fitted = {key: settings.get(key) for key in _SPACE_SETTINGS}
    fitted |= {"method": fitter.method, "seed": fitter.seed, "checksum": on_rank0(lambda: _checksum(fitter))}
    if earlier is None:
        model = fitter.fit(k)
        model.fitted = fitted
        return model, None

    stored = earlier.model.to(fitter.device)
    obstacle = on_rank0(lambda: earlier.obstacle(fitter, k, fitter.first_sample(k)))
    if obstacle is None:
        say("starting from the stored clusters, which keep their numbers; --fresh starts anew")
        # k-means may have stopped short of convergence, and the same command must give the same result.
        model = stored if stored.fitted == fitted else fitter.resume(stored)
    else:
        say(f"fitting anew, as {obstacle}; each cluster takes the number of the stored one that it overlaps most")
        model = fitter.fit(k)

    moves = on_rank0(lambda: _count_moves(stored, model, fitter.first_sample(k)))
    if obstacle is not None:
        numbers = _matching_numbers(moves, k)
        model.renumber(torch.tensor(numbers).argsort())
        moves = Counter({(old, numbers[new]): count for (old, new), count in moves.items()})
    model.fitted = fitted
    return model, moves


def _count_moves(earlier: ClusterModel, model: ClusterModel, sample: Tensor) -> Moves:
    return Counter(zip(earlier.assign(sample)[0].tolist(), model.assign(sample)[0].tolist(), strict=True))


def _matching_numbers(moves: Moves, k: int) -> list[int]:
    """A number for each of `k` new clusters. The largest overlaps choose first, and the rest get what is left."""
    numbers: dict[int, int] = {}
    unused = set(range(k))
    for (old, new), _ in moves.most_common():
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


def _low_score(folder: Path) -> float:
    """From `clusters.csv`. If that is gone or changed beyond reading, no score counts as low."""
    try:
        scores = [float(score.replace(",", ".")) for (score,) in read_table(folder / CLUSTERS_FILE, ["score"])]
    except (DataError, ValueError):
        return -np.inf
    return float(np.quantile(scores, _LOW_QUANTILE)) if scores else -np.inf
