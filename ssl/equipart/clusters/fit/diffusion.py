"""Diffusion maps (Coifman and Lafon 2006): points are close if a random walk among neighbours soon links them.

A group that is joined to the rest by few links shrinks to a spot, whatever its size and shape.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from equipart.clusters.fit.graph import link_matrix
from equipart.common.console import ProgressDisplay
from equipart.distributed.stopping import stop_point

_ROUNDS = 20
_STEPS_PER_ROUND = 10
_MIN_DECAY = 1e-3  # A graph in more than K pieces has no decay to measure time by.


@dataclass(frozen=True)
class Diffusion:
    modes: Tensor  # [N, M], the walk's slowest eigenvectors, centred
    decays: Tensor  # [M], one minus their eigenvalues, rising

    @classmethod
    def of(cls, neighbours: Tensor, num_modes: int, seed: int) -> Self:
        """For the graph that links each point with its `neighbours` [N, count]."""
        links = link_matrix(neighbours)
        scale = links.sum(axis=1)[:, None] ** -0.5
        walk = sparse.csr_array(links * scale * scale.T, dtype=np.float32)

        values, vectors = _leading_eigenvectors(walk, min(num_modes, len(neighbours)), seed)
        modes = vectors * scale
        modes -= modes.mean(axis=0)
        return cls(torch.from_numpy(modes).float(), torch.from_numpy(1 - values).float())

    def embed(self, k: int, time: float) -> Tensor:
        """The points [N, M] after `time`, in units of the time in which the first mode beyond `k` groups fades."""
        rates = self.decays / self.decays[k].clamp(min=_MIN_DECAY)
        return self.modes * torch.exp(-time * rates)


def _leading_eigenvectors(walk: sparse.csr_array, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Falling eigenvalues [count] and vectors [N, count].

    By subspace iteration, since ARPACK misses repeated eigenvalues, and a graph in pieces has those.
    """
    basis = np.random.default_rng(seed).standard_normal((walk.shape[0], count), np.float32)
    with ProgressDisplay("following neighbours:", _ROUNDS, delay=1) as progress:
        for done in range(_ROUNDS):
            progress.update(done)
            stop_point()
            for _ in range(_STEPS_PER_ROUND):
                basis = 0.75 * (walk @ basis) + 0.25 * basis  # A lazy walk, so that negative eigenvalues fade.
            basis = np.linalg.qr(basis).Q
    values, rotation = np.linalg.eigh(basis.T @ (walk @ basis))
    return values[::-1], basis @ rotation[:, ::-1]
