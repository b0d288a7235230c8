"""A linear probe on frozen features: logistic regression, solved by L-BFGS so that there is no learning rate."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.common.console import ProgressDisplay
from equipart.distributed import all_gather_cat, reduce_dict
from equipart.distributed.stopping import stop_point, stoppable

_CHUNK_VALUES = 2**23
_MAX_CHUNK_ROWS = 16_384


def linear_probe_accuracy(
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor],
    *,
    decay: float = 1e-4,
    num_iters: int = 200,
    group: ProcessGroup | None = None,
) -> float:
    """The accuracy of logistic regression on standardised features. Collective.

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
    progress = ProgressDisplay("linear probe: pass", delay=1)
    passes = itertools.count(1)

    def logits(chunk: Tensor) -> Tensor:
        return F.linear((chunk - mean) * scale, weight[:, :-1], weight[:, -1])

    def objective() -> Tensor:
        progress.update(next(passes))
        stop_point()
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
    with progress, stoppable(group):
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
    size = max(1, min(_MAX_CHUNK_ROWS, _CHUNK_VALUES // features.shape[1]))
    for rows in (labels >= 0).nonzero()[:, 0].split(size):
        yield features[rows], labels[rows]
