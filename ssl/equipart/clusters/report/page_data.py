"""The JSON that the page's scripts draw. An *item* is an index into the lists under "items"."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from equipart.clusters.names import Names
from equipart.clusters.report.file_facts import describe_copies
from equipart.clusters.report.map_layout import lay_out
from equipart.clusters.report.selection import Selection
from equipart.clusters.report.sprites import sprite_sheets
from equipart.clusters.result import Result
from equipart_data.loading.images import printable

SEARCHABLE = 200_000  # ids, besides those with a picture; and as many skipped ones


def page_data(result: Result, selection: Selection, names: Names) -> dict[str, Any]:
    inputs = result.inputs
    shown = selection.shown
    outlier_model, _ = result.outliers
    defects = result.defects

    def items(indices: np.ndarray | int) -> Any:
        return np.searchsorted(shown, indices).tolist()

    clusters = [
        {
            "size": size,
            "name": names.by_cluster.get(cluster, ""),
            "typical": items(selection.typical[cluster]),
            "borderline": items(selection.borderline[cluster]),
        }
        for cluster, size in enumerate(result.sizes.tolist())
    ]
    duplicates = [
        {
            "size": len(result.duplicates.groups[number]),
            "items": items(members),
            "similarities": result.duplicates.best_similarities[members].round(3).tolist(),
            "files": describe_copies(inputs, result.rows[members]),
        }
        for number, members in enumerate(selection.duplicates)
    ]
    scored = inputs.split_slice(result.rows, inputs.scored_split)
    return {
        "noun": inputs.noun,
        "root": inputs.root and {"path": printable(inputs.root), "url": Path(inputs.root).as_uri()},
        "fingerprint": _fingerprint(result, names),
        "items": _describe_items(result, shown),
        "clusters": clusters,
        "outliers": items(selection.outliers),
        "outlierThreshold": outlier_model.threshold,
        "defects": {items(index): defects[index] for index in selection.outliers.tolist() if index in defects},
        "duplicates": duplicates,
        "classes": inputs.classes,
        "confusion": _count_labels(result, scored),
        "labelCounts": _count_labels(result, slice(None)) if len(inputs.splits) > 1 else None,
        "pictures": sprite_sheets(inputs, result.rows[shown]) if inputs.images else None,
    }


def search_index(result: Result, selection: Selection) -> dict[str, Any]:
    """What the search box looks through."""
    indices = np.union1d(np.arange(min(len(result.rows), SEARCHABLE)), selection.shown)
    return {
        "ids": [result.ids[index] for index in indices],
        "numbers": result.assignments.clusters[indices].tolist(),
        "skipped": result.skipped[:SEARCHABLE],
    }


def _describe_items(result: Result, shown: np.ndarray) -> dict[str, Any]:
    assignments = result.assignments
    _, outlier_scores = result.outliers
    x, y = _rounded(lay_out(assignments.embedding_sketch[shown].float()).T, 4)
    return {
        "id": [result.ids[index] for index in shown],
        "cluster": assignments.clusters[shown].tolist(),
        "rival": assignments.rivals[shown].tolist(),
        "score": _rounded(assignments.scores[shown], 3),
        "outlier": _rounded(outlier_scores[shown], 3),
        "label": result.inputs.labels[result.rows[shown]].tolist(),
        "x": x,
        "y": y,
    }


def _count_labels(result: Result, part: slice) -> Any:
    """[class, cluster, count] for each pair that occurs in a `part` of the result's rows."""
    labels = result.inputs.labels[result.rows[part]].astype(np.int64)
    clusters = result.assignments.clusters[part].numpy()
    cells, counts = np.unique((labels * result.k + clusters)[labels >= 0], return_counts=True)
    return np.stack([*np.divmod(cells, result.k), counts], axis=1).tolist()


def _fingerprint(result: Result, names: Names) -> str:
    """Names that are typed and not yet saved stay in the browser under this, so no other report shows them."""
    digest = hashlib.sha256(result.assignments.scores.numpy().tobytes())
    digest.update(result.assignments.clusters.numpy().tobytes())
    digest.update(json.dumps(names.by_cluster).encode())
    return digest.hexdigest()[:16]


def _rounded(values: Tensor, decimals: int) -> Any:
    return values.double().round(decimals=decimals).tolist()
