"""Bare networks by name: `tiny`, torchvision's, `timm:NAME`, `hf:NAME`, and `class:DOTTED.PATH`."""

import importlib
import inspect
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torchvision
from torch import Tensor, nn

from equipart.common.passwords import map_texts
from equipart.common.targets import resolve_target
from equipart.errors import InputError, is_out_of_memory
from equipart.models.huggingface import pooling_option, read_processor
from equipart.models.layers import fit_first_layer, set_input_channels
from equipart.models.saved_names import quiet_loading
from equipart.models.tiny import TinyNet
from equipart.storage.trust import check_nested_targets, check_stored_module, is_foreign, is_trusted, refusal, walk
from equipart_data.sources.credentials import with_credentials

IMAGENET_COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TIMM_ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True}
INCEPTIONS = ("googlenet", "inception_v3")
AUXILIARY_CLASSIFIERS = ("aux1", "aux2", "AuxLogits")  # theirs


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
    with _explained(name):
        if library == "tiny":
            channels = options["channels"]
            return Backbone(TinyNet(**options), options, {"mean": (0.5,) * channels, "std": (0.25,) * channels})
        if library == "class":
            return _make_user_class(model, options)
        make = {"timm": _make_timm, "hf": _make_transformers}.get(library, _make_torchvision)
        return make(model or name, options, pretrained)


def is_needed(name: str, tensor: Tensor) -> bool:
    """Whether features depend on it. Counts and tables of indices are not learned, and `pool` skips a dense pooler."""
    return tensor.is_floating_point() and not name.endswith(("mask_token", "pooler.dense.weight", "pooler.dense.bias"))


@contextmanager
def _explained(name: str) -> Iterator[None]:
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
    arguments = {key: value for key, value in options.items() if key not in ("small_stem", "in_chans")}
    if name in INCEPTIONS and not pretrained:
        arguments.setdefault("init_weights", True)  # It is the default, but torchvision warns unless it is stated.
    model = torchvision.models.get_model(name, weights=weights, **arguments)
    if name in INCEPTIONS:
        _remove_auxiliary_classifiers(model)
    _remove_classifier(model)
    if options.get("small_stem"):
        if pretrained or not isinstance(model, torchvision.models.ResNet):
            raise ValueError("encoder.small_stem is for ResNets, and does not fit their published weights")
        model.conv1 = nn.Conv2d(3, model.conv1.out_channels, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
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


def _remove_classifier(model: nn.Module) -> None:
    """Every family names it differently, but it is always the last linear layer."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not names:
        raise ValueError("it has no final linear layer to take features from")
    model.set_submodule(names[-1], nn.Identity())


def _remove_auxiliary_classifiers(model: Any) -> None:
    """With them, the network returns a tuple in training, and refuses small crops."""
    model.aux_logits = False
    for name in AUXILIARY_CLASSIFIERS:
        if hasattr(model, name):
            setattr(model, name, None)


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
    with _explained(name):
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


def _make_transformers(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    if "in_chans" in options:
        return _make_transformers_for_bands(name, options, pretrained)
    transformers = _import_extra("hf")
    # Left unsaid, transformers would offer to run the code that a model's config names.
    code = {"trust_remote_code": options.get("trust_remote_code", False)}
    options = dict(options)
    pooling = options.pop("pooling", "tokens")
    if "config" in options:
        config = transformers.AutoConfig.for_model(**options["config"])
        _show_all_patches(config, pooling)
        model = transformers.AutoModel.from_config(config, **code)
        return Backbone(model.float(), options | pooling_option(model, pooling))
    config = transformers.AutoConfig.from_pretrained(name, **(options | code))
    _show_all_patches(config, pooling)
    is_text_only = hasattr(config, "vocab_size") and not hasattr(config, "num_channels")
    if is_text_only or hasattr(config, "text_config"):
        raise ValueError("it reads text; timm:NAME has the image halves of CLIP and SigLIP")
    if config.model_type == "timm_wrapper":
        raise ValueError(f"it is one of timm's; name it timm:hf-hub:{name}")
    if pretrained:
        with quiet_loading():
            model, report = transformers.AutoModel.from_pretrained(
                name, config=config, output_loading_info=True, **code
            )
        _check_loaded(model, sorted(report["missing_keys"]), name)
    else:
        model = transformers.AutoModel.from_config(config, **code)
    with quiet_loading():
        processor = transformers.AutoImageProcessor.from_pretrained(name, **code)
    stored = {"config": config.to_dict()} | pooling_option(model, pooling)
    return Backbone(model.float(), stored, *read_processor(processor, getattr(config, "num_channels", 3)))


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


def _show_all_patches(config: Any, pooling: str) -> None:
    """ViT-MAE hides three patches in four, in evaluation too."""
    if config.model_type == "vit_mae" and pooling != "tokens":
        config.mask_ratio = 0.0


def _make_transformers_for_bands(name: str, options: dict[str, Any], pretrained: bool) -> Backbone:
    """These networks check their input against their config, so the one for RGB is made again."""
    options = dict(options)
    channels = options.pop("in_chans")
    for_rgb = _make_transformers(name, options, pretrained)
    stored = for_rgb.options | {"config": for_rgb.options["config"] | {"num_channels": channels}}
    module = _make_transformers(name, options | stored, pretrained=False).module
    if pretrained:
        module.load_state_dict(fit_first_layer(for_rgb.module.state_dict(), module))
    return replace(for_rgb, module=module, options=stored)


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


# What an encoder computed when it was stored, where today's defaults would give other features.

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


# What a stored file may ask of an encoder's class or library.

# With these, transformers and the libraries built on it run code that comes with a model.
_REMOTE_CODE_OPTIONS = ("trust_remote_code", "allow_all_kernels", "use_kernels")


def check_stored_encoder(name: str, options: Mapping[str, Any], folder: Path | None) -> None:
    """Refuse an architecture from `folder` that would run code of its choosing. `make_backbone` checks the class."""
    library, _, path = name.partition(":")
    if library == "class":
        check_stored_module(path, folder)
    check_nested_targets(dict(options), folder)
    for key, value in _risky_options(dict(options), folder):
        if not is_trusted(key):
            raise refusal(key, folder, f"is set to {value} and may make the encoder {name} run other code")


def _risky_options(options: dict[str, Any], folder: Path | None) -> list[tuple[str, Any]]:
    risky = []
    for key, value in walk(options):
        runs_remote_code = key in _REMOTE_CODE_OPTIONS and bool(value)
        allows_pickles = key == "weights_only" and not value
        # transformers takes `owner/repository` for a kernel to download. A model of several parts has its own under "".
        is_hub_kernel = ("_implementation" in key or key == "") and "/" in str(value)
        if runs_remote_code or allows_pickles or is_hub_kernel or _names_foreign_file(key, value, folder):
            risky.append((key, value))
    return risky


def _names_foreign_file(key: str, value: Any, folder: Path | None) -> bool:
    """A constructor may unpickle the file that it is given. transformers never reads its `_name_or_path`."""
    if folder is None or not isinstance(value, str) or key == "_name_or_path":
        return False
    return os.path.exists(value) and is_foreign(Path(value), folder)  # noqa: PTH110 (Path fails on long text)
