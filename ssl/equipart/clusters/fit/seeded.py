"""Moving fitted clusters to where the user's labels put them.

Random walks along the neighbour graph start from each name's labels, and from each cluster's members. An image joins
the group whose walks visit it most, as in Poisson learning (Calder et al. 2020). Of the groups, the most closely linked
are merged until K are left, but never two names. After a second walk, a mixture of Gaussians with one covariance tidies
the borders. Like any clusters, these end as a linear map and centroids, and a label that those miss is pinned.
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.embed import StoredFeatures, chunk_rows
from equipart.clusters.fit.fitter import MAX_GRAPH_K, FitOptions, first_sample_size, read_embedded, sample_indices
from equipart.clusters.fit.graph import count_visits, faint_links, links_between, merge, weighted_links
from equipart.clusters.fit.spaces import add_memberships, drop_memberships
from equipart.clusters.model import ClusterModel, Pins, PointCentres, unfitted_model
from equipart.distributed import on_rank0
from equipart.distributed.groups import acting_alone
from equipart.errors import InputError
from equipart.models import Head

_MAX_SEEDS = 10_000  # in the graph. Any others are only pinned.
_LABEL_WEIGHT = 5  # in examples, as a start of walks
_MAX_EXCEPTIONS = 2  # So few labels against the clusters are no reason to move others.
_EXPONENT = 0.5  # of `merge`
_MIXTURE_ROUNDS = 10
_MIXTURE_DIMS = 64
_WALK_WEIGHT = 2  # against a group's size, without which walks give a small kind too much
# The weight of both against the Gaussians. The more labels overrule the clusters, the less a kind is one round blob.
_EXCEPTION_SHARES, _DOUBTS = (0.15, 0.3), (0.5, 5)
_FEW_VISITS = 1e-3  # of the average
_MIN_VARIANCE = 1e-6
_COPY_DISTANCE = 1e-4  # what rounding may put between equal images


@dataclass(frozen=True, eq=False)
class Seeds:
    """S images in G groups, each of which is to be a cluster. The first L are labelled, and the rest are examples."""

    features: StoredFeatures
    groups: np.ndarray  # [S]
    ids: list[str]  # [L]


def follow_seeds(model: ClusterModel, train: StoredFeatures, seeds: Seeds, options: FitOptions) -> None:
    """Change `model`, which was fitted to `train` and has at least as many clusters as there are groups. Collective."""
    model.projection, model.centroids, model.points, model.pins = on_rank0(_follow, model, train, seeds, options)
    model.to(options.device)


@acting_alone()
def _follow(
    model: ClusterModel, train: StoredFeatures, seeds: Seeds, options: FitOptions
) -> tuple[Head | None, Tensor, PointCentres | None, Pins | None]:
    k, num_labels = len(model.centroids), len(seeds.ids)
    indices = sample_indices(len(train.rows), first_sample_size(k), options.seed)
    sample = read_embedded(train, indices[~np.isin(train.rows[indices], seeds.features.rows)], options)
    seeded = read_embedded(seeds.features, np.arange(len(seeds.groups)), options)
    groups = torch.from_numpy(seeds.groups)
    used = _take_evenly(groups, _MAX_SEEDS)

    features = torch.cat([seeded[used], sample])
    plain = copy.deepcopy(model)
    plain.projection = model.projection and drop_memberships(model.projection)
    points = plain.embed(features)
    before = model.assign(features)[0].cpu()
    places, after = _place_groups(points, before, groups[used], used < num_labels, k, bool(model.projection))

    followed = copy.deepcopy(model)
    followed.pins = None
    if not after.equal(before):
        _fit_centroids_(followed, features, before.to(options.device), after.to(options.device))
    held = places[groups[:num_labels]].to(options.device)
    followed.pins = _pin(followed, seeded[:num_labels], held, sample, seeds.ids)
    followed.cpu()
    return followed.projection, followed.centroids, followed.points, followed.pins


def _take_evenly(groups: Tensor, count: int) -> Tensor:
    """The indices of at most `count` of `groups` [S], or one for each group. The largest groups give up most."""
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(groups)))
    order = order[groups[order].argsort(stable=True)]
    ranks = torch.arange(len(groups)) - torch.searchsorted(groups[order], groups[order])
    return order[ranks.argsort(stable=True)[: max(count, int(groups.max()) + 1)]]


def _place_groups(
    points: Tensor, clusters: Tensor, groups: Tensor, is_label: Tensor, k: int, is_projected: bool
) -> tuple[Tensor, Tensor]:
    """The one of `k` clusters [G] that each group takes, and new `clusters` [N]. See `_weigh_groups` for the rest."""
    num_groups, num_seeds = int(groups.max()) + 1, len(groups)
    is_near = _find_near(points, clusters, num_seeds, max(MAX_GRAPH_K, 2 * num_groups))
    numbers = torch.tensor(sorted(set(range(k)) - set(clusters[~is_near].tolist())))
    members = (clusters[is_near, None] == numbers).float()

    def match(found: Tensor) -> tuple[Tensor, Tensor]:
        """For each group in `found` [the first of N], a cluster of its own, and the share of it that lies there."""
        overlaps = F.one_hot(found).T.float() @ members[: len(found)]
        rows, columns = linear_sum_assignment(overlaps, maximize=True)
        return numbers[columns], overlaps[rows, columns] / overlaps.sum(1)

    places, shares = match(groups)
    is_exception = (clusters[:num_seeds] != places[groups])[is_label]
    if is_exception.sum() <= _MAX_EXCEPTIONS and (shares > 0.5).all():
        return places, clusters
    points = points[is_near.to(points.device)]
    evidence = _weigh_groups(points, members, groups, is_label)
    found = _choose(groups, evidence)
    if is_projected:
        doubt = float(np.interp(is_exception.float().mean(), _EXCEPTION_SHARES, _DOUBTS))
        strongest = points[:, -max(_MIXTURE_DIMS, len(numbers)) :].cpu().double()  # The projection has them last.
        found = _fit_mixture(strongest, found, groups, evidence, doubt)
    places, _ = match(found)
    return places[:num_groups], clusters.masked_scatter(is_near, places[found])


def _find_near(points: Tensor, clusters: Tensor, num_seeds: int, count: int) -> Tensor:
    """Mask [N] of the members of `count` `clusters` [N] that are nearest to a seed, and of any that holds one.

    The first of the unit `points` [N, E] are the seeds.
    """
    cosines = torch.cat([(chunk @ points[:num_seeds].T).amax(1) for chunk in points.split(chunk_rows(num_seeds))]).cpu()
    nearness = cosines.new_full([int(clusters.max()) + 1], -1).scatter_reduce(0, clusters, cosines, "amax")
    return torch.isin(clusters, torch.cat([nearness.argsort(descending=True)[:count], clusters[:num_seeds]]))


def _weigh_groups(points: Tensor, members: Tensor, groups: Tensor, is_label: Tensor) -> Tensor:
    """The log of each group's visits [N, at most K] to the unit `points` [N, E], `members` [N, K] of clusters so far.

    The first S points are the seeds, with their `groups` [S] and `is_label` [S]. Unnamed groups follow theirs.
    """
    num_groups, num_seeds, k = int(groups.max()) + 1, len(groups), members.shape[1]
    links, points = weighted_links(points), points.cpu()
    starts = torch.zeros(len(points), num_groups)
    starts[range(num_seeds), groups] = torch.where(is_label, _LABEL_WEIGHT, 1.0)

    def walk(starts: Tensor) -> Tensor:
        # The cosines decide in any piece of the graph that no walk reaches.
        cosines = points @ unit_rows(starts.T @ points).T
        return (count_visits(links, starts) + _FEW_VISITS).log() + _FEW_VISITS * cosines

    if num_groups < k:
        others = F.pad(members[num_seeds:], (0, 0, num_seeds, 0))
        evidence = walk(torch.cat([starts, others], dim=1))
        # A cluster ends if a group has most of it, or its examples from it. What is left would pass for a rare kind.
        taken = (_choose(groups, evidence) < num_groups).float() @ others / others.sum(0).clamp(min=1)
        examples = starts[:num_seeds][~is_label].T @ members[:num_seeds][~is_label]
        taken += (examples > examples.sum(1, keepdim=True) / 2).any(0)
        ended = taken.topk(min(num_groups, int((taken > 0.5).sum()))).indices
        cells = _choose(groups, evidence.index_fill(1, num_groups + ended, -torch.inf))
        starts = torch.cat([starts, _merge_cells(links, points, cells, num_groups, k)[:, num_groups:]], dim=1)
    return walk(starts)


def _choose(groups: Tensor, evidence: Tensor) -> Tensor:
    """Each point's group [N] by its `evidence` [N, G]. The first are the seeds, which keep their `groups` [S]."""
    return torch.cat([groups, evidence[len(groups) :].argmax(1)])


def _merge_cells(links: sparse.csr_array, points: Tensor, cells: Tensor, num_groups: int, k: int) -> Tensor:
    """The members [N, at most `k`] after merging `cells` [N] of `points` [N, E]. The first `num_groups` stay apart."""
    numbers = cells.unique(return_inverse=True)[1].numpy()
    between = links_between(links, numbers)
    between[num_groups:] += faint_links(between, numbers, points)[num_groups:]  # No name may spread by those.
    merged = torch.from_numpy(merge(between, k, _EXPONENT, apart=num_groups)[numbers])
    return F.one_hot(merged.unique(return_inverse=True)[1]).float()


def _fit_mixture(points: Tensor, clusters: Tensor, held: Tensor, evidence: Tensor, doubt: float) -> Tensor:
    """Better `clusters` [N] for `points` [N, E], by EM with the prior `evidence` [N, K]. The first keep `held` [S]."""
    shares = F.one_hot(clusters, evidence.shape[1]).double()
    floor = _MIN_VARIANCE * torch.eye(points.shape[1])
    for _ in range(_MIXTURE_ROUNDS):
        sizes = shares.sum(0).clamp(min=_MIN_VARIANCE)
        means = shares.T @ points / sizes[:, None]
        slopes = torch.linalg.solve((points.T @ points - means.T * sizes @ means) / len(points) + floor, means.T)
        logits = points @ slopes - (means.T * slopes).sum(0) / 2
        shares = (logits + doubt * (sizes.log() + _WALK_WEIGHT * evidence)).softmax(1)
        shares[: len(held)] = F.one_hot(held, evidence.shape[1])
    return shares.argmax(1)


def _fit_centroids_(model: ClusterModel, features: Tensor, before: Tensor, clusters: Tensor) -> None:
    """Change `model`, which has `features` [N, D] in the clusters `before` [N], to have most in `clusters` [N]."""
    k = len(model.centroids)
    moves = torch.cat([each[before != clusters] for each in (before, clusters)])
    is_changed = moves.bincount(minlength=k)[:, None] > 0  # The others were fitted to more than this sample.

    def average(values: Tensor) -> Tensor:
        """[K, any]. An empty cluster gets the mean of its earlier members, or else of all."""
        sums = values.new_zeros(k, values.shape[1]).index_add_(0, clusters, values)
        sums.index_add_(0, before, values, alpha=1e-3).add_(values.mean(0), alpha=1e-6)
        return sums / (clusters.bincount(minlength=k) + 1e-3 * before.bincount(minlength=k).to(sums) + 1e-6)[:, None]

    if model.points is not None:
        model.points.centres = average(features.double()).where(is_changed, model.points.centres)
        model.centroids = model.points.lift(model.points.centres)
    elif model.projection is not None and k <= MAX_GRAPH_K:
        unprojected = unfitted_model(None, model.head, None, model.blend).embed(features)
        model.projection = add_memberships(drop_memberships(model.projection), unprojected, clusters, k)
        model.centroids = unit_rows(average(model.embed(features)))
    else:
        model.centroids = unit_rows(average(model.embed(features))).where(is_changed, model.centroids)


def _pin(model: ClusterModel, labelled: Tensor, clusters: Tensor, sample: Tensor, ids: list[str]) -> Pins | None:
    """Pins for those `labelled` features [L, D] that `model` would not put in their `clusters` [L].

    Each reaches half way to the nearest other image, among those and a `sample` [N, D].
    """
    embeddings = model.embed(labelled)
    others = torch.cat([embeddings, model.embed(sample)]).double()
    is_pinned = torch.zeros_like(clusters, dtype=torch.bool)
    while (is_wrong := model.assign(labelled, embeddings)[0] != clusters).any():
        if is_pinned[is_wrong].all():
            first = int(is_wrong.nonzero()[0])
            twin = int((embeddings @ embeddings[first]).where(clusters != clusters[first], -1).argmax())
            raise InputError(f"{ids[first]} and {ids[twin]} are the same to the encoder; give them one name")
        is_pinned |= is_wrong
        pinned = embeddings[is_pinned]
        distances = (torch.cdist(chunk.double(), others) for chunk in pinned.split(chunk_rows(len(others))))
        nearest = torch.cat([each.where(each > _COPY_DISTANCE, 1).amin(1) for each in distances])
        model.pins = Pins(pinned, clusters[is_pinned], nearest.float() / 2)
    return model.pins
