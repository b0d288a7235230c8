"""Which images are unlike the fitted ones. `cluster`, runs and `predict` all mark them by `OutlierModel.marks`.

A score is the mean distance to the nearest fitted images, so a kind that is common scores low even if it has no cluster
of its own. It counts for more where those lie close together, or only the most varied kinds would ever have outliers.
It is taken in the encoder's space, because a head or a projection may drop just what is odd about an image.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.embed import chunk_rows

_COVERAGE = 0.99  # the fraction of images like the fitted ones that stay under the threshold
_MIN_THRESHOLD = 1e-3  # If the fitted images are all equal, rounding must not make outliers.
_ROUNDING = 1e-3  # of the threshold: the image that sets it must stay under it in any batch
_NEIGHBOURS = 5
_SURROUNDING = 20  # the references whose reaches an image's distance is compared with
_MIN_REACH = 0.25  # of the median one; keeps a floor, in case the references around an image are all equal
_MAX_REFERENCES = 4096
_MIN_REFERENCES = 512
_MAX_DISTANCES = 2**30  # images x references
# An image's copies, as in a burst or a video, say nothing of how far its kind reaches. More than these are a kind.
_COPY_RADIUS = 0.5  # of the typical distance to the mean
_MAX_COPIES = 50
_MAX_COPY_SHARE = 1 / 8
# If more of the fitted images look like this, that is their nature. Open water and clear sky are nearly blank.
_MAX_SHARES = {"blank": 0.25, "noise": 0.25, "nearly blank": 0.01}
# Lower than for outliers, since a group that lies a little apart tells as much as one far image.
_STRANGER_COVERAGE = 0.8
_STRANGER_CHANCE = 0.002
_TENSORS = ("references", "reaches", "means", "spreads")


class OutlierModel(NamedTuple):
    references: Tensor  # [R, S]: a sample of the fitted images
    reaches: Tensor  # [R]: the mean distance of each to its nearest others
    means: Tensor  # [K, S]
    spreads: Tensor  # [K]: the root mean square distance to the mean; infinite for a very small cluster
    typical_reach: float = 1
    radius: float = 0  # within which references count as an image's copies
    threshold: float = math.inf
    defects: tuple[str, ...] = ()  # those that make an outlier

    def score(self, points: Tensor, clusters: Tensor) -> Tensor:
        """[N], for `points` [N, S] that are assigned to `clusters` [N]."""
        model = self._replace(**{name: getattr(self, name).to(points.device) for name in _TENSORS})
        size = chunk_rows(max(self.references.shape))
        # Many small results between large temporaries would fragment the heap.
        scores = torch.empty(len(points), dtype=torch.float32, device=points.device)
        for chunk, own, out in zip(points.split(size), clusters.split(size), scores.split(size), strict=True):
            out.copy_(model.score_chunk(chunk, own))
        return scores

    def score_chunk(self, points: Tensor, clusters: Tensor) -> Tensor:
        """`score` in one step, as it is exported."""
        points = points.float()
        # The typical distance within its cluster is a bound, for a kind that the references hardly hold.
        bound = ((points - self.means[clusters]).square().sum(1) + self.spreads[clusters].square()).sqrt()
        if not len(self.references):
            return bound
        distances, nearest = _find_neighbours(points, self.references.float(), self.radius, _SURROUNDING)
        # The plain ratio of the two, as in the local outlier factor, is too noisy. Its root does better than either.
        sparseness = (self.reaches[nearest].mean(1) / self.typical_reach).clamp(min=_MIN_REACH).sqrt()
        return bound.minimum(distances[:, :_NEIGHBOURS].mean(1) / sparseness)

    def marks(self, scores: Tensor, defects: Mapping[int, str]) -> np.ndarray:
        """Whether each image is an outlier [N], from its score [N] and the `defects` of some, by index."""
        is_outlier = scores.numpy() > self.threshold
        is_outlier[[index for index, defect in defects.items() if defect in self.defects]] = True
        return is_outlier

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors and its entries in the header of a model file."""
        parts = {f"outlier_{name}": part for name, part in self._asdict().items()}
        tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
        return tensors, {name: part for name, part in parts.items() if name not in tensors}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> "OutlierModel | None":
        """The inverse of `stored`, or None for a model file without one."""
        if "outlier_reaches" not in tensors:
            return None
        parts = {**tensors, **header, "outlier_defects": tuple(header["outlier_defects"])}
        return cls(*(parts[f"outlier_{name}"] for name in cls._fields))


def fit_outlier_model(
    points: Tensor, clusters: Tensor, k: int, num_train: int, defects: Mapping[int, str]
) -> tuple[OutlierModel, Tensor]:
    """Fit to the first `num_train` of `points` [N, S], which lie in `k` `clusters` [N], and score all of them: [N]."""
    train, own = points[:num_train], clusters[:num_train]
    sizes = own.bincount(minlength=k)
    sums = torch.zeros(k, points.shape[1])
    size = chunk_rows(points.shape[1])
    for chunk, numbers in zip(train.split(size), own.split(size), strict=True):
        sums.index_add_(0, numbers, chunk.float())
    means = sums / sizes.clamp(min=1)[:, None]
    squares = OutlierModel(points[:0], torch.empty(0), means, torch.zeros(k)).score(train, own).square()
    spreads = (own.bincount(squares, k) / (sizes - 1)).sqrt().where(sizes > _NEIGHBOURS, math.inf).float()

    references = sample(train, min(_MAX_REFERENCES, max(_MIN_REFERENCES, _MAX_DISTANCES // num_train)))
    radius = _COPY_RADIUS * squares.median().sqrt().item()
    reaches = _to_neighbours(references.float(), references.float(), radius)
    typical_reach = max(reaches.median().item(), _MIN_THRESHOLD)
    counts = Counter(defects.values())
    rare = tuple(defect for defect, share in _MAX_SHARES.items() if counts[defect] <= max(1, share * len(points)))
    model = OutlierModel(references, reaches, means, spreads, typical_reach, radius, defects=rare)
    # A reference counts as its own copy, so it scores as a new image would.
    scores = model.score(points, clusters)
    ordinary = scores[:num_train][~model.marks(scores, defects)[:num_train]]
    threshold = ordinary.kthvalue(_rank(_COVERAGE, len(ordinary))).values.item() if len(ordinary) else 0
    return model._replace(threshold=max(threshold * (1 + _ROUNDING), _MIN_THRESHOLD)), scores


def count_strangers(familiar: Tensor, new: Tensor) -> int:
    """About how many of the points `new` [M, S] are of a kind that `familiar` [N, S] lacks. 0 if chance explains it."""
    from scipy.stats import betabinom  # Slow to import, and a first fit does not need it.

    total = len(new)
    familiar, new = sample(familiar, _MAX_REFERENCES), sample(new, _MAX_REFERENCES)
    if len(familiar) < 2 or not total:
        return total
    radius = _COPY_RADIUS * (familiar - familiar.mean(0)).norm(dim=1).median().item()
    usual = _to_neighbours(familiar, familiar, radius)
    limit = max(usual.kthvalue(_rank(_STRANGER_COVERAGE, len(usual))).values.item(), _MIN_THRESHOLD)
    far_share = (_to_neighbours(new, familiar, radius) > limit).double().mean().item()

    # How many would lie beyond the limit, if both were samples of the same.
    num_familiar, num_new = (_count_distinct(each, _COPY_RADIUS * usual.median().item()) for each in (familiar, new))
    rank = _rank(_STRANGER_COVERAGE, num_familiar)
    by_chance = betabinom(num_new, num_familiar + 1 - rank, rank)
    is_swamped = far_share > 0.5 and far_share * total > len(familiar)
    if by_chance.sf(round(far_share * num_new) - 1) > _STRANGER_CHANCE and not is_swamped:
        return 0
    usual_share = by_chance.mean() / num_new
    return round(total * (far_share - usual_share) / (1 - usual_share))


def _to_neighbours(points: Tensor, references: Tensor, radius: float) -> Tensor:
    """The mean distance [N] from `points` [N, S] to the nearest `references` [R, S], but for copies within `radius`."""
    return _find_neighbours(points, references, radius, _NEIGHBOURS)[0].mean(1)


def _find_neighbours(points: Tensor, references: Tensor, radius: float, count: int) -> tuple[Tensor, Tensor]:
    """The distances and indices [N, at most `count`] of those references."""
    most_copies = min(_MAX_COPIES, math.ceil(_MAX_COPY_SHARE * (len(references) - 1)))
    count = min(count, len(references) - most_copies)
    nearest, indices = measure_distances(points, references).topk(most_copies + count, largest=False)
    copies = (nearest <= radius).sum(1, keepdim=True).clamp(max=most_copies)
    columns = copies + torch.arange(count, device=points.device)
    return nearest.gather(1, columns), indices.gather(1, columns)


def _count_distinct(points: Tensor, radius: float) -> int:
    """Of `points` [N, S], with those that lie within `radius` of each other as one, unless they are many."""
    copies = (measure_distances(points, points) <= radius).sum(1)
    return round((1 / copies.clamp(1, math.isqrt(len(points)))).sum().item())


def measure_distances(points: Tensor, others: Tensor) -> Tensor:
    """[N, M] between `points` [N, S] and `others` [M, S]. `torch.cdist` would choose its method by N."""
    centre = others.mean(0)  # Points far from the origin would lose their precision.
    points, others = points - centre, others - centre
    squares = torch.addmm(others.square().sum(1), points, others.T, alpha=-2)
    return squares.add_(points.square().sum(1, keepdim=True)).clamp_(min=0).sqrt_()


def sample(points: Tensor, count: int) -> Tensor:
    """[at most `count`, S] of `points` [N, S]."""
    return points[np.random.default_rng(0).choice(len(points), min(count, len(points)), replace=False)]


def _rank(coverage: float, count: int) -> int:
    """Of `count` scores, the one that a new score stays under with this probability, as in conformal prediction."""
    return min(count, math.ceil(coverage * (count + 1)))
