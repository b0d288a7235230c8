"""From a transformers model to one vector for each image."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

# pooler: the model's own pooled output. tokens: its class token, or else the mean over all positions.
# A stored encoder without the option has tokens.
Pooling = Literal["pooler", "tokens"]

# Both give the same here. Leaving the option out keeps their stored embeddings usable.
_POOLERS_LIKE_TOKENS = ("dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "regnet", "swin", "swinv2")
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def has_useful_pooler(model: Any) -> bool:
    """A ViT's pooler is a dense layer that its published weights often lack, and would then be random."""
    is_dense = hasattr(getattr(model, "pooler", None), "dense")
    return not is_dense and model.config.model_type not in _POOLERS_LIKE_TOKENS


def pool(model: nn.Module, output: Any, pooling: Pooling) -> Tensor:
    """Features [B, D] from the `output` of `model`."""
    pooled: Tensor | None = getattr(output, "pooler_output", None)
    if pooling == "pooler" and pooled is not None:
        return pooled.flatten(1)
    hidden: Tensor = output.last_hidden_state
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def mae_noise(images: Tensor, config: Any, *, training: bool) -> Tensor | None:
    """The numbers `[B, P]` by which ViT-MAE sorts its patches, to keep the first. None lets it draw them."""
    if config.mask_ratio and training:
        return None
    patches = (images.shape[2] // config.patch_size) * (images.shape[3] // config.patch_size)
    noise = torch.arange(patches, dtype=torch.float32, device=images.device)  # Keeps their order.
    if config.mask_ratio:
        noise = noise * _GOLDEN_RATIO % 1  # A fixed mask, evenly spread.
    return noise.expand(images.shape[0], -1)
