"""Fitting a new run's settings to its images, by the rules in its preset's `fit` section."""

import copy
import math
from functools import cache
from typing import Any

import numpy as np
import torch

from equipart.clusters.embed import open_loader
from equipart.errors import InputError
from equipart.models.encoder import Encoder, trained_size
from equipart.run_files import flatten, put
from equipart.schema import FitSettings
from equipart.terminal import warn
from equipart.training.recipe import is_transformer
from equipart.training.settings import Settings
from equipart_data import Images, Source

_MOST_DEFAULT_CLUSTERS = 50
_MEASURED_IMAGES = 33
_SMALLEST_BATCH = 32
_SMALLEST_LOCAL_VIEW = 16
_TRANSFORMER_STEP = 112  # a whole number of patches of 14 and of 16 pixels
_PATCH = 16


def count_clusters(wanted: int | None, source: Source) -> tuple[int, str]:
    """The number of clusters, and where it came from."""
    images = len(source.splits["train"].images)
    if images < 2:
        raise InputError(f"training needs at least 2 images, and the data has {images}")
    if wanted is not None and wanted > images:
        raise InputError(f"clusters={wanted} is more than the {images} training images")
    if wanted is not None:
        return wanted, "as asked"
    if 2 <= len(source.classes) <= images:
        return len(source.classes), "one per class"
    count = max(2, min(round(math.sqrt(images / 2)), _MOST_DEFAULT_CLUSTERS))
    return count, f"the square root of half the images, from 2 to {_MOST_DEFAULT_CLUSTERS}; clusters=K changes it"


def fitted_config(settings: Settings, source: Source) -> dict[str, Any]:
    """The config of `settings` with the rules applied, and without them. Not collective."""
    config = copy.deepcopy(settings.config)
    config.pop("fit", None)
    if (rules := settings.fit) is None:
        return config
    images = source.splits["train"].images
    values = flatten(config)
    clusters, _ = count_clusters(settings.clusters, source)
    encoder = cache(lambda: settings.encoder(size=settings.views[0].size, channels=images.channels).eval())
    changes = _for_count(rules, values, len(images), clusters)
    if views := _for_size(rules, settings, images):
        sides = [side for key, side in views.items() if key.endswith(".size")]
        if refused := [side for side in sides if not _takes(encoder(), side)]:
            warn(f"the encoder cannot take views of {refused[0]} pixels, so the views are not fitted to the images")
        else:
            changes |= views
    if "optim.encoder_lr_factor" in rules.keys:
        changes |= _for_weights(rules, encoder())
    for key, value in changes.items():
        if key in rules.keys:
            put(config, key, value)
    return config


def _for_count(rules: FitSettings, values: dict[str, Any], count: int, clusters: int) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if rules.steps_per_epoch is not None:
        largest = 2 ** int(math.log2(max(count / rules.steps_per_epoch, _SMALLEST_BATCH)))
        changes["train.batch_size"] = min(values["train.batch_size"], largest)
    if rules.images_per_prototype is not None and isinstance(prototypes := values.get("method.prototypes"), int):
        changes["method.prototypes"] = max(clusters, min(prototypes, count // rules.images_per_prototype))
    if rules.images is not None and "train.epochs" in rules.keys:
        factor = math.sqrt(rules.images / count)
        changes["train.epochs"] = max(1, round(factor * values["train.epochs"]))
        phases = [key for key in values if key.endswith(("_epoch", "_epochs"))]
        changes |= {key: round(factor * values[key], 2) for key in phases if isinstance(values[key], int | float)}
    return changes


def _for_size(rules: FitSettings, settings: Settings, images: Images) -> dict[str, Any]:
    views, stated = settings.config["views"], settings.views[0].size
    global_names = [name for name, crop in views.items() if crop["role"] == "global"]
    if rules.view_size is None or not any(f"views.{name}.size" in rules.keys for name in views):
        return {}
    is_typed = any(f"views.{name}.size" not in rules.keys for name in global_names)
    size = stated if is_typed else _global_size(rules.view_size, settings, images)
    step = _PATCH if is_transformer(settings.config["encoder"]) else 4
    changes: dict[str, Any] = {}
    for name, crop in views.items():
        if f"views.{name}.size" not in rules.keys or not crop.get("count", 1):
            continue
        side = size
        if crop["role"] == "local":
            side = min(crop["size"], size // 2) if is_typed else round(crop["size"] * size / stated)
            side = max(side - side % step, min(_SMALLEST_LOCAL_VIEW, size))
        if side != crop["size"]:
            changes[f"views.{name}.size"] = side
        if side < crop["size"] and crop.get("blur"):  # Blur is stated in pixels of the view.
            changes[f"views.{name}.blur_sigma"] = [round(end * side / crop["size"], 3) for end in crop["blur_sigma"]]
    return changes


def _for_weights(rules: FitSettings, encoder: Encoder) -> dict[str, Any]:
    """AdamW's steps have one size, and the weights of published networks differ several times over in theirs."""
    if rules.rate_with_batch_norm is None or rules.rate_without_batch_norm is None:
        return {}
    sizes = [float(weight.detach().square().mean().sqrt()) for weight in encoder.parameters() if weight.ndim > 1]
    rate = rules.rate_with_batch_norm if encoder.has_batch_norm else rules.rate_without_batch_norm
    return {"optim.encoder_lr_factor": float(f"{rate * np.median(sizes):.2g}")} if sizes else {}


def _global_size(limits: list[int], settings: Settings, images: Images) -> int:
    encoder = settings.config["encoder"]
    if size := trained_size(encoder.get("weights")):
        return size
    side = _typical_side(images, limits[-1], settings.train.workers)
    size = min(max(side, limits[0]), limits[-1])
    if is_transformer(encoder):
        return _TRANSFORMER_STEP * math.ceil(size / _TRANSFORMER_STEP)
    return size


def _typical_side(images: Images, largest: int, workers: int | None) -> int:
    """The median shorter side of some of the images. `largest` if none of them can be read."""
    if images.size is not None:
        return min(images.size)
    spaced = np.unique(np.linspace(0, len(images) - 1, _MEASURED_IMAGES).astype(np.int64))
    with open_loader(images, torch.device("cpu"), largest, workers) as loader:
        (batch,) = loader.load([spaced])
    return int(np.median(batch.shapes.min(axis=1))) if len(batch) else largest


@torch.no_grad()
def _takes(encoder: Encoder, size: int) -> bool:
    """Some encoders take only one size, or none below a limit."""
    try:
        encoder(torch.zeros(1, len(encoder.preprocessing.mean), size, size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True
