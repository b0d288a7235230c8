"""The mass that each prototype receives from this rank's samples, which is all that Sinkhorn needs from them.

`log_mass(potentials [..., K])` is the log of the column sums of the codes; for None, of `exp(scores / eps)`.
Only the sums for None can underflow: once the columns are balanced, normalising the rows only scales them up, so every
column holds at least its prior.
"""

import math

import torch
from torch import Tensor

from equipart.assign import cpu_ops

_BLOCK_SCORES = 2**19  # For each thread.
_CHUNK_SCORES = {"cpu": 2**19, "cuda": 2**25}
_MAX_CACHED_SCORES = 2**24
_MIN_SCALED_SCORES = 2**18
# Factors below 1e-38 are lost to underflow. With sums in these ranges, their terms are below rounding.
_COLUMN_SUMS = 1e-10, 1e15
_MIN_ROW_SUM = 1e-15


class DenseScores:
    """A score matrix `[N, K]` minus its column `maxima [K]`, in the log domain."""

    def __init__(self, scores: Tensor, maxima: Tensor, eps: float) -> None:
        self._logits = (scores - maxima).div_(eps)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        return _log_mass(self._logits, potentials)

    def codes(self, potentials: Tensor) -> Tensor:
        """`[N, K]`. It overwrites the logits, so call it last."""
        return self._logits.add_(potentials).softmax(-1)


class ScaledDenseScores:
    """A score matrix `[N, K]` on a CPU, where passes over memory are expensive and branches are cheap.

    The matrix is exponentiated once, so an iteration is two matrix-vector products. If that leaves float32's range, the
    matrix is recomputed around the current potentials (log-domain absorption; Schmitzer 2019). Masses and potentials
    are float64, so that they may be large.
    """

    def __init__(self, scores: Tensor, eps: float) -> None:
        self._scores = scores
        self._dtype = torch.promote_types(scores.dtype, torch.float32)
        self._eps = eps
        self._weights = cpu_ops.empty(len(scores), scores.shape[1], scores.new_empty(0, dtype=self._dtype))
        self._blocks = list(zip(_split(scores), _split(self._weights), strict=True))
        self._absorbed = scores.new_zeros(scores.shape[1], dtype=torch.float64)
        self._first_mass = torch.zeros_like(self._absorbed)
        for block, weights in self._next_pass():
            # `exp` goes to MKL, which takes three times as long on AMD processors.
            torch.exp2(block.to(self._dtype) * (math.log2(math.e) / eps), out=weights)
            self._first_mass += weights.sum(1).sum(0)
        if len(scores) and not torch.equal(self._first_mass, self._first_mass.clamp(*_COLUMN_SUMS)):
            maxima = self._column_maxima()
            self._absorbed = maxima.double() / -eps
            self._first_mass = torch.sub(self._scores, maxima, out=self._weights).div_(eps).exp_().sum(0).double()

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if potentials is None:
            return self._first_mass.log() - self._absorbed
        column_scales = self._column_scales(potentials)
        mass = torch.zeros_like(potentials)
        for _, weights in self._next_pass():
            row_sums = torch.bmm(column_scales.expand(len(weights), 1, -1), weights.mT)
            if float(row_sums.min()) < _MIN_ROW_SUM:
                return self._absorb(potentials).sum(0).double().log_()
            mass += torch.bmm(row_sums.reciprocal_(), weights).sum((0, 1))
        return mass.mul_(column_scales).log_()

    def codes(self, potentials: Tensor) -> Tensor:
        column_scales = self._column_scales(potentials)
        for _, weights in self._next_pass():
            row_sums = weights.mul_(column_scales).sum(-1, keepdim=True)
            if float(row_sums.min()) < _MIN_ROW_SUM:
                return self._absorb(potentials)
            weights.mul_(row_sums.reciprocal_())
        return self._weights

    def _next_pass(self) -> list[tuple[Tensor, Tensor]]:
        """The blocks of scores and weights. Each pass starts with those that the last one has left in the cache."""
        self._blocks.reverse()
        return self._blocks

    def _column_scales(self, potentials: Tensor) -> Tensor:
        return (potentials - self._absorbed).softmax(0).to(self._dtype)

    def _column_maxima(self) -> Tensor:
        return self._scores.amax(0).to(self._dtype).nan_to_num_()  # A rank's rows may all be masked in a column.

    def _absorb(self, potentials: Tensor) -> Tensor:
        """Recompute the weights `[N, K]` as the codes for `potentials [K]`."""
        maxima = self._column_maxima()
        shifted = (potentials + maxima.double() / self._eps).log_softmax(0).to(self._dtype)
        for block, weights in self._next_pass():
            weights.copy_(DenseScores(block, maxima, self._eps).codes(shifted))
        self._absorbed = potentials.clone()
        return self._weights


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
        self._matrices = [ScaledDenseScores(problem, eps) for problem in scores]
        self._dtype = scores.dtype

    @staticmethod
    def suits(embeddings: Tensor, prototypes: Tensor) -> bool:
        scores = embeddings.shape[0] * embeddings.shape[1] * len(prototypes)
        return embeddings.is_cpu and _MIN_SCALED_SCORES <= scores <= _MAX_CACHED_SCORES

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        each = [None] * len(self._matrices) if potentials is None else potentials.double()
        masses = [matrix.log_mass(own) for matrix, own in zip(self._matrices, each, strict=True)]
        return torch.stack(masses).to(self._dtype)  # As `Products` gives them, which another rank may use.


def _split(matrix: Tensor) -> list[Tensor]:
    """Blocks `[threads, rows, K]` of `matrix [N, K]`, which stay in the cache from one operation to the next."""
    threads = torch.get_num_threads()
    blocks = matrix.split(threads * max(1, _BLOCK_SCORES // matrix.shape[1]))
    return [block.unflatten(0, (math.gcd(len(block), threads), -1)) for block in blocks if len(block)]


def _log_mass(logits: Tensor, potentials: Tensor | None) -> Tensor:
    if potentials is None:
        return logits.logsumexp(-2)
    return (logits + potentials.unsqueeze(-2)).softmax(-1).sum(-2).log_()
