"""Sinkhorn's masses and the two terms of the cross-entropy, built from the tiled softmaxes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from equipart.assign.kernels import products
from equipart.assign.kernels.tiles import to_halves


class FusedProducts:
    """The Triton version of `masses.Products`."""

    def __init__(self, embeddings: Tensor, prototypes: Tensor, eps: float) -> None:
        self._embeddings = to_halves(embeddings)
        self._prototypes = to_halves(prototypes)
        self._scale = 1 / eps

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        if potentials is None:
            biases = self._embeddings.new_zeros(self._embeddings.shape[:2], dtype=torch.float32)
            return products.log_normalisers(self._prototypes, self._embeddings, biases, self._scale)
        biases = products.log_normalisers(self._embeddings, self._prototypes, potentials, self._scale).neg_()
        return products.log_normalisers(self._prototypes, self._embeddings, biases, self._scale).add_(potentials)


class LogNormalisers(torch.autograd.Function):
    """`logsumexp(students @ prototypes.T / temperature)`: `[V, B, D]` and `[K, D]` give `[V, B]`."""

    @staticmethod
    def forward(ctx: Any, students: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
        queries = to_halves(students.flatten(0, 1)[None])
        keys = to_halves(prototypes)
        ctx.scale = 1 / temperature
        # The mean prototype is the gradient for the students, so the backward pass needs no second product for them.
        normalisers, means = products.softmax_means(
            queries, keys, None, keys.new_zeros(1, len(keys), dtype=torch.float32), ctx.scale
        )
        ctx.save_for_backward(queries, keys, normalisers, means.view(students.shape))
        return normalisers.view(students.shape[:2]).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        queries, keys, normalisers, means = ctx.saved_tensors
        gradient = gradient * ctx.scale
        grad_prototypes = None
        if ctx.needs_input_grad[1]:
            grad_prototypes = products.spread(queries, keys, None, normalisers, ctx.scale, gradient.reshape(1, -1))
        return means * gradient.unsqueeze(-1), grad_prototypes, None


class MeanPrototypes(torch.autograd.Function):
    """`Codes(embeddings, keys, potentials, eps).dense() @ prototypes`, differentiable in `prototypes [K, D]` only."""

    @staticmethod
    def forward(
        ctx: Any, prototypes: Tensor, embeddings: Tensor, keys: Tensor, potentials: Tensor, eps: float
    ) -> Tensor:
        values = None if keys.is_set_to(prototypes) else to_halves(prototypes)
        queries = to_halves(embeddings)
        keys = to_halves(keys)
        potentials = potentials.float().contiguous()
        ctx.scale = 1 / eps
        normalisers, means = products.softmax_means(queries, keys, values, potentials, ctx.scale)
        ctx.save_for_backward(queries, keys, potentials, normalisers)
        return means

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        queries, keys, potentials, normalisers = ctx.saved_tensors
        return products.spread(queries, keys, potentials, normalisers, ctx.scale, gradient), None, None, None, None
