"""Calls whose time is mostly latency, as on a network drive or an object store, made side by side."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_CHUNK = 256  # A future for each of a million items would cost more than the calls.
_MIN_CHUNKS_PER_THREAD = 16  # so that the threads end at about the same time


def in_threads(function: Callable[[T], R], items: Sequence[T], num_threads: int = 16) -> Iterator[R]:
    """Yields `function` of each item, in order. If the caller stops early, the calls that are queued are dropped."""
    if len(items) <= 1:
        yield from map(function, items)
        return
    size = min(max(len(items) // (_MIN_CHUNKS_PER_THREAD * num_threads), 1), _MAX_CHUNK)
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    pool = ThreadPoolExecutor(num_threads)
    try:
        for results in pool.map(lambda chunk: list(map(function, chunk)), chunks):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
