"""What the user knows of single images: `labels.csv`, and the rows that they have corrected in `clusters.csv`.

A label holds the name of its image's cluster, or `cluster 3` for one that has none. So the file is written anew when a
cluster gets another name or number, or an image another id.
"""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from equipart.clusters.embed import StoredFeatures
from equipart.clusters.fit.seeded import Seeds
from equipart.clusters.folder.history import History
from equipart.clusters.folder.tables import (
    CLUSTERS_FILE,
    LABELS_FILE,
    Names,
    parse_cluster,
    read_labels,
    read_names,
    safe_id,
    write_table,
)
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel
from equipart.clusters.result import Result
from equipart.common.console import say, warn
from equipart.errors import InputError
from equipart.storage.result_folder import ResultFolder
from equipart_data import DataError
from equipart_data.sources.tables.read import read_columns

_UNNAMED = re.compile(r"cluster (\d{1,9})")
_EXAMPLES = 20  # of a cluster that the user has named as a whole
_SCORE_ROUNDING = 0.006  # A spreadsheet may save two decimals.


@dataclass(frozen=True, eq=False)
class Labels:
    stored: dict[str, str] = field(default_factory=dict)  # labels.csv as it is
    by_id: dict[str, str] = field(default_factory=dict)  # brought up to date, with the corrections
    rows: dict[int, str] = field(default_factory=dict)  # the ids of the labelled images that have features
    examples: list[tuple[str, np.ndarray]] = field(default_factory=list)  # a cluster's name, and its most typical rows
    are_new: bool = False  # since the latest fit

    @property
    def names(self) -> list[str]:
        """Each needs a cluster."""
        return sorted({self.by_id[image_id] for image_id in self.rows.values()})

    def check_enough_clusters(self, k: int) -> None:
        if (count := len(self.names)) > k:
            some = ", ".join(map(repr, self.names[:20]))
            raise InputError(f"--k {k} is too few for the {count} names in {LABELS_FILE}, such as {some}")

    def seeds(self, features: StoredFeatures, k: int) -> Seeds | None:
        """A group for each name, and as far as `k` allows, for each other cluster that the user has named."""
        if not self.rows:
            return None
        first = dict(reversed(self.examples))
        groups = {name: first.get(name, np.empty(0, int)) for name in [*self.names, *dict(self.examples)]}
        further = [(name, rows) for name, rows in self.examples if rows is not groups[name]]
        kept = [*groups.items(), *further][:k]
        numbers = {name: number for number, name in enumerate(groups)}
        rows = np.concatenate([list(self.rows), *(rows for _, rows in kept)])
        names = [numbers[self.by_id[image_id]] for image_id in self.rows.values()]
        owners = np.repeat(np.arange(len(kept)), [len(rows) for _, rows in kept])
        chosen = StoredFeatures(features.matrix, features.positions[features.rows.searchsorted(rows)], rows)
        group_names = np.array([numbers[name] for name, _ in kept])
        return Seeds(chosen, np.append(names, owners), group_names, list(self.rows.values()))

    def name_clusters(self, result: Result) -> Names:
        """The clusters of `result` that hold labelled images, with their names."""
        clusters = self._clusters_by_id(result)
        return Names(
            {clusters[each]: self.by_id[each] for each in clusters if not _UNNAMED.fullmatch(self.by_id[each])}
        )

    def renew(self, result: Result, names: Names, folder: Path, staging: Path) -> dict[str, str]:
        """The labels as `result` and its `names` spell them. The user's file is left alone as long as it is right."""
        clusters = self._clusters_by_id(result)
        spelt = {self.by_id[image_id]: _call(cluster, names) for image_id, cluster in clusters.items()}
        labels = {image_id: spelt.get(name, name) for image_id, name in self.by_id.items()}
        if labels != self.stored:
            write_table(staging / LABELS_FILE, ("id", "name"), labels.items())
            say(f"{folder / LABELS_FILE} is written anew, with your corrections and today's names and ids")
        return labels

    def _clusters_by_id(self, result: Result) -> dict[str, int]:
        indices = result.rows.searchsorted(list(self.rows))
        return dict(zip(self.rows.values(), result.assignments.clusters.numpy()[indices].tolist(), strict=True))


def is_labels_file(source: object, folder: Path) -> bool:
    """A table of the images may have the same name, and then holds no labels of the user's."""
    return isinstance(source, Path) and source.resolve() == (folder / LABELS_FILE).resolve()


def check_edits(folder: Path, source: object) -> None:
    """Refuse a broken names.csv or labels.csv before the long work, and while the clusters' numbers still hold."""
    read_names(folder)
    if not is_labels_file(source, folder):
        read_labels(folder)


def warn_of_new_labels(folder: Path, model: ClusterModel) -> None:
    """For commands that use the `model` of `folder`, which knows nothing of labels until it is fitted to them."""
    files = ResultFolder(folder)
    is_corrected = (
        files.has_written(CLUSTERS_FILE) and (folder / CLUSTERS_FILE).exists() and not files.is_own(CLUSTERS_FILE)
    )
    try:
        is_labelled = read_labels(folder) != model.fitted.get("labels", {})
    except InputError:
        is_labelled = True
    if is_corrected or is_labelled:
        remedy = (
            "repeat `equipart cluster`" if model.fitted else f"only `equipart cluster --encoder {folder}` takes labels"
        )
        warn(f"{folder / (LABELS_FILE if is_labelled else CLUSTERS_FILE)} has changes that the model lacks; {remedy}")


def gather_labels(
    folder: Path, inputs: Inputs, usable: np.ndarray, contents: np.ndarray, history: History, used: dict[str, str]
) -> Labels:
    """The labels in `folder` for the `usable` rows [M] of `inputs`, given the `contents` [N] of all rows.

    `used` are the labels of the latest fit.
    """
    stored, names = read_labels(folder), read_names(folder)
    corrections = _read_corrections(folder, history)
    if not stored and not corrections:
        return Labels(are_new=bool(used))

    def rename(name: str, cluster: int) -> str:
        """A label follows the name that the user has since given to its cluster."""
        return names.get(cluster, name) if name == _call(cluster, history.given) else name

    earlier = dict(zip(used, np.append(history.clusters, -1)[history.find_ids(list(used))].tolist(), strict=True))
    followed = {image_id: rename(name, earlier[image_id]) for image_id, name in used.items()}
    labels = {image_id: followed[image_id] if used.get(image_id) == name else name for image_id, name in stored.items()}
    for image_id, name in labels.items():
        if unnamed := _UNNAMED.fullmatch(name):
            labels[image_id] = _call(int(unnamed[1]), names)
    for image_id, cluster in corrections.items():
        name = _call(cluster, names)
        if labels.get(image_id) not in (None, followed.get(image_id), name):
            raise InputError(
                f"{folder / LABELS_FILE} names {image_id} {labels[image_id]!r}, and {CLUSTERS_FILE} moves it to "
                f"{name!r}; undo one of them"
            )
        labels[image_id] = name

    found = _find_rows(list(labels), inputs, usable, contents, history)
    by_id: dict[str, str] = {}
    rows: dict[int, str] = {}
    for (typed, name), row in zip(labels.items(), found, strict=True):
        image_id = typed if row is None else rows.setdefault(row, safe_id(inputs.ids[row]))
        if by_id.setdefault(image_id, name) != name:
            raise InputError(f"{folder / LABELS_FILE} names {image_id} twice: {by_id[image_id]!r} and {name!r}")
    if absent := sorted(by_id.keys() - rows.values()):
        example = f"such as {absent[0]}; ids look like {safe_id(inputs.ids[int(usable[0])])}"
        if not rows and not by_id.keys() & used.keys():
            raise InputError(f"the source has none of the ids in {folder / LABELS_FILE}, {example}")
        warn(f"{len(absent):,} of the ids in {folder / LABELS_FILE} have no usable image, {example}")

    is_free = ~np.isin(contents[usable], contents[list(rows)])
    examples = _choose_examples(names, set(by_id.values()), usable[is_free], contents, history)
    return Labels(stored, by_id, dict(sorted(rows.items())), examples, labels != followed)


def _call(cluster: int, names: dict[int, str]) -> str:
    return names.get(cluster, f"cluster {cluster}")


def _read_corrections(folder: Path, history: History) -> dict[str, int]:
    """By id, the clusters in `clusters.csv` that are not those of the latest fit."""
    path = folder / CLUSTERS_FILE
    if not path.exists() or ResultFolder(folder).is_own(CLUSTERS_FILE):
        return {}
    try:
        rows = read_columns(path, ["id", "cluster", "score"])
    except DataError as error:
        warn(f"no corrections can be read: {error}")
        return {}
    positions = history.find_ids([image_id for image_id, _, _ in rows])
    corrections = {}
    ignored = []
    for (image_id, cell, score), position in zip(rows, positions.tolist(), strict=True):
        if position < 0 or (cluster := parse_cluster(cell)) == history.clusters[position]:
            continue
        # The score shows that the row is of this fit, and not from an older copy with other numbers.
        if cluster is not None and _is_near(score, history.scores[position]):
            corrections[image_id] = cluster
        else:
            ignored.append(image_id)
    if ignored:
        reason = "have no cluster's number, or the score of another fit"
        warn(f"{len(ignored):,} changed rows of {path} {reason}, and are no corrections; the first is {ignored[0]}")
    return corrections


def _is_near(cell: str, score: float) -> bool:
    try:
        return abs(float(cell.replace(",", ".") or score) - score) < _SCORE_ROUNDING
    except ValueError:
        return False


def _find_rows(
    ids: list[str], inputs: Inputs, usable: np.ndarray, contents: np.ndarray, history: History
) -> list[int | None]:
    """Each id's row. A label follows its picture: to a new name, and away from an id that has passed to another."""
    prefix = f"{inputs.root}/" if inputs.root else ""

    def fold(text: str) -> str:
        return unicodedata.normalize("NFC", text).strip().replace("\\", "/").removeprefix(prefix).removeprefix("./")

    wanted = set(map(fold, ids))
    alike: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for row in usable.tolist():
        if (key := fold(image_id := safe_id(inputs.ids[row]))) in wanted:
            alike[key][image_id] = row

    had = [history.contents[position] if position >= 0 else None for position in history.find_ids(ids).tolist()]
    present = usable[np.isin(contents[usable], [content for content in had if content is not None])]
    by_content = dict(zip(contents[present].tolist(), present.tolist(), strict=True))
    rows = []
    for image_id, content in zip(ids, had, strict=True):
        found = alike[fold(image_id)]
        named = found.get(image_id, next(iter(found.values())) if len(found) == 1 else None)
        rows.append(named if named is not None and contents[named] == content else by_content.get(content, named))
    return rows


def _choose_examples(
    names: Names, wanted: set[str], rows: np.ndarray, contents: np.ndarray, history: History
) -> list[tuple[str, np.ndarray]]:
    """Of `rows` [M], those on the cards of the clusters that the user has named, or moved an image to.

    A correction alone would be a poor start, since it lay in another cluster. The largest cluster comes first.
    """
    positions = history.find_contents(contents[rows])
    rows, positions = rows[positions >= 0], positions[positions >= 0]
    order = (-history.scores[positions]).argsort(kind="stable")
    rows, clusters = rows[order], history.clusters[positions[order]]
    sizes = np.bincount(clusters)
    typed = history.without_label_names(names)
    return [
        (_call(cluster, names), rows[clusters == cluster][:_EXAMPLES])
        for cluster in (-sizes).argsort(kind="stable").tolist()
        if sizes[cluster] and (cluster in typed or f"cluster {cluster}" in wanted)
    ]
