"""Sinkhorn on a score matrix that already exists: each pass reads it once, in float32, and writes only a vector."""

# Triton reads the annotations of a kernel, so only its compile-time arguments have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from equipart.assign.kernels import tiles


@triton.jit
def _logits(scores, maxima, row, column, rows, columns, scale):
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tile = tl.load(scores + row[:, None].to(tl.int64) * columns + column[None, :], inside, float("-inf"))
    return (tile.to(tl.float32) - tl.load(maxima + column, column < columns, 0.0)[None, :]) * scale


@triton.jit
def _row_softmax(
    scores, maxima, potentials, normalisers, codes, scale, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        logits = _logits(scores, maxima, row, column, rows, columns, scale)
        logits += tl.load(potentials + column, column < columns, 0.0)[None, :]
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(logits - new_max[:, None]), 1)
        row_max = new_max
    # Stored separately, because with a tiny eps `row_max + log(total)` would round the second term away.
    tl.store(normalisers + row, row_max, row < rows)
    tl.store(normalisers + rows + row, 1 / total, row < rows)
    if codes is not None:
        for start in range(0, columns, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            logits = _logits(scores, maxima, row, column, rows, columns, scale)
            logits += tl.load(potentials + column, column < columns, 0.0)[None, :]
            inside = (row[:, None] < rows) & (column[None, :] < columns)
            pointers = codes + row[:, None].to(tl.int64) * columns + column[None, :]
            tl.store(pointers, tl.exp(logits - row_max[:, None]) * (1 / total)[:, None], inside)


@triton.jit
def _column_sums(
    scores, maxima, potentials, normalisers, sums, scale, rows, columns, span, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, rows), ROWS):
        row = start + tl.arange(0, ROWS)
        logits = _logits(scores, maxima, row, column, rows, columns, scale)
        if potentials is None:
            total += tl.exp(logits)
        else:
            logits += tl.load(potentials + column, column < columns, 0.0)[None, :]
            row_max = tl.load(normalisers + row, row < rows, 0.0)
            factor = tl.load(normalisers + rows + row, row < rows, 0.0)
            total += tl.exp(logits - row_max[:, None]) * factor[:, None]
    tl.store(sums + split.to(tl.int64) * columns + column, tl.sum(total, 0), column < columns)


class FusedDenseScores:
    """The Triton version of `masses.DenseScores`."""

    def __init__(self, scores: Tensor, maxima: Tensor, eps: float) -> None:
        self._scores = scores.contiguous()
        self._maxima = maxima
        self._scale = 1 / eps
        self._normalisers = maxima.new_empty(2, len(scores))

    def log_mass(self, potentials: Tensor | None) -> Tensor:
        rows, columns = self._scores.shape
        if potentials is not None:
            self._row_softmax(potentials, None)
        width = min(256, triton.next_power_of_2(columns))
        height = 4096 // width
        programs = triton.cdiv(columns, width)
        span = triton.cdiv(triton.cdiv(rows, height), triton.cdiv(4096, programs)) * height
        sums = self._maxima.new_empty(triton.cdiv(rows, span), columns)
        with tiles.on_device_of(sums):
            _column_sums[programs, len(sums)](
                *(self._scores, self._maxima, potentials, self._normalisers, sums, self._scale),
                *(rows, columns, span, height, width),
            )
        return sums.sum(0).log_()

    def codes(self, potentials: Tensor) -> Tensor:
        codes = torch.empty_like(self._scores, dtype=torch.float32)
        self._row_softmax(potentials, codes)
        return codes

    def _row_softmax(self, potentials: Tensor, codes: Tensor | None) -> None:
        rows, columns = self._scores.shape
        width = min(1024, triton.next_power_of_2(columns))
        height = 4096 // width
        with tiles.on_device_of(potentials):
            _row_softmax[(triton.cdiv(rows, height),)](
                *(self._scores, self._maxima, potentials, self._normalisers, codes, self._scale),
                *(rows, columns, height, width),
            )
