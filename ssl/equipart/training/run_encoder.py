"""A run's encoder: new, or as its checkpoint had it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from equipart.common.console import warn
from equipart.common.tensor_file import under_prefix
from equipart.models import Encoder
from equipart.models.earlier_encoders import feature_options, format_1_normalisation
from equipart.training.checkpoints import Checkpoint

ENCODER_KEYS = "method.student.encoder.backbone."
_FORMAT_1_MAX_UNCROPPED_SIZE = 96


def encoder_of_checkpoint(
    build: Callable[..., Encoder], node: dict[str, Any], checkpoint: Checkpoint, folder: Path | None
) -> Encoder:
    """An encoder for the checkpoint's weights to be loaded into, which needs no `encoder.weights`.

    `build` makes a new one from `node`, the config's section `encoder`. `folder` is where the checkpoint lies.
    """
    name = node.get("name", "")
    weights = node.get("weights")
    state = under_prefix(ENCODER_KEYS, checkpoint.state)
    if weights is not None and checkpoint.encoder is not None:
        return Encoder.restore(checkpoint.encoder, state, folder=folder)

    options = feature_options(name, checkpoint.encoder)
    if weights is not None and not Path(weights).exists():
        warn(f"{weights} is gone, so images are normalised as is usual for this encoder")
        has_small_stem = "layer1.0.conv1.weight" in state and state["conv1.weight"].shape[-1] == 3
        options |= {"weights": None, "pretrained": False, "small_stem": has_small_stem}
    encoder = build(**options)
    if checkpoint.encoder is None:
        crop_fraction = encoder.published_crop if encoder.preprocessing.size > _FORMAT_1_MAX_UNCROPPED_SIZE else 1.0
        stored = format_1_normalisation(name) | {"crop_fraction": crop_fraction}
    else:
        stored = {key: checkpoint.encoder["preprocessing"][key] for key in ("mean", "std", "crop_fraction")}
        encoder.origin = checkpoint.encoder.get("origin", encoder.origin)
    encoder.preprocessing = replace(encoder.preprocessing, **stored)
    return encoder
