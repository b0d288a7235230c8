"""What an encoder computed when it was stored, where today's defaults would give other features."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from equipart.models.backbones import AUXILIARY_CLASSIFIERS, IMAGENET_COLOURS, INCEPTIONS

# DINO, MAE and MoCo train these with ImageNet's statistics. timm's default weights have 0.5.
SELF_SUPERVISED_VITS = re.compile(r"timm:vit_[a-z0-9]+_patch\d+_\d+")
_TIMM_FEATURE_OPTIONS = ("num_heads", "global_pool", "act_layer")  # No tensor's shape shows them.


def feature_options(name: str, description: Mapping[str, Any] | None) -> dict[str, Any]:
    """Arguments of `build_encoder` for a run's stored encoder. Checkpoints of format 1 may have no `description`.

    None stands for the library's default.
    """
    options = description["architecture"]["options"] if description else {}
    if name.startswith("hf:"):
        return {"pooling": options.get("pooling", "tokens")}
    if name.startswith("timm:"):
        return {key: options.get(key) for key in _TIMM_FEATURE_OPTIONS}
    return {key: options[key] for key in ("transform_input",) if name in INCEPTIONS and key in options}


def format_1_normalisation(name: str, backbone: Any) -> dict[str, Any]:
    """The mean and std of a run whose checkpoint does not describe its encoder. Empty if they are today's."""
    if SELF_SUPERVISED_VITS.fullmatch(name):
        return {key: backbone.pretrained_cfg[key] for key in ("mean", "std")}
    return dict(IMAGENET_COLOURS) if name == "efficientnet_v2_l" else {}


def upgrade_inception(
    options: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Format 1 kept the auxiliary classifiers, and left out the `transform_input` that published weights turn on."""
    variances = [tensor for name, tensor in weights.items() if name.endswith("running_var")]
    # No run could train with the auxiliary classifiers on, so with them, used statistics are published ones.
    is_published = "aux_logits" not in options and any(bool((variance != 1).any()) for variance in variances)
    kept = {name: tensor for name, tensor in weights.items() if name.partition(".")[0] not in AUXILIARY_CLASSIFIERS}
    return {"transform_input": is_published, **options}, kept
