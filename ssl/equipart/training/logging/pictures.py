"""The pictures that a run logs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.utils import make_grid

from equipart.clusters.result import Result
from equipart.training.run import Run
from equipart_data import thumbnails
from equipart_data.decoding.levels import shown_bands

_TILE_SIDE = 64
_VIEWED_IMAGES = 12
_GALLERY_CLUSTERS = 32
_GALLERY_IMAGES = 12  # of each cluster
_PROJECTOR_SAMPLE_SIZE = 2500
_MAX_SPRITE_SIDE = 8192  # The projector refuses larger sprites.


def view_grid(run: Run) -> np.ndarray | None:
    """uint8 [H, W, 3] with a column per image and a row per view. None if none of the images can be read."""
    indices = np.unique(np.linspace(0, run.setup.num_images - 1, _VIEWED_IMAGES).astype(np.int64))
    (images,) = run.loader.load([indices])
    if not len(images):
        return None
    views = run.views(images, seed=run.settings.seed, epoch=0, dtype=torch.float32)
    side = max(_TILE_SIDE, views[0].shape[-1])
    tiles = torch.cat([F.interpolate(same_size.flatten(0, 1).float().cpu(), side) for same_size in views])
    preprocessing = run.method.student.encoder.preprocessing
    mean = torch.tensor(preprocessing.mean)[:, None, None]
    std = torch.tensor(preprocessing.std)[:, None, None]
    tiles = (tiles * std + mean)[:, shown_bands(range(len(mean)))]
    return _arrange((255 * tiles.clamp(0, 1)).to(torch.uint8), len(images))


def cluster_gallery(result: Result) -> np.ndarray:
    """uint8 [H, W, 3] with a row for each of the largest clusters: the training images nearest to its centroid."""
    train = result.inputs.split_slice(result.rows, "train")
    clusters = result.assignments.clusters[train].numpy()
    scores = result.assignments.scores[train].numpy()
    num_shown = min(clusters.max() + 1, _GALLERY_CLUSTERS)
    tiles = np.full((num_shown, _GALLERY_IMAGES, _TILE_SIDE, _TILE_SIDE, 3), 255, np.uint8)
    for cluster in range(num_shown):
        members = np.flatnonzero(clusters == cluster)
        nearest = members[np.argsort(-scores[members])[:_GALLERY_IMAGES]]
        tiles[cluster, : len(nearest)] = thumbnails(result.inputs.images["train"], result.rows[nearest], _TILE_SIDE)
    return _arrange(torch.from_numpy(tiles).flatten(0, 1).permute(0, 3, 1, 2), _GALLERY_IMAGES)


def projector_data(result: Result, seed: int) -> tuple[Tensor, Tensor, dict[str, list[Any]]]:
    """For a sample of the training images: embeddings [N, S], thumbnails [N, 3, H, W], and metadata by column."""
    inputs = result.inputs
    clusters = result.assignments.clusters[inputs.split_slice(result.rows, "train")].numpy()
    sample = projector_sample(clusters, seed)
    rows = result.rows[sample]
    side = min(_TILE_SIDE // 2, (_MAX_SPRITE_SIDE - 1) // math.ceil(math.sqrt(len(rows))))
    sprites = torch.from_numpy(thumbnails(inputs.images["train"], rows, side)).permute(0, 3, 1, 2) / 255
    columns: dict[str, list[Any]] = {
        "cluster": clusters[sample].tolist(),
        "id": [inputs.ids[row] for row in rows],
    }
    if inputs.has_labels("train"):
        columns["label"] = [inputs.classes[label] if label >= 0 else "-" for label in inputs.labels[rows]]
    return result.assignments.embedding_sketch[sample].float(), sprites, columns


def projector_sample(clusters: np.ndarray, seed: int) -> np.ndarray:
    """Sorted indices of a seeded sample of `clusters` [N], with at least one from every cluster."""
    order = np.random.default_rng(seed).permutation(len(clusters))
    _, first_of_each = np.unique(clusters[order], return_index=True)
    return np.union1d(order[:_PROJECTOR_SAMPLE_SIZE], order[first_of_each])


def _arrange(tiles: Tensor, columns: int) -> np.ndarray:
    """uint8 `tiles` [N, C, h, w] as one picture [H, W, 3], with white between them."""
    grid: Tensor = make_grid(tiles, columns, pad_value=255)
    return grid.permute(1, 2, 0).contiguous().numpy()
