"""Points that are much nearer to each other than to the rest, in time that grows about linearly with their number.

A few thousand points are all compared. More are sorted by the signs of random projections, which puts near points side
by side, and compared within blocks of that order. Several passes, each in another order, make a miss rare.

Encoders differ in how near they put unrelated images, so a cosine distance is judged by its ratio to the *ordinary
distance*: that to the 12th neighbour, which is just another image of the same kind.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from equipart.clusters.duplicates.points import ShardedPoints
from equipart.distributed import generalized_all_gather, get_rank, get_world_size
from equipart.distributed.stop import progress, unequal_work

T = TypeVar("T")
R = TypeVar("R")

ORDINARY_RANK = 12
_MAX_EXACT = 8192
_PASSES = 6
_COMPARISONS_PER_PASS = 2**27  # Blocks shrink to keep to this, down to the smallest size.
_BLOCK_SIZES = (64, 2048)
_COMPARISONS_PER_TASK = 2**20
_CODE_BITS = 48
_SAMPLED_QUERIES = 256
_SAMPLED_POINTS = 2**15
_TYPICAL_RANGE = (1e-4, 0.5)  # Below it, distances are rounding.
_MIN_FRACTION_OF_TYPICAL = 0.1


def map_over_ranks(work: Callable[[T], R], tasks: Sequence[T], unit: str) -> list[R]:
    """`work(task)` for each task, in order and on all ranks. The ranks take turns. Collective."""
    with unequal_work(None):
        results = [work(task) for task in progress(tasks[get_rank() :: get_world_size()], f"comparing images: {unit}")]
    return _gather_turns(results)


def _gather_turns(results: list[R]) -> list[R]:
    """All ranks' `results` of tasks at which they took turns, in the tasks' order. Collective."""
    by_rank = generalized_all_gather(results)
    return [each[turn] for turn in range(len(by_rank[0])) for each in by_rank if turn < len(each)]


def nearest(points: Tensor, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [Q, up to `count`] of the neighbours of `points[queries]`, among unit `points` [N, D]."""
    cosines = points[queries] @ points.T
    cosines[torch.arange(len(queries)), queries] = -2
    best, indices = cosines.topk(min(count, len(points) - 1))
    return 1 - best, indices


def all_nearest(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`nearest` for all points. Collective."""
    tasks = torch.arange(len(points)).split(math.ceil(4 * _COMPARISONS_PER_TASK / len(points)))
    distances, indices = zip(*map_over_ranks(partial(nearest, points, count=count), tasks, "neighbours"), strict=True)
    return torch.cat(distances), torch.cat(indices)


def close_pairs(points: ShardedPoints, count: int, max_ratio: float) -> tuple[Tensor, Tensor]:
    """Pairs [P, 2] among two or more `points`, and their ratios [P]. Some pairs are repeated. Collective.

    In each pass, a point is paired with at most `count` others.
    """
    generator = torch.Generator().manual_seed(0)
    typical = _measure_typical_distance(points, generator)

    def select(starts: Tensor, distances: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """`starts` is [Q], and the others are [Q, 12]."""
        # The ordinary distance shrinks where points lie densely. Keep a floor, in case every neighbour is a copy.
        ordinary = distances[:, -1:].clamp(max(_MIN_FRACTION_OF_TYPICAL * typical, _TYPICAL_RANGE[0]), typical)
        ratios = (distances[:, :count] / ordinary).clamp(min=0)
        row, column = (ratios <= max_ratio).nonzero().T
        return torch.stack([starts[row], ends[row, column]], 1), ratios[row, column]

    def search(blocks: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Within each of `blocks` [B, S] of indices, whose points are `vectors` [B, S, D]."""
        cosines = vectors @ vectors.mT
        cosines.diagonal(dim1=1, dim2=2).fill_(-2)
        # Most points have no close neighbour, and amax is many times quicker than topk.
        block, row = (cosines.amax(2) >= 1 - max_ratio * typical).nonzero().T
        best, columns = cosines[block, row].topk(ORDINARY_RANK)
        return select(blocks[block, row], 1 - best, blocks[block[:, None], columns])

    if len(points) <= _MAX_EXACT:
        indices = torch.arange(len(points))
        return select(indices, *all_nearest(points[indices], ORDINARY_RANK))
    found = []
    for codes in _hash_points(points, generator):
        tasks = _sort_into_blocks(codes, generator)
        results = []
        rank, world_size = get_rank(), get_world_size()
        for start in progress(range(0, len(tasks), world_size), "comparing images: block", group=None):
            blocks = [*tasks[start : start + world_size], *[tasks[0][:0]] * world_size][:world_size]  # or none
            vectors = points.fetch([each.flatten() for each in blocks])
            results.append(search(blocks[rank], vectors.unflatten(0, blocks[rank].shape)))
        found += _gather_turns(results)
    pairs, ratios = zip(*found, strict=True)
    return torch.cat(pairs), torch.cat(ratios)


def _measure_typical_distance(points: ShardedPoints, generator: torch.Generator) -> float:
    """The median ordinary distance in a sample."""
    sample = points[torch.randperm(len(points), generator=generator)[:_SAMPLED_POINTS]]
    distances, _ = nearest(sample, torch.arange(min(len(sample), _SAMPLED_QUERIES)), ORDINARY_RANK)
    return distances[:, -1].median().clamp(*_TYPICAL_RANGE).item()


def _hash_points(points: ShardedPoints, generator: torch.Generator) -> Iterator[Tensor]:
    """int64 [N] for each pass. A bit says which of two random points is nearer, so cuts run where they vary most."""
    first, second = points[torch.randint(len(points), (2 * _PASSES * _CODE_BITS,), generator=generator)].chunk(2)
    directions = (first - second).T
    half = _CODE_BITS // 2  # as many bits as float32 adds exactly
    weights = 2.0 ** torch.arange(half)

    def encode(chunk: Tensor) -> Tensor:
        high, low = ((chunk @ directions).gt_(0).view(-1, _PASSES, 2, half) @ weights).long().unbind(2)
        return high << half | low

    with unequal_work(None):
        codes = [encode(chunk) for chunk in progress(points.chunks, "comparing images: sorting")]
    for number in range(_PASSES):
        yield torch.cat(_gather_turns([chunk[:, number].clone() for chunk in codes]))


def _sort_into_blocks(codes: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
    """All points in the order of their `codes` [N], as tasks of B blocks of S indices: [B, S]."""
    smallest, largest = _BLOCK_SIZES
    size = max(smallest, min(largest, _COMPARISONS_PER_PASS // len(codes)))
    # Other borders in each pass, so that a run of equal points is joined up. The last block wraps around.
    order = codes.argsort(stable=True).roll(int(torch.randint(size, (), generator=generator)))
    blocks = torch.cat([order, order[: -len(order) % size]]).view(-1, size)
    return blocks.split(math.ceil(_COMPARISONS_PER_TASK / size**2))
