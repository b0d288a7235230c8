"""Bare networks by name: `tiny`, torchvision's, `timm:NAME`, `hf:NAME`, and `class:DOTTED.PATH`."""

import importlib
import logging
import pkgutil
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torchvision
from torch import nn

from equipart.errors import InputError
from equipart.models.tiny import TinyNet

IMAGENET_COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass
class Backbone:
    module: nn.Module
    options: dict[str, Any]  # what makes the same module again, offline
    preprocessing: dict[str, Any] = field(default_factory=dict)  # what its weights expect, as far as it is known


def check_name(name: str) -> None:
    """Refuse a name that `make_backbone` cannot know, without building or downloading anything."""
    library, _, model = name.partition(":")
    if library in ("timm", "hf") and model:
        _require(library)
    elif library == "class":
        _user_class(model)
    elif name not in ("tiny", *torchvision.models.list_models(torchvision.models)):
        raise InputError(f"the encoder {name!r} is not tiny, a torchvision model, timm:NAME or hf:NAME")


def own_constructor(name: str) -> type[nn.Module] | None:
    """The class that takes the encoder's options, unless that is up to a library."""
    library, _, path = name.partition(":")
    return _user_class(path) if library == "class" else TinyNet if name == "tiny" else None


def make_backbone(name: str, options: dict[str, Any], *, pretrained: bool) -> Backbone:
    check_name(name)
    library, _, model = name.partition(":")
    if pretrained and library in ("tiny", "class"):
        raise InputError(f"the encoder {name} has no published weights; give a file as encoder.weights")
    try:
        if library == "tiny":
            channels = options["channels"]
            return Backbone(TinyNet(**options), options, {"mean": (0.5,) * channels, "std": (0.25,) * channels})
        if library == "class":
            return Backbone(_user_class(model)(**options), options)
        make = {"timm": _timm, "hf": _transformers}.get(library, _torchvision)
        return make(model or name, options, pretrained)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot make the encoder {name}: {str(error).splitlines()[0]}") from error


def _torchvision(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    weights = torchvision.models.get_model_weights(name).DEFAULT if pretrained else None
    arguments = {key: value for key, value in options.items() if key != "small_stem"}
    model = torchvision.models.get_model(name, weights=weights, **arguments)
    _remove_classifier(model)
    if options.get("small_stem"):
        if pretrained or not isinstance(model, torchvision.models.ResNet):
            raise ValueError("encoder.small_stem is for ResNets, and does not fit their published weights")
        model.conv1 = nn.Conv2d(3, model.conv1.out_channels, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    if weights is None:
        return Backbone(model, options)
    preset = weights.transforms()
    size = preset.crop_size[0]
    geometry = {"size": size, "crop_fraction": size / preset.resize_size[0]}
    return Backbone(model, options, geometry | {"interpolation": preset.interpolation.value})


def _remove_classifier(model: nn.Module) -> None:
    """Every family names it differently, but it is always the last linear layer."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not names:
        raise ValueError("it has no final linear layer to take features from")
    model.set_submodule(names[-1], nn.Identity())


def _timm(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    timm = _require("timm")
    try:  # Transformers need this to take several crop sizes; convolutional networks do not know it.
        model = timm.create_model(name, pretrained, num_classes=0, **({"dynamic_img_size": True} | options))
    except TypeError:
        model = timm.create_model(name, pretrained, num_classes=0, **options)
    expected = timm.data.resolve_model_data_config(model)
    preprocessing = {key: expected[key] for key in ("mean", "std", "interpolation")}
    geometry = {"size": expected["input_size"][-1], "crop_fraction": min(expected["crop_pct"], 1.0)}
    return Backbone(model, options, preprocessing | geometry)


def _transformers(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    transformers = _require("hf")
    transformers.logging.disable_progress_bar()
    if "config" in options:
        config = transformers.AutoConfig.for_model(**options["config"])
        return Backbone(transformers.AutoModel.from_config(config).float(), options)
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if hasattr(config, "text_config") or (hasattr(config, "vocab_size") and not hasattr(config, "num_channels")):
        raise ValueError("it reads text; timm:NAME has the image halves of CLIP and SigLIP")
    if pretrained:
        model = transformers.AutoModel.from_pretrained(name, config=config)
    else:
        model = transformers.AutoModel.from_config(config)
    processor = transformers.AutoImageProcessor.from_pretrained(name).to_dict()
    return Backbone(model.float(), {"config": config.to_dict()}, _processor_settings(processor))


def _processor_settings(processor: dict[str, Any]) -> dict[str, Any]:
    resized = processor["size"].get("shortest_edge") or processor["size"]["height"]
    size = processor["crop_size"]["height"] if processor.get("do_center_crop") else resized
    return {
        "mean": tuple(processor["image_mean"]),
        "std": tuple(processor["image_std"]),
        "size": size,
        "crop_fraction": processor.get("crop_pct") or min(size / resized, 1.0),
        "interpolation": "bicubic" if processor.get("resample") == 3 else "bilinear",
    }


def _user_class(path: str) -> type[nn.Module]:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the encoder {path}: {error}") from error
    # The path may come from a stored file, which must not be able to call just any function.
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"the encoder {path} must be a subclass of torch.nn.Module")
    return found


def _require(extra: str) -> ModuleType:
    package = {"timm": "timm", "hf": "transformers"}[extra]
    for client in ("httpx", "httpx2", "timm"):  # These log every request, which Hydra would print.
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"{extra}: encoders need the extra '{extra}'. Install it with: pip install {package}"
        ) from error
