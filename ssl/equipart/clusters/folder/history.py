"""What a folder's earlier results knew of each image, so that names follow their images from one fit to the next.

`name_history.safetensors` holds, by content, the cluster of each image in the latest result and the last name that each
image had. A name that no cluster fits is kept there, and returns once one does.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from equipart.clusters.embed import StoredFeatures
from equipart.clusters.folder.store import Identities
from equipart.clusters.folder.tables import CLUSTERS_FILE, NAMES_FILE, Names, find_ids, read_names, safe_id, write_table
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel
from equipart.clusters.outliers import count_strangers
from equipart.clusters.result import Assignments, Result, assign
from equipart.common.console import say, warn
from equipart.distributed.groups import acting_alone
from equipart.errors import InputError
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart_data import DataError
from equipart_data.identity import look_up
from equipart_data.sources.tables.read import read_columns

HISTORY_FILE = "name_history.safetensors"
_KIND = "name history"
_NONE = -1

_MAJORITY = 0.6  # of a cluster's earlier images must have had a name, for the cluster to get it
_MAX_STRANGERS = 0.05  # of a cluster that keeps its name
_MIN_KIND = 3  # Fewer images are outliers, not a kind.
_MIN_EXAMPLES = 10  # that the user named, to judge added images by
_SCORE_TOLERANCE = 0.2  # of the deviation within the cluster
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class History:
    """Of the M images that a folder has seen."""

    contents: np.ndarray  # [M], which identify them
    clusters: np.ndarray  # [M] in the latest result, or -1
    names: np.ndarray  # [M]: indices into `texts`, or -1
    is_typed: np.ndarray  # [M]: true if the user gave that name, and false if it was passed on to an added image
    keys: np.ndarray  # [N]: the `Identities.keys` of the latest result
    scores: np.ndarray  # [N] in the latest result, whose images come first among the M
    texts: list[str] = field(default_factory=list)
    given: dict[int, str] = field(default_factory=dict)  # the latest result's names, before the user changed any
    by_labels: list[int] = field(default_factory=list)  # the clusters that only their labelled images gave a name

    @classmethod
    def empty(cls) -> "History":
        nothing = np.empty(0, np.int64)
        return cls(nothing, nothing, nothing, np.empty(0, bool), nothing, np.empty(0, np.float32))

    @classmethod
    def load(cls, folder: Path) -> "History | None":
        try:
            tensors, header = load_tensors(folder / HISTORY_FILE, _KIND)
        except InputError:
            return None
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return cls(**arrays, texts=header["texts"], given=dict(header["given"]), by_labels=header["by_labels"])

    def save(self, folder: Path) -> None:
        tensors = {name: torch.from_numpy(value) for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        header = {"texts": self.texts, "given": list(self.given.items()), "by_labels": self.by_labels}
        save_tensors(folder / HISTORY_FILE, _KIND, tensors, header)

    @property
    def id_hashes(self) -> np.ndarray:
        """[N], of the latest result's ids."""
        hashes: np.ndarray = self.keys ^ self.contents[: len(self.keys)]
        return hashes

    def find_ids(self, ids: Sequence[str]) -> np.ndarray:
        """The positions [I] in the latest result of `ids` as its tables spell them, or -1."""
        return find_ids(ids, self.id_hashes)

    def find_contents(self, contents: np.ndarray) -> np.ndarray:
        """Their positions [I] in the latest result, or -1."""
        return look_up(self.contents[: len(self.keys)], np.arange(len(self.keys)), contents, _NONE)

    def without_label_names(self, names: Names) -> Names:
        """Those of the `names` that speak for a whole cluster. One that came from labels goes when they do."""
        counts = Counter(names.values())  # The user has merged those that share a name.
        labelled = {(cluster, self.given[cluster]) for cluster in self.by_labels if counts[self.given[cluster]] == 1}
        return Names(names.items() - labelled)

    def clusters_of(self, contents: np.ndarray) -> np.ndarray:
        """[N] in the latest result, or -1."""
        return look_up(self.contents, self.clusters, contents, _NONE)

    def names_of(self, contents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their `names` [N] and `is_typed` [N]."""
        return look_up(self.contents, self.names, contents, _NONE), np.isin(contents, self.contents[self.is_typed])

    def add_images(self, contents: np.ndarray, clusters: np.ndarray) -> "History":
        """With those of the new images `contents` [N] whose `clusters` [N] in the latest result are not -1."""
        is_known = clusters != _NONE
        return replace(
            self,
            contents=np.append(self.contents, contents[is_known]),
            clusters=np.append(self.clusters, clusters[is_known]),
            names=np.append(self.names, np.full(is_known.sum(), _NONE)),
            is_typed=np.append(self.is_typed, np.zeros(is_known.sum(), bool)),
        )

    def apply_names(self, names: Names) -> "History":
        """Give the images the `names` that the latest result's clusters now have in names.csv.

        A name that the user has typed or erased holds for all of its cluster. One that was only passed on does not
        replace another, so that clusters which were merged for a while get their own names back.
        """
        texts = list(dict.fromkeys([*self.texts, *names.values()]))
        numbers = {text: number for number, text in enumerate(texts)}
        clusters = range(self.clusters.max(initial=_NONE) + 1)
        # The last entry is for the images without a cluster.
        whole = self.without_label_names(names)
        now = np.array([*(numbers.get(whole.get(cluster, ""), _NONE) for cluster in clusters), _NONE])
        is_typed = np.array([*(names.get(each) != self.given.get(each) for each in clusters), False])
        is_replaced = is_typed[self.clusters] | (self.names == _NONE)
        had = np.where(is_replaced, now[self.clusters], self.names)
        return replace(self, names=had, is_typed=self.is_typed | is_typed[self.clusters], texts=texts)

    def add_result(self, contents: np.ndarray, keys: np.ndarray, found: Assignments) -> "History":
        """Record where a new result has `found` the images `contents` [N]. Absent ones stay if they had a name."""
        is_kept = (self.names != _NONE) & ~np.isin(self.contents, contents)
        had, is_typed = self.names_of(contents)
        return History(
            np.append(contents, self.contents[is_kept]),
            np.append(found.clusters.numpy(), np.full(is_kept.sum(), _NONE)),
            np.append(had, self.names[is_kept]),
            np.append(is_typed, self.is_typed[is_kept]),
            keys,
            found.scores.numpy(),
            self.texts,
        )


@acting_alone()
def recall_history(
    folder: Path, inputs: Inputs, features: StoredFeatures, identities: Identities, model: ClusterModel | None
) -> History:
    """What `folder` knows of the images that have `features`, given the `identities` of all inputs.

    An image whose content is unknown may have been saved again, so its id counts if the earlier `model` bears that out.
    Without a stored history, the ids are all there is.
    """
    contents, keys = identities
    stored = History.load(folder)
    history = stored or History.empty()
    unknown = np.flatnonzero(~np.isin(contents[features.rows], history.contents))
    if not len(unknown) or not (folder / CLUSTERS_FILE).exists() or (stored and model is None):
        return history
    again = None
    if model is not None:
        again = assign(model, inputs, features.chunks(torch.device("cpu"), unknown), for_report=False)
    rows = features.rows[unknown]
    clusters = _look_up_ids(folder, [inputs.ids[row] for row in rows], again)
    history = history.add_images(contents[rows], clusters)
    if stored or again is None:
        return history
    is_known = clusters != _NONE
    return replace(history, keys=keys[rows[is_known]], scores=again.assignments.scores.numpy()[is_known])


def carry_names(
    result: Result, labelled: Names, history: History, identities: Identities, folder: Path, staging: Path
) -> Names:
    """The names for `result`, which replaces that in `folder`. The files that change are written to `staging`.

    The clusters that hold labelled images have the names `labelled`, whatever their other images had.
    """
    contents, keys = (array[result.rows] for array in identities)
    names = read_names(folder)
    history = history.apply_names(names)
    followed = _name_clusters(result, history, contents)
    given = Names(followed | labelled)
    by_labels = [cluster for cluster, name in labelled.items() if followed.get(cluster) != name]
    replace(history.add_result(contents, keys, result.assignments), given=given, by_labels=by_labels).save(staging)
    _warn_of_lost(history.without_label_names(names), given)
    return _renew_names_file(names, given, folder, staging)


def carry_names_by_id(result: Result, folder: Path, staging: Path) -> Names:
    """As `carry_names`, for a run. Its images never change, so their ids identify them."""
    if not (names := read_names(folder)):
        return names
    indices = np.arange(len(result.rows))
    history = History.empty().add_images(indices, _look_up_ids(folder, result.ids)).apply_names(names)
    _warn_of_lost(names, followed := _name_clusters(result, history, indices))
    return _renew_names_file(names, followed, folder, staging)


def _look_up_ids(folder: Path, ids: list[str], again: Result | None = None) -> np.ndarray:
    """The cluster [N] that `folder`'s table has for each of `ids`, or -1.

    An id may have passed to another image. `again` has the same ids under the folder's model; a cluster counts only if
    that puts most of its ids where the table has them. With that check, an id may also have another suffix.
    """
    table = {}
    with suppress(DataError, ValueError):
        rows = read_columns(folder / CLUSTERS_FILE, ["id", "cluster", "score"])
        table = {name: (int(cluster), float(score.replace(",", "."))) for name, cluster, score in rows if name}
    by_stem = {} if again is None else {name.rpartition(".")[0]: row for name, row in table.items() if "." in name}
    found = [table.get(name) or by_stem.get(name.rpartition(".")[0], (_NONE, 0)) for name in map(safe_id, ids)]
    listed, scores = np.array(found, float).reshape(-1, 2).T
    clusters = listed.astype(np.int64)
    if again is not None:
        moved = np.abs(again.assignments.scores.numpy() - scores)
        stays = again.assignments.clusters.numpy() == clusters
        for members in _group_by_cluster(clusters).values():
            is_same = stays[members] & (moved[members] <= _SCORE_TOLERANCE * scores[members].std() + _ROUNDING)
            if is_same.mean() <= 0.5:
                clusters[members] = _NONE
        # A row with the very same score is the same image, even if the user has corrected its number.
        clusters = np.where((listed != _NONE) & (moved <= _ROUNDING), again.assignments.clusters.numpy(), clusters)
    return clusters


def _name_clusters(result: Result, history: History, contents: np.ndarray) -> Names:
    """Give each cluster the name that most of its images had, unless another kind of image has joined them."""
    had, is_typed = history.names_of(contents)
    if (had == _NONE).all():
        return Names()
    is_seen = np.isin(contents, history.contents)
    typed = np.where(is_typed, had, _NONE)
    points = result.assignments.feature_sketch
    totals = np.bincount(had[had != _NONE])
    names = Names()
    for cluster, members in _group_by_cluster(result.assignments.clusters.numpy()).items():
        own = had[members]
        counts = np.bincount(own[own != _NONE], minlength=len(totals))
        best = counts.argmax()
        if counts[best] <= _MAJORITY * is_seen[members].sum():
            continue
        # Another kind shows as most of the images of another name, or as unnamed ones that are unlike the named.
        swallowed = np.delete(counts * (2 * counts > totals), best).sum()
        strangers = count_strangers(points[members[own == best]], points[members[own == _NONE]])
        # A kind that comes a few images at a time gets the name passed on, so also compare with those the user named.
        added = members[(typed[members] == _NONE) & np.isin(own, [int(best), _NONE])]
        examples = members[typed[members] == best]
        if len(examples) < _MIN_KIND:
            examples = np.flatnonzero(typed == best)
        if len(examples) >= _MIN_EXAMPLES:
            strangers = max(strangers, count_strangers(points[examples], points[added]))
        if not is_another_kind(swallowed + strangers, len(members)):
            names[cluster] = history.texts[best]
    return names


def is_another_kind(strangers: int, size: int) -> bool:
    """Whether so many are more than the outliers of a cluster of this `size`."""
    return strangers >= max(_MIN_KIND, _MAX_STRANGERS * size)


def _renew_names_file(names: Names, followed: Names, folder: Path, staging: Path) -> Names:
    """The user's file is left alone as long as its `names` are still right."""
    if followed != names:
        write_table(staging / NAMES_FILE, ("cluster", "name"), sorted(followed.items()))
        say(f"{folder / NAMES_FILE} is written anew: a cluster is named by its labels, or as most of its images were")
    return followed


def _warn_of_lost(names: Names, followed: Names) -> None:
    if lost := sorted(set(names.values()) - set(followed.values())):
        warn(f"no cluster is now mostly {', '.join(map(repr, lost))}; a name returns when one is, as with a larger K")


def _group_by_cluster(clusters: np.ndarray) -> dict[int, np.ndarray]:
    """The indices of each of the `clusters` [N] that occurs."""
    numbers, sizes = np.unique(clusters, return_counts=True)
    return dict(zip(numbers.tolist(), np.split(clusters.argsort(kind="stable"), sizes.cumsum()), strict=False))
