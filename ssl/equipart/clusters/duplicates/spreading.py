"""Sharing independent tasks among the ranks."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from equipart.common.console import ProgressDisplay
from equipart.distributed import generalized_all_gather, get_rank, get_world_size
from equipart.distributed.stopping import stop_point, stoppable

T = TypeVar("T")
R = TypeVar("R")


def spread(work: Callable[[T], R], tasks: Sequence[T], unit: str) -> list[R]:
    """`work(task)` for each task, in order and on all ranks. The ranks take turns. Collective."""
    world_size = get_world_size()
    results = []
    with (
        ProgressDisplay(f"comparing images: {unit}", len(tasks), delay=1) as progress,
        stoppable(None, has_collectives=False),
    ):
        for index in range(get_rank(), len(tasks), world_size):
            progress.update(index)
            stop_point()
            results.append(work(tasks[index]))
    by_rank = generalized_all_gather(results)
    return [by_rank[index % world_size][index // world_size] for index in range(len(tasks))]
