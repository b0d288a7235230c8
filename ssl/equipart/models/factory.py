"""Builds an encoder by name, with its weights and the preprocessing that they expect."""

import importlib.util
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from equipart.common.console import say
from equipart.common.validation import Positive
from equipart.errors import InputError
from equipart.models.backbones import Backbone, make_backbone, upstream_options
from equipart.models.encoder import Encoder
from equipart.models.joined import is_joined
from equipart.models.layers import RGB_OR_GREY, reverse_colours
from equipart.models.weight_file import WeightFile, describe_weights, hub_config, trace_origin
from equipart.models.weights import FoundNetwork, find_network
from equipart_data import Preprocessing

_RESNETS = ("resnet", "resnext", "wide_resnet")
_MAX_SMALL_STEM_SIZE = 64  # Up to this side, an untrained ResNet gets the small stem by default.
_IMAGENET_COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_USUAL_PREPROCESSING = _IMAGENET_COLOURS | {"size": 224, "crop_fraction": 0.875}
# DINO, MAE and MoCo train these with ImageNet's statistics. timm's default weights have 0.5.
_SELF_SUPERVISED_VITS = re.compile(r"timm:vit_[a-z0-9]+_patch\d+_\d+")

_SMALL_STEM_SIZE = 32
# The architectures that their tensors' names and shapes give away.
_KNOWN_RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2"),
)
_RESNET_SHORTCUT = (512, 256, 1, 1)  # All of them have one of this shape.
_KNOWN_VITS = {  # by width
    192: ["vit_tiny_patch16_224"],
    384: ["vit_small_patch16_224", "vit_small_patch14_reg4_dinov2"],
    768: ["vit_base_patch16_224", "vit_base_patch14_reg4_dinov2"],
    1024: ["vit_large_patch16_224", "vit_large_patch14_reg4_dinov2"],
    1280: ["vit_huge_patch14_224"],
    1536: ["vit_giant_patch14_dinov2", "vit_giant_patch14_reg4_dinov2"],
}


def build_encoder(
    name: str,
    *,
    size: int | None = None,
    channels: int = 3,
    pretrained: bool = False,
    weights: str | Path | None = None,
    weights_prefix: str | None = None,
    small_stem: bool | None = None,
    pixel_mean: Sequence[float] | None = None,
    pixel_std: Sequence[Positive] | None = None,
    crop_fraction: float | None = None,
    **options: Any,
) -> Encoder:
    """Build an encoder by name.

    Args:
        name: `tiny`, a torchvision model such as `resnet50`, `timm:NAME`, `hf:NAME` or `class:DOTTED.PATH`.
        size: image side in pixels; by default, the size that the weights were trained at.
        channels: the images' number of bands. For any but 1 and 3, the first layer is made for them, and pretrained
            filters are spread over them.
        pretrained: download the published weights, unless `weights` is given.
        weights: a file of weights, or the folder of a run or an export. Options that its shapes show are inferred,
            and what was loaded and left over is printed.
        weights_prefix: of several networks in `weights`, the one with this in its keys, such as `student.backbone`.
            By default it is the teacher, or else the query encoder.
        small_stem: give a ResNet a 3 x 3 first layer without pooling. By default it gets one if it is untrained and
            `size` is at most 64, or if `weights` have one.
        pixel_mean: what is subtracted from each channel, from 0 to 1; by default, what the weights expect.
        pixel_std: what each channel is then divided by.
        crop_fraction: embed a centre crop, this part of the shorter side, in place of the whole image.
        **options: passed to the network's constructor. For `hf:`, `pooling="tokens"` leaves out the model's pooler.
            `stem_padding` is that of a ResNet's small stem.

    Returns:
        The encoder, in training mode.
    """
    file = None if weights is None else WeightFile.read(weights)
    stored = _find_part(file.description, name) if file else {}
    has_weights = pretrained or file is not None

    if small_stem is None and not has_weights and name.startswith(_RESNETS):
        small_stem = size is not None and size <= _MAX_SMALL_STEM_SIZE
    if small_stem is not None:
        options["small_stem"] = small_stem
    asked_options, options = options, _complete_options(name, options, stored, channels)
    backbone = _make_without_defaults(name, options, pretrained=pretrained and file is None)

    # What the weights expect of images. Each source of knowledge overrides those before it.
    expected: dict[str, Any] = _USUAL_PREPROCESSING | backbone.preprocessing
    if _SELF_SUPERVISED_VITS.fullmatch(name) and (file is not None or not pretrained):
        expected |= _IMAGENET_COLOURS
    origin = f"published for {name}" if pretrained else "random"
    if file is not None:
        backbone, network, inferred = _fit_backbone(name, options, backbone, file, weights_prefix)
        if network.problems:
            raise _misfit(name, network)
        if "num_heads" not in asked_options:
            _check_heads(name, backbone, file, stored)
        network.load()
        expected["size"] = inferred.get("img_size") or inferred.get("image_size") or expected["size"]
        expected |= {"size": _SMALL_STEM_SIZE} if backbone.options.get("small_stem") else {}
        expected |= network.normalisation() | file.published_colours() | stored.get("preprocessing", {})
        if network.is_for_grey:  # Each channel goes through the same filters, so each must be normalised alike.
            expected |= {key: (round(fmean(expected[key]), 6),) * 3 for key in ("mean", "std")}
        origin = trace_origin(file.path, stored, network.role)
        origin += "" if stored else "".join(f", {key}={value}" for key, value in inferred.items())
    if backbone.is_bgr and has_weights and not stored:
        reverse_colours(backbone.module)
    has_other_bands = channels not in RGB_OR_GREY and len(expected["mean"]) != channels
    if has_other_bands:
        expected |= {"mean": (0.5,) * channels, "std": (0.25,) * channels}

    asked: dict[str, Any] = {"size": expected["size"] if size is None else size, "crop_fraction": crop_fraction}
    for key, values in {"mean": pixel_mean, "std": pixel_std}.items():
        if values is not None and len(values) != len(expected[key]):
            raise InputError(f"encoder.pixel_{key} needs {len(expected[key])} values, one per channel, not {values}")
        asked[key] = expected[key] if values is None else values
    encoder = Encoder(backbone.module, name, backbone.options, Preprocessing(**expected | asked))
    encoder.published_crop = expected["crop_fraction"]
    is_given = pixel_mean is not None or pixel_std is not None
    encoder.has_own_normalisation = is_given or (has_weights and not has_other_bands)
    encoder.origin = origin
    if file is not None:
        is_described = stored and stored["architecture"]["name"] == name
        say("\n".join(network.report() + ([] if is_described else _list_choices(encoder, inferred))))
    return encoder


def _fit_backbone(
    name: str, options: dict[str, Any], backbone: Backbone, file: WeightFile, prefix: str | None
) -> tuple[Backbone, FoundNetwork, dict[str, Any]]:
    """`backbone`, made again if `file` shows other options; the file's tensors for it; and those options."""
    network = find_network(file, backbone.module, prefix, convert=False)  # A converter would resample the evidence.
    inferred = {key: value for key, value in network.other_options().items() if key not in options}
    if inferred:
        backbone = _make_without_defaults(name, options | inferred, pretrained=False)
    if inferred or network.problems:
        network = find_network(file, backbone.module, prefix, convert=True)
    return backbone, network, inferred


def count_heads(module: nn.Module) -> int | None:
    """Those of a transformer's first attention layer."""
    heads = (getattr(layer, key, None) for layer in module.modules() for key in ("num_heads", "num_attention_heads"))
    return next((each for each in heads if isinstance(each, int)), None)


def _check_heads(name: str, backbone: Backbone, file: WeightFile, stored: dict[str, Any]) -> None:
    """No shape shows the heads, but a stored encoder's options or a hub model's config may."""
    options = stored["architecture"]["options"] if stored else {"config": hub_config(file.path)}
    stated = options.get("num_heads") or options.get("config", {}).get("num_attention_heads")
    built = count_heads(backbone.module)
    if isinstance(stated, int) and built not in (None, stated):
        remedy = (
            f"add +encoder.num_heads={stated}" if name.startswith("timm:") else "choose an encoder that has as many"
        )
        raise InputError(f"{file.path} is for {stated} attention heads, and {name} has {built}; {remedy}")


def identify_weights(file: WeightFile) -> str | None:
    """The encoder's name for a bare state dict, if just one architecture fits, with a usual normalisation."""
    networks = _find_known(file)
    if len(networks) != 1:
        return None
    ((name, network),) = networks.items()
    return None if network.has_classifier else name  # With labels, ViTs are trained on either of two normalisations.


def _find_known(file: WeightFile) -> dict[str, FoundNetwork]:
    shapes = Counter(tuple(tensor.shape) for tensor in file.tensors.values())
    names = list(_KNOWN_RESNETS) if _RESNET_SHORTCUT in shapes else []
    if importlib.util.find_spec("timm"):
        names += [f"timm:{name}" for width, vits in _KNOWN_VITS.items() if (1, 1, width) in shapes for name in vits]
    networks = {}
    for name in names:
        with torch.device("meta"):
            backbone = make_backbone(name, {}, pretrained=False)
            filters = [tuple(each.shape) for each in backbone.module.parameters() if each.ndim == 4]
            if not Counter(filters[1:]) <= shapes:  # quicker than pairing; the first layer may differ
                continue
            if options := find_network(file, backbone.module, convert=False).other_options():
                backbone = make_backbone(name, options, pretrained=False)
        networks[name] = find_network(file, backbone.module, convert=True)
    return {name: network for name, network in networks.items() if not network.problems}


def _misfit(name: str, network: FoundNetwork) -> InputError:
    file = network.file
    if any("flat_param" in each for each in file.tensors):
        return InputError(f"{file.path} holds one rank's flattened shards; give the whole state dict that FSDP gathers")
    advice = ""
    if settings := " ".join(f"++encoder.{key}={value}" for key, value in network.other_options().items()):
        advice = f"; it needs {settings}"
    elif fitting := [file.description["architecture"]["name"]] if file.description else list(_find_known(file)):
        advice = f"; it holds {' and '.join(fitting)}" if fitting != [name] else ""
    return InputError(
        f"{file.path} is for another architecture than {name}: {network.problems[0]} "
        f"({len(network.problems)} tensors do not fit){advice}"
    )


def _list_choices(encoder: Encoder, inferred: dict[str, Any]) -> list[str]:
    """Lines on what the file's shapes showed, and on what no state dict can show."""
    chosen = {"pixel_mean": list(encoder.preprocessing.mean), "pixel_std": list(encoder.preprocessing.std)}
    settings = [f"{key}={value}".replace(" ", "") for key, value in chosen.items()]
    heads = count_heads(encoder)
    if heads and "num_heads" not in inferred:
        settings.append(f"num_heads={heads}" + " (MoCo v3's ViT-S has 12)" * (heads == 6))
    if "_clip_" in encoder.name and "quickgelu" not in encoder.name and "act_layer" not in encoder.options:
        settings.append("act_layer=gelu (OpenAI's CLIP has quick_gelu)")
    if encoder.options.get("small_stem") and "stem_padding" not in encoder.options:
        settings.append("stem_padding=1 (solo-learn's is 2)")
    lines = [f"  inferred:  {' '.join(f'{key}={value}' for key, value in inferred.items())}"] if inferred else []
    return [*lines, f"  as {encoder.name}, with what no tensor shows: {' '.join(settings)}"]


def feature_options(name: str, description: Mapping[str, Any]) -> dict[str, Any]:
    """The options that decide a stored encoder's features, though no tensor's shape shows them.

    Today's defaults for them may differ. None stands for the library's own default.
    """
    options = description["architecture"]["options"]
    if name.startswith("hf:"):
        return {"pooling": options.get("pooling", "tokens")}
    if name.startswith("timm:"):
        return {key: options.get(key) for key in ("num_heads", "global_pool", "act_layer")}
    return {key: options[key] for key in ("transform_input", "stem_padding") if key in options}


def trained_size(weights: str | Path | None) -> int | None:
    """The side of the images that a run's encoder was trained on; None for third-party weights."""
    size: int | None = describe_weights(weights).get("preprocessing", {}).get("size") if weights else None
    return size


def _complete_options(name: str, asked: dict[str, Any], stored: dict[str, Any], channels: int) -> dict[str, Any]:
    """The `asked` options, over those of the `stored` encoder whose weights it gets, over our defaults."""
    options: dict[str, Any] = {"pooling": "pooler"} if name.startswith("hf:") else upstream_options(name)
    if stored and _family(stored["architecture"]["name"]) == _family(name):
        options |= feature_options(name, stored)
    options |= asked
    if "stem_padding" in options:
        options.setdefault("small_stem", True)
    if name == "tiny":
        return options | {"channels": channels}
    return options if channels in RGB_OR_GREY else options | {"in_chans": channels}


def _make_without_defaults(name: str, options: dict[str, Any], *, pretrained: bool) -> Backbone:
    """Without the options that only ask for the library's default, so that they are not stored."""
    is_timm = name.startswith("timm:")
    kept = {key: value for key, value in options.items() if not (is_timm and value is None)}
    if not kept.get("small_stem"):
        kept.pop("small_stem", None)
    return make_backbone(name, kept, pretrained=pretrained)


def _find_part(description: dict[str, Any], name: str) -> dict[str, Any]:
    """Of joined encoders, each has its own options and normalisation."""
    if not description or not is_joined(description["architecture"]["name"]):
        return description
    parts = (_find_part(part, name) for part in description["architecture"]["options"]["parts"])
    return next((part for part in parts if part and _family(part["architecture"]["name"]) == _family(name)), {})


def _family(name: str) -> str:
    """`name` without the tag of timm's weights. A stored `hf:` encoder may come from any folder."""
    return "hf:" if name.startswith("hf:") else name.partition(".")[0] if name.startswith("timm:") else name
