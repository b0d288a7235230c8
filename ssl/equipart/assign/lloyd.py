"""The iterations of k-means: assign every row, then move each centroid to the mean direction of its rows."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.assign.features import Features, rows_within
from equipart.distributed import all_reduce, get_rank, get_world_size

_MAX_RESEEDS = 128  # Per iteration.


def assign(feats: Features, centroids: Tensor, sums: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's nearest of `centroids [K, D]` and its cosine, both `[rows]`. Rows are added to `sums [K, D]`."""
    labels = torch.empty(feats.rows, dtype=torch.long, device=feats.device)
    scores = torch.empty_like(feats.lengths)
    directions = feats.unit(centroids)
    for place, units in feats.pieces():
        (_assign_fused if feats.fused else _assign_plain)(units, directions, labels[place], scores[place], sums)
    return labels, scores


def iterate(feats: Features, centroids: Tensor, num_iters: int, first_row: int, group: ProcessGroup | None) -> Tensor:
    """The `centroids [K, D]` after `num_iters` iterations. `first_row` is this rank's place among all rows."""
    # A row's distance is this less its cosine: 1, with a trace of the row's number to break ties alike on any number
    # of ranks. A zero row has no direction to offer to an empty cluster, so it is never far.
    numbers = torch.arange(first_row, first_row + feats.rows, dtype=torch.float64, device=feats.device)
    ceilings = torch.where(feats.lengths > 0, 1 - numbers * 2**-51, -1)
    for _ in range(num_iters):
        previous, centroids = centroids, _step(feats, centroids, ceilings, group)
        if centroids.is_cpu and torch.equal(previous, centroids):  # On a GPU, looking would make the host wait.
            break
    return centroids


def _step(feats: Features, centroids: Tensor, ceilings: Tensor, group: ProcessGroup | None) -> Tensor:
    """The next centroids `[K, D]`, the same on every rank, by one collective and without the host waiting.

    An empty cluster moves to one of the rows that lie farthest from their centroids. Nobody knows yet whether any is
    empty, so every rank offers its farthest rows along with its sums.
    """
    (clusters, dim), world = centroids.shape, get_world_size(group)
    spares = min(clusters, _MAX_RESEEDS)
    message = centroids.new_zeros(clusters * dim + world * spares * (dim + 1), dtype=torch.float64)
    sums, offers = message[: clusters * dim].view(clusters, dim), message[clusters * dim :].view(-1, dim + 1)
    _, scores = assign(feats, centroids, sums)
    distances, farthest = (ceilings - scores).topk(min(spares, feats.rows))
    mine = offers[get_rank(group) * spares :][: len(farthest)]
    mine[:, :dim], mine[:, dim] = feats.take(farthest), distances
    all_reduce(message, group=group)
    if world > 1:
        offers = offers[offers[:, dim].topk(spares).indices]

    lengths = torch.linalg.vector_norm(sums, dim=1, keepdim=True)
    empty = lengths == 0
    means = torch.where(empty, centroids, sums.div_(lengths).to(centroids.dtype))
    # The first few empty clusters, followed by occupied ones if there are fewer; those keep their means.
    chosen = empty[:, 0].argsort(descending=True, stable=True)[:spares]
    means[chosen] = torch.where(empty[chosen] & (offers[:, dim:] > 0), offers[:, :dim].to(means.dtype), means[chosen])
    return means


def _assign_fused(units: Tensor, centroids: Tensor, labels: Tensor, scores: Tensor, sums: Tensor | None) -> None:
    from equipart.assign.kernels import lloyd

    lloyd.nearest(units, centroids, labels, scores)
    if sums is not None:
        lloyd.add_members(units, labels, sums)


def _assign_plain(units: Tensor, centroids: Tensor, labels: Tensor, scores: Tensor, sums: Tensor | None) -> None:
    clusters, dim = centroids.shape
    size = rows_within(2**20 if units.is_cpu else 2**26, max(clusters, dim))
    products = centroids.new_empty(min(size, len(units)), clusters)
    for block, label, score in zip(units.split(size), labels.split(size), scores.split(size), strict=True):
        cosines = torch.mm(block, centroids.T, out=products[: len(block)])
        if units.is_cpu:
            cosines.numpy().argmax(1, out=label.numpy())  # Vectorised, unlike torch's.
        else:
            torch.argmax(cosines, 1, out=label)
        torch.gather(cosines, 1, label[:, None], out=score[:, None])
        if sums is None:
            _settle(block, centroids, cosines, label, score)
        elif units.is_cpu:
            sums.index_add_(0, label, block.double())
        else:  # On a GPU, index_add_ adds in a different order each time.
            sums.addmm_(sums.new_zeros(clusters, len(block)).scatter_(0, label[None], 1), block.double())


def _settle(block: Tensor, centroids: Tensor, cosines: Tensor, labels: Tensor, scores: Tensor) -> None:
    """Redo the scores and the close calls in float64, since how a product rounds depends on the row's place."""
    rounding = block.shape[1] * 2**-23 if block.is_cpu else 2**-9  # A GPU may have been allowed TF32.
    runners_up = cosines.scatter_(1, labels[:, None], -torch.inf).amax(1)
    close = (scores - runners_up <= rounding).nonzero()[:, 0]
    if len(close):
        labels[close] = (block[close].double() @ centroids.double().T).to(block.dtype).argmax(1)
    scores.copy_(block.double().mul(centroids[labels]).sum(1))
