"""Softmaxes over the products of two sets of unit vectors, a tile at a time, so that the matrix never exists.

All matrices are fp16, from `tiles.to_halves`. An operand with two dimensions is shared by all T problems.
"""

# Triton reads the annotations of a kernel, so only its compile-time arguments have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from equipart.assign.kernels import tiles

LOG2E = tl.constexpr(1.4426950408889634)
# Probabilities are multiplied by 2**14 before they become fp16, whose smallest normal number is only 6e-5.
HEADROOM = tl.constexpr(14)
INVERSE_HEADROOM = tl.constexpr(2.0**-14)


@triton.jit
def _reduce(
    queries, keys, values, biases, normalisers, means, scale, rows, columns, dim, query_stride, key_stride, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * ROWS
    split = tl.program_id(1)
    problem = tl.program_id(2)
    query = queries.load([problem * query_stride + first, 0])
    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if means is not None:
        mean = tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, columns), COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        bias = tl.load(biases + problem * columns + column, column < columns, float("-inf"))
        key = keys.load([problem * key_stride + start, 0])
        logits = tl.dot(query, key.T) * scale + bias[None, :]
        new_max = tl.maximum(row_max, tl.max(logits, 1) * LOG2E - HEADROOM)
        decay = tl.exp2(row_max - new_max)
        weights = tl.exp2(logits * LOG2E - new_max[:, None])
        total = total * decay + tl.sum(weights, 1)
        row_max = new_max
        if means is not None:
            value = key if values is None else values.load([start, 0])
            mean = tl.dot(weights.to(tl.float16), value, mean * decay[:, None])
    row = first + tl.arange(0, ROWS)
    offset = (split * tl.num_programs(2) + problem).to(tl.int64) * rows + row
    tl.store(normalisers + offset, (row_max + tl.log2(total)) / LOG2E, row < rows)
    if means is not None:
        dims = tl.arange(0, DEPTH)[None, :]
        mean *= (1 / tl.maximum(total, 1.0))[:, None]
        tl.store(means + offset[:, None] * dim + dims, mean, (row[:, None] < rows) & (dims < dim))


@triton.jit
def _spread(
    prototypes, samples, values, potentials, normalisers, factors, unit, sums, scale, clusters, rows, dim, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * ROWS
    split = tl.program_id(1)
    problem = tl.program_id(2)
    cluster = first + tl.arange(0, ROWS)
    prototype = prototypes.load([first, 0])
    if potentials is not None:
        potential = tl.load(potentials + problem * clusters + cluster, cluster < clusters, float("-inf")) * LOG2E
    total = tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, rows), COLUMNS):
        row = start + tl.arange(0, COLUMNS)
        normaliser = tl.load(normalisers + problem * rows + row, row < rows, float("inf"))
        sample = samples.load([problem * rows + start, 0])
        logits = tl.dot(prototype, sample.T) * (scale * LOG2E) + (normaliser * -LOG2E + HEADROOM)[None, :]
        if potentials is not None:
            logits += potential[:, None]
        weights = tl.exp2(logits)
        if values is None:
            weights *= tl.load(factors + problem * rows + row, row < rows, 0.0)[None, :]
            total = tl.dot(weights.to(tl.float16), sample, total)
        else:
            total = tl.dot(weights.to(tl.float16), values.load([problem * rows + start, 0]), total)
    offset = (split * tl.num_programs(2) + problem).to(tl.int64) * clusters + cluster
    dims = tl.arange(0, DEPTH)[None, :]
    total *= tl.load(unit) * INVERSE_HEADROOM
    tl.store(sums + offset[:, None] * dim + dims, total, (cluster[:, None] < clusters) & (dims < dim))


def log_normalisers(queries: Tensor, keys: Tensor, biases: Tensor, scale: float) -> Tensor:
    """`logsumexp(scale * queries @ keys.T + biases)`: `[T, M, D]`, `[T, N, D]` and `[T, N]` give `[T, M]`."""
    parts, _ = _launch_reduce("normaliser", queries, keys, None, biases, scale)
    return parts[0] if len(parts) == 1 else parts.logsumexp(0)


def softmax_means(
    queries: Tensor, keys: Tensor, values: Tensor | None, biases: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The same normalisers, and the softmax's means `[T, M, D]` of `values [N, D]`, or of the keys for None."""
    parts, means = _launch_reduce("mean", queries, keys, values, biases, scale)
    assert means is not None
    if len(parts) == 1:
        return parts[0], means[0]
    return parts.logsumexp(0), means.mul_(parts.softmax(0).unsqueeze(-1)).sum(0)


def spread(
    samples: Tensor, prototypes: Tensor, potentials: Tensor | None, normalisers: Tensor, scale: float, gradients: Tensor
) -> Tensor:
    """Return `softmax.T @ vectors`, summed over the T problems: `[K, D]`. This is the gradient of the prototypes.

    The softmax is `exp(scale * samples @ prototypes.T + potentials - normalisers)`, of `[T, N, D]`, `[K, D]`, `[T, K]`
    and `[T, N]`. `gradients` holds the vectors in float32, `[T, N, D]`, or factors `[T, N]` that multiply the samples.
    """
    problems, rows, dim = samples.shape
    clusters = len(prototypes)
    tile = tiles.choose("spread", dim, samples.device)
    programs = triton.cdiv(clusters, tile.rows)
    splits, span = _split_columns(programs * problems, rows, tile, samples.device)
    # Rescale for fp16's narrow range: gradients can have any magnitude, especially under loss scaling.
    unit = torch.linalg.vector_norm(gradients, torch.inf).clamp_min(1e-30)
    gradients = (gradients / unit).contiguous()
    values = tiles.describe(tiles.to_halves(gradients), tile.columns, tile.depth) if gradients.ndim == 3 else None
    sums = normalisers.new_empty(splits * problems, clusters, dim)
    with tiles.on_device_of(samples):
        _spread[programs, splits, problems](
            tiles.describe(prototypes, tile.rows, tile.depth),
            tiles.describe(samples, tile.columns, tile.depth),
            *(values, potentials, normalisers, gradients, unit, sums, scale, clusters, rows, dim, span),
            **tile.options(),
        )
    return sums[0] if len(sums) == 1 else sums.sum(0)


def _launch_reduce(
    kernel: str, queries: Tensor, keys: Tensor, values: Tensor | None, biases: Tensor, scale: float
) -> tuple[Tensor, Tensor | None]:
    """The normalisers `[splits, T, M]` and means `[splits, T, M, D]` over each part of the keys."""
    problems, columns = biases.shape
    rows, dim = queries.shape[-2:]
    tile = tiles.choose(kernel, dim, queries.device)
    programs = triton.cdiv(rows, tile.rows)
    splits, span = _split_columns(programs * problems, columns, tile, queries.device)
    normalisers = biases.new_empty(splits, problems, rows)
    means = biases.new_empty(splits, problems, rows, dim) if kernel == "mean" else None
    with tiles.on_device_of(queries):
        _reduce[programs, splits, problems](
            tiles.describe(queries, tile.rows, tile.depth),
            tiles.describe(keys, tile.columns, tile.depth),
            None if values is None else tiles.describe(values, tile.columns, tile.depth),
            *(biases, normalisers, means, scale, rows, columns, dim),
            *(rows if queries.ndim == 3 else 0, columns if keys.ndim == 3 else 0, span),
            **tile.options(),
        )
    return normalisers, means


def _split_columns(programs: int, columns: int, tile: tiles.Tile, device: torch.device) -> tuple[int, int]:
    """Split the columns across programs. Returns the number of splits, none empty, and the columns in each."""
    steps = triton.cdiv(columns, tile.columns)
    span = triton.cdiv(steps, tiles.count_splits(programs, steps, device)) * tile.columns
    return triton.cdiv(columns, span), span
