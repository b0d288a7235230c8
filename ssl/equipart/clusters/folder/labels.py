"""The user's labels on their way through `cluster`: as the seeds of the fit, the clusters' names, and `labels.csv`.

A label holds the name of its image's cluster, or `cluster 3` for one that has none. So the file is written anew when a
cluster gets another name or number, or an image another id.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from equipart.clusters.embed import StoredFeatures
from equipart.clusters.fit.seeded import Seeds
from equipart.clusters.folder.history import is_another_kind
from equipart.clusters.folder.tables import (
    LABELS_FILE,
    Names,
    write_table,
)
from equipart.clusters.outliers import count_strangers
from equipart.clusters.result import Result
from equipart.common.console import say
from equipart.errors import InputError

UNNAMED = re.compile(r"cluster (\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Labels:
    stored: dict[str, str] = field(default_factory=dict)  # labels.csv as it is
    by_id: dict[str, str] = field(default_factory=dict)  # brought up to date, with the corrections
    rows: dict[int, str] = field(default_factory=dict)  # the ids of the labelled images that have features
    homes: list[int] = field(default_factory=list)  # their clusters in the latest result, or -1
    examples: dict[int, tuple[str, np.ndarray]] = field(default_factory=dict)  # by cluster: its name and typical rows
    has_new: bool = False  # any that the latest fit lacked
    has_lost: bool = False  # any that it had

    @property
    def names(self) -> list[str]:
        """Each needs a cluster."""
        return sorted({self.by_id[image_id] for image_id in self.rows.values()})

    def check_enough_clusters(self, k: int) -> None:
        for name in sorted(set(self.names) - {name for name, _ in self.examples.values()}):
            if (unnamed := UNNAMED.fullmatch(name)) and int(unnamed[1]) >= k:
                image_id = next(each for each in self.rows.values() if self.by_id[each] == name)
                raise InputError(f"{image_id} is moved to {name}, and --k {k} has none; raise it, or label it by name")
        if (count := len(self.names)) > k:
            some = ", ".join(map(repr, self.names[:20]))
            raise InputError(f"--k {k} is too few for the {count} names in {LABELS_FILE}, such as {some}")

    def seeds(self, features: StoredFeatures, k: int) -> Seeds | None:
        """A group for each name, and as far as `k` allows, for each other cluster that the user has named."""
        if not self.rows:
            return None
        # A group goes by the cluster that its examples are from, or else by its name.
        owned: dict[str, list[int | str]] = {name: [] for name in self.names}
        for cluster, (name, _) in self.examples.items():
            owned.setdefault(name, []).append(cluster)
        owned = {name: own or [name] for name, own in owned.items()}
        keys = list(dict.fromkeys([*(own[0] for own in owned.values()), *self.examples]))[:k]
        numbers = {key: number for number, key in enumerate(keys)}
        examples = {numbers[cluster]: rows for cluster, (_, rows) in self.examples.items() if cluster in numbers}

        def locate(rows: np.ndarray) -> np.ndarray:
            positions: np.ndarray = features.positions[features.rows.searchsorted(rows)]
            return positions

        def choose_group(row: int, home: int) -> int:
            """Of merged clusters, a label keeps its own or takes the nearest, so that the merge can be undone."""
            own = owned[self.by_id[self.rows[row]]]
            groups = [numbers[key] for key in own if key in numbers]
            if home in own and home in numbers:
                return numbers[home]
            if len(groups) == 1:
                return groups[0]
            point = features.matrix[locate(np.array([row]))].astype(float)
            return min(groups, key=lambda group: np.square(features.matrix[locate(examples[group])] - point).mean())

        rows = np.concatenate([list(self.rows), *examples.values()])
        groups = [*map(choose_group, self.rows, self.homes), *(group for group in examples for _ in examples[group])]
        return Seeds(StoredFeatures(features.matrix, locate(rows), rows), np.array(groups), list(self.rows.values()))

    def name_clusters(self, result: Result, is_new: np.ndarray) -> Names:
        """The clusters of `result` that hold labelled images, with their names. `is_new` [N] tells added images."""
        found = result.assignments
        held = {cluster: self.by_id[image_id] for image_id, cluster in self._clusters_by_id(result).items()}
        names = Names({cluster: name for cluster, name in held.items() if not UNNAMED.fullmatch(name)})
        is_labelled = np.isin(result.rows, list(self.rows))
        # A cluster that another kind has joined loses its name, but labels would bring it back.
        for cluster in names.keys() - found.clusters[is_labelled & is_new].tolist() if is_new.any() else ():
            members = np.flatnonzero(found.clusters.numpy() == cluster)
            added = members[is_new[members]]
            strangers = count_strangers(found.feature_sketch[members[~is_new[members]]], found.feature_sketch[added])
            if is_another_kind(strangers, len(members)):
                example = result.ids[added[found.scores[added].argmin()]]
                raise InputError(
                    f"about {strangers:,} added images of a new kind, such as {example}, would be named "
                    f"{names[cluster]!r}; raise --k, or give one of them that name in {LABELS_FILE}"
                )
        return names

    def renew(self, result: Result, names: Names, folder: Path, staging: Path) -> dict[str, str]:
        """The labels as `result` and its `names` spell them. The user's file is left alone as long as it is right."""
        clusters = self._clusters_by_id(result)
        spelt = {self.by_id[image_id]: call_cluster(cluster, names) for image_id, cluster in clusters.items()}
        labels = {image_id: spelt.get(name, name) for image_id, name in self.by_id.items()}
        if labels != self.stored:
            write_table(staging / LABELS_FILE, ("id", "name"), labels.items())
            say(f"{folder / LABELS_FILE} is written anew, with your corrections and today's names and ids")
        return labels

    def _clusters_by_id(self, result: Result) -> dict[str, int]:
        indices = result.rows.searchsorted(list(self.rows))
        return dict(zip(self.rows.values(), result.assignments.clusters.numpy()[indices].tolist(), strict=True))


def call_cluster(cluster: int, names: dict[int, str]) -> str:
    """What a label calls it."""
    return names.get(cluster, f"cluster {cluster}")
