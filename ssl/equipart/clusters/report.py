"""`report.html`: one file that needs no network. This chooses what it shows, and `page/` draws it."""

import base64
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image

from equipart.clusters.layout import lay_out
from equipart.clusters.outcome import Outcome
from equipart.files import write_text
from equipart_data import thumbnails

# These bound the file's size, whatever the number of images.
_CLUSTER_PICTURES = 6000  # over all clusters, but at least 3 each
_MOST_PER_CLUSTER = 54  # two thirds typical, one third borderline
_RANDOM_PICTURES, _OUTLIERS = 1500, 48
_DUPLICATE_GROUPS, _PICTURES_PER_GROUP = 60, 6
_SKIPPED_ROWS = 500
_SHEET_COLUMNS = 16
_SHEET_TILES = _SHEET_COLUMNS**2
_JPEG_BLOCK = 16  # Tiles of whole blocks do not bleed into each other.

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("equipart.clusters", "page"), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def write_report(folder: Path, outcome: Outcome) -> None:
    page = _TEMPLATES.get_template("report.html").render(
        outcome=outcome,
        data=_page_data(outcome),
        noun="images" if outcome.catalogue.images else "embeddings",
        copies=sum(len(group) - 1 for group in outcome.duplicates),
        skipped=outcome.skipped[:_SKIPPED_ROWS],
    )
    write_text(folder / "report.html", page.encode(errors="replace").decode())  # A path need not be valid UTF-8.


def _page_data(outcome: Outcome) -> dict[str, Any]:
    """Everything that the scripts draw. An item is a number into the lists under "items"."""
    placement, count = outcome.placement, len(outcome.rows)
    labels = outcome.catalogue.labels[outcome.rows]
    typical, borderline = _examples(outcome)
    outliers = _outliers(outcome)
    groups = outcome.duplicates[:_DUPLICATE_GROUPS]
    random = np.random.default_rng(0).choice(count, min(count, _RANDOM_PICTURES), replace=False)
    shown = np.unique(
        np.concatenate([*typical, *borderline, outliers, random, *(g[:_PICTURES_PER_GROUP] for g in groups)])
    )

    def items(indices: np.ndarray) -> Any:
        return np.searchsorted(shown, indices).tolist()

    x, y = lay_out(placement.embeddings[shown]).double().round(decimals=4).T.tolist()
    return {
        "items": {
            "id": [outcome.ids[index] for index in shown],
            "cluster": placement.clusters[shown].tolist(),
            "rival": placement.rivals[shown].tolist(),
            "score": placement.scores[shown].double().round(decimals=3).tolist(),
            "label": labels[shown].tolist(),
            "x": x,
            "y": y,
        },
        "clusters": [
            {"size": size, "typical": items(first), "borderline": items(last)}
            for size, first, last in zip(outcome.sizes.tolist(), typical, borderline, strict=True)
        ],
        "outliers": items(outliers),
        "duplicates": [{"size": len(group), "items": items(group[:_PICTURES_PER_GROUP])} for group in groups],
        "classes": outcome.catalogue.classes,
        "confusion": _confusion(outcome, labels),
        "choice": asdict(outcome.choice) if outcome.choice else None,
        "pictures": _pictures(outcome, shown) if outcome.catalogue.images else None,
    }


def _examples(outcome: Outcome) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each cluster, the indices of those nearest to its centroid, and of those nearest to another cluster."""
    clusters, scores, margins = (
        field.numpy() for field in (outcome.placement.clusters, outcome.placement.scores, outcome.placement.margins)
    )
    is_copy = np.zeros(len(clusters), bool)  # One of each group of duplicates is enough to look at.
    for group in outcome.duplicates:
        is_copy[group[1:]] = True
    budget = max(3, min(_MOST_PER_CLUSTER, _CLUSTER_PICTURES // outcome.k))
    typical, borderline = [], []
    for members in np.split(np.lexsort((-scores, is_copy, clusters)), outcome.sizes.cumsum()[:-1]):
        shown = min(budget, len(members))
        edge = shown // 3 if outcome.k > 1 else 0
        rest = members[shown - edge :]
        typical.append(members[: shown - edge])
        borderline.append(rest[np.lexsort((margins[rest], is_copy[rest]))[:edge]])
    return typical, borderline


def _outliers(outcome: Outcome) -> np.ndarray:
    """The farthest from their cluster's mean in the encoder's own space, which still holds what is odd about them."""
    clusters, features = outcome.placement.clusters, outcome.placement.features
    sums = features.new_zeros(outcome.k, features.shape[1]).index_add_(0, clusters, features)
    means = sums / torch.from_numpy(outcome.sizes).clamp(min=1)[:, None]
    distances = means[clusters].sub_(features).norm(dim=1)
    return distances.topk(min(_OUTLIERS, len(features) // 10)).indices.numpy()


def _confusion(outcome: Outcome, labels: np.ndarray) -> Any:
    """[class, cluster, count] for each pair that occurs in the scored split."""
    catalogue = outcome.catalogue
    scored = catalogue.in_split(outcome.rows, catalogue.scored_split()) & (labels >= 0)
    cells, counts = np.unique(
        labels[scored] * outcome.k + outcome.placement.clusters.numpy()[scored], return_counts=True
    )
    return np.stack([*np.divmod(cells, outcome.k), counts], axis=1).tolist()


def _pictures(outcome: Outcome, shown: np.ndarray) -> dict[str, Any]:
    """The items' thumbnails in order, as JPEG sheets in base64: far smaller and quicker than a file for each."""
    catalogue, rows = outcome.catalogue, outcome.rows[shown]
    side = 96 if len(shown) <= 3000 else 64
    if native := catalogue.images["train"].size:
        side = min(side, max(32, -(-min(native) // _JPEG_BLOCK) * _JPEG_BLOCK))
    tiles = np.zeros((-(-len(shown) // _SHEET_TILES) * _SHEET_TILES, side, side, 3), np.uint8)
    for images, first, places in catalogue.by_split(rows):
        tiles[places] = thumbnails(images, rows[places] - first, side)
    sheets = []
    for sheet in tiles.reshape(-1, _SHEET_COLUMNS, _SHEET_COLUMNS, side, side, 3):
        encoded = io.BytesIO()
        picture = Image.fromarray(sheet.swapaxes(1, 2).reshape(-1, _SHEET_COLUMNS * side, 3))
        picture.save(encoded, "JPEG", quality=90 if side < 64 else 75, optimize=True)
        sheets.append(base64.b64encode(encoded.getvalue()).decode())
    return {"side": side, "columns": _SHEET_COLUMNS, "sheets": sheets}
