"""The mass that each prototype receives from this rank's samples, which is all that Sinkhorn needs from them.

`log_mass(potentials [..., K])` is the log of the column sums of the codes; for None, of `exp(scores / eps)`.
Only the sums for None can underflow: once the columns are balanced, normalising the rows only scales them up, so every
column holds at least its prior.
"""

import torch
from torch import Tensor

from equipart.assign import cpu_ops

_BLOCK_SCORES = 2**21
_CHUNK_SCORES = {"cpu": 2**19, "cuda": 2**25}
_MAX_CACHED_SCORES = 2**24
_MIN_SCALED_SCORES = 2**18
# Entries below 1e-38 are lost to underflow. Next to a row sum of this size they are below rounding.
_MIN_ROW_SUM = 1e-20


class DenseScores:
    """A score matrix `[N, K]` minus its column `maxima [K]`, in the log domain."""

    def __init__(self, scores: Tensor, maxima: Tensor, eps: float) -> None:
        self._logits = (scores - maxima).div_(eps)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        return _log_mass(self._logits, potentials)

    def codes(self, potentials: Tensor) -> Tensor:
        """`[N, K]`. It overwrites the logits, so call it last."""
        return self._logits.add_(potentials).softmax(1)


class ScaledDenseScores:
    """`DenseScores` for a CPU, where exponentials are expensive and branches are cheap.

    The matrix is exponentiated once, so an iteration is two matrix-vector products. If a row underflows, the matrix is
    recomputed around the current potentials (log-domain absorption; Schmitzer 2019).
    """

    def __init__(self, scores: Tensor, maxima: Tensor, eps: float) -> None:
        self._scores = scores
        self._maxima = maxima
        self._eps = eps
        self._weights = cpu_ops.empty(len(scores), len(maxima), maxima)
        self._rows_per_step = max(1, _BLOCK_SCORES // len(maxima))
        self._absorbed = torch.zeros_like(maxima)
        self._first_mass = torch.zeros_like(maxima)
        for block, weights in self._blocks():
            self._first_mass += torch.sub(block, maxima, out=weights).mul_(1 / eps).exp_().sum(0)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if potentials is None:
            return self._first_mass.log()
        column_scales = (potentials - self._absorbed).softmax(0)
        mass = torch.zeros_like(potentials)
        for _, weights in self._blocks():
            row_sums = weights @ column_scales
            if (row_sums < _MIN_ROW_SUM).any():
                self._absorb(potentials)
                return self._weights.sum(0).log_()
            mass.addmv_(weights.T, row_sums.reciprocal_())
        return mass.mul_(column_scales).log_()

    def codes(self, potentials: Tensor) -> Tensor:
        column_scales = (potentials - self._absorbed).softmax(0)
        for _, weights in self._blocks():
            row_sums = weights.mul_(column_scales).sum(1, keepdim=True)
            if (row_sums < _MIN_ROW_SUM).any():
                self._absorb(potentials)
                break
            weights.mul_(row_sums.reciprocal_())
        return self._weights

    def _blocks(self) -> "zip[tuple[Tensor, Tensor]]":
        """Blocks of scores and weights, small enough to stay in the cache from one operation to the next."""
        return zip(self._scores.split(self._rows_per_step), self._weights.split(self._rows_per_step), strict=True)

    def _absorb(self, potentials: Tensor) -> None:
        """Recompute the weights as the codes for `potentials [K]`."""
        for block, weights in self._blocks():
            weights.copy_(DenseScores(block, self._maxima, self._eps).codes(potentials))
        self._absorbed = potentials.clone()


class Products:
    """The scores of `embeddings [T, N, D]` against `prototypes [K, D]`: cached if few, else recomputed in chunks."""

    def __init__(self, embeddings: Tensor, prototypes: Tensor, eps: float) -> None:
        self._scaled = prototypes.T / eps
        per_row = len(embeddings) * len(prototypes)
        fits = embeddings.shape[1] * per_row <= _MAX_CACHED_SCORES
        self._logits = embeddings @ self._scaled if fits else None
        self._embeddings = embeddings
        self._rows_per_step = max(64, _CHUNK_SCORES.get(embeddings.device.type, _MAX_CACHED_SCORES) // per_row)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if self._logits is not None:
            return _log_mass(self._logits, potentials)
        # float64, because rounding errors would add up over thousands of chunks.
        total = self._scaled.new_full((), -torch.inf, dtype=torch.float64)
        for chunk in self._embeddings.split(self._rows_per_step, 1):
            total = total.logaddexp(_log_mass(chunk @ self._scaled, potentials).double())
        return total.to(self._scaled.dtype)


class ScaledProducts:
    """`Products` for a CPU and scores that fit in memory: each of the T problems is a `ScaledDenseScores`."""

    def __init__(self, embeddings: Tensor, prototypes: Tensor, eps: float) -> None:
        scores = cpu_ops.linear(embeddings.flatten(0, 1), prototypes).view(*embeddings.shape[:2], len(prototypes))
        maxima = scores.amax(1)
        self._matrices = [ScaledDenseScores(*problem, eps) for problem in zip(scores, maxima, strict=True)]
        self._offsets = maxima / eps

    @staticmethod
    def suits(embeddings: Tensor, prototypes: Tensor) -> bool:
        scores = embeddings.shape[0] * embeddings.shape[1] * len(prototypes)
        return embeddings.is_cpu and _MIN_SCALED_SCORES <= scores <= _MAX_CACHED_SCORES

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if potentials is None:
            return torch.stack([matrix.log_mass(None) for matrix in self._matrices]) + self._offsets
        problems = zip(self._matrices, potentials + self._offsets, strict=True)
        return torch.stack([matrix.log_mass(shifted) for matrix, shifted in problems])


def _log_mass(logits: Tensor, potentials: Tensor | None) -> Tensor:
    if potentials is None:
        return logits.logsumexp(-2)
    return (logits + potentials.unsqueeze(-2)).softmax(-1).sum(-2).log_()
