"""The passes of a k-means iteration, on fp16 unit rows."""

# Triton reads the annotations of a kernel, so only its compile-time arguments have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from equipart.assign.kernels import tiles


@triton.jit
def _normalise(source, units, lengths, rows, dim, source_stride, unit_stride, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, DEPTH)[None, :]
    inside = (row[:, None] < rows) & (dims < dim)
    values = tl.load(source + row[:, None] * source_stride + dims, inside, 0.0).to(tl.float32)
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    largest = tl.max(tl.abs(values), 1)
    values *= (1 / tl.maximum(largest, 1e-37))[:, None]
    length = tl.sqrt(tl.sum(values * values, 1))
    values *= (1 / tl.maximum(length, 1e-37))[:, None]
    tl.store(units + row[:, None] * unit_stride + dims, values.to(tl.float16), inside)
    tl.store(lengths + row, length * largest, row < rows)


@triton.jit
def _nearest(
    units, centroids, labels, scores, rows, clusters,
    CHUNKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * ROWS
    if CHUNKS == 1:
        kept = units.load([first, 0])
    reversed_columns = COLUMNS - 1 - tl.arange(0, COLUMNS)
    best = tl.full([ROWS], float("-inf"), tl.float32)
    label = tl.zeros([ROWS], tl.int32)
    for step in tl.range(0, tl.cdiv(clusters, COLUMNS), flatten=CHUNKS > 1):
        # The last tile overlaps the one before it, so no column needs a mask.
        start = tl.minimum(step * COLUMNS, clusters - COLUMNS)
        if CHUNKS == 1:
            cosines = tl.dot(kept, centroids.load([start, 0]).T)
        else:
            cosines = tl.zeros([ROWS, COLUMNS], tl.float32)
            for chunk in range(CHUNKS):
                cosines = tl.dot(units.load([first, chunk * DEPTH]), centroids.load([start, chunk * DEPTH]).T, cosines)
        # Pack the column index into the cosine's low bits, below fp16's rounding, so that max also gives argmax.
        packed = (cosines.to(tl.int32, bitcast=True) & -COLUMNS) | reversed_columns[None, :]
        winner = tl.max(packed.to(tl.float32, bitcast=True), 1).to(tl.int32, bitcast=True)
        cosine = (winner & -COLUMNS).to(tl.float32, bitcast=True)
        label = tl.where(cosine > best, start + COLUMNS - 1 - (winner & (COLUMNS - 1)), label)
        best = tl.maximum(cosine, best)
    row = first + tl.arange(0, ROWS)
    tl.store(labels + row, label, row < rows)
    tl.store(scores + row, best, row < rows)


@triton.jit
def _add_members(units, order, bounds, sums, dim, unit_stride, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    cluster = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    stop = tl.load(bounds + cluster + 1)
    # fp16 values up to 1 are multiples of 2**-24, so float64 adds them exactly, however the rows are sharded.
    total = tl.zeros([ROWS, DEPTH], tl.float64)
    for start in range(tl.load(bounds + cluster), stop, ROWS):
        member = start + tl.arange(0, ROWS)
        row = tl.load(order + member, member < stop, 0)
        inside = (member[:, None] < stop) & (dims[None, :] < dim)
        total += tl.load(units + row[:, None] * unit_stride + dims[None, :], inside, 0.0).to(tl.float64)
    pointers = sums + cluster * dim + dims
    tl.store(pointers, tl.load(pointers, dims < dim) + tl.sum(total, 0), dims < dim)


def normalise(source: Tensor, units: Tensor, lengths: Tensor) -> None:
    """Write the directions of `source [N, D]` to fp16 `units [N, D]`, and its `lengths [N]`."""
    rows, dim = source.shape
    source = source.contiguous()
    depth = triton.next_power_of_2(dim)
    step = max(1, 4096 // depth)
    with tiles.on_device_of(source):
        _normalise[(triton.cdiv(rows, step),)](source, units, lengths, rows, dim, dim, units.stride(0), step, depth)


def nearest(units: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """The best cosines and labels `[N]` of `units [N, D]` among at least 256 `centroids [K, D]`."""
    rows, dim = units.shape
    scores = units.new_empty(rows, dtype=torch.float32)
    labels = units.new_empty(rows, dtype=torch.int32)
    tile = tiles.choose("nearest", dim, units.device)
    with tiles.on_device_of(units):
        _nearest[(triton.cdiv(rows, tile.rows),)](
            tiles.describe(units, tile.rows, tile.depth),
            tiles.describe(centroids, tile.columns, tile.depth),
            *(labels, scores, rows, len(centroids), triton.cdiv(dim, tile.depth)),
            **tile.options(),
        )
    return scores, labels


def add_members(units: Tensor, labels: Tensor, sums: Tensor) -> None:
    """Add `units [N, D]` to float64 `sums [K, D]` by their `labels [N]`, without atomics."""
    clusters, dim = sums.shape
    key = torch.int16 if clusters < 2**15 else torch.int32  # A radix sort takes one pass per byte.
    ordered, order = labels.to(key).sort()
    bounds = torch.searchsorted(ordered, torch.arange(clusters + 1, dtype=key, device=units.device), out_int32=True)
    with tiles.on_device_of(units):
        grid = clusters, triton.cdiv(dim, 128)
        _add_members[grid](units, order, bounds, sums, dim, units.stride(0), ROWS=16, DEPTH=128, num_warps=2)
