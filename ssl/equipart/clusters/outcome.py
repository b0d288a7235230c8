"""A finished clustering, as the tables and the report need it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from equipart.clusters.catalogue import Catalogue, Failures
from equipart.clusters.choice import Choice
from equipart.clusters.duplicates import near_duplicates
from equipart.clusters.placement import Placement
from equipart.clusters.tables import write_clusters, write_duplicates, write_skipped


@dataclass(frozen=True, eq=False)
class Outcome:
    catalogue: Catalogue
    rows: np.ndarray  # [n]: the catalogue's rows that have a cluster
    placement: Placement  # of those rows, on the CPU
    failures: Failures
    k: int
    title: str
    facts: dict[str, str]  # how the clusters were made
    scores: dict[str, float] = field(default_factory=dict)  # against the labels of the catalogue's scored split
    choice: Choice | None = None

    @cached_property
    def ids(self) -> list[str]:
        return [self.catalogue.ids[row] for row in self.rows.tolist()]

    @cached_property
    def skipped(self) -> list[tuple[str, str]]:
        return self.catalogue.all_skipped(self.failures)

    @cached_property
    def sizes(self) -> np.ndarray:
        """[k]"""
        return np.bincount(self.placement.clusters.numpy(), minlength=self.k)

    @cached_property
    def duplicates(self) -> list[np.ndarray]:
        """Groups of indices into `rows`."""
        return near_duplicates(self.placement.features)

    def write_tables(self, folder: Path) -> None:
        clusters, scores = self.placement.clusters.tolist(), self.placement.scores.tolist()
        write_clusters(folder / "clusters.csv", zip(self.ids, clusters, scores, strict=True))
        write_skipped(folder / "skipped.csv", self.skipped)
        write_duplicates(folder / "duplicates.csv", ([self.ids[i] for i in group] for group in self.duplicates))
