"""The mass that each prototype receives from this rank's rows, which is all that Sinkhorn needs to know of them.

`log_mass(potentials [..., K])` is the log of the column sums of the codes, and for None, of `exp(scores / eps)`.
Only that first sum can underflow: once prototypes have been balanced, making each row sum to 1 only scales rows up,
so every column holds at least its prior.
"""

import torch
from torch import Tensor

from equipart.assign import host

_BLOCK_SCORES = 2**21
_CHUNK_SCORES = {"cpu": 2**19, "cuda": 2**25}
_KEPT_SCORES = 2**24
_FEWEST_SCALED_SCORES = 2**18
# Entries below 1e-38 are lost to underflow. Next to a row sum of this size they are below rounding.
_SMALLEST_ROW_SUM = 1e-20


class Matrix:
    """`scores [rows, K]`, less the `peaks [K]` of their columns, in the log domain."""

    def __init__(self, scores: Tensor, peaks: Tensor, eps: float) -> None:
        self._logits = (scores - peaks).div_(eps)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        return _log_mass(self._logits, potentials)

    def codes(self, potentials: Tensor) -> Tensor:
        """`[rows, K]`. This is the object's last use."""
        return self._logits.add_(potentials).softmax(1)


class ScaledMatrix:
    """The same for a CPU, where exponentials are dear and branches are free.

    The matrix is exponentiated once, and an iteration is two products with a vector. Should that lose a row to
    underflow, the matrix is made anew around the current potentials (absorption; Schmitzer 2019).
    """

    def __init__(self, scores: Tensor, peaks: Tensor, eps: float) -> None:
        self._scores, self._peaks, self._eps = scores, peaks, eps
        self._weights = host.empty(len(scores), len(peaks), peaks)
        self._step = max(1, _BLOCK_SCORES // len(peaks))
        self._absorbed = torch.zeros_like(peaks)
        self._first_mass = torch.zeros_like(peaks)
        for block, weights in self._blocks():
            self._first_mass += torch.sub(block, peaks, out=weights).mul_(1 / eps).exp_().sum(0)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if potentials is None:
            return self._first_mass.log()
        by_column, mass = (potentials - self._absorbed).softmax(0), torch.zeros_like(potentials)
        for _, weights in self._blocks():
            row_sums = weights @ by_column
            if (row_sums < _SMALLEST_ROW_SUM).any():
                self._absorb(potentials)
                return self._weights.sum(0).log_()
            mass.addmv_(weights.T, row_sums.reciprocal_())
        return mass.mul_(by_column).log_()

    def codes(self, potentials: Tensor) -> Tensor:
        by_column = (potentials - self._absorbed).softmax(0)
        for _, weights in self._blocks():
            row_sums = weights.mul_(by_column).sum(1, keepdim=True)
            if (row_sums < _SMALLEST_ROW_SUM).any():
                self._absorb(potentials)
                break
            weights.mul_(row_sums.reciprocal_())
        return self._weights

    def _blocks(self) -> "zip[tuple[Tensor, Tensor]]":
        """Pieces that stay in the cache from one operation to the next."""
        return zip(self._scores.split(self._step), self._weights.split(self._step), strict=True)

    def _absorb(self, potentials: Tensor) -> None:
        """Make the weights the codes of `potentials [K]`."""
        for block, weights in self._blocks():
            weights.copy_(Matrix(block, self._peaks, self._eps).codes(potentials))
        self._absorbed = potentials.clone()


class Products:
    """The products of `embeddings [T, rows, D]` with `prototypes [K, D]`, made in chunks unless they are few."""

    def __init__(self, embeddings: Tensor, prototypes: Tensor, eps: float) -> None:
        self._scaled = prototypes.T / eps
        per_row = len(embeddings) * len(prototypes)
        self._logits = embeddings @ self._scaled if embeddings.shape[1] * per_row <= _KEPT_SCORES else None
        self._embeddings = embeddings
        self._step = max(64, _CHUNK_SCORES.get(embeddings.device.type, _KEPT_SCORES) // per_row)

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if self._logits is not None:
            return _log_mass(self._logits, potentials)
        # Thousands of chunks would round a float32 total.
        total = self._scaled.new_full((), -torch.inf, dtype=torch.float64)
        for chunk in self._embeddings.split(self._step, 1):
            total = total.logaddexp(_log_mass(chunk @ self._scaled, potentials).double())
        return total.to(self._scaled.dtype)


class ScaledProducts:
    """The same for a few products on a CPU: each problem is a `ScaledMatrix`."""

    def __init__(self, embeddings: Tensor, prototypes: Tensor, eps: float) -> None:
        scores = host.product(embeddings.flatten(0, 1), prototypes).view(*embeddings.shape[:2], len(prototypes))
        peaks = scores.amax(1)
        self._matrices = [ScaledMatrix(*problem, eps) for problem in zip(scores, peaks, strict=True)]
        self._offsets = peaks / eps

    @staticmethod
    def suits(embeddings: Tensor, prototypes: Tensor) -> bool:
        scores = embeddings.shape[0] * embeddings.shape[1] * len(prototypes)
        return embeddings.is_cpu and _FEWEST_SCALED_SCORES <= scores <= _KEPT_SCORES

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if potentials is None:
            return torch.stack([matrix.log_mass(None) for matrix in self._matrices]) + self._offsets
        problems = zip(self._matrices, potentials + self._offsets, strict=True)
        return torch.stack([matrix.log_mass(shifted) for matrix, shifted in problems])


def _log_mass(logits: Tensor, potentials: Tensor | None) -> Tensor:
    if potentials is None:
        return logits.logsumexp(-2)
    return (logits + potentials.unsqueeze(-2)).softmax(-1).sum(-2).log_()
