"""Resolves the settings that depend on the images or the hardware. A run stores them as resolved."""

import copy
import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from equipart.common.console import warn
from equipart.common.nested import flatten, put
from equipart.common.precision import fastest_precision
from equipart.common.schema import FitSettings, PrecisionName
from equipart.distributed import on_rank0
from equipart.errors import InputError, is_out_of_memory, memory_advice
from equipart.models.encoder import Encoder
from equipart.models.factory import trained_size
from equipart.training.config.limits import advice_for_encoder
from equipart.training.config.merge import ARRAY_LOADER, is_to_be_measured
from equipart.training.config.recipe import is_transformer
from equipart.training.config.request import Config
from equipart.training.config.settings import Settings
from equipart_data import Images, Source
from equipart_data.images import DecodedImages, FetchedImages
from equipart_data.loading.loader import open_loader

_FOLDER_LOADERS = ("equipart_data.load_folder", "equipart_data.open_source")
_MAX_DEFAULT_CLUSTERS = 50
_NUM_SIZE_SAMPLES = 33  # images decoded to estimate the typical size
_MIN_BATCH_SIZE = 32
_MIN_LOCAL_VIEW_SIZE = 16
_TRANSFORMER_SIZE_MULTIPLE = 112  # divisible by the patch sizes 14 and 16
_PATCH_SIZE = 16
_EPOCHS_EXPONENT = 0.4  # A smaller set gets more epochs, but fewer steps.


def fit_to_data(settings: Settings, source: Source, device: torch.device, *, is_resumed: bool) -> Settings:
    """The settings to train with and to store. Collective."""

    def resolve() -> Config:
        images = source.splits["train"].images
        config = copy.deepcopy(settings.config)
        config.pop("fit", None)
        if settings.fit is not None:
            for key, value in _apply_rules(settings.fit, settings, source).items():
                put(config, key, value)
        _resolve_reading(config["data"], images)
        _resolve_shuffle(config["train"], images, is_resumed=is_resumed)
        config["train"]["precision"] = resolve_precision(settings.train.precision, device, is_resumed=is_resumed)
        return config

    return settings.with_request(replace(settings.request, config=on_rank0(resolve)))


def resolve_precision(name: PrecisionName, device: torch.device, *, is_resumed: bool) -> PrecisionName:
    """A run that has stored `auto` is from the first release, which trained in fp32 on every CPU."""
    if name != "auto":
        return name
    return "fp32" if is_resumed and device.type == "cpu" else fastest_precision(device)


def count_clusters(wanted: int | None, source: Source) -> tuple[int, str]:
    """Return the number of clusters, and a phrase that says how it was chosen."""
    num_images = len(source.splits["train"].images)
    if num_images < 2:
        raise InputError(f"training needs at least 2 images, and the data has {num_images}")
    if wanted is not None:
        if wanted > num_images:
            raise InputError(f"clusters={wanted} is more than the {num_images} training images")
        return wanted, "as asked"
    if 2 <= len(source.classes) <= num_images:
        return len(source.classes), "one per class"
    count = round(math.sqrt(num_images / 2))
    count = max(2, min(count, _MAX_DEFAULT_CLUSTERS))
    return count, f"the square root of half the images, from 2 to {_MAX_DEFAULT_CLUSTERS}; clusters=K changes it"


def _resolve_reading(data: Config, images: Images) -> None:
    """Write into the section `data` how its images are read, so that the run always reads them alike."""
    # A stored config without these keys is taken for an earlier release's, which read images differently.
    if data["_target_"] in _FOLDER_LOADERS:
        data |= {"value_range": "source", "suffixes": None, "background": "auto"} | data
    elif data["_target_"] == ARRAY_LOADER:
        data.setdefault("value_range", "source")
    if is_to_be_measured(data.get("value_range")):
        data["value_range"] = images.decoder.options()["value_range"] if isinstance(images, DecodedImages) else "source"


def _resolve_shuffle(train: Config, images: Images, *, is_resumed: bool) -> None:
    """Write into the section `train` the order that suits the images' storage. An `auto` that stays means `all`."""
    shuffle = train.get("shuffle", "auto")
    if isinstance(images, FetchedImages) and images.needs_block_order:
        # A run that has moved from a disk to an object store keeps its order.
        if shuffle == "auto" and (images.is_packed or not is_resumed):
            train["shuffle"] = "blocks"
        elif shuffle != "blocks":
            cost = "decoding a whole block" if images.is_packed else "a request"
            warn(f"in this order each image costs {cost}; train.shuffle=blocks is faster")
    if train.get("shuffle") == "blocks" and train.get("shuffle_window") is None:
        train["shuffle_window"] = images.blocks().window


def _apply_rules(rules: FitSettings, settings: Settings, source: Source) -> dict[str, Any]:
    """The values that the preset's `fit` section gives a new run on these images, by dotted key."""
    config = settings.config
    images = source.splits["train"].images
    clusters, _ = count_clusters(settings.clusters, source)

    @cache
    def get_encoder() -> Encoder:
        with memory_advice(advice_for_encoder(config)):
            return settings.encoder(size=settings.views[0].size, channels=images.channels).eval()

    changes = _fit_to_image_count(rules, flatten(config), len(images), clusters)
    view_changes = _fit_view_sizes(rules, settings, images)
    sizes = [size for key, size in view_changes.items() if key.endswith(".size")]
    refused = [size for size in sizes if not accepts_size(get_encoder(), size)]
    if refused:
        warn(f"the encoder cannot take views of {refused[0]} pixels, so the views are not fitted to the images")
    else:
        changes |= view_changes
    if "optim.encoder_lr_factor" in rules.keys:
        changes |= _fit_encoder_lr(rules, get_encoder())
    return {key: value for key, value in changes.items() if key in rules.keys}


def _fit_to_image_count(rules: FitSettings, values: dict[str, Any], num_images: int, clusters: int) -> dict[str, Any]:
    """Fewer images get a smaller batch, fewer prototypes and more epochs."""
    changes: dict[str, Any] = {}
    if rules.steps_per_epoch is not None:
        limit = max(num_images / rules.steps_per_epoch, _MIN_BATCH_SIZE)
        power_of_two = 2 ** int(math.log2(limit))
        changes["train.batch_size"] = min(values["train.batch_size"], power_of_two)
    prototypes = values.get("method.prototypes")
    if rules.images_per_prototype is not None and isinstance(prototypes, int):
        prototypes = min(prototypes, num_images // rules.images_per_prototype)
        changes["method.prototypes"] = max(clusters, prototypes)
    if rules.images is not None and "train.epochs" in rules.keys:
        factor = (rules.images / num_images) ** _EPOCHS_EXPONENT
        changes["train.epochs"] = max(1, round(factor * values["train.epochs"]))
        for key, value in values.items():  # Warm-ups and other phases scale with the run.
            if key.endswith(("_epoch", "_epochs")) and isinstance(value, int | float):
                changes[key] = round(factor * value, 2)
    return changes


def _fit_view_sizes(rules: FitSettings, settings: Settings, images: Images) -> dict[str, Any]:
    views = settings.config["views"]
    adjustable = [name for name in views if f"views.{name}.size" in rules.keys]
    if rules.view_size is None or not adjustable:
        return {}
    configured_size = settings.views[0].size
    is_global_pinned = any(crop["role"] == "global" and name not in adjustable for name, crop in views.items())
    global_size = configured_size if is_global_pinned else _choose_global_size(rules.view_size, settings, images)
    multiple = _PATCH_SIZE if is_transformer(settings.config["encoder"]) else 4
    changes: dict[str, Any] = {}
    for name in adjustable:
        crop = views[name]
        if not crop.get("count", 1):
            continue
        size = global_size
        if crop["role"] == "local":
            if is_global_pinned:
                size = min(crop["size"], global_size // 2)
            else:
                size = round(crop["size"] * global_size / configured_size)
            size -= size % multiple
            size = max(size, min(_MIN_LOCAL_VIEW_SIZE, global_size))
        if size != crop["size"]:
            changes[f"views.{name}.size"] = size
        if size < crop["size"] and crop.get("blur"):  # Sigma is in pixels of the view, so it shrinks with the view.
            sigmas = [round(sigma * size / crop["size"], 3) for sigma in crop["blur_sigma"]]
            changes[f"views.{name}.blur_sigma"] = sigmas
    return changes


def _fit_encoder_lr(rules: FitSettings, encoder: Encoder) -> dict[str, Any]:
    """Scale the encoder's learning rate by the median RMS of its weight matrices.

    AdamW's step size does not depend on the scale of the weights, which varies severalfold between pretrained networks.
    """
    if rules.rate_with_batch_norm is None or rules.rate_without_batch_norm is None:
        return {}
    rms = [float(weight.detach().square().mean().sqrt()) for weight in encoder.parameters() if weight.ndim > 1]
    if not rms:
        return {}
    scale = rules.rate_with_batch_norm if encoder.has_batch_norm else rules.rate_without_batch_norm
    factor = scale * np.median(rms)
    return {"optim.encoder_lr_factor": float(f"{factor:.2g}")}


def _choose_global_size(limits: list[int], settings: Settings, images: Images) -> int:
    encoder = settings.config["encoder"]
    if size := trained_size(encoder.get("weights")):
        return size
    side = _median_short_side(images, limits[-1], settings.train.workers)
    size = min(max(side, limits[0]), limits[-1])
    if is_transformer(encoder):
        return _TRANSFORMER_SIZE_MULTIPLE * math.ceil(size / _TRANSFORMER_SIZE_MULTIPLE)
    return size


def _median_short_side(images: Images, max_size: int, workers: int | None) -> int:
    """The median shorter side of a sample of the images, or `max_size` if none is readable."""
    if images.size is not None:
        return min(images.size)
    indices = np.sort(images.sample_indices(_NUM_SIZE_SAMPLES))
    with open_loader(images, torch.device("cpu"), max_size, workers) as loader:
        (batch,) = loader.load([indices])
    if len(batch) == 0:
        return max_size
    return int(np.median(batch.shapes.min(axis=1)))


@torch.no_grad()
def accepts_size(encoder: Encoder, size: int) -> bool:
    """Some encoders have a fixed or a minimum input size. It leaves `encoder` in evaluation mode."""
    try:
        encoder.eval()(torch.zeros(1, len(encoder.preprocessing.mean), size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return True
