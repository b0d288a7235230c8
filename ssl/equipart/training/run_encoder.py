"""A run's encoder: new, or as its checkpoint had it."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from equipart.common.console import warn
from equipart.common.tensor_file import under_prefix
from equipart.errors import InputError
from equipart.models import Encoder
from equipart.models.earlier_encoders import feature_options, format_1_normalisation
from equipart.training.checkpoints import Checkpoint

ENCODER_KEYS = "method.student.encoder.backbone."
_FORMAT_1_MAX_UNCROPPED_SIZE = 96
_TIMM_REPOSITORIES = ("timm:hf-hub:", "timm:local-dir:")  # Building one asks its repository.


def encoder_of_checkpoint(
    build: Callable[..., Encoder], node: dict[str, Any], checkpoint: Checkpoint, folder: Path | None
) -> Encoder:
    """An encoder for the checkpoint's weights to be loaded into, which needs no `encoder.weights`.

    `build` makes a new one from `node`, the config's section `encoder`. `folder` is where the checkpoint lies.
    """
    name = node.get("name", "")
    weights = node.get("weights")
    state = under_prefix(ENCODER_KEYS, checkpoint.state)
    _check_optimizer_order(checkpoint)
    if checkpoint.encoder is not None and (weights is not None or name.startswith(_TIMM_REPOSITORIES)):
        return Encoder.restore(checkpoint.encoder, state, folder=folder)

    kept = feature_options(name, checkpoint.encoder)
    options = {key: value for key, value in kept.items() if value is not None or key not in node}
    if weights is not None and not Path(weights).exists():
        warn(f"{weights} is gone, so images are normalised as is usual for this encoder")
        has_small_stem = "layer1.0.conv1.weight" in state and state["conv1.weight"].shape[-1] == 3
        options |= {"weights": None, "pretrained": False, "small_stem": has_small_stem}
    encoder = build(**options)
    if checkpoint.encoder is None:
        crop_fraction = encoder.published_crop if encoder.preprocessing.size > _FORMAT_1_MAX_UNCROPPED_SIZE else 1.0
        stored: dict[str, Any] = format_1_normalisation(name, encoder.backbone) | {"crop_fraction": crop_fraction}
    else:
        stored = {key: checkpoint.encoder["preprocessing"][key] for key in ("mean", "std", "crop_fraction")}
        encoder.origin = checkpoint.encoder.get("origin", encoder.origin)
    encoder.preprocessing = replace(encoder.preprocessing, **stored)
    return encoder


def _check_optimizer_order(checkpoint: Checkpoint) -> None:
    """The state of `optim._target_` is stored by position, and transformers 5 reordered many models' parameters."""
    architecture = (checkpoint.encoder or {}).get("architecture", {})
    if "optimizer.outline" in checkpoint.state and architecture.get("name", "").startswith("hf:"):
        used = architecture["options"]["config"].get("transformers_version")
        if used and used.partition(".")[0] != version("transformers").partition(".")[0]:
            raise InputError(
                f"the state of optim._target_ fits the parameters of transformers {used}. Resume after "
                f"pip install transformers=={used}, or start a new run from this one with init_from="
            )
