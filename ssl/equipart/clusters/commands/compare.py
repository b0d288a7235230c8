"""`equipart compare`: how two results differ, and which is better where labels can tell."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from equipart.clusters.commands.reopen import (
    check_rows,
    find_listed,
    prepare_destination,
    reopen_source,
    write_destination,
)
from equipart.clusters.folder.history import History
from equipart.clusters.folder.tables import (
    CLUSTERS_FILE,
    LABELS_FILE,
    Names,
    read_labels,
    read_named_table,
    safe_id,
)
from equipart.clusters.inputs import SourceArgument
from equipart.common.console import say, warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.evaluation import cluster_scores
from equipart.evaluation.paired import MIN_LABELS, compare_ari, match_clusters
from equipart.storage.records import MODEL_FILE, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import read_header
from equipart_data import DataError

_MIN_GAIN = 0.01  # in ARI. Among a million labels, any difference is significant.
_SHOWN_FLOWS = 5
_CHECKED_ROWS = 256
_OWNERS = {"user": "your", "source": "the source's"}


@dataclass(frozen=True, eq=False)
class _Side:
    """One result of N images. Its clusters are merged by their names."""

    folder: Path
    index: dict[str, int]  # by id, as clusters.csv spells it
    names: Names
    clusters: np.ndarray  # [N], with the user's corrections
    fitted: np.ndarray  # [N], without them
    contents: np.ndarray  # [N] of the pictures, or 0 where they are not known
    used: list[str]  # the ids whose labels went into the fit
    hides_corrections: bool  # if its table was edited, and nothing tells what the fit gave

    @classmethod
    def read(cls, folder: Path) -> Self:
        rows, names, k = read_named_table(folder)
        table, header = dict(rows), read_header(folder / MODEL_FILE)
        if not header:
            raise InputError(f"{folder / MODEL_FILE} is missing or damaged; repeat the command that made it")
        clusters = np.fromiter(table.values(), np.int64, len(table))
        if clusters.min(initial=0) < 0:
            raise InputError(f"{folder / CLUSTERS_FILE} has a negative cluster; to leave an image out, delete its row")
        fitted, contents = clusters, np.zeros_like(clusters)
        if (history := History.load(folder)) is not None:
            places = history.find_ids(list(table))
            fitted = np.where(places >= 0, history.clusters[places], clusters)
            if header["architecture"]:  # Embeddings of one picture differ with their encoder.
                contents = np.where(places >= 0, history.contents[places], 0)
        files = ResultFolder(folder)
        hides = history is None and files.has_written(CLUSTERS_FILE) and not files.is_own(CLUSTERS_FILE)
        used = list(map(safe_id, header["fitted"].get("labels") or ()))
        merged = names.merged(max(k, fitted.max(initial=0) + 1))
        index = {name: number for number, name in enumerate(table)}
        return cls(folder, index, names, merged[clusters], merged[fitted], contents, used, hides)


def compare(
    first: str | Path,
    second: str | Path,
    out: str | Path | None = None,
    *,
    labels: str | Path | None = None,
    source: SourceArgument | None = None,
    root: str | Path | None = None,
) -> dict[str, Any]:
    """Compare two results on the images that both have. Under torchrun, every rank must call it.

    Args:
        first: A finished run, or the output of `cluster`.
        second: Another, of any K and encoder.
        out: A CSV file for the images that moved, with the columns `id,from_cluster,from_name,to_cluster,to_name`.
        labels: A table of `id,name` to score against, in place of the two folders' `labels.csv`.
        source: Their source, for its own labels, if it has moved or was passed from Python.
        root: The folder in which to look for the files that a table names. By default, as for the results.

    Returns:
        `common`, `only_first` and `only_second`, which count images; `ari`, `nmi` and the share that `stayed`; `flows`,
        the largest first, each with `from`, `to` and `images`; `scores`, by "user" and "source" where those have
        labels, each with its `images` and `classes`, the scores of `first` and `second`, the `gain` in ARI, its
        `margin`, and `better`; and `better`, which is "first", "second" or None, with the `verdict` in words.
    """
    one, other = sides = [_Side.read(Path(folder).expanduser()) for folder in (first, second)]
    ids, ours, theirs = _find_common(one, other)
    table = None if labels is None else Path(labels).expanduser()
    named = _read_user_labels(sides, table)
    if out is not None:
        out = Path(out).expanduser()
        on_rank0(prepare_destination, out, [table or Path(), *(side.folder / LABELS_FILE for side in sides)])

    before, after = one.clusters[ours], other.clusters[theirs]
    stays, agreement = match_clusters(before, after)
    flows = Counter(zip(before[~stays].tolist(), after[~stays].tolist(), strict=True)).most_common()
    found: dict[str, Any] = {
        "common": len(ids),
        "only_first": len(one.index) - len(ids),
        "only_second": len(other.index) - len(ids),
        **agreement,
        "flows": [{"from": old, "to": new, "images": count} for (old, new), count in flows],
    }
    _print_agreement(found, one, other)
    if out is not None:
        moved = ((ids[index], int(before[index]), int(after[index])) for index in np.flatnonzero(~stays))
        rows = ((name, old, one.names.get(old, ""), new, other.names.get(new, "")) for name, old, new in moved)
        on_rank0(write_destination, out, ("id", "from_cluster", "from_name", "to_cluster", "to_name"), rows)
        say(f"all that moved: {out}")

    # An image whose label went into a fit is in its place by construction, and so are its copies.
    is_used = np.zeros(len(ids), bool)
    for side, indices in ((one, ours), (other, theirs)):
        used = [side.index[name] for name in side.used if name in side.index]
        contents = side.contents[used]
        is_used |= np.isin(indices, used) | np.isin(side.contents[indices], contents[contents != 0])
    found["scores"] = {}
    for kind, known in (("user", named), ("source", _read_source_labels(sides, source, root))):
        if known:
            numbers = {name: number for number, name in enumerate(dict.fromkeys(known.values()))}
            classes = np.fromiter((numbers.get(known.get(name), -1) for name in ids), np.int64, len(ids))
            is_fair = (classes >= 0) & ~is_used
            scores = _score(one.fitted[ours[is_fair]], other.fitted[theirs[is_fair]], classes[is_fair])
            _print_scores(scores, kind, sides, used=int(((classes >= 0) & is_used).sum()))
            found["scores"][kind] = scores
    found["better"], found["verdict"] = _judge(found["scores"], one, other)
    say(f"\n{found['verdict']}")
    return found


def _find_common(one: _Side, other: _Side) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The ids of the images that both have, and their indices [N] in each."""
    ids = [name for name in one.index if name in other.index]
    ours, theirs = (np.fromiter(map(side.index.get, ids), np.int64, len(ids)) for side in (one, other))
    contents = one.contents[ours], other.contents[theirs]
    is_same = (contents[0] == contents[1]) | (contents[0] == 0) | (contents[1] == 0)
    if not is_same.any():
        examples = " and ".join(next(iter(side.index), "none") for side in (one, other))
        reason = (
            f"equal ids, such as {ids[0]}, stand for different pictures" if ids else f"their first ids are {examples}"
        )
        raise InputError(f"{one.folder} and {other.folder} have no image in common: {reason}")
    if not is_same.all():
        warn(f"{(~is_same).sum():,} ids stand for different pictures in the two, such as {ids[is_same.argmin()]}")
    return [ids[index] for index in np.flatnonzero(is_same).tolist()], ours[is_same], theirs[is_same]


def _read_user_labels(sides: list[_Side], table: Path | None) -> dict[str, Any]:
    """By id. An image with two names is left out."""
    pairs = []
    if table is not None:
        pairs = [
            (safe_id(name.removeprefix("./")), label) for name, label in read_labels(table.parent, table.name).items()
        ]
        if not any(name in side.index for name, _ in pairs for side in sides):
            raise InputError(f"--labels {table} must be a table of id,name, with ids as in {CLUSTERS_FILE}")
    for side in sides if table is None else ():
        numbered = {f"cluster {number}": number for number in np.unique(side.clusters).tolist()}  # in this folder alone
        for name, label in read_labels(side.folder).items():
            if known := side.names.get(numbered[label]) if label in numbered else label:
                pairs.append((name, known))
    labels = dict(pairs)
    if doubtful := {name for name, label in pairs if labels[name] != label}:
        warn(f"{len(doubtful):,} images have two different labels and are not scored, such as {min(doubtful)}")
    return {name: label for name, label in labels.items() if name not in doubtful}


def _read_source_labels(sides: list[_Side], source: SourceArgument | None, root: str | Path | None) -> dict[str, Any]:
    """By id, of the split that the results were scored on. Collective."""
    reason = None
    for side in sides:
        if (split := read_summary(side.folder, strict=False).get("split")) is None:
            continue
        try:
            inputs, _ = reopen_source(side.folder, source, root, labels=True)
            rows = np.flatnonzero(find_listed(side.folder, inputs, list(side.index)))
            check_rows(side.folder, inputs, rows[:: len(rows) // _CHECKED_ROWS + 1])
            if not inputs.has_labels(split):
                raise InputError(f"the source of {side.folder} no longer has labels in its {split} split")
        except (InputError, DataError, OSError) as error:
            reason = reason or error
            continue
        rows = rows[inputs.split_slice(rows, split)]
        return {safe_id(inputs.ids[row]): inputs.labels[row] for row in rows[inputs.labels[rows] >= 0].tolist()}
    if reason is not None:
        warn(f"the source's own labels are left out: {reason}")
    return {}


def _score(first: np.ndarray, second: np.ndarray, classes: np.ndarray) -> dict[str, Any]:
    """Of two results' clusters [N] against the `classes` [N]."""
    gain, margin = compare_ari(first, second, classes)
    is_clear = margin is not None and abs(gain) > max(margin, _MIN_GAIN)
    return {
        "images": len(classes),
        "classes": len(np.unique(classes)),
        "first": cluster_scores(first, classes),
        "second": cluster_scores(second, classes),
        "gain": gain,
        "margin": margin,
        "better": ("second" if gain > 0 else "first") if is_clear else None,
    }


def _judge(scores: dict[str, Any], one: _Side, other: _Side) -> tuple[str | None, str]:
    """Which is better, and that in words. The user's labels come before the source's."""
    for kind, each in scores.items():
        if each["better"] is not None:
            winner = one if each["better"] == "first" else other
            if winner.hides_corrections:
                edited = winner.folder / CLUSTERS_FILE
                return None, f"cannot tell: {winner.folder} is ahead, but {edited} was edited, which may be why"
            return each["better"], f"{winner.folder} is better, on {_OWNERS[kind]} labels"
    gains = [abs(each["gain"]) for each in scores.values() if each["margin"] is not None]
    if gains and max(gains) <= _MIN_GAIN:
        return None, "cannot tell which is better: they score alike"
    if gains:
        return None, "cannot tell which is better: the difference may be chance, and more labels would show"
    remedy = "name about 100 random images that neither fit has used, in a table of id,name, and give it as --labels"
    return None, f"nothing can tell which is better: {remedy}"


def _print_agreement(found: dict[str, Any], one: _Side, other: _Side) -> None:
    def describe(side: _Side, cluster: int) -> str:
        return f"{cluster} {side.names[cluster]!r}" if cluster in side.names else str(cluster)

    sizes = (f"{side.folder} ({len(np.unique(side.clusters)):,} clusters)" for side in (one, other))
    alone = [(found["only_first"], one), (found["only_second"], other)]
    others = "".join(f", {count:,} only in {side.folder}" for count, side in alone if count)
    say(f"{' -> '.join(sizes)}: {found['common']:,} images in both{others}")
    moved = sum(flow["images"] for flow in found["flows"])
    agreement = f"ARI {found['ari']:.3f}, NMI {found['nmi']:.3f}"
    say(f"{found['stayed']:.1%} stay in a matching cluster, and {moved:,} move; {agreement}")
    for flow in found["flows"][:_SHOWN_FLOWS]:
        say(f"{flow['images']:9,}  from cluster {describe(one, flow['from'])} to {describe(other, flow['to'])}")


def _print_scores(scores: dict[str, Any], kind: str, sides: list[_Side], *, used: int) -> None:
    left_out = f", without the {used:,} that went into a fit" if used else ""
    classes = f", in {scores['classes']:,} classes" if scores["classes"] > 1 else ""
    say(f"\nagainst {scores['images']:,} of {_OWNERS[kind]} labels{classes}{left_out}:")
    if scores["margin"] is None:
        say(f"  too few to tell; it takes {MIN_LABELS}, with two or more names that repeat")
        return
    for side, own in zip(sides, (scores["first"], scores["second"]), strict=True):
        say(f"  acc {own['acc']:.3f}  NMI {own['nmi']:.3f}  ARI {own['ari']:.3f}  {side.folder}")
    say(f"  ARI changes by {scores['gain']:+.3f}, give or take {scores['margin']:.3f}")
