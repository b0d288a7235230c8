"""Weighted nearest-neighbour accuracy (Wu et al. 2018), with the training features left on their ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.distributed import all_gather, all_gather_cat, generalized_all_gather, get_rank

_SIMILARITIES_AT_ONCE = 2**26
_MOST_LEFT_OUT = 50_000  # More queries than this would only make the cost quadratic.


@torch.no_grad()
def knn_accuracy(
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor] | None = None,
    *,
    k: int = 20,
    temperature: float = 0.1,
    group: ProcessGroup | None = None,
) -> float:
    """`train` and `test` are this rank's features [rows, dim] and labels [rows], of any number of rows.

    Without `test`, training rows are scored leave-one-out: all of them, or 50,000 evenly spaced. `k` is capped at
    the number of neighbours that there are.
    """
    features, labels = F.normalize(train[0], dim=1), train[1]
    sizes = generalized_all_gather(len(features), group)
    rows = sum(sizes[: get_rank(group)]) + torch.arange(len(features), device=features.device)
    if test is None:
        asked = rows % -(-sum(sizes) // _MOST_LEFT_OUT) == 0
        queries, truth, own_rows = features[asked], labels[asked], rows[asked]
    else:
        queries, truth, own_rows = F.normalize(test[0], dim=1), test[1], torch.full_like(test[1], -1)
    queries, truth, own_rows = (all_gather_cat(part, group) for part in (queries, truth, own_rows))
    k = min(k, sum(sizes) - (test is None))
    if k < 1 or not len(queries):
        raise ValueError("kNN needs at least one image to score and one other to compare it with")
    classes = int(all_gather_cat(labels, group).max()) + 1

    predictions = []
    chunk = max(1, _SIMILARITIES_AT_ONCE // max(*sizes, classes))
    for some, theirs in zip(queries.split(chunk), own_rows.split(chunk), strict=True):
        similarity = some @ features.T
        if test is None:
            similarity.masked_fill_(theirs[:, None] == rows, -torch.inf)
        similarity, nearest = similarity.topk(min(k, len(features)), dim=1)
        candidates = [
            torch.cat(all_gather(part, uniform_size=False, group=group), dim=1)
            for part in (similarity, labels[nearest])
        ]
        similarity, best = candidates[0].topk(k, dim=1)
        weights = (similarity / temperature).softmax(dim=1)
        votes = weights.new_zeros(len(some), classes).scatter_add_(1, candidates[1].gather(1, best), weights)
        predictions.append(votes.argmax(dim=1))
    return float((torch.cat(predictions) == truth).double().mean())
