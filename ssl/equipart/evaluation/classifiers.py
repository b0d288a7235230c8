"""Classifiers that score frozen features against labels. The training features stay on their ranks."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.distributed import all_gather, all_gather_cat, generalized_all_gather, get_rank, reduce_dict
from equipart.distributed.stop import progress, progress_bar, unequal_work

_MAX_QUERIES = 50_000  # for leave-one-out, whose cost would otherwise be quadratic
_QUERY_CHUNK = 2048  # over all ranks
_BLOCK_VALUES = {"cpu": 2**22, "cuda": 2**26}  # of features, or of similarities, at a time
_PROBE_CHUNK_VALUES = 2**23
_MAX_PROBE_CHUNK_ROWS = 16_384


@torch.no_grad()
def knn_accuracy(
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor] | None = None,
    *,
    k: int = 20,
    temperature: float = 0.1,
    group: ProcessGroup | None = None,
) -> float:
    """The accuracy of weighted kNN on cosine similarity (Wu et al. 2018). Collective.

    Args:
        train: This rank's features [N, D] and labels [N], for any N. Rows labelled -1 are left out.
        test: The same for the images to score. Without it, the training images are scored leave-one-out: all of
            them, or 50,000 evenly spaced.
        k: The number of neighbours, capped at the number that there are.
        temperature: Each neighbour votes with the weight exp(cosine / temperature).
        group: The ranks that hold the features; by default all.

    Returns:
        The fraction of correct predictions, the same on all ranks.
    """
    features, labels = train
    labelled = (labels >= 0).nonzero()[:, 0]
    counts = generalized_all_gather(len(labelled), group)
    first_id = sum(counts[: get_rank(group)])  # An id numbers a labelled training image among all ranks'.
    k = min(k, sum(counts) - 1 if test is None else sum(counts))

    if test is None:
        query_features, query_labels = train
        ids = first_id + torch.arange(len(labelled), device=features.device)
        is_query = ids % max(1, math.ceil(sum(counts) / _MAX_QUERIES)) == 0
        query_rows = labelled[is_query]
        query_ids = ids[is_query]
    else:
        query_features, query_labels = test
        query_rows = (query_labels >= 0).nonzero()[:, 0]
        query_ids = torch.full_like(query_rows, -1)
    num_queries = sum(generalized_all_gather(len(query_rows), group))
    if k < 1 or num_queries == 0:
        raise ValueError("kNN needs at least one image to score and one other to compare it with")

    num_classes = int(all_gather_cat(labels, group).max()) + 1
    num_chunks = math.ceil(num_queries / _QUERY_CHUNK)
    correct = 0
    chunks = zip(query_rows.tensor_split(num_chunks), query_ids.tensor_split(num_chunks), strict=True)
    for rows, own_ids in progress(chunks, "kNN: chunk of queries", num_chunks, group=group):
        queries = all_gather_cat(F.normalize(query_features[rows], dim=1), group)
        own_positions = all_gather_cat(own_ids, group) - first_id
        with unequal_work(group):
            similarity, neighbour_labels = _local_neighbours(queries, own_positions, train, labelled, k)

        similarity = torch.cat(all_gather(similarity, uniform_size=False, group=group), dim=1)
        neighbour_labels = torch.cat(all_gather(neighbour_labels, uniform_size=False, group=group), dim=1)
        similarity, nearest = similarity.topk(k, dim=1)
        weights = (similarity / temperature).softmax(dim=1)
        votes = weights.new_zeros(len(queries), num_classes)
        votes.scatter_add_(1, neighbour_labels.gather(1, nearest), weights)
        correct += int((votes.argmax(dim=1) == all_gather_cat(query_labels[rows], group)).sum())
    return correct / num_queries


def _local_neighbours(
    queries: Tensor, own_positions: Tensor, train: tuple[Tensor, Tensor], labelled: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The cosines and labels, both [Q, at most k], of the nearest among this rank's training rows `labelled` [N].

    `queries` [Q, D] are unit vectors. `own_positions` [Q] says where in `labelled` each is itself, if it is there.
    """
    features, labels = train
    budget = _BLOCK_VALUES["cuda" if features.is_cuda else "cpu"]
    block_size = max(1, budget // max(features.shape[1], len(queries)))
    best_similarity = queries.new_empty(len(queries), 0)
    best_labels = labels.new_empty(len(queries), 0)
    for start in progress(range(0, len(labelled), block_size), "kNN: block of neighbours"):
        rows = labelled[start : start + block_size]
        similarity = queries @ F.normalize(features[rows], dim=1).T
        columns = own_positions - start
        is_in_block = (columns >= 0) & (columns < len(rows))
        similarity[is_in_block, columns[is_in_block]] = -torch.inf
        similarity, nearest = similarity.topk(min(k, len(rows)), dim=1)

        candidates = torch.cat([best_similarity, similarity], dim=1)
        candidate_labels = torch.cat([best_labels, labels[rows][nearest]], dim=1)
        best_similarity, kept = candidates.topk(min(k, candidates.shape[1]), dim=1)
        best_labels = candidate_labels.gather(1, kept)
    return best_similarity, best_labels


def linear_probe_accuracy(
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor],
    *,
    decay: float = 1e-4,
    num_iters: int = 200,
    group: ProcessGroup | None = None,
) -> float:
    """The accuracy of logistic regression on standardised features. L-BFGS needs no learning rate. Collective.

    Args:
        train: This rank's features [N, D] and labels [N], for any N. Rows labelled -1 are left out.
        test: The same for the images to score.
        decay: The L2 penalty on the weights.
        num_iters: The most iterations of L-BFGS.
        group: The ranks that hold the features; by default all.

    Returns:
        The fraction of correct predictions, the same on all ranks.
    """
    features, labels = train
    all_labels = all_gather_cat(labels, group)
    count = int((all_labels >= 0).sum())
    mean, scale = _standardisation(train, count, group)
    # The last column is the bias.
    weight = features.new_zeros(int(all_labels.max()) + 1, features.shape[1] + 1, requires_grad=True)
    bar = progress_bar("linear probe: pass", group=group)
    passes = itertools.count(1)

    def logits(chunk: Tensor) -> Tensor:
        return F.linear((chunk - mean) * scale, weight[:, :-1], weight[:, -1])

    def objective() -> Tensor:
        bar.update(next(passes))
        weight.grad = torch.zeros_like(weight)
        loss = weight.new_zeros(())
        for chunk, targets in _labelled_chunks(train):
            chunk_loss = F.cross_entropy(logits(chunk), targets, reduction="sum") / count
            chunk_loss.backward()
            loss += chunk_loss.detach()
        totals = reduce_dict({"loss": loss, "gradient": weight.grad}, group, "sum")
        weight.grad = totals["gradient"]
        penalty = decay / 2 * weight[:, :-1].square().sum()
        penalty.backward()
        return totals["loss"] + penalty.detach()

    optimizer = torch.optim.LBFGS([weight], max_iter=num_iters, history_size=20, line_search_fn="strong_wolfe")
    with bar:
        optimizer.step(objective)
    with torch.no_grad():
        is_correct = [logits(chunk).argmax(dim=1) == targets for chunk, targets in _labelled_chunks(test)]
    return float(all_gather_cat(torch.cat(is_correct).double(), group).mean())


def _standardisation(train: tuple[Tensor, Tensor], count: int, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """The mean [D] and the inverse deviation [D] of all ranks' `count` labelled rows."""
    features, _ = train
    total = features.new_zeros(features.shape[1])
    squares = torch.zeros_like(total)
    for chunk, _ in _labelled_chunks(train):
        total += chunk.sum(dim=0)
        squares += chunk.square().sum(dim=0)
    sums = reduce_dict({"total": total, "squares": squares}, group, "sum")
    mean = sums["total"] / count
    variance = (sums["squares"] / count - mean.square()).clamp(min=0)
    return mean, (variance + 1e-6).rsqrt()


def _labelled_chunks(data: tuple[Tensor, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Features [n, D] and labels [n] of the labelled rows; one empty chunk if there are none."""
    features, labels = data
    size = max(1, min(_MAX_PROBE_CHUNK_ROWS, _PROBE_CHUNK_VALUES // features.shape[1]))
    for rows in (labels >= 0).nonzero()[:, 0].split(size):
        yield features[rows], labels[rows]
