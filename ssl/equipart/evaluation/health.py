"""Whether a run is learning, judged without labels from embeddings that training has already computed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from equipart.common.precision import upload
from equipart.methods import FeatureBank

Verdict = Literal["too early to tell", "learning", "steady", "not measured", "stalled", "collapsed", "diverged"]
ALARMS = ("stalled", "collapsed", "diverged")
START_IMAGES = 256

_SAMPLE_SIZE = 1024
_CHUNK_ROWS = 256
_MIN_SPREAD = 0.02
_MIN_RANK = 1.3
_GRACE_EPOCHS = 5
# At a high temperature even a healthy run has near-uniform codes, but its embeddings are then spread out.
_UNIFORM_ENTROPY = 0.98
_LOW_SPREAD = 0.5

_TIE = 1e-6  # Rounding must not decide between equal embeddings.
_MIN_IMAGES_TO_COMPARE = 16
_MIN_STEPS = 5
_MIN_STEPS_TO_STALL = 25
_MIN_IMAGES_TO_STALL = 1000
_STANDARD_ERRORS = 3  # Not 2, as the test is repeated after each epoch.
_MIN_GAIN = 0.1  # of the mismatches at the start
_HIGH_MATCHING = 0.9  # From here on, as when fine-tuning, there may be little left to gain.

ADVICE: dict[str, str] = {
    "too early to tell": "",
    "learning": "",
    "steady": "",
    "not measured": "",
    "stalled": "Two views of an image match no better than at the start, or no image prefers a prototype. Try "
    "sharper targets (method.eps at most half of method.temperature), another optim.lr, milder views (look at them in "
    "TensorBoard), or more steps per epoch. With a loss of your own, check its sign.",
    "diverged": "Its numbers have grown to infinity or NaN. Start again in another run_dir with a lower optim.lr, "
    "optim.grad_clip, or another train.precision.",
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
    usage: Tensor | None  # [K]: the fraction of the sample that is nearest to each
    collapsed_epochs: int  # in a row, up to now


def compared_views(outputs: Mapping[str, Tensor]) -> Tensor:
    """Of a method's gathered outputs, the unit vectors [2, B, D] that should come to match, or a lone [1, B, D]."""
    embeddings = outputs["embeddings"][:2]
    if len(embeddings) == 1 and "teacher" in outputs and outputs["teacher"].shape == embeddings.shape:
        embeddings = torch.cat([embeddings, outputs["teacher"]])
    return F.normalize(embeddings.detach(), dim=-1)


class Matching(nn.Module):
    """How well views were told from those of other images: before the first step, and in the latest steps.

    Views are compared only within a batch. Between steps all embeddings move together, which would pass for a match.
    """

    start: Tensor  # [256] and
    latest: Tensor  # [1024] scores of `view_matching`, oldest first, with -1 for none yet
    counts: Tensor  # [2]: the steps and the images so far

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("start", torch.full((START_IMAGES,), -1.0))
        self.register_buffer("latest", torch.full((_SAMPLE_SIZE,), -1.0))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.long))

    def observe_start(self, embeddings: Tensor) -> None:
        """Note a batch's gathered embeddings [V, B, D] from the untrained networks."""
        if len(embeddings) > 1:
            _append_scores(self.start, embeddings)

    def observe(self, embeddings: Tensor) -> None:
        """Note a step's gathered embeddings [V, B, D]."""
        if len(embeddings) > 1:
            self.counts[0] += 1
            self.counts[1] += _append_scores(self.latest, embeddings)

    def judge(self, *, may_stall: bool) -> tuple[Verdict, float]:
        """The verdict, and the latest mean score. In a short run, that is of its last half."""
        steps, images = self.counts.tolist()
        start = self.start[self.start >= 0]
        latest = self.latest[-max(images // 2, 1) :]
        level = float(latest.mean())
        if steps >= _MIN_STEPS and min(len(start), len(latest)) >= _MIN_IMAGES_TO_COMPARE:
            error = math.sqrt(start.var() / len(start) + latest.var() / len(latest))
            if level - start.mean() > max(_STANDARD_ERRORS * error, _MIN_GAIN * (1 - float(start.mean()))):
                return "learning", level
        if not (may_stall and steps >= _MIN_STEPS_TO_STALL and images >= _MIN_IMAGES_TO_STALL):
            return "too early to tell", level
        if len(start) == 0:
            return "not measured", level
        return "stalled" if level < _HIGH_MATCHING else "steady", level


def _append_scores(window: Tensor, embeddings: Tensor) -> int:
    """Shift those of `embeddings` [V, B, D] into `window` [N], and return their number."""
    scores = view_matching(*embeddings[:2, :START_IMAGES])
    window.copy_(torch.cat([window[len(scores) :], scores]))
    return len(scores)


class HealthMonitor(nn.Module):
    """Tracks two views of a fixed sample of about a thousand images."""

    previous: Tensor  # [N]: each image's prototype at the end of the last epoch, or -1
    collapsed_epochs: Tensor

    def __init__(self, num_images: int, dim: int) -> None:
        super().__init__()
        self.stride = math.ceil(num_images / _SAMPLE_SIZE)
        size = math.ceil(num_images / self.stride)
        self.sample = FeatureBank(2, size, dim)
        self.register_buffer("previous", torch.full((size,), -1))
        self.register_buffer("collapsed_epochs", torch.tensor(0))
        self.matching = Matching()
        self._has_pairs = True

    def observe(self, indices: np.ndarray, embeddings: Tensor) -> None:
        """Note the `compared_views` [V, B, D] of the images `indices` [B]."""
        rows = np.flatnonzero(indices % self.stride == 0)
        chosen, slots = upload(np.stack([rows, indices[rows] // self.stride]), embeddings.device)
        self.sample.write(slots, embeddings[:2, chosen].expand(2, -1, -1))
        self._has_pairs = len(embeddings) > 1
        self.matching.observe(embeddings)

    @torch.no_grad()
    def check(self, logits: Callable[[Tensor], Tensor | None], epoch: float, warmup_epochs: float) -> Health | None:
        """The verdict after `epoch` epochs, or None if too few images were seen. Only whole epochs change state."""
        seen = self.sample.written
        first, second = self.sample.embeddings[:, seen]
        if len(first) < 4:
            return None
        figures = {"spread": spread(first), "rank": effective_rank(first)}
        usage = None
        nearest = None
        if codes := _summarize_codes(first, logits):
            entropy, mean_code, nearest = codes
            usage = nearest.bincount(minlength=len(mean_code)).cpu() / len(nearest)
            figures["sample_entropy"] = float(entropy.mean()) / math.log(len(mean_code))
            figures["mean_entropy"] = float(torch.special.entr(mean_code).sum()) / math.log(len(mean_code))
            figures["dead_prototypes"] = float((mean_code < 0.01 / len(mean_code)).double().mean())
            previous = self.previous[seen]
            known = previous >= 0
            if known.sum() > 1:
                figures["churn"] = churn(previous[known], nearest[known])

        may_stall = epoch > max(warmup_epochs, _GRACE_EPOCHS)
        verdict: Verdict = "not measured"
        if self._has_pairs:
            figures["agreement"] = view_agreement(first, second)
            verdict, figures["matching"] = self.matching.judge(may_stall=may_stall)
        has_uniform_codes = figures.get("sample_entropy", 0) > _UNIFORM_ENTROPY and figures["spread"] < _LOW_SPREAD
        # Prototype usage cannot show a collapse: Sinkhorn spreads identical embeddings evenly too.
        if figures["spread"] < _MIN_SPREAD or figures["rank"] < _MIN_RANK:
            verdict = "collapsed"
        elif may_stall and has_uniform_codes:
            verdict = "stalled"
        if epoch.is_integer():
            if verdict == "collapsed":
                self.collapsed_epochs += 1
            else:
                self.collapsed_epochs.zero_()
            if nearest is not None:
                self.previous[seen] = nearest
        return Health(verdict, figures, usage, int(self.collapsed_epochs))


def spread(embeddings: Tensor) -> float:
    """Root mean square distance of unit vectors [N, D] from their mean: 0 if all are equal, at most 1."""
    return float(embeddings.var(dim=0, correction=0).sum().sqrt())


def effective_rank(embeddings: Tensor) -> float:
    """RankMe (Garrido et al. 2023) of [N, D]: the exponential of the entropy of its singular values."""
    embeddings = embeddings.double()
    singular_values = torch.linalg.eigvalsh((embeddings.T @ embeddings).cpu()).clamp(min=0).sqrt()
    distribution = singular_values / singular_values.sum().clamp(min=1e-30)
    return float(torch.special.entr(distribution).sum().exp())


def view_agreement(first: Tensor, second: Tensor) -> float:
    """Correlation between two views' embeddings, each [N, D]: 1 if equal, about 0 if unrelated."""
    first = first - first.mean(dim=0)
    second = second - second.mean(dim=0)
    return float((first * second).sum() / (first.norm() * second.norm()).clamp(min=1e-30))


def view_matching(first: Tensor, second: Tensor) -> Tensor:
    """For two views' embeddings [N, D], the share [N] of other images that are further away than the image's own view.

    Chance gives 0.5, and so do ties and NaN.
    """
    similarities = first @ second.T
    margins = similarities.diagonal()[:, None] - similarities
    wins = (margins > _TIE).sum(dim=1) - (margins < -_TIE).sum(dim=1)
    return 0.5 + wins.to(first.dtype) / (2 * max(len(first) - 1, 1))


def churn(before: Tensor, after: Tensor) -> float:
    """The fraction of images whose prototype changed from `before` [N] to `after` [N], ignoring relabelling."""
    pairs, counts = torch.stack([before, after]).cpu().unique(dim=1, return_counts=True)
    stayed = counts.new_zeros(int(pairs[0].max()) + 1).scatter_reduce_(0, pairs[0], counts, "amax")
    return 1 - float(stayed.sum()) / len(before)


def _summarize_codes(
    embeddings: Tensor, logits: Callable[[Tensor], Tensor | None]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """[N, D] -> each code's entropy [N], the mean code [K], and each nearest prototype [N]. None without logits."""
    entropies = []
    sums = []
    nearest = []
    for chunk in embeddings.split(_CHUNK_ROWS):
        scores = logits(chunk)
        if scores is None:
            return None
        codes = scores.softmax(dim=1)
        entropies.append(torch.special.entr(codes).sum(dim=1))
        sums.append(codes.sum(dim=0))
        nearest.append(scores.argmax(dim=1))
    return torch.cat(entropies), torch.stack(sums).sum(dim=0) / len(embeddings), torch.cat(nearest)
