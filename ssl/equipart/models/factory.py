"""Builds an encoder by name, with its weights and the preprocessing that they expect."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from equipart.common.tensor_file import load_tensors, stored_kind
from equipart.common.validation import Positive
from equipart.errors import InputError
from equipart.models.backbones import IMAGENET_COLOURS, make_backbone
from equipart.models.earlier_encoders import SELF_SUPERVISED_VITS, feature_options
from equipart.models.encoder import ENCODER_FILE, Encoder
from equipart.models.first_layer import RGB_OR_GREY
from equipart.models.weights import load_weights
from equipart_data import Preprocessing

_MAX_SMALL_STEM_SIZE = 64  # Up to this side, an untrained ResNet gets the small stem by default.


def build_encoder(
    name: str,
    *,
    size: int | None = None,
    channels: int = 3,
    pretrained: bool = False,
    weights: str | Path | None = None,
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
        weights: a weights file, or a run folder.
        small_stem: give a ResNet a 3 x 3 first layer without pooling. By default it gets one if it is untrained and
            `size` is at most 64, or if `weights` were saved with one.
        pixel_mean: what is subtracted from each channel, from 0 to 1; by default, what the weights expect.
        pixel_std: what each channel is then divided by.
        crop_fraction: embed a centre crop, this part of the shorter side, in place of the whole image.
        **options: passed to the network's constructor. For `hf:`, `pooling="tokens"` leaves out the model's pooler.

    Returns:
        The encoder, in training mode.
    """
    path = _weights_file(weights)
    stored = _read_description(path)
    if stored and stored["architecture"]["name"] == name and small_stem is None:
        small_stem = stored["architecture"]["options"].get("small_stem")
    elif small_stem is None and name.startswith(("resnet", "resnext", "wide_resnet")):
        small_stem = size is not None and size <= _MAX_SMALL_STEM_SIZE and not pretrained and path is None
    if small_stem:
        options["small_stem"] = True
    if stored and stored["architecture"]["name"] == name:
        options = feature_options(name, stored) | options
    elif name.startswith("hf:"):
        options.setdefault("pooling", "pooler")
    if name == "tiny":
        options["channels"] = channels
    elif channels not in RGB_OR_GREY:
        options["in_chans"] = channels

    backbone = make_backbone(name, options, pretrained=pretrained and path is None)
    expected: dict[str, Any] = IMAGENET_COLOURS | {"size": 224, "crop_fraction": 0.875} | backbone.preprocessing
    if SELF_SUPERVISED_VITS.fullmatch(name) and (path is not None or not pretrained):
        expected |= IMAGENET_COLOURS
    if path is not None:
        expected |= load_weights(backbone.module, path) | stored.get("preprocessing", {})
    has_own_normalisation = pretrained or path is not None
    if channels not in RGB_OR_GREY and len(expected["mean"]) != channels:
        expected |= {"mean": (0.5,) * channels, "std": (0.25,) * channels}
        has_own_normalisation = False
    for key, values in {"mean": pixel_mean, "std": pixel_std}.items():
        if values is not None:
            if len(values) != len(expected[key]):
                raise InputError(
                    f"encoder.pixel_{key} needs {len(expected[key])} values, one per channel, not {values}"
                )
            expected[key] = values
            has_own_normalisation = True
    geometry = {"size": expected["size"] if size is None else size, "crop_fraction": crop_fraction}
    encoder = Encoder(backbone.module, name, backbone.options, Preprocessing(**expected | geometry))
    encoder.published_crop = expected["crop_fraction"]
    encoder.has_own_normalisation = has_own_normalisation
    encoder.origin = path.name if path else f"published for {name}" if pretrained else "random"
    return encoder


def trained_size(weights: str | Path | None) -> int | None:
    """The side of the images that a run's encoder was trained on; None for third-party weights."""
    size: int | None = _read_description(_weights_file(weights)).get("preprocessing", {}).get("size")
    return size


def _weights_file(weights: str | Path | None) -> Path | None:
    if weights is None:
        return None
    path = Path(weights).expanduser()
    return path / ENCODER_FILE if path.is_dir() else path


def _read_description(path: Path | None) -> dict[str, Any]:
    """The description in a file from `save_encoder`; empty for any other file."""
    if path is None or stored_kind(path) != "encoder":
        return {}
    _, description = load_tensors(path, "encoder")
    return description
