"""The report's page, and the JSON from which the scripts in `page/` draw it.

An *item* is an image with a thumbnail, and an index into the lists under "items".
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import jinja2
import numpy as np
from PIL import Image
from torch import Tensor

from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.folder.tables import Names, safe_id
from equipart.clusters.inputs import Inputs
from equipart.clusters.report.findings import Findings
from equipart.clusters.report.map_layout import lay_out
from equipart.clusters.report.pictures import Selection, draw_sprite_sheets, find_neighbours, select_images
from equipart.clusters.result import Result
from equipart_data import DataError, Images
from equipart_data.decoding.decoder import Picture
from equipart_data.identity import hash64
from equipart_data.ids import printable
from equipart_data.images import DecodedImages

_SKIPPED_ROWS = 500
_SEARCHABLE = 200_000  # ids, besides those with a picture; and as many skipped ones

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("equipart.clusters.report", "page"), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def write_report(
    path: Path,
    result: Result,
    names: Names,
    *,
    title: str,
    facts: Mapping[str, str],
    scores: Mapping[str, float],
    choice: Choice | None,
) -> None:
    """The page in a result's folder, in which clusters can be named and images labelled."""
    findings = Findings.of_fit(result)
    _write_page(
        path, result, findings, names, is_prediction=False, title=title, facts=facts, scores=scores, choice=choice
    )


def write_prediction_report(
    path: Path, result: Result, findings: Findings, names: Names, *, title: str, facts: Mapping[str, str]
) -> None:
    """New images in the clusters of a stored model."""
    _write_page(path, result, findings, names, is_prediction=True, title=title, facts=facts, scores={}, choice=None)


def _write_page(
    path: Path, result: Result, findings: Findings, names: Names, *, is_prediction: bool, **head: Any
) -> None:
    selection = select_images(result, findings)
    page = _TEMPLATES.get_template("report.html").render(
        **head,
        result=result,
        findings=findings,
        data=_build_page_data(result, findings, selection, names) | {"isPrediction": is_prediction},
        index=_build_search_index(result, findings, selection),
        noun=result.inputs.noun,
        copies=sum(len(group) - 1 for group in findings.duplicate_groups),
        skipped=result.skipped[:_SKIPPED_ROWS],
    )
    path.write_text(page, encoding="utf-8", errors="replace")  # A file's name need not be valid UTF-8.


def _build_page_data(result: Result, findings: Findings, selection: Selection, names: Names) -> dict[str, Any]:
    inputs = result.inputs
    shown = selection.shown

    def items(indices: np.ndarray | Sequence[int] | int) -> Any:
        return np.searchsorted(shown, indices).tolist()

    clusters = [
        {
            "size": size,
            "name": names.get(cluster, ""),
            "typical": items(selection.typical[cluster]),
            "borderline": items(selection.borderline[cluster]),
        }
        for cluster, size in enumerate(findings.count_members(result.k).tolist())
    ]
    new_kinds = [
        {"size": len(members), "items": items(examples)}
        for members, examples in zip(findings.new_kinds, selection.new_kinds, strict=True)
    ]
    duplicates = [
        {
            "size": len(result.duplicates.groups[number]),
            "items": items(members),
            "similarities": result.duplicates.best_similarities[members].round(3).tolist(),
            "files": _describe_copies(inputs, result.rows[members]),
        }
        for number, members in enumerate(selection.duplicates)
    ]
    defects, threshold = findings.defects, findings.threshold
    place_of = {safe_id(result.ids[index]): int(findings.places[index]) for index in np.flatnonzero(result.is_labelled)}
    return {
        "noun": inputs.noun,
        "total": len(result.rows),
        "root": inputs.root and {"path": printable(inputs.root), "url": Path(inputs.root).as_uri()},
        "fingerprint": _fingerprint(result, names),
        "items": _describe_items(result, findings, shown),
        "clusters": clusters,
        "newKinds": new_kinds,
        "outliers": items(selection.outliers),
        "unusual": items(selection.unusual),
        "outlierThreshold": threshold if threshold is not None and math.isfinite(threshold) else None,
        "defects": {item: defects[index] for item, index in enumerate(shown.tolist()) if index in defects},
        "duplicates": duplicates,
        "labels": [(image_id, name, place_of.get(image_id)) for image_id, name in result.labels.items()],
        "suggestions": items(findings.suggestions),
        "classes": inputs.classes,
        "confusion": _count_classes(result, findings, result.scored),
        "classCounts": _count_classes(result, findings, slice(None)) if len(result.scored) < len(result.rows) else None,
        "pictures": draw_sprite_sheets(inputs, result.rows[shown]) if inputs.images else None,
    }


def _build_search_index(result: Result, findings: Findings, selection: Selection) -> dict[str, Any]:
    """What the search box looks through."""
    indices = np.union1d(np.arange(min(len(result.rows), _SEARCHABLE)), selection.shown)
    return {
        "ids": [result.ids[index] for index in indices],
        "numbers": findings.places[indices].tolist(),
        "skipped": result.skipped[:_SEARCHABLE],
    }


def _describe_items(result: Result, findings: Findings, shown: np.ndarray) -> dict[str, Any]:
    assignments = result.assignments
    places = findings.places[shown]
    x, y = _round(lay_out(assignments.embedding_sketch[shown].float()).T, 4)
    return {
        "id": [result.ids[index] for index in shown],
        "cluster": places.tolist(),
        "rival": np.where(places < 0, assignments.clusters[shown].numpy(), assignments.rivals[shown].numpy()).tolist(),
        "score": _round(assignments.scores[shown], 3),
        "outlier": None if findings.outlier_scores is None else _round(findings.outlier_scores[shown], 3),
        "isOutlier": findings.is_outlier[shown].astype(int).tolist(),
        "class": result.inputs.labels[result.rows[shown]].tolist(),
        "neighbours": find_neighbours(assignments.feature_sketch[shown]).tolist(),
        "x": x,
        "y": y,
    }


def _count_classes(result: Result, findings: Findings, part: np.ndarray | slice) -> Any:
    """[class, cluster, count] for each pair that occurs in a `part` of the result's rows."""
    classes = result.inputs.labels[result.rows[part]].astype(np.int64)
    clusters = findings.places[part]
    cells, counts = np.unique((classes * result.k + clusters)[(classes >= 0) & (clusters >= 0)], return_counts=True)
    return np.stack([*np.divmod(cells, result.k), counts], axis=1).tolist()


def _fingerprint(result: Result, names: Names) -> str:
    """The browser keeps what is typed under this, since a cluster's number means something else in another report."""
    digest = hashlib.sha256(result.assignments.scores.numpy().tobytes())
    digest.update(result.assignments.clusters.numpy().tobytes())
    digest.update(json.dumps([names, dict(result.labels)]).encode())
    return digest.hexdigest()[:16]


def _round(values: Tensor, decimals: int) -> Any:
    return values.double().round(decimals=decimals).tolist()


def _describe_copies(inputs: Inputs, rows: np.ndarray) -> list[dict[str, Any]]:
    """What tells the near-duplicates at the ascending `rows` [N] apart, for whoever must choose which to keep.

    Each has `pixels`, `bytes`, and a `twin` letter that exact copies share: A to Z, then AA, BB and so on.
    """
    facts = []
    for images, first_row, part in inputs.by_split(rows):
        facts += [_read_facts(images, row - first_row) for row in rows[part].tolist()]
    if not inputs.images:
        assert inputs.matrix is not None
        facts = [(None, None, hash64(inputs.matrix[row].tobytes())) for row in rows]

    counts = Counter(digest for _, _, digest in facts)
    repeated = [digest for digest, count in counts.items() if count > 1 and digest is not None]
    letters: dict[int | None, str] = {
        digest: ascii_uppercase[number % 26] * (number // 26 + 1) for number, digest in enumerate(repeated)
    }
    return [{"pixels": pixels, "bytes": size, "twin": letters.get(digest)} for pixels, size, digest in facts]


def _read_facts(images: Images, index: int) -> tuple[tuple[int, int] | None, int | None, int | None]:
    """The width and height, the file's size and its hash. Each is None if it is unknown."""

    def measure(picture: Picture) -> tuple[int, int]:
        return picture.size if isinstance(picture, Image.Image) else (picture.values.shape[1], picture.values.shape[0])

    try:
        content = images.content(index) if isinstance(images, DecodedImages) else images.read_reduced(index, None)
        if isinstance(content, np.ndarray):
            return (content.shape[1], content.shape[0]), None, hash64(content.tobytes())
        assert isinstance(images, DecodedImages)
        size = images.decoder.read(content, measure)
        encoded = content.read_bytes() if isinstance(content, Path) else content
    except (DataError, OSError):  # It has gone since it was embedded.
        return None, None, None
    return size, len(encoded), hash64(encoded)
