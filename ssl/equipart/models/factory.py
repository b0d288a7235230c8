"""Builds an encoder by name, with its weights and the preprocessing that they expect."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from equipart.common.validation import Positive
from equipart.errors import InputError
from equipart.models.backbones import INCEPTIONS, Backbone, make_backbone, upstream_options
from equipart.models.encoder import Encoder
from equipart.models.joined import is_joined
from equipart.models.layers import RGB_OR_GREY, reverse_colours
from equipart.models.weights import WeightFile, describe_weights, find_network
from equipart_data import Preprocessing

_RESNETS = ("resnet", "resnext", "wide_resnet")
_MAX_SMALL_STEM_SIZE = 64  # Up to this side, an untrained ResNet gets the small stem by default.
_IMAGENET_COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_USUAL_PREPROCESSING = _IMAGENET_COLOURS | {"size": 224, "crop_fraction": 0.875}
# DINO, MAE and MoCo train these with ImageNet's statistics. timm's default weights have 0.5.
_SELF_SUPERVISED_VITS = re.compile(r"timm:vit_[a-z0-9]+_patch\d+_\d+")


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
        weights: a file of weights, or the folder of a run or an export. Options that its shapes show are inferred.
        weights_prefix: of several networks in `weights`, the one whose keys start so, such as `student.backbone`.
            By default it is the teacher, or else the query encoder.
        small_stem: give a ResNet a 3 x 3 first layer without pooling. By default it gets one if it is untrained and
            `size` is at most 64, or if `weights` have one.
        pixel_mean: what is subtracted from each channel, from 0 to 1; by default, what the weights expect.
        pixel_std: what each channel is then divided by.
        crop_fraction: embed a centre crop, this part of the shorter side, in place of the whole image.
        **options: passed to the network's constructor. For `hf:`, `pooling="tokens"` leaves out the model's pooler.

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
    options = _complete_options(name, options, stored, channels)
    backbone = _make_without_defaults(name, options, pretrained=pretrained and file is None)

    # What the weights expect of images. Each source of knowledge overrides those before it.
    expected: dict[str, Any] = _USUAL_PREPROCESSING | backbone.preprocessing
    if _SELF_SUPERVISED_VITS.fullmatch(name) and (file is not None or not pretrained):
        expected |= _IMAGENET_COLOURS
    origin = f"published for {name}" if pretrained else "random"
    if file is not None:
        network = find_network(file, backbone.module, weights_prefix)
        inferred = {key: value for key, value in network.other_options().items() if key not in options}
        if inferred:
            backbone = _make_without_defaults(name, options | inferred, pretrained=False)
            network = find_network(file, backbone.module, weights_prefix)
        network.load()
        expected["size"] = inferred.get("img_size") or inferred.get("image_size") or expected["size"]
        expected |= network.normalisation() | stored.get("preprocessing", {})
        if network.is_for_grey:  # Each channel goes through the same filters, so each must be normalised alike.
            expected |= {key: (round(fmean(expected[key]), 6),) * 3 for key in ("mean", "std")}
        origin = f"{network.role} in {file.label}" + "".join(f", {key}={value}" for key, value in inferred.items())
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
    return encoder


def feature_options(name: str, description: Mapping[str, Any]) -> dict[str, Any]:
    """The options that decide a stored encoder's features, though no tensor's shape shows them.

    Today's defaults for them may differ. None stands for the library's own default.
    """
    options = description["architecture"]["options"]
    if name.startswith("hf:"):
        return {"pooling": options.get("pooling", "tokens")}
    if name.startswith("timm:"):
        return {key: options.get(key) for key in ("num_heads", "global_pool", "act_layer")}
    return {key: options[key] for key in ("transform_input",) if name in INCEPTIONS and key in options}


def trained_size(weights: str | Path | None) -> int | None:
    """The side of the images that a run's encoder was trained on; None for third-party weights."""
    size: int | None = describe_weights(weights).get("preprocessing", {}).get("size") if weights else None
    return size


def _complete_options(name: str, asked: dict[str, Any], stored: dict[str, Any], channels: int) -> dict[str, Any]:
    """The `asked` options, over those of the `stored` encoder whose weights it gets, over our defaults."""
    options = {"pooling": "pooler"} if name.startswith("hf:") else upstream_options(name)
    if stored and _family(stored["architecture"]["name"]) == _family(name):
        options |= feature_options(name, stored)
    options |= asked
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
