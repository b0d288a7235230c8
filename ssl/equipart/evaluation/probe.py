"""A linear probe on frozen features: logistic regression, solved by L-BFGS so that there is no rate to tune."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from equipart.distributed import all_gather_cat, reduce_dict

_ROWS_AT_ONCE = 16_384


def linear_probe_accuracy(
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor],
    *,
    decay: float = 1e-4,
    num_iters: int = 200,
    group: ProcessGroup | None = None,
) -> float:
    """`train` and `test` are this rank's features [rows, dim] and labels [rows], of any number of rows."""
    features, labels = train
    moments = {"mean": features.mean(dim=0), "square": features.square().mean(dim=0)}
    mean, square = reduce_dict(moments, group, weight=len(features)).values()
    scale = ((square - mean.square()).clamp(min=0) + 1e-6).rsqrt()
    every_label = all_gather_cat(labels, group)
    # The last column is the bias.
    weight = features.new_zeros(int(every_label.max()) + 1, features.shape[1] + 1, requires_grad=True)

    def logits(rows: Tensor) -> Tensor:
        return F.linear((rows - mean) * scale, weight[:, :-1], weight[:, -1])

    def objective() -> Tensor:
        weight.grad, loss = torch.zeros_like(weight), weight.new_zeros(())
        for rows, truth in zip(features.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
            part = F.cross_entropy(logits(rows), truth, reduction="sum") / len(every_label)
            part.backward()
            loss += part.detach()
        loss, weight.grad = reduce_dict({"loss": loss, "gradient": weight.grad}, group, "sum").values()
        penalty = decay / 2 * weight[:, :-1].square().sum()
        penalty.backward()
        return loss + penalty.detach()

    torch.optim.LBFGS([weight], max_iter=num_iters, history_size=20, line_search_fn="strong_wolfe").step(objective)
    with torch.no_grad():
        predictions = torch.cat([logits(rows).argmax(dim=1) for rows in test[0].split(_ROWS_AT_ONCE)])
    return float(all_gather_cat((predictions == test[1]).double(), group).mean())
