"""From Hydra's overrides to checked settings."""

import copy
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import hydra
import torchvision
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from equipart.arguments import check_arguments, unknown_key
from equipart.errors import InputError
from equipart.models import build_encoder
from equipart.models.backbones import check_name, own_constructor
from equipart.run_files import flatten, has_progress, read_config, read_summary
from equipart.schema import SECTIONS, FitSettings
from equipart.training.recipe import apply_recipe
from equipart.training.request import CONFIG_DIR, GROUPS, Request, Sources
from equipart.training.settings import Settings
from equipart.training.stored import completed, resumed, state_roles
from equipart.training.yaml_files import register_file_source
from equipart_data import Crop, DataError

_NO_PACKAGE = "an experiment's file must begin with the line `# @package _global_`"
_PATHS = (("data", "root"), ("encoder", "weights"))

Result = TypeVar("Result")


def compose_settings(overrides: Sequence[str] = ()) -> Settings:
    """The settings that `train.py` would run with, given these overrides.

    If `run_dir` holds a run, they are that run's. Otherwise `train` still fits those in `fit.keys` to the data.
    """
    with plain_errors(overrides):
        return settings_for(compose_request(allow_stored_keys(overrides)))


def compose_request(overrides: Sequence[str]) -> Request:
    register_configs(overrides)
    config = with_any_encoder(lambda: _compose(overrides))
    with open_dict(config):
        hydra_node = config.pop("hydra")
    return to_request(config, hydra_node)


def register_configs(overrides: Sequence[str]) -> None:
    """Give Hydra the choices that have no file: a crop's defaults, and the encoders that are typed."""
    register_file_source()
    ConfigStore.instance().store("crop", Crop, group="views")
    chosen = " ".join(override.removeprefix("encoder=") for override in overrides if override.startswith("encoder="))
    for name in re.findall(r"[^\s,'\"()]+", chosen):
        _register_encoder(name)


def with_any_encoder(compose: Callable[[], Result]) -> Result:
    """Call `compose`, and again whenever a YAML file turns out to choose an encoder that has no file."""
    tried = set()
    while True:
        try:
            return compose()
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).partition("/")
            if group != "encoder" or name in tried or not _register_encoder(name):
                raise
            tried.add(name)


def _register_encoder(name: str) -> bool:
    """Return whether `name` is torchvision's or a hub's."""
    is_from_hub = name.startswith(("timm:", "hf:"))
    if not is_from_hub and name not in torchvision.models.list_models(torchvision.models):
        return False
    if not (CONFIG_DIR / "encoder" / f"{name}.yaml").exists():
        group, _, option = f"encoder/{name}".rpartition("/")
        node = {"name": name, "pretrained": is_from_hub, "weights": None, "small_stem": None}
        ConfigStore.instance().store(option, node, group=group, package="encoder")
    return True


def allow_stored_keys(arguments: Sequence[str]) -> list[str]:
    """Mark with `++` the keys of the run in `run_dir`, which today's defaults may lack, as the digits lack a root."""
    typed = [argument for argument in arguments if argument.startswith("run_dir=")]
    run_dir = Path(str(OverridesParser.create().parse_overrides(typed)[-1].value())).expanduser() if typed else None
    if run_dir is None or not has_progress(run_dir):
        return list(arguments)
    keys = flatten(completed(read_config(run_dir))).keys() - {"run_dir"}
    return [f"++{argument}" if argument.partition("=")[0] in keys else argument for argument in arguments]


@contextmanager
def plain_errors(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise into one line that names the key."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} needs a value: add {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        raise InputError(f"{group}={option} is not one of: {', '.join(error.options or [])}") from error
    except OverrideParseException as error:
        raise InputError(f"cannot read {error.override}: quote unusual values, as in \"key='a, b'\"") from error
    except HydraException as error:
        if re.match(r"In 'experiment/.*': Could not override '\w+@experiment\.", str(error)):
            raise InputError(_NO_PACKAGE) from error
        if misspelt := re.match(r"Could not override '([\w.]+)'", str(error)):
            raise unknown_key(misspelt[1], _known_keys(overrides)) from error
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise InputError(" ".join(str(error).split()) + cause) from error


def to_request(config: DictConfig, hydra_node: Any) -> Request:
    """Complete a composed `config` from its recipe. `hydra_node` says what was typed and chosen."""
    if "experiment" in config:
        raise InputError(_NO_PACKAGE)
    sources = Sources.of(hydra_node)
    apply_recipe(config, sources)
    return sources.request(_normalized(_plain(config)))


def to_settings(config: DictConfig | dict[str, Any]) -> Settings:
    """The settings of a whole config, such as a stored one."""
    plain = _plain(config) if isinstance(config, DictConfig) else config
    return settings_for(Request.of_whole(_normalized(plain)))


def settings_for(request: Request) -> Settings:
    """Check all that can be checked without reading the data or building the model."""
    config, is_resumed = request.config, False
    if config.get("run_dir") is not None and has_progress(run_dir := Path(config["run_dir"])):
        config = resumed(read_config(run_dir), read_summary(run_dir).get("choices", {}), request)
        is_resumed = True
    for key, value in flatten(config).items():
        if value == "???":
            raise InputError(f"{key} needs a value: add {key}=...")
    for group, key in _PATHS:
        path = config[group].get(key)
        is_needed = not (is_resumed and key == "weights") and not config[group].get("download")
        if path is not None and is_needed and not Path(path).exists():
            raise InputError(f"{group}.{key}: {path} does not exist")
    return _build(config, request)


def with_config(settings: Settings, config: dict[str, Any]) -> Settings:
    """`settings` with the values in which `config` differs from theirs."""
    new = _build(config, settings.request)
    changes: dict[str, Any] = {"config": config, "fit": new.fit}
    for name, node in config.items():
        old = settings.config.get(name)
        if name in SECTIONS:
            changed = {key: value for key, value in node.items() if value != (old or {}).get(key)}
            changes[name] = replace(getattr(settings, name), **changed)
        elif node != old:
            changes[name] = getattr(new, name)
    return replace(settings, **changes)


def _build(config: dict[str, Any], request: Request) -> Settings:
    built = {
        "data": _bind(config["data"], "data"),
        "views": _crops(config["views"]),
        "encoder": _encoder(config["encoder"]),
        "method": _bind(config["method"], "method", supplied=("encoder", "setup")),
        "config": config,
    }
    if "fit" in config:
        built["fit"] = FitSettings(**check_arguments(FitSettings, config["fit"], "fit."))
    return Settings(**check_arguments(Settings, config | built, "", supplied=("request",)), request=request)


def _compose(overrides: Sequence[str]) -> DictConfig:
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return hydra.compose("config", list(overrides), return_hydra_config=True)


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The keys of the groups that `overrides` choose."""
    try:
        config = _compose([choice for choice in overrides if choice.partition("=")[0] in GROUPS])
    except HydraException:  # A sweep's list, or a choice from the user's own --config-dir.
        config = _compose([])
    keys = flatten(_plain(config, resolve=False))
    return [*(key for key in keys if not key.startswith(("hydra.", "by_method."))), *GROUPS]


def _plain(config: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    """A missing value stays `???`, since a stored run may have it."""
    plain = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def _normalized(config: dict[str, Any]) -> dict[str, Any]:
    """State each view's role, and make paths absolute, so that a run can be evaluated from any folder."""
    for group in ("data", "views", "encoder", "method"):
        if not isinstance(config.get(group), dict):
            raise InputError(f"{group} is a group of settings, and cannot be {config.get(group)!r}")
    state_roles(config["views"])
    for node, key in [(config, "run_dir"), *((config[group], key) for group, key in _PATHS)]:
        if node.get(key) not in (None, "???"):
            node[key] = str(Path(str(node[key])).expanduser().absolute())
    return config


def _bind(node: dict[str, Any], key: str, supplied: Sequence[str] = ()) -> Callable[..., Any]:
    arguments = dict(node)
    path = arguments.pop("_target_", None)
    try:
        target = pkgutil.resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}._target_: cannot import {path}: {error}") from error
    return partial(target, **check_arguments(target, arguments, f"{key}.", supplied=supplied))


def _encoder(node: dict[str, Any]) -> Callable[..., Any]:
    arguments = dict(node)
    if "_target_" in arguments:
        arguments["name"] = f"class:{arguments.pop('_target_')}"
    check_arguments(build_encoder, arguments, "encoder.", supplied=("size",))
    check_name(arguments["name"])
    if constructor := own_constructor(arguments["name"]):
        options = {key: arguments[key] for key in arguments.keys() - inspect.signature(build_encoder).parameters.keys()}
        check_arguments(constructor, options, "encoder.", supplied=("channels",))
    return partial(build_encoder, **arguments)


def _crops(views: dict[str, Any]) -> list[Crop]:
    views, crops = copy.deepcopy(views), []
    state_roles(views)
    for name, fields in views.items():
        if not isinstance(fields, dict):
            raise unknown_key(f"views.{name}", [f"views.{other}.{name}" for other in views if other != name])
        try:
            crops.append(Crop(**check_arguments(Crop, fields, f"views.{name}.")))
        except DataError as error:
            raise InputError(f"views.{name}.{error}") from error
    crops = sorted((crop for crop in crops if crop.count), key=lambda crop: (crop.role != "global", -crop.size))
    global_crops = [crop for crop in crops if crop.role == "global"]
    if sum(crop.count for crop in global_crops) < 2:
        raise InputError("views needs a count of at least 2 with the role global")
    if len(sizes := {crop.size for crop in global_crops}) > 1:
        raise InputError(f"the global views must have one size, not {sorted(sizes)}; give the smaller role=local")
    return crops
