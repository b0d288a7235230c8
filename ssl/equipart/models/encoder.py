"""An encoder is a backbone, a description that rebuilds it, and the preprocessing that it expects."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.errors import InputError
from equipart.models.backbones import IMAGENET_COLOURS, make_backbone
from equipart.models.weights import load_weights
from equipart.tensor_file import load_tensors, save_tensors, stored_kind
from equipart_data import Preprocessing

ENCODER_FILE = "encoder.safetensors"
_SMALL_IMAGE = 96  # Up to this side, images get no centre crop.
_SMALL_STEM_IMAGE = 64
_NUMBERED_CHILD = re.compile(r"(.*?\.)??\d+\.")  # the start of a parameter's name, up to its first number
_LAYER = re.compile(r"(.*\.)?")


class Encoder(nn.Module):
    def __init__(self, backbone: nn.Module, name: str, options: dict[str, Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbone, self.name, self.options, self.preprocessing = backbone, name, options, preprocessing
        self.has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in backbone.modules())
        self.has_frozen_statistics = False
        resizes = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
        is_hf_vit = name.startswith("hf:") and options["config"]["model_type"] in ("vit", "deit", "beit")
        self.keywords = {"interpolate_pos_encoding": True} if resizes or is_hf_vit else {}
        self.dim = self._try_out()

    def forward(self, images: Tensor) -> Tensor:
        """[rows, channels, H, W] -> [rows, dim]"""
        if len(images) == 0 and not self.has_batch_norm:
            # Transformers cannot reshape zero rows, yet an empty rank must take part in the backward pass.
            return self(images.new_zeros(1, *images.shape[1:]))[:0]
        output = self.backbone(images, **self.keywords)
        if isinstance(output, Tensor):
            return output
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        # A ViT's `pooler` is a layer that its published weights often lack, so take the class token.
        has_class_token = hasattr(getattr(self.backbone, "embeddings", None), "cls_token")
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    def freeze(self, fraction: float) -> None:
        """Stop training the first `fraction` of the backbone's blocks, and whatever comes before them.

        A block is a numbered child, such as `layer1.0` or `blocks.7`. In a network without any, each layer is one.
        """
        parameters = dict(self.backbone.named_parameters())
        has_blocks = any(_NUMBERED_CHILD.match(name) for name in parameters)
        blocks = set()
        depths = {}
        for name, parameter in parameters.items():
            if block := (_NUMBERED_CHILD if has_blocks else _LAYER).match(name):
                blocks.add(block[0])
            depths[parameter] = len(blocks)
        for parameter, depth in depths.items():
            if fraction > 0 and depth <= fraction * len(blocks):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if self.has_frozen_statistics and isinstance(layer, _BatchNorm):
                layer.eval()
        return self

    def describe(self) -> dict[str, Any]:
        """What `restore` needs besides the weights."""
        architecture = {"name": self.name, "options": self.options}
        return {"architecture": architecture, "preprocessing": asdict(self.preprocessing)}

    @classmethod
    def restore(cls, description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> "Encoder":
        name, options = description["architecture"]["name"], description["architecture"]["options"]
        backbone = make_backbone(name, options, pretrained=False).module
        backbone.load_state_dict(weights)
        return cls(backbone, name, options, Preprocessing(**description["preprocessing"])).eval()

    def _try_out(self) -> int:
        """Run one image, to learn the feature size and to freeze unused parameters, for which DDP would wait."""
        size, channels = self.preprocessing.size, len(self.preprocessing.mean)
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.eval()
        with torch.inference_mode(False), torch.enable_grad():
            try:
                features = self(torch.zeros(1, channels, size, size))
            except (AssertionError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"the encoder {self.name} fails on a {channels} x {size} x {size} image: {error}"
                ) from error
            if features.ndim != 2:
                raise InputError(f"the encoder {self.name} must return [rows, features], not {list(features.shape)}")
            gradients = (
                torch.autograd.grad(features.sum(), trainable, allow_unused=True) if features.requires_grad else []
            )
        used = {parameter for parameter, gradient in zip(trainable, gradients, strict=False) if gradient is not None}
        for parameter in trainable:
            parameter.requires_grad_(parameter in used)
        self.train()
        return features.shape[1]


def build_encoder(
    name: str,
    *,
    size: int | None = None,
    channels: int = 3,
    pretrained: bool = False,
    weights: str | Path | None = None,
    small_stem: bool | None = None,
    **options: Any,
) -> Encoder:
    """Make an encoder for `size`-pixel images, by default the size that its weights were trained at.

    `pretrained` downloads the hub's weights; `weights` is a file or a run folder. `small_stem` gives a ResNet a
    3 x 3 first layer without pooling; by default, for small images and random weights. `channels` matters to
    `tiny` alone. `options` go to the network's constructor.
    """
    path = _weights_file(weights)
    stored = _own_header(path)
    if stored and stored["architecture"]["name"] == name and small_stem is None:
        small_stem = stored["architecture"]["options"].get("small_stem")
    elif small_stem is None and name.startswith(("resnet", "resnext", "wide_resnet")):
        small_stem = size is not None and size <= _SMALL_STEM_IMAGE and not pretrained and path is None
    if small_stem:
        options["small_stem"] = True
    if name == "tiny":
        options["channels"] = channels

    backbone = make_backbone(name, options, pretrained=pretrained and path is None)
    expected: dict[str, Any] = IMAGENET_COLOURS | {"size": 224, "crop_fraction": 0.875} | backbone.preprocessing
    if path is not None:
        expected |= load_weights(backbone.module, path) | stored.get("preprocessing", {})
    preprocessing = Preprocessing(**expected)
    if size is not None:
        crop_fraction = preprocessing.crop_fraction if size > _SMALL_IMAGE else 1.0
        preprocessing = replace(preprocessing, size=size, crop_fraction=crop_fraction)
    return Encoder(backbone.module, name, backbone.options, preprocessing)


def save_encoder(encoder: Encoder, path: str | Path) -> None:
    """Store the bare backbone, under its own library's tensor names."""
    save_tensors(Path(path), "encoder", encoder.backbone.state_dict(), encoder.describe())


def load_encoder(path: str | Path) -> Encoder:
    """Open what `save_encoder` wrote, or a run folder's encoder, in evaluation mode."""
    path = Path(path)
    weights, description = load_tensors(path / ENCODER_FILE if path.is_dir() else path, "encoder")
    return Encoder.restore(description, weights)


def trained_size(weights: str | Path | None) -> int | None:
    """The side of the images that a run's encoder was trained on; None for anyone else's weights."""
    size: int | None = _own_header(_weights_file(weights)).get("preprocessing", {}).get("size")
    return size


def _weights_file(weights: str | Path | None) -> Path | None:
    path = None if weights is None else Path(weights).expanduser()
    return path / ENCODER_FILE if path is not None and path.is_dir() else path


def _own_header(path: Path | None) -> dict[str, Any]:
    """The description in a file from `save_encoder`; empty for anyone else's file."""
    return load_tensors(path, "encoder")[1] if path is not None and stored_kind(path) == "encoder" else {}
