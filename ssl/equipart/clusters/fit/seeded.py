"""Moving fitted clusters to where the user's labels put them.

Random walks along the neighbour graph start from each name's labels, and from each cluster's members. An image joins
the group whose walks visit it most, as in Poisson learning (Calder et al. 2020). Of the groups, the most closely linked
are merged until K are left, but never two names. After a second walk, a mixture of Gaussians with one covariance tidies
the borders. Like any clusters, these end as a linear map and centroids, and a label that those miss is pinned.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.embed import StoredFeatures, chunk_rows, concatenate
from equipart.clusters.fit.fitter import MAX_GRAPH_K, FitOptions, first_sample_size, sample_indices
from equipart.clusters.fit.graph import count_visits, link_cells, merge, weighted_links
from equipart.clusters.fit.spaces import add_memberships, drop_memberships
from equipart.clusters.model import ClusterModel, Pins, PointCentres, unfitted_model
from equipart.distributed import on_rank0
from equipart.distributed.groups import acting_alone
from equipart.errors import InputError
from equipart.models import Head

_MAX_SEEDS = 10_000  # in the graph. Any others are only pinned.
_MAX_EXCEPTIONS = 2  # So few labels against the clusters are no reason to move others.
_EXPONENT = 0.5  # of `merge`
_MIXTURE_ROUNDS = 10
_MIXTURE_DIMS = 64
_WALK_WEIGHT = 2.0  # of the logarithm of the visits, against the mixture's
_FEW_VISITS = 1e-3  # of the average
_MIN_VARIANCE = 1e-6
_MAX_LIMIT = 1 - 1e-5  # A pin must hold its own image, whatever the rounding.


@dataclass(frozen=True, eq=False)
class Seeds:
    """S images in G groups, each of which is to be a cluster. The first L are labelled, and the rest are examples."""

    features: StoredFeatures
    groups: np.ndarray  # [S]. For a label it is that of its name, and any group of that name will do.
    names: np.ndarray  # [G]: the first group that has each one's name
    ids: list[str]  # [L]


def follow_seeds(model: ClusterModel, train: StoredFeatures, seeds: Seeds, options: FitOptions) -> None:
    """Change `model`, which was fitted to `train` and has at least as many clusters as there are groups. Collective."""
    model.projection, model.centroids, model.points, model.pins = on_rank0(_follow, model, train, seeds, options)
    model.to(options.device)


@acting_alone()
def _follow(
    model: ClusterModel, train: StoredFeatures, seeds: Seeds, options: FitOptions
) -> tuple[Head | None, Tensor, PointCentres | None, Pins | None]:
    def read(features: StoredFeatures, indices: np.ndarray) -> Tensor:
        return concatenate((chunk.values for chunk in features.chunks(options.device, indices)), len(indices))

    k, num_labels = len(model.centroids), len(seeds.ids)
    indices = sample_indices(len(train.rows), first_sample_size(k), options.seed)
    sample = read(train, indices[~np.isin(train.rows[indices], seeds.features.rows)])
    seeded = read(seeds.features, np.arange(len(seeds.groups)))
    groups = _choose_groups(model.embed(seeded).cpu(), seeds)
    used = _take_evenly(groups, _MAX_SEEDS)

    features = torch.cat([seeded[used], sample])
    plain = unfitted_model(None, model.head, model.projection and drop_memberships(model.projection), model.blend)
    points = model.embed(features) if model.points else plain.embed(features)
    before = model.assign(features)[0].cpu()
    places, after = _regroup(points, before, groups[used], used < num_labels, k, is_projected=bool(model.projection))

    followed = ClusterModel(None, model.head, model.centroids, projection=model.projection, blend=model.blend)
    followed.points = model.points
    if not after.equal(before):
        _fit_centroids_(followed, features, after.to(options.device))
    followed.pins = _pin(
        followed, seeded[:num_labels], places[groups[:num_labels]].to(options.device), sample, seeds.ids
    )
    followed.head = followed.blend = None  # These stay on the device.
    followed.cpu()
    return followed.projection, followed.centroids, followed.points, followed.pins


def _choose_groups(embeddings: Tensor, seeds: Seeds) -> Tensor:
    """Each seed's group [S]. A label whose name has several goes by the nearest example, in `embeddings` [S, E]."""
    groups, names = torch.tensor(seeds.groups), torch.from_numpy(seeds.names)
    is_label = torch.arange(len(groups)) < len(seeds.ids)
    for name in (names.bincount() > 1).nonzero()[:, 0]:
        labels, examples = is_label & (groups == name), ~is_label & (names[groups] == name)
        groups[labels] = groups[examples][(embeddings[labels] @ embeddings[examples].T).argmax(1)]
    return groups


def _take_evenly(groups: Tensor, count: int) -> Tensor:
    """The indices of at most `count` of `groups` [S], or one for each group. The largest groups give up most."""
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(groups)))
    order = order[groups[order].argsort(stable=True)]
    ranks = torch.arange(len(groups)) - torch.searchsorted(groups[order], groups[order])
    return order[ranks.argsort(stable=True)[: max(count, int(groups.max()) + 1)]]


def _regroup(
    points: Tensor, clusters: Tensor, groups: Tensor, is_label: Tensor, k: int, *, is_projected: bool
) -> tuple[Tensor, Tensor]:
    """The cluster [G] that each group takes, and new `clusters` [N] for the unit `points` [N, E].

    The first S points are the seeds, with their `groups` [S] and `is_label` [S].
    """
    num_groups, num_seeds = int(groups.max()) + 1, len(groups)
    # Of very many clusters, only those near a seed take part.
    cosines = torch.cat([(chunk @ points[:num_seeds].T).amax(1) for chunk in points.split(chunk_rows(num_seeds))]).cpu()
    nearness = cosines.new_full([k], -1).scatter_reduce(0, clusters, cosines, "amax")
    nearness[clusters[:num_seeds]] = 2
    numbers = nearness.topk(min(k, max(MAX_GRAPH_K, 2 * num_groups, int((nearness == 2).sum())))).indices.sort().values
    is_near = torch.isin(clusters, numbers)
    points, own = points[is_near.to(points.device)], torch.searchsorted(numbers, clusters[is_near])

    starts = F.pad(F.one_hot(groups).float(), (0, 0, 0, len(points) - num_seeds))
    seed_shares = starts.T @ F.one_hot(own, len(numbers)).float() / starts.sum(0)[:, None]
    places = torch.from_numpy(linear_sum_assignment(seed_shares, maximize=True)[1])
    exceptions = (own[:num_seeds] != places[groups])[is_label].sum()
    if exceptions <= _MAX_EXCEPTIONS and (seed_shares[range(num_groups), places] > 0.5).all():
        return numbers[places], clusters

    links = weighted_links(points)
    points = points.cpu()

    def walk(starts: Tensor) -> tuple[Tensor, Tensor]:
        # The cosines decide in any piece of the graph that no walk reaches.
        cosines = points @ unit_rows(starts.T @ points).T
        evidence = (count_visits(links, starts) + _FEW_VISITS).log() + _FEW_VISITS * cosines
        return evidence, torch.cat([groups, evidence[num_seeds:].argmax(1)])

    if num_groups < len(numbers):
        _, cells = walk(torch.cat([starts, F.one_hot(own).float()], dim=1))
        cells = cells.unique(return_inverse=True)[1].numpy()
        merged = merge(link_cells(links, cells, points), len(numbers), _EXPONENT, apart=num_groups)
        others = F.one_hot(torch.from_numpy(merged[cells]).unique(return_inverse=True)[1])[:, num_groups:]
        starts = torch.cat([starts, others.float()], dim=1)
    evidence, found = walk(starts)
    if is_projected:
        found = _fit_mixture(points[:, -max(_MIXTURE_DIMS, len(numbers)) :].double(), found, groups, evidence)
    overlaps = F.one_hot(found, len(numbers)).T.float() @ F.one_hot(own, len(numbers)).float()
    places = numbers[linear_sum_assignment(overlaps, maximize=True)[1]]
    return places[:num_groups], clusters.masked_scatter(is_near, places[found])


def _fit_mixture(points: Tensor, clusters: Tensor, held: Tensor, evidence: Tensor) -> Tensor:
    """Better `clusters` [N] for `points` [N, E], by EM with the prior `evidence` [N, K]. The first keep `held` [S]."""
    shares = F.one_hot(clusters, evidence.shape[1]).double()
    floor = _MIN_VARIANCE * torch.eye(points.shape[1])
    for _ in range(_MIXTURE_ROUNDS):
        sizes = shares.sum(0).clamp(min=_MIN_VARIANCE)
        means = shares.T @ points / sizes[:, None]
        slopes = torch.linalg.solve((points.T @ points - means.T * sizes @ means) / len(points) + floor, means.T)
        logits = points @ slopes - (means.T * slopes).sum(0) / 2 + sizes.log()
        shares = (logits + _WALK_WEIGHT * evidence).softmax(1)
        shares[: len(held)] = F.one_hot(held, evidence.shape[1])
    return shares.argmax(1)


def _fit_centroids_(model: ClusterModel, features: Tensor, clusters: Tensor) -> None:
    """Give `model` a new projection and centroids, under which most of `features` [N, D] fall in `clusters` [N]."""
    k = len(model.centroids)
    before = model.assign(features)[0]
    if model.projection is not None and k <= MAX_GRAPH_K:
        unprojected = unfitted_model(None, model.head, None, model.blend).embed(features)
        model.projection = add_memberships(drop_memberships(model.projection), unprojected, clusters, k)

    def average(values: Tensor) -> Tensor:
        """[K, any]. An empty cluster gets the mean of its earlier members, or else of all."""
        sums = values.new_zeros(k, values.shape[1]).index_add_(0, clusters, values)
        sums.index_add_(0, before, values, alpha=1e-3).add_(values.mean(0), alpha=1e-6)
        return sums / (clusters.bincount(minlength=k) + 1e-3 * before.bincount(minlength=k).to(sums) + 1e-6)[:, None]

    if model.points is None:
        model.centroids = unit_rows(average(model.embed(features)))
    else:
        model.points = PointCentres(average(features.double()), model.points.spread.clone())
        model.centroids = model.points.lift(model.points.centres)


def _pin(model: ClusterModel, labelled: Tensor, clusters: Tensor, sample: Tensor, ids: list[str]) -> Pins | None:
    """Pins for those `labelled` features [L, D] that `model` would not put in their `clusters` [L].

    Each reaches half way to the nearest other image, among those and a `sample` [N, D].
    """
    embeddings = model.embed(labelled)
    others = torch.cat([embeddings, model.embed(sample)])
    is_pinned = torch.zeros_like(clusters, dtype=torch.bool)
    while (is_wrong := model.assign(labelled, embeddings)[0] != clusters).any():
        if is_pinned[is_wrong].all():
            first = int(is_wrong.nonzero()[0])
            twin = int((embeddings @ embeddings[first]).where(clusters != clusters[first], -1).argmax())
            raise InputError(f"{ids[first]} and {ids[twin]} are the same to the encoder; give them one name")
        is_pinned |= is_wrong
        pinned = embeddings[is_pinned]
        cosines = (chunk @ others.T for chunk in pinned.split(chunk_rows(len(others))))
        nearest = torch.cat([each.where(each < _MAX_LIMIT, 0).amax(1) for each in cosines])
        model.pins = Pins(pinned, clusters[is_pinned], ((1 + nearest) / 2).sqrt().clamp(max=_MAX_LIMIT))
    return model.pins
