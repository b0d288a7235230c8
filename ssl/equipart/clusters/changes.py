"""The settings that decide `cluster`'s result, and how they differ from those of the results that it replaces."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from equipart.clusters.in_memory import InMemory
from equipart.clusters.model import ClusterModel
from equipart.common.console import say
from equipart.common.run_files import MODEL_FILE
from equipart.common.tensor_file import load_tensors, read_header, under_prefix
from equipart.errors import InputError
from equipart_data.sources.shards.storage import absolute


def result_settings(
    model: ClusterModel, source: str | Path | InMemory, precision: str | None, seed: int, within: str | None
) -> dict[str, Any]:
    """As the summary holds them."""
    location = None if isinstance(source, InMemory) else absolute(source)
    settings = {"source": location, "within": within, "encoder": None, "precision": precision, "seed": seed}
    if model.encoder is None:
        return settings
    return settings | {
        "encoder": model.encoder.name,
        "weights": _checksum(model.encoder.identity()[1]),
        "size": model.encoder.preprocessing.size,
        "crop_fraction": model.encoder.preprocessing.crop_fraction,
        "head": model.head is not None,
        "reading": model.reading,
    }


def in_current_format(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The `settings` that `folder` stored. Format 1 lacks the crop, and its checksum follows the weights' order."""
    if "weights" not in settings or read_header(folder / MODEL_FILE).get("version") != 1:
        return settings
    try:
        tensors, header = load_tensors(folder / MODEL_FILE, "cluster model")
    except InputError:
        return {key: value for key, value in settings.items() if key != "weights"}
    weights = _checksum(under_prefix("encoder.", tensors).values())
    return settings | {"weights": weights, "crop_fraction": header.get("preprocessing", {}).get("crop_fraction")}


def announce_changes(earlier: dict[str, Any], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Print and return the `settings` that have another value in the `earlier` summary."""
    old = _flat(earlier)
    changes = []
    for key, now in _flat(settings).items():
        was = old.get(key, now)
        if was != now:
            say(f"{key} is now {now}; in the earlier results it was {was}")
            changes.append({"key": key, "was": was, "now": now})
    return changes


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """With the options for reading at the top, and lists for tuples, as in JSON."""
    flat = settings | ({"bands": None} | settings["reading"] if settings.get("reading") else {})
    flat.pop("reading", None)
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def _checksum(weights: Iterable[torch.Tensor]) -> str:
    """The same in any order, since a library may rename its tensors."""
    total = sum(zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data) for tensor in weights)
    return f"{total % 2**32:08x}"
