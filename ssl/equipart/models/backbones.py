"""Bare networks by name: `tiny`, torchvision's, `timm:NAME`, `hf:NAME`, and `class:DOTTED.PATH`."""

import importlib
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torchvision
from torch import nn

from equipart.common.nested import map_texts
from equipart.common.targets import resolve_target
from equipart.errors import InputError, is_out_of_memory
from equipart.models.huggingface import make_transformers
from equipart.models.layers import set_input_channels
from equipart.models.tiny import TinyNet
from equipart_data.sources.locations import with_credentials

TIMM_ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True}
INCEPTIONS = ("googlenet", "inception_v3")


@dataclass
class Backbone:
    module: nn.Module
    options: dict[str, Any]  # enough to rebuild the module offline
    preprocessing: dict[str, Any] = field(default_factory=dict)  # what its weights expect, as far as it is known
    is_bgr: bool = False  # whether its published weights take the colours in reverse


def check_name(name: str) -> None:
    """Reject a name that `make_backbone` does not know, without building or downloading anything."""
    library, _, model = name.partition(":")
    if library in ("timm", "hf") and model:
        _import_extra(library)
    elif library == "class":
        _import_user_class(model)
    elif name not in ("tiny", *torchvision.models.list_models(torchvision.models)):
        raise InputError(f"the encoder {name!r} is not tiny, a torchvision model, timm:NAME or hf:NAME")


def own_constructor(name: str) -> type[nn.Module] | None:
    """The class that takes the encoder's options, unless that is up to a library."""
    library, _, path = name.partition(":")
    if library == "class":
        return _import_user_class(path)
    return TinyNet if name == "tiny" else None


def make_backbone(name: str, options: dict[str, Any], *, pretrained: bool) -> Backbone:
    """The option `in_chans`, as timm calls it, gives any network but `tiny` that many input channels."""
    check_name(name)
    library, _, model = name.partition(":")
    if pretrained and library in ("tiny", "class"):
        raise InputError(f"the encoder {name} has no published weights; give a file as encoder.weights")
    with _explain_errors(name):
        if library == "tiny":
            channels = options["channels"]
            return Backbone(TinyNet(**options), options, {"mean": (0.5,) * channels, "std": (0.25,) * channels})
        if library == "class":
            return _make_user_class(model, options)
        if library == "hf":
            return Backbone(*make_transformers(model, options, pretrained))
        if library == "timm":
            return _make_timm(model, options, pretrained)
        return _make_torchvision(name, options, pretrained)


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"cannot make the encoder {name}: {str(error).splitlines()[0]}") from error


def _make_user_class(path: str, options: dict[str, Any]) -> Backbone:
    constructor = _import_user_class(path)
    parameters = inspect.signature(constructor).parameters
    arguments = dict(map_texts(with_credentials, options))  # The stored options stay without a URL's password.
    if "in_chans" not in options or "in_chans" in parameters:
        return Backbone(constructor(**arguments), options)
    channels = arguments.pop("in_chans")
    if "channels" in parameters:
        return Backbone(constructor(**arguments, channels=channels), options)
    module = constructor(**arguments)
    set_input_channels(module, channels, keep_filters=True)  # The class may have loaded weights of its own.
    return Backbone(module, options)


def _make_torchvision(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    published = torchvision.models.get_model_weights(name).DEFAULT
    weights = published if pretrained else None
    arguments = {key: value for key, value in options.items() if key not in ("small_stem", "stem_padding", "in_chans")}
    if name in INCEPTIONS and not pretrained:
        arguments.setdefault("init_weights", True)  # It is the default, but torchvision warns unless it is stated.
    model = torchvision.models.get_model(name, weights=weights, **arguments)
    _remove_classifiers(model)
    if options.get("small_stem"):
        if pretrained or not isinstance(model, torchvision.models.ResNet):
            raise ValueError("encoder.small_stem is for ResNets, and does not fit their published weights")
        model.conv1 = nn.Conv2d(3, model.conv1.out_channels, 3, padding=options.get("stem_padding", 1), bias=False)
        model.maxpool = nn.Identity()
    elif "stem_padding" in options:
        raise ValueError("encoder.stem_padding is for the small stem of a ResNet")
    if "in_chans" in options:
        set_input_channels(model, options["in_chans"], keep_filters=pretrained)
        if hasattr(model, "transform_input"):  # It is for RGB.
            model.transform_input = False
    if name in INCEPTIONS:  # torchvision sets it only while it loads the published weights.
        options = options | {"transform_input": model.transform_input}
    preset = published.transforms()
    colours = {"mean": tuple(preset.mean), "std": tuple(preset.std)}
    if weights is None:
        return Backbone(model, options, colours)
    size = preset.crop_size[0]
    geometry = {"size": size, "crop_fraction": size / preset.resize_size[0]}
    return Backbone(model, options, colours | geometry | {"interpolation": preset.interpolation.value})


def _remove_classifiers(model: Any) -> None:
    """Every family names its own differently, but it is always the last linear layer."""
    if hasattr(model, "aux_logits"):  # With these, an Inception returns a tuple in training, and refuses small crops.
        model.aux_logits = False
        for name in {"aux1", "aux2", "AuxLogits"} & set(dir(model)):
            setattr(model, name, None)
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not names:
        raise ValueError("it has no final linear layer to take features from")
    model.set_submodule(names[-1], nn.Identity())


def _make_timm(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    timm = _import_extra("timm")
    arguments = dict(options)
    name = arguments.pop("architecture", name)
    try:  # Transformers need these to take any crop size; convolutional networks reject them.
        model = timm.create_model(name, pretrained, num_classes=0, **(TIMM_ANY_SIZE | arguments))
    except TypeError:
        model = timm.create_model(name, pretrained, num_classes=0, **arguments)
    if ":" in name:  # hf-hub: or local-dir:, neither of which need be there when the encoder is restored
        architecture, _, own = _read_timm_config(name)
        options = {"architecture": architecture} | own | options
    expected = timm.data.resolve_model_data_config(model)
    preprocessing = {key: expected[key] for key in ("mean", "std", "interpolation")}
    geometry = {"size": expected["input_size"][-1], "crop_fraction": min(expected["crop_pct"], 1.0)}
    return Backbone(model, options, preprocessing | geometry)


def _read_timm_config(name: str) -> tuple[str, str, dict[str, Any]]:
    """The architecture in timm's registry, the tag of the weights, and the options that a repository gives it."""
    models = _import_extra("timm").models
    source, location = models.parse_model_name(name)
    if source not in ("hf-hub", "local-dir"):
        architecture, _, tag = location.partition(".")
        return architecture, tag, {}
    read = models.load_model_config_from_hf if source == "hf-hub" else models._hub.load_model_config_from_path
    config, architecture, options = read(location)
    channels, *size = config.get("input_size", (3,))
    implied = {"img_size": size} if config.get("fixed_input_size") and size else {}
    implied |= {"in_chans": channels} if channels != 3 else {}
    return architecture, config.get("tag") or "", implied | {k: v for k, v in options.items() if k != "num_classes"}


def upstream_options(name: str) -> dict[str, Any]:
    """The options that make a new encoder compute what its authors' code does, where timm's defaults differ."""
    library, _, model = name.partition(":")
    if library != "timm" or not model:
        return {}
    with _explain_errors(name):
        architecture, tag, own = _read_timm_config(model)
        models = _import_extra("timm").models
        tagged = f"{architecture}.{tag}"
        published = models.get_pretrained_cfg(tagged if tagged in models.list_pretrained() else architecture)
    options = {}
    if architecture.startswith("vit_") and "_dinov3" in architecture:
        options["global_pool"] = "token"
    if "QuickGELU" in str(getattr(published, "notes", "")):  # OpenAI's CLIP, and others that took its code
        options["act_layer"] = "quick_gelu"
    return {key: value for key, value in options.items() if key not in own}


def _import_user_class(path: str) -> type[nn.Module]:
    try:
        found = resolve_target(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the encoder {path}: {error}") from error
    # The path may come from a stored file, which must not be able to call an arbitrary function.
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"the encoder {path} must be a subclass of torch.nn.Module")
    return found


def _import_extra(extra: str) -> ModuleType:
    package = {"timm": "timm", "hf": "transformers"}[extra]
    for client in ("httpx", "httpx2", "timm"):  # These log every request, which Hydra would print.
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"{extra}: encoders need the extra '{extra}'. Install it with: pip install {package}"
        ) from error
