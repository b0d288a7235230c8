"""Pairs of near-duplicates, and the groups that they join up to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


@dataclass(frozen=True, eq=False)
class Duplicates:
    """Among `count` images, which are known by their indices."""

    count: int
    pairs: np.ndarray  # [P, 2], the lower index first
    similarities: np.ndarray  # [P], up to 1
    threshold: float
    is_by_pixels: bool  # or else by embeddings
    defects: dict[int, str]  # "blank", "nearly blank" or "noise", for the images whose pixels show that

    @cached_property
    def group_of(self) -> np.ndarray:
        """[count]: each image's group, or -1. Group 0 is the largest."""
        component = components(self.pairs, self.count)
        sizes = np.bincount(component)
        numbers = np.argsort(np.argsort(-sizes, kind="stable"))
        return np.where(sizes > 1, numbers, -1)[component]

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """Each group's ascending indices."""
        members = np.flatnonzero(self.group_of >= 0)
        members = members[np.argsort(self.group_of[members], kind="stable")]
        ends = np.bincount(self.group_of[members]).cumsum()
        return np.split(members, ends)[:-1]

    @cached_property
    def best_similarities(self) -> np.ndarray:
        """[count]: to the closest other in the group, or 0."""
        best = np.zeros(self.count)
        np.maximum.at(best, self.pairs, self.similarities[:, None])
        return best


def components(pairs: np.ndarray, count: int) -> np.ndarray:
    """The connected component [count] of each node, in the graph with the edges `pairs` [P, 2]."""
    graph = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), (count, count))
    component: np.ndarray = connected_components(graph, directed=False)[1]
    return component
