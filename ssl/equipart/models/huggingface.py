"""From a transformers model to one vector for each image."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

# pooler: the model's own pooled output. tokens: its class token, or else the mean over all positions.
# two_depths: DINOv2's class token and its mean patch two thirds of the way up, which keeps the texture and colour
# that the last layers learn to ignore. A stored encoder without the option has tokens.
Pooling = Literal["pooler", "tokens", "two_depths"]

# Both give the same here. Leaving the option out keeps their stored embeddings usable.
_POOLERS_LIKE_TOKENS = ("dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "regnet", "swin", "swinv2")
LATER_LENGTH = 0.5  # of each feature space after the first. Stored embeddings depend on it.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def pooling_option(model: Any, wanted: str) -> dict[str, str]:
    """The option to store: the `wanted` pooling, or the next simpler one that suits `model`."""
    if wanted not in get_args(Pooling):
        raise ValueError(f"encoder.pooling must be pooler or tokens, not {wanted!r}")
    if wanted == "two_depths" and model.config.model_type == "dinov2":
        return {"pooling": wanted}
    # A ViT's pooler is a dense layer that its published weights often lack, and would then be random.
    is_dense = hasattr(getattr(model, "pooler", None), "dense")
    is_useful = not is_dense and model.config.model_type not in _POOLERS_LIKE_TOKENS
    return {"pooling": "pooler"} if wanted != "tokens" and is_useful else {}


def pool(model: nn.Module, output: Any, pooling: Pooling) -> Tensor:
    """Features [B, D] from the `output` of `model`."""
    pooled: Tensor | None = getattr(output, "pooler_output", None)
    if pooling == "pooler" and pooled is not None:
        return pooled.flatten(1)
    hidden: Tensor = output.last_hidden_state
    if pooling == "two_depths":
        inner = output.hidden_states[2 * len(output.hidden_states) // 3]
        return end_to_end([hidden[:, 0], inner[:, 1:].mean(1)])
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def end_to_end(spaces: Sequence[Tensor]) -> Tensor:
    """Features [B, sum of D] from several [B, D]. Their lengths are fixed, so that a bare row shows where each ends."""
    first, *later = (F.normalize(each.to(torch.promote_types(each.dtype, torch.float32))) for each in spaces)
    return torch.cat([first, *(LATER_LENGTH * each for each in later)], dim=1)


def mae_noise(images: Tensor, config: Any, *, training: bool) -> Tensor | None:
    """The numbers `[B, P]` by which ViT-MAE sorts its patches, to keep the first. None lets it draw them."""
    if config.mask_ratio and training:
        return None
    patches = (images.shape[2] // config.patch_size) * (images.shape[3] // config.patch_size)
    noise = torch.arange(patches, dtype=torch.float32, device=images.device)  # Keeps their order.
    if config.mask_ratio:
        noise = noise * _GOLDEN_RATIO % 1  # A fixed mask, evenly spread.
    return noise.expand(images.shape[0], -1)


# What an image processor of transformers does to pixels.

_BICUBIC = 3  # as Pillow numbers it
_PROBE_SIZE = 64


def read_processor(processor: Any, channels: int) -> tuple[dict[str, Any], bool]:
    """Return the fields of a `Preprocessing`, and whether it gives the network BGR.

    The colours are measured, since each family has its own flags, and some keep a mean and std that they never use.
    """

    def output(colour: Any) -> np.ndarray:
        """[C] for an image of one `colour` [C]."""
        image = np.full((_PROBE_SIZE, _PROBE_SIZE, channels), colour, np.uint8)
        pixels = processor([image], input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]
        return np.asarray(pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2], np.float64)

    black = output(0)
    std = 1 / (output(255) - black)
    red = (output([255] + [0] * (channels - 1)) - black) * std
    is_bgr = channels == 3 and bool(red[2] > red[0])
    order = slice(None, None, -1 if is_bgr else 1)

    settings = processor.to_dict()
    resized = settings["size"].get("shortest_edge") or settings["size"]["height"]
    size = settings["crop_size"]["height"] if settings.get("do_center_crop") else resized
    return {
        "mean": _without_rounding(-black * std, settings.get("image_mean"))[order],
        "std": _without_rounding(std, settings.get("image_std"))[order],
        "size": size,
        "crop_fraction": settings.get("crop_pct") or min(size / resized, 1.0),
        "interpolation": "bicubic" if settings.get("resample") == _BICUBIC else "bilinear",
    }, is_bgr


def _without_rounding(measured: np.ndarray, stated: Any) -> tuple[float, ...]:
    """The `stated` values where they are in effect, so that rounding does not make another encoder of the same."""
    if np.shape(stated) == measured.shape and np.allclose(measured, stated, rtol=0, atol=1e-5):
        return tuple(stated)
    return tuple(float(f"{value:.6g}") + 0.0 for value in measured)  # Adding turns -0.0 into 0.0.
