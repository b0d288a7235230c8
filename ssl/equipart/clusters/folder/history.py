"""What a folder's earlier results knew of each image, so that names follow their images from one fit to the next.

`name_history.safetensors` holds, by content, the cluster of each image in the latest result and the last name that each
image had. A name that no cluster fits is kept there, and returns once one does.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from equipart.clusters.folder.tables import CLUSTERS_FILE, NAMES_FILE, Names, read_names, safe_id, write_names
from equipart.clusters.outliers import count_strangers
from equipart.clusters.result import Result
from equipart.common.console import say, warn
from equipart.errors import InputError
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart_data import DataError
from equipart_data.loading.old_identity import hash64, look_up
from equipart_data.sources.tables.read import read_columns

HISTORY_FILE = "name_history.safetensors"
_NONE = -1
_KIND = "name history"
_MAJORITY = 0.6
_MAX_STRANGERS = 0.05  # of a cluster that keeps its name
_MIN_KIND = 3  # Fewer images are outliers, not a kind.
_MIN_EXAMPLES = 10
_SCORE_TOLERANCE = 0.2  # of the deviation within the cluster
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class History:
    """Of the M images that a folder has seen."""

    contents: np.ndarray  # [M], which identify them
    clusters: np.ndarray  # [M] in the latest result, or -1
    names: np.ndarray  # [M]: indices into `texts`, or -1
    is_typed: np.ndarray  # [M]: whether the user gave that name, or it was passed on to an added image
    texts: list[str] = field(default_factory=list)
    given: dict[int, str] = field(default_factory=dict)  # the latest result's names, before the user changed any
    listed: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # [N]: `listings` of the latest result

    @classmethod
    def load(cls, folder: Path) -> "History | None":
        try:
            tensors, header = load_tensors(folder / HISTORY_FILE, _KIND)
        except InputError:
            return None
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return cls(**arrays, texts=header["texts"], given=dict(header["given"]))

    @classmethod
    def of(cls, contents: np.ndarray, clusters: np.ndarray) -> "History":
        """Of the images [N] whose earlier `clusters` [N] are not -1."""
        is_known = clusters != _NONE
        return cls(
            contents[is_known], clusters[is_known], np.full(is_known.sum(), _NONE), np.zeros(is_known.sum(), bool)
        )

    def save(self, folder: Path) -> None:
        tensors = {
            name: torch.from_numpy(getattr(self, name))
            for name in ("contents", "clusters", "names", "is_typed", "listed")
        }
        save_tensors(folder / HISTORY_FILE, _KIND, tensors, {"texts": self.texts, "given": list(self.given.items())})

    def clusters_of(self, contents: np.ndarray) -> np.ndarray:
        """[N] in the latest result, or -1."""
        return look_up(self.contents, self.clusters, contents, _NONE)

    def joined(self, other: "History") -> "History":
        """With the images of `other`, which has no names and none of these images."""
        contents, clusters = np.append(self.contents, other.contents), np.append(self.clusters, other.clusters)
        names, is_typed = np.append(self.names, other.names), np.append(self.is_typed, other.is_typed)
        return replace(self, contents=contents, clusters=clusters, names=names, is_typed=is_typed)

    def named(self, names: Names) -> "History":
        """After the user has left the latest result with `names`.

        A name that the user has typed or erased holds for all of its cluster. One that was only passed on does not
        replace another, so that clusters which were merged for a while get their own names back.
        """
        texts = list(dict.fromkeys([*self.texts, *names.by_cluster.values()]))
        numbers = {text: number for number, text in enumerate(texts)}
        clusters = range(self.clusters.max(initial=_NONE) + 1)
        # The last entry is for the images without a cluster.
        now = np.array([*(numbers.get(names.by_cluster.get(cluster, ""), _NONE) for cluster in clusters), _NONE])
        is_typed = np.array([*(names.by_cluster.get(each) != self.given.get(each) for each in clusters), False])
        is_replaced = is_typed[self.clusters] | (self.names == _NONE)
        had = np.where(is_replaced, now[self.clusters], self.names)
        return replace(self, names=had, is_typed=self.is_typed | is_typed[self.clusters], texts=texts)

    def followed_by(self, contents: np.ndarray, clusters: np.ndarray, names: Names) -> "History":
        """Once the images `contents` [N] lie in `clusters` [N] with these `names`. Others are kept if they had one."""
        is_kept = (self.names != _NONE) & ~np.isin(self.contents, contents)
        return History(
            np.append(contents, self.contents[is_kept]),
            np.append(clusters, np.full(is_kept.sum(), _NONE)),
            np.append(look_up(self.contents, self.names, contents, _NONE), self.names[is_kept]),
            np.append(np.isin(contents, self.contents[self.is_typed]), self.is_typed[is_kept]),
            self.texts,
            names.by_cluster,
        )


def listings(ids: list[str], contents: np.ndarray) -> np.ndarray:
    """[N]: each stands for an id with one of `contents` [N]."""
    return np.fromiter(map(hash64, ids), np.int64, len(ids)) ^ contents


def clusters_by_id(folder: Path, ids: list[str], again: Result | None = None) -> np.ndarray:
    """The cluster [N] that `folder`'s table has for each of `ids`, or -1.

    An id may have passed to another image. `again` has the same ids under the folder's model; a cluster counts only if
    that puts most of its ids where the table has them. With that check, an id may also have another suffix.
    """
    table = {}
    with suppress(DataError, ValueError):
        rows = read_columns(folder / CLUSTERS_FILE, ["id", "cluster", "score"])
        table = {name: (int(cluster), float(score.replace(",", "."))) for name, cluster, score in rows if name}
    converted = {} if again is None else {name.rpartition(".")[0]: row for name, row in table.items() if "." in name}
    found = [table.get(name) or converted.get(name.rpartition(".")[0], (_NONE, 0)) for name in map(safe_id, ids)]
    listed, scores = np.array(found, float).reshape(-1, 2).T
    clusters = listed.astype(np.int64)
    if again is not None:
        moved = np.abs(again.assignments.scores.numpy() - scores)
        stays = again.assignments.clusters.numpy() == clusters
        for members in _members(clusters).values():
            is_same = stays[members] & (moved[members] <= _SCORE_TOLERANCE * scores[members].std() + _ROUNDING)
            if is_same.mean() <= 0.5:
                clusters[members] = _NONE
    return clusters


def carry_names(result: Result, staging: Path, history: History, contents: np.ndarray) -> Names:
    """The names for `result`, whose images have these `contents` [N], and which replaces those around `staging`."""
    names = read_names(staging.parent)
    history = history.named(names)
    followed = _follow(result, history, contents)
    history = history.followed_by(contents, result.assignments.clusters.numpy(), followed)
    replace(history, listed=listings(result.ids, contents)).save(staging)
    return _renew_file(names, followed, staging)


def carry_names_by_id(result: Result, staging: Path) -> Names:
    """Likewise for a run, whose images never change."""
    if not (names := read_names(staging.parent)):
        return names
    indices = np.arange(len(result.rows))
    history = History.of(indices, clusters_by_id(staging.parent, result.ids))
    return _renew_file(names, _follow(result, history.named(names), indices), staging)


def _renew_file(names: Names, followed: Names, staging: Path) -> Names:
    """The user's file is left alone while it holds."""
    folder = staging.parent
    if followed != names:
        write_names(staging / NAMES_FILE, sorted(followed.by_cluster.items()))
        say(f"{folder / NAMES_FILE} is written anew: a cluster has a name only where most of its images had that name")
    if lost := sorted(set(names.by_cluster.values()) - set(followed.by_cluster.values())):
        warn(f"no cluster is now mostly {', '.join(map(repr, lost))}; a name returns when one is, as with a larger K")
    return followed


def _follow(result: Result, history: History, contents: np.ndarray) -> Names:
    had = look_up(history.contents, history.names, contents, _NONE)
    if (had == _NONE).all():
        return Names()
    is_seen = np.isin(contents, history.contents)
    typed = np.where(np.isin(contents, history.contents[history.is_typed]), had, _NONE)
    points = result.assignments.feature_sketch
    totals = np.bincount(had[had != _NONE])
    names = {}
    for cluster, members in _members(result.assignments.clusters.numpy()).items():
        own = had[members]
        counts = np.bincount(own[own != _NONE], minlength=len(totals))
        best = counts.argmax()
        if counts[best] <= _MAJORITY * is_seen[members].sum():
            continue
        # Another kind has joined it: most of the images of another name, or some that are unlike its own.
        swallowed = np.delete(counts * (2 * counts > totals), best).sum()
        strangers = count_strangers(points[members[own == best]], points[members[own == _NONE]])
        # A kind that comes a few images at a time shows only against those that the user saw.
        added = members[(typed[members] == _NONE) & np.isin(own, [int(best), _NONE])]
        seen = members[typed[members] == best]
        if len(seen) < _MIN_KIND:
            seen = np.flatnonzero(typed == best)
        if len(seen) >= _MIN_EXAMPLES:
            strangers = max(strangers, count_strangers(points[seen], points[added]))
        if swallowed + strangers < max(_MIN_KIND, _MAX_STRANGERS * len(members)):
            names[cluster] = history.texts[best]
    return Names(names)


def _members(clusters: np.ndarray) -> dict[int, np.ndarray]:
    """The indices of each of the `clusters` [N] that occurs."""
    numbers, sizes = np.unique(clusters, return_counts=True)
    return dict(zip(numbers.tolist(), np.split(clusters.argsort(kind="stable"), sizes.cumsum()), strict=False))
