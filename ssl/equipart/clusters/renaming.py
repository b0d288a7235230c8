"""Keeping `names.csv` true when a folder's clusters are fitted again."""

from collections import Counter
from pathlib import Path

from equipart.clusters.csv_files import CLUSTERS_FILE, read_clusters, safe_id, write_names
from equipart.clusters.names import NAMES_FILE, Names, read_names
from equipart.clusters.refit import Moves
from equipart.clusters.result import Result
from equipart.common.console import say, warn
from equipart.errors import InputError
from equipart_data import DataError


def carry_names(result: Result, folder: Path, staging: Path, moves: Moves | None) -> Names:
    """The names for `result`, which is about to replace the results in `folder`.

    The file is left alone while its numbers mean the same. If not, one is written to `staging` in which the names
    have followed their images. `moves` tell where those went; without them, the ids in `clusters.csv` do.
    """
    path = folder / NAMES_FILE
    try:
        names = read_names(folder)
    except InputError as error:  # Not worth losing the results for.
        warn(f"{error}. The report has no names; as the clusters have been fitted again, check the file's numbers")
        return Names()
    if not names:
        return names

    votes = _earlier_names(_moves_by_id(result, folder) if moves is None else moves, names)
    if not votes:
        warn(f"no image was in the earlier results, so check that the names in {path} still fit")
    majority = {cluster: _majority(counts) for cluster, counts in votes.items()}
    kept = {
        cluster: name
        for cluster, name in names.by_cluster.items()
        if cluster < result.k and majority.get(cluster, name) == name
    }
    if kept == names.by_cluster:
        return names

    followed = kept | {cluster: name for cluster, name in majority.items() if name is not None}
    write_names(staging / NAMES_FILE, sorted(followed.items()))
    say(f"some numbers in {path} now mean other clusters, so it is written anew: the names follow their images")
    if lost := sorted(set(names.by_cluster.values()) - set(followed.values())):
        warn(f"no cluster is now mostly {', '.join(map(repr, lost))}")
    return Names(followed)


def _moves_by_id(result: Result, folder: Path) -> Moves:
    try:
        earlier = dict(read_clusters(folder / CLUSTERS_FILE))
    except (InputError, DataError):
        return Counter()
    rows = zip(map(safe_id, result.ids), result.assignments.clusters.tolist(), strict=True)
    return Counter((earlier[image_id], cluster) for image_id, cluster in rows if image_id in earlier)


def _earlier_names(moves: Moves, names: Names) -> dict[int, Counter[str | None]]:
    """For each new cluster with images of the earlier results: how many of those had each name, or none."""
    votes: dict[int, Counter[str | None]] = {}
    for (earlier, cluster), count in moves.items():
        votes.setdefault(cluster, Counter())[names.by_cluster.get(earlier)] += count
    return votes


def _majority(counts: Counter[str | None]) -> str | None:
    name, count = counts.most_common(1)[0]
    return name if 2 * count > counts.total() else None
