"""From Hydra's overrides to checked settings. Only this, `main.py` and `yaml_files.py` know Hydra in training."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import torchvision
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from equipart.arguments import check_arguments, unknown_key
from equipart.errors import InputError
from equipart.models import build_encoder
from equipart.models.backbones import check_name, own_constructor
from equipart.run_files import flatten
from equipart.training.settings import Settings
from equipart.training.yaml_files import register_file_source
from equipart_data import Crop, DataError

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIG_DIR = next(folder for folder in (_PACKAGE / "conf", _PACKAGE.parents[1] / "conf") if folder.is_dir())
_GROUPS = ("data", "views", "encoder", "method", "optim", "preset", "experiment")
_NO_PACKAGE = "an experiment's file must begin with the line `# @package _global_`"


def compose_settings(overrides: Sequence[str] = ()) -> Settings:
    """The settings that `train.py` would run with, given these overrides."""
    register_configs(overrides)
    with plain_errors(overrides):
        return to_settings(_compose(overrides))


def register_configs(overrides: Sequence[str]) -> None:
    """Give Hydra the choices that have no file: a crop's defaults, and torchvision's and the hubs' encoders."""
    register_file_source()
    store = ConfigStore.instance()
    store.store("crop", Crop, group="views")
    chosen = " ".join(override for override in overrides if override.startswith("encoder="))
    from_hubs = re.findall(r"(?:timm|hf):[^\s,'\"()]+", chosen)
    for name in [*torchvision.models.list_models(torchvision.models), *from_hubs]:
        group, _, option = f"encoder/{name}".rpartition("/")
        node = {"name": name, "pretrained": name in from_hubs, "weights": None, "small_stem": None}
        if name in chosen and not (CONFIG_DIR / "encoder" / f"{name}.yaml").exists():
            store.store(option, node, group=group, package="encoder")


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


def to_settings(config: DictConfig | dict[str, Any]) -> Settings:
    """Check all that can be checked without reading the data or building the model."""
    plain = _plain(config) if isinstance(config, DictConfig) else config
    if "experiment" in plain:
        raise InputError(_NO_PACKAGE)
    for group in ("data", "views", "encoder", "method"):
        if not isinstance(plain.get(group), dict):
            raise InputError(f"{group} is a group of settings, and cannot be {plain.get(group)!r}")
    _resolve_paths(plain)
    built = {
        "data": _bind(plain["data"], "data"),
        "views": _crops(plain["views"]),
        "encoder": _encoder(plain["encoder"]),
        "method": _bind(plain["method"], "method", supplied=("encoder", "setup")),
    }
    return Settings(**check_arguments(Settings, plain | built | {"config": plain}, ""))


def _compose(overrides: Sequence[str]) -> DictConfig:
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return hydra.compose("config", list(overrides))


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The keys of the groups that `overrides` choose."""
    try:
        config = _compose([choice for choice in overrides if choice.partition("=")[0] in _GROUPS])
    except HydraException:  # A sweep's list, or a choice from the user's own --config-dir.
        config = _compose([])
    return [*flatten(_plain(config, resolve=False)), *_GROUPS]


def _plain(config: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    plain = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def _resolve_paths(config: dict[str, Any]) -> None:
    """Store absolute paths, so that a run can be evaluated from any folder."""
    if config.get("run_dir") is not None:
        config["run_dir"] = str(Path(str(config["run_dir"])).expanduser().absolute())
    for group, key in (("data", "root"), ("encoder", "weights")):
        if (value := config[group].get(key)) is not None:
            path = Path(str(value)).expanduser().absolute()
            if not path.exists() and not config[group].get("download"):
                raise InputError(f"{group}.{key}: {path} does not exist")
            config[group][key] = str(path)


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
    crops = []
    for name, fields in views.items():
        if not isinstance(fields, dict):
            raise unknown_key(f"views.{name}", [f"views.{other}.{name}" for other in views if other != name])
        try:
            crops.append(Crop(**check_arguments(Crop, fields, f"views.{name}.")))
        except DataError as error:
            raise InputError(f"views.{name}.{error}") from error
    crops = sorted((crop for crop in crops if crop.count), key=lambda crop: -crop.size)
    if sum(crop.count for crop in crops if crop.size == crops[0].size) < 2:
        raise InputError("views needs a count of at least 2 at its largest size")
    return crops
