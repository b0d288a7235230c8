"""The models of transformers: making one, what its processor does to pixels, and one vector from its output."""

import inspect
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from equipart.models.joined import end_to_end
from equipart.models.layers import fit_first_layer, is_needed
from equipart.models.saved_names import quiet_loading

# pooler: the model's own pooled output. tokens: its class token, or else the mean over all positions.
# two_depths: DINOv2's class token and its mean patch two thirds of the way up, which keeps the texture and colour
# that the last layers learn to ignore. A stored encoder without the option has tokens.
Pooling = Literal["pooler", "tokens", "two_depths"]

# For these, pooler and tokens give the same. Leaving the option out keeps their stored embeddings usable.
_POOLERS_LIKE_TOKENS = ("dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "regnet", "swin", "swinv2")
_RESIZABLE_VITS = ("vit", "deit", "beit", "clip_vision_model", "siglip_vision_model")
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BICUBIC = 3  # as Pillow numbers it
_PROBE_SIZE = 64


def make_transformers(
    name: str, options: dict[str, Any], pretrained: bool
) -> tuple[nn.Module, dict[str, Any], dict[str, Any], bool]:
    """The fields of a `Backbone`. With the option `config`, as a stored encoder has it, `name` is not looked up."""
    import transformers

    # Left unsaid, transformers would offer to run the code that a model's config names.
    code = {"trust_remote_code": options.get("trust_remote_code", False)}
    options = dict(options)
    pooling = options.pop("pooling", "tokens")
    channels = options.pop("in_chans", None)
    is_stored = "config" in options
    if is_stored:
        config = transformers.AutoConfig.for_model(**options["config"])
    else:
        config = transformers.AutoConfig.from_pretrained(name, **(options | code))
        _check_reads_images(config, name)
    if config.model_type == "vit_mae" and pooling != "tokens":
        config.mask_ratio = 0.0  # It would hide three patches in four, in evaluation too.

    if pretrained and not is_stored:
        with quiet_loading():
            model, report = transformers.AutoModel.from_pretrained(
                name, config=config, output_loading_info=True, **code
            )
        _check_loaded(model, sorted(report["missing_keys"]), name)
        if not options:  # With options, the user may have left out layers on purpose.
            _check_nothing_dropped(model, sorted(report["unexpected_keys"]))
    else:
        model = transformers.AutoModel.from_config(config, **code)

    preprocessing: dict[str, Any] = {}
    is_bgr = False
    if not is_stored:
        with quiet_loading():
            processor = transformers.AutoImageProcessor.from_pretrained(name, **code)
        preprocessing, is_bgr = _read_processor(processor, getattr(config, "num_channels", 3))
        options = {"config": config.to_dict()}
    options |= _pooling_option(model, pooling)

    if channels is not None:  # These networks check their input against their config, so it is made again.
        options["config"] = options["config"] | {"num_channels": channels}
        for_rgb = model.float()
        model, *_ = make_transformers(name, {"pooling": pooling} | options | code, pretrained=False)
        if pretrained:
            model.load_state_dict(fit_first_layer(for_rgb.state_dict(), model))
    return model.float(), options, preprocessing, is_bgr


def _check_reads_images(config: Any, name: str) -> None:
    is_text_only = hasattr(config, "vocab_size") and not hasattr(config, "num_channels")
    if is_text_only or hasattr(config, "text_config"):
        raise ValueError("it reads text; timm:NAME has the image halves of CLIP and SigLIP")
    if config.model_type == "timm_wrapper":
        raise ValueError(f"it is one of timm's; name it timm:hf-hub:{name}")


def _check_loaded(model: nn.Module, missing: list[str], name: str) -> None:
    """transformers draws the tensors that its file lacks at random, and goes on."""
    state = model.state_dict()
    if needed := [each for each in missing if is_needed(each, state[each])]:
        raise ValueError(
            f"its weights lack {needed[0]} and {len(needed) - 1} other tensors, which would stay random. If the file "
            f"has them under a prefix, give it as encoder.weights, or to build_encoder('hf:{name}', weights=FILE)"
        )
    for each in missing:
        if state[each].is_floating_point():
            state[each].zero_()  # Otherwise no two builds would be the same encoder.


def _check_nothing_dropped(model: Any, unexpected: list[str]) -> None:
    """It also drops the tensors that its config has no place for, such as further blocks. Heads lie outside."""
    parts = tuple(f"{name}." for name, _ in model.named_children())
    inner = [name for name in unexpected if name.removeprefix(f"{model.base_model_prefix}.").startswith(parts)]
    if learned := [name for name in inner if name.endswith(("weight", "register_tokens"))]:
        raise ValueError(f"its config.json has no place for {learned[0]}, so it describes another network")


def _read_processor(processor: Any, channels: int) -> tuple[dict[str, Any], bool]:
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
        "mean": _prefer_stated(-black * std, settings.get("image_mean"))[order],
        "std": _prefer_stated(std, settings.get("image_std"))[order],
        "size": size,
        "crop_fraction": settings.get("crop_pct") or min(size / resized, 1.0),
        "interpolation": "bicubic" if settings.get("resample") == _BICUBIC else "bilinear",
    }, is_bgr


def _prefer_stated(measured: np.ndarray, stated: Any) -> tuple[float, ...]:
    """The `stated` values where they are in effect, so that rounding does not make another encoder of the same."""
    if np.shape(stated) == measured.shape and np.allclose(measured, stated, rtol=0, atol=1e-5):
        return tuple(stated)
    return tuple(float(f"{value:.6g}") + 0.0 for value in measured)  # Adding turns -0.0 into 0.0.


def _pooling_option(model: Any, wanted: str) -> dict[str, str]:
    """The option to store: the `wanted` pooling, or the next simpler one that suits `model`."""
    if wanted not in get_args(Pooling):
        raise ValueError(f"encoder.pooling must be pooler or tokens, not {wanted!r}")
    if wanted == "two_depths" and model.config.model_type == "dinov2":
        return {"pooling": wanted}
    # A ViT's pooler is a dense layer that its published weights often lack, and would then be random.
    is_dense = hasattr(getattr(model, "pooler", None), "dense")
    is_useful = not is_dense and model.config.model_type not in _POOLERS_LIKE_TOKENS
    return {"pooling": "pooler"} if wanted != "tokens" and is_useful else {}


def forward_keywords(model: nn.Module, model_type: str | None, pooling: Pooling) -> dict[str, bool]:
    """The arguments with which `model` takes images of any size, and gives what `pool` needs."""
    keywords = {}
    # Some take it through their `**kwargs`, and a user's own class may take it too.
    if model_type in _RESIZABLE_VITS or "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        keywords["interpolate_pos_encoding"] = True
    if pooling == "two_depths":
        keywords["output_hidden_states"] = True
    return keywords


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


def mae_noise(images: Tensor, config: Any, *, training: bool) -> Tensor | None:
    """The numbers `[B, P]` by which ViT-MAE sorts its patches, to keep the first. None lets it draw them."""
    if config.mask_ratio and training:
        return None
    patches = (images.shape[2] // config.patch_size) * (images.shape[3] // config.patch_size)
    noise = torch.arange(patches, dtype=torch.float32, device=images.device)  # Keeps their order.
    if config.mask_ratio:
        noise = noise * _GOLDEN_RATIO % 1  # A fixed mask, evenly spread.
    return noise.expand(images.shape[0], -1)
