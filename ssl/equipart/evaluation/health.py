"""Whether a run is learning, judged without labels from embeddings that training has already computed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from equipart.devices import upload
from equipart.methods import FeatureBank

Verdict = Literal["learning", "stalled", "collapsed"]

_SAMPLE = 1024
_ROWS_AT_ONCE = 256
_LEAST_SPREAD = 0.02
_LEAST_RANK = 1.3
_LEAST_AGREEMENT = 0.1
_LEAST_GAIN = 0.01
_HIGH_AGREEMENT = 0.8  # From here on, as when fine-tuning, there may be little left to gain.
_PATIENT_EPOCHS = 5
# Codes at a high temperature are undecided even in a healthy run, but its embeddings are then far apart.
_UNDECIDED_ENTROPY, _CROWDED_SPREAD = 0.98, 0.5

ADVICE: dict[str, str] = {
    "learning": "",
    "stalled": "Two views of an image agree little better than at the start, or no image prefers a prototype. Try "
    "sharper targets (method.eps at most half of method.temperature), another optim.lr, milder views (look at them in "
    "TensorBoard), or more steps per epoch.",
    "collapsed": "The embeddings are nearly the same for all images. Try a lower optim.lr, a longer "
    "optim.warmup_epochs, sharper targets (method.eps) or a larger train.batch_size, and look at the views in "
    "TensorBoard.",
    "worse": "Keep the encoder as it was, with `equipart cluster`. Or try a lower optim.encoder_lr_factor, "
    "optim.frozen_batch_norm=true, or views that change only what does not matter in your images.",
}


@dataclass(frozen=True)
class Health:
    verdict: Verdict
    figures: dict[str, float]
    usage: Tensor | None  # [prototypes]: the share of the sample that is nearest to each
    collapsed_epochs: int  # in a row, up to now


class HealthMonitor(nn.Module):
    """Follows two views of a fixed sample of about a thousand images."""

    previous: Tensor  # [sample]: each image's prototype at the end of the last epoch, or -1
    first_agreement: Tensor
    collapsed_epochs: Tensor

    def __init__(self, num_images: int, dim: int) -> None:
        super().__init__()
        self.stride = math.ceil(num_images / _SAMPLE)
        size = math.ceil(num_images / self.stride)
        self.sample = FeatureBank(2, size, dim)
        self.register_buffer("previous", torch.full((size,), -1))
        self.register_buffer("first_agreement", torch.tensor(0.0))
        self.register_buffer("collapsed_epochs", torch.tensor(0))

    def observe(self, indices: np.ndarray, embeddings: Tensor) -> None:
        """Note the gathered embeddings [views, rows, dim] of the images `indices` [rows]."""
        rows = np.flatnonzero(indices % self.stride == 0)
        chosen, slots = upload(np.stack([rows, indices[rows] // self.stride]), embeddings.device)
        self.sample.write(slots, embeddings[:2, chosen])

    @torch.no_grad()
    def check(self, logits: Callable[[Tensor], Tensor | None], epoch: float, warmup_epochs: float) -> Health | None:
        """Judge the run after `epoch` epochs; None if too few images were seen. Only a whole epoch is remembered."""
        seen = self.sample.written
        first, second = self.sample.embeddings[:, seen]
        if len(first) < 4:
            return None
        figures = {"spread": spread(first), "rank": effective_rank(first), "agreement": view_agreement(first, second)}
        usage = nearest = None
        if codes := _summarize_codes(first, logits):
            entropy, mean_code, nearest = codes
            usage = nearest.bincount(minlength=len(mean_code)).cpu() / len(nearest)
            figures["sample_entropy"] = float(entropy.mean()) / math.log(len(mean_code))
            figures["mean_entropy"] = float(torch.special.entr(mean_code).sum()) / math.log(len(mean_code))
            figures["dead_prototypes"] = float((mean_code < 0.01 / len(mean_code)).double().mean())
            if (known := self.previous[seen] >= 0).sum() > 1:
                figures["churn"] = churn(self.previous[seen][known], nearest[known])

        verdict = self._verdict(figures, may_stall=epoch > max(warmup_epochs, _PATIENT_EPOCHS))
        if epoch.is_integer():
            self.collapsed_epochs.add_(1).mul_(verdict == "collapsed")
            if epoch == 1:
                self.first_agreement.fill_(figures["agreement"])
            if nearest is not None:
                self.previous[seen] = nearest
        return Health(verdict, figures, usage, int(self.collapsed_epochs))

    def _verdict(self, figures: dict[str, float], *, may_stall: bool) -> Verdict:
        # Prototype usage cannot show a collapse: Sinkhorn shares identical rows out perfectly.
        if figures["spread"] < _LEAST_SPREAD or figures["rank"] < _LEAST_RANK:
            return "collapsed"
        expected = min(max(float(self.first_agreement) + _LEAST_GAIN, _LEAST_AGREEMENT), _HIGH_AGREEMENT)
        undecided = figures.get("sample_entropy", 0) > _UNDECIDED_ENTROPY and figures["spread"] < _CROWDED_SPREAD
        return "stalled" if may_stall and (undecided or figures["agreement"] < expected) else "learning"


def spread(embeddings: Tensor) -> float:
    """Root mean square distance of unit vectors [rows, dim] from their mean: 0 if all are equal, at most 1."""
    return float(embeddings.var(dim=0, correction=0).sum().sqrt())


def effective_rank(embeddings: Tensor) -> float:
    """RankMe (Garrido et al. 2023) of [rows, dim]: the exponential of the entropy of its singular values."""
    rows = embeddings.double()
    singular = torch.linalg.eigvalsh((rows.T @ rows).cpu()).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp())


def view_agreement(first: Tensor, second: Tensor) -> float:
    """Correlation between two views' embeddings, each [rows, dim]: 1 if equal, about 0 if unrelated."""
    first, second = first - first.mean(dim=0), second - second.mean(dim=0)
    return float((first * second).sum() / (first.norm() * second.norm()).clamp(min=1e-30))


def churn(before: Tensor, after: Tensor) -> float:
    """The share of rows that did not move with most of their prototype's rows, so renumbering counts for nothing."""
    pairs, counts = torch.stack([before, after]).cpu().unique(dim=1, return_counts=True)
    stayed = counts.new_zeros(int(pairs[0].max()) + 1).scatter_reduce_(0, pairs[0], counts, "amax")
    return 1 - float(stayed.sum()) / len(before)


def _summarize_codes(
    embeddings: Tensor, logits: Callable[[Tensor], Tensor | None]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """[rows, dim] -> each row's entropy [rows], the mean code [prototypes], each row's nearest prototype [rows]."""
    entropies, sums, nearest = [], [], []
    for rows in embeddings.split(_ROWS_AT_ONCE):
        if (scores := logits(rows)) is None:
            return None
        codes = scores.softmax(dim=1)
        entropies.append(torch.special.entr(codes).sum(dim=1))
        sums.append(codes.sum(dim=0))
        nearest.append(scores.argmax(dim=1))
    return torch.cat(entropies), torch.stack(sums).sum(dim=0) / len(embeddings), torch.cat(nearest)
