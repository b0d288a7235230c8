"""Gathering what the user has edited in a result's folder: `labels.csv`, and the rows corrected in `clusters.csv`."""

import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from equipart.clusters.folder.history import History
from equipart.clusters.folder.labels import UNNAMED, Labels, call_cluster
from equipart.clusters.folder.tables import (
    CLUSTERS_FILE,
    LABELS_FILE,
    Names,
    parse_cluster,
    read_labels,
    read_names,
    safe_id,
)
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel
from equipart.common.console import warn
from equipart.errors import InputError
from equipart.storage.result_folder import ResultFolder
from equipart_data import DataError
from equipart_data.sources.tables.read import read_columns

_EXAMPLES = 20
_FEW_EXAMPLES = 3  # of a cluster that only labels have named. More would keep new labels from improving it.
_SCORE_ROUNDING = 0.006  # A spreadsheet may save two decimals.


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
    is_corrected = (folder / CLUSTERS_FILE).exists() and files.has_written(CLUSTERS_FILE)
    is_corrected = is_corrected and not files.is_own(CLUSTERS_FILE)
    try:
        is_labelled = read_labels(folder) != model.fitted.get("labels", {})
    except InputError:
        is_labelled = True
    if is_corrected or is_labelled:
        remedy = "repeat `equipart cluster`" if model.fitted else "only `equipart cluster` takes labels, and no run"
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
        return Labels(has_lost=bool(used))

    labels, used = _follow_names(stored, used, names, history)
    for image_id, cluster in corrections.items():
        name = call_cluster(cluster, names)
        if labels.get(image_id) not in (None, used.get(image_id), name):
            raise InputError(
                f"{folder / LABELS_FILE} names {image_id} {labels[image_id]!r}, and {CLUSTERS_FILE} moves it to "
                f"{name!r}; undo one of them"
            )
        labels[image_id] = name
    _check_spelling(set(labels.values()), set(names.values()), folder)

    by_id, rows = _follow_images(labels, inputs, usable, contents, history)
    if absent := sorted(by_id.keys() - rows.values()):
        example = f"such as {absent[0]}; ids look like {safe_id(inputs.ids[int(usable[0])])}"
        if not rows and not by_id.keys() & used.keys():
            raise InputError(f"the source has none of the ids in {folder / LABELS_FILE}, {example}")
        warn(f"{len(absent):,} of the ids in {folder / LABELS_FILE} have no usable image, {example}")

    homes = history.clusters_of(contents[list(rows)]).tolist()
    by_id, moved_to = _name_targets(by_id, set(zip(homes, map(by_id.__getitem__, rows.values()), strict=True)), names)

    # A cluster that only labels have named stands for its name until one of those is taken back.
    lost = {name for _, name in used.items() - labels.items()}
    whole = history.without_label_names(names) | moved_to
    standing = {cluster: (name, _FEW_EXAMPLES) for cluster, name in names.items() if name not in lost}
    standing |= {cluster: (name, _EXAMPLES) for cluster, name in whole.items()}
    free = usable[~np.isin(contents[usable], contents[list(rows)])]
    examples = _choose_examples(standing, free, contents, history)
    return Labels(stored, by_id, rows, homes, examples, bool(labels.items() - used.items()), bool(lost))


def _follow_names(
    stored: dict[str, str], used: dict[str, str], names: Names, history: History
) -> tuple[dict[str, str], dict[str, str]]:
    """The `stored` labels and those that the latest fit `used`, under the `names` that their clusters have now."""
    renamed = {}  # by id
    for (image_id, name), position in zip(used.items(), history.find_ids(list(used)).tolist(), strict=True):
        cluster = int(history.clusters[position]) if position >= 0 else -1
        is_erased = bool(names) and cluster not in history.by_labels
        if name == history.given.get(cluster) and (cluster in names or is_erased):
            renamed[image_id] = call_cluster(cluster, names)
    # Other rows with an old name follow too, unless the user or the report has already changed the fitted ones.
    successors = {used[image_id]: name for image_id, name in renamed.items() if stored.get(image_id) == used[image_id]}

    def follow(image_id: str, name: str) -> str:
        name = renamed[image_id] if image_id in renamed and name == used[image_id] else successors.get(name, name)
        return call_cluster(int(unnamed[1]), names) if (unnamed := UNNAMED.fullmatch(name)) else name

    now, before = ({each: follow(each, name) for each, name in labels.items()} for labels in (stored, used))
    return now, before


def _name_targets(
    labels: dict[str, str], claims: set[tuple[int, str]], names: Names
) -> tuple[dict[str, str], dict[int, str]]:
    """`labels` in which `cluster 3` has taken a new name that only its images have, and what each such one is called.

    `claims` are the labelled images' clusters in the latest result, with their labels. Two names would be a split.
    """
    targets = {int(unnamed[1]): unnamed[0] for unnamed in map(UNNAMED.fullmatch, labels.values()) if unnamed}
    for cluster, unnamed in targets.items():
        new = [name for home, name in claims if home == cluster and name not in (*names.values(), *targets.values())]
        if len(new) == 1 and all(home == cluster for home, name in claims if name == new[0]):
            targets[cluster] = new[0]
            labels = {image_id: new[0] if name == unnamed else name for image_id, name in labels.items()}
    return labels, targets


def _check_spelling(labelled: set[str], named: set[str], folder: Path) -> None:
    """A slip would take a whole cluster."""
    spellings: dict[str, str] = {}
    for name in sorted(labelled | named):
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name and {name, other} - named:
            raise InputError(f"{other!r} and {name!r} are nearly one name; spell them alike in {folder / LABELS_FILE}")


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
    if len(rows) and (positions < 0).all():
        warn(f"corrections in {path} cannot be told from its other rows; if you made any, put them in {LABELS_FILE}")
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


def _follow_images(
    labels: dict[str, str], inputs: Inputs, usable: np.ndarray, contents: np.ndarray, history: History
) -> tuple[dict[str, str], dict[int, str]]:
    """`labels` by the ids that their pictures have now, and those ids by the ascending rows that are `usable` [M]."""
    had = [history.contents[position] if position >= 0 else None for position in history.find_ids(list(labels))]
    present = usable[np.isin(contents[usable], [content for content in had if content is not None])]
    by_content = dict(zip(contents[present].tolist(), present.tolist(), strict=True))
    is_familiar = np.isin(contents, history.contents)

    by_id: dict[str, str] = {}
    rows: dict[int, str] = {}
    passed_on = []
    for (typed, name), row, content in zip(labels.items(), _find_rows(list(labels), inputs, usable), had, strict=True):
        if content is not None and row is None:
            row = by_content.get(content)
        # A picture that is new to the folder, under a known id, has most likely been saved again.
        elif content is not None and contents[row] != content and (content in by_content or is_familiar[row]):
            passed_on.append(typed)
            if (row := by_content.get(content)) is None:
                continue
        image_id = typed if row is None else rows.setdefault(row, safe_id(inputs.ids[row]))
        if by_id.setdefault(image_id, name) != name:
            raise InputError(f"{LABELS_FILE} names {image_id} twice: {by_id[image_id]!r} and {name!r}")
    if passed_on:
        warn(
            f"{len(passed_on):,} ids in {LABELS_FILE}, such as {passed_on[0]}, meant other images in the last result; "
            "their labels follow those images, or go with them"
        )
    return by_id, dict(sorted(rows.items()))


def _find_rows(ids: list[str], inputs: Inputs, usable: np.ndarray) -> list[int | None]:
    """The one of the `usable` rows [M] that has each of `ids`, also as a full path or as Windows spells it."""
    prefix = f"{inputs.root}/" if inputs.root else ""

    def fold(text: str) -> str:
        return unicodedata.normalize("NFC", text).strip().replace("\\", "/").removeprefix(prefix).removeprefix("./")

    alike: dict[str, dict[str, int]] = {fold(typed): {} for typed in ids}
    for row in usable.tolist():
        if (key := fold(image_id := safe_id(inputs.ids[row]))) in alike:
            alike[key][image_id] = row
    found = ((typed, alike[fold(typed)]) for typed in ids)
    return [next(iter(rows.values())) if len(rows) == 1 else rows.get(typed) for typed, rows in found]


def _choose_examples(
    wanted: dict[int, tuple[str, int]], rows: np.ndarray, contents: np.ndarray, history: History
) -> dict[int, tuple[str, np.ndarray]]:
    """The most typical `rows` [M] of the latest result's clusters that are `wanted` with a name and a count.

    They say what a name means, which a correction would not, since it lay elsewhere. The largest cluster comes first.
    """
    positions = history.find_contents(contents[rows])
    rows, positions = rows[positions >= 0], positions[positions >= 0]
    order = (-history.scores[positions]).argsort(kind="stable")
    rows, clusters = rows[order], history.clusters[positions[order]]
    largest = [
        (cluster, *wanted[cluster]) for cluster, _ in Counter(clusters.tolist()).most_common() if cluster in wanted
    ]
    return {cluster: (name, rows[clusters == cluster][:count]) for cluster, name, count in largest}
