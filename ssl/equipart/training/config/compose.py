"""Composes Hydra overrides into validated `Settings`."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import hydra
import torchvision
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from equipart.common.passwords import map_texts
from equipart.common.schema import FitSettings
from equipart.common.validation import check_arguments, unknown_key
from equipart.errors import InputError
from equipart.storage.records import flatten, has_progress, put
from equipart.training.config.limits import check_limits
from equipart.training.config.merge import (
    check_stored_config,
    earlier_attempt,
    fill_missing_keys,
    inherited,
    restarted,
    resumed,
    state_roles,
)
from equipart.training.config.overrides import PATH_KEYS, as_typed, typed_path
from equipart.training.config.recipe import apply_recipe, check_weights_to_keep
from equipart.training.config.request import CONFIG_DIR, GROUPS, Request, Sources
from equipart.training.config.settings import (
    COMPONENTS,
    Bound,
    Settings,
    bind_encoder,
    bind_optional,
    bind_target,
    build_crops,
    nest_optimizer_arguments,
)
from equipart.training.config.stored_reading import drop_unasked_options
from equipart.training.config.yaml_files import redirect_search_path, use_file_source
from equipart.training.optim.custom import bind_optimizer
from equipart.training.stored_records import stored_config, stored_summary
from equipart_data import Crop
from equipart_data.sources.credentials import hide_credentials, without_credentials
from equipart_data.sources.shards.storage import absolute, is_pattern, is_url

_NO_PACKAGE_MESSAGE = "an experiment's file must begin with the line `# @package _global_`"
_INPUT_KEYS = (("data", "root"), ("data", "image_root"), ("encoder", "weights"))

Result = TypeVar("Result")


def compose_settings(overrides: Sequence[str] = ()) -> Settings:
    """Compose and validate the settings that `train.py` would run with.

    Args:
        overrides: Hydra overrides as on the command line, such as `["method=dino", "train.epochs=50"]`. To use your
            own YAML files, add `"hydra.searchpath=['file://FOLDER']"`.

    Returns:
        The settings to pass to `train`. If `run_dir` holds a run, they are its stored settings with the overrides
        applied. Otherwise `train` will still adapt the keys in `fit.keys` to the data.

    Raises:
        InputError: A key, a value or a YAML file is invalid. The message is one line that names it.
    """
    with plain_errors(overrides):
        return settings_for(compose_request(complete_overrides(as_typed(overrides))))


def compose_request(overrides: Sequence[str]) -> Request:
    """Compose the config and apply its recipe, without validation and without reading a stored run."""
    config = _compose(overrides)
    with open_dict(config):
        hydra_node = config.pop("hydra")
    return to_request(config, hydra_node)


def register_configs(overrides: Sequence[str]) -> None:
    """Register the options that have no YAML file: a crop's defaults, and the encoders named in `overrides`."""
    ConfigStore.instance().store("crop", Crop, group="views")
    for override in overrides:
        if override.startswith("encoder="):
            for name in re.findall(r"[^\s,'\"()]+", override.removeprefix("encoder=")):  # A sweep lists several.
                _register_encoder(name)


def with_any_encoder(compose: Callable[[], Result]) -> Result:
    """Call `compose`. If a YAML file selects an encoder that has no file, register that encoder and retry."""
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
    """Register a torchvision, timm or Hugging Face encoder. Return False for any other name."""
    is_from_hub = name.startswith(("timm:", "hf:"))
    if not is_from_hub and name not in torchvision.models.list_models(torchvision.models):
        return False
    if not (CONFIG_DIR / "encoder" / f"{name}.yaml").exists():
        group, _, option = f"encoder/{name}".rpartition("/")
        node = {"name": name, "pretrained": is_from_hub, "weights": None, "small_stem": None}
        ConfigStore.instance().store(option, node, group=group, package="encoder")
    return True


def typed_runs(arguments: Sequence[str]) -> list[Path]:
    """The folders given as `run_dir` and `init_from`."""
    return [path for key in ("run_dir", "init_from") if (path := typed_path(arguments, key))]


def _typed_configs(arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The configs that are stored in the `typed_runs`."""
    for run_dir in typed_runs(arguments):
        if has_progress(run_dir):
            yield stored_config(run_dir).content
        elif attempt := earlier_attempt(run_dir):
            yield attempt.config


def _names_data(arguments: Sequence[str]) -> bool:
    return any(argument.lstrip("+").startswith(("data=", "experiment=", "data._target_=")) for argument in arguments)


def complete_overrides(arguments: Sequence[str], *, has_own_defaults: bool = False) -> list[str]:
    """Allow the keys that the defaults lack: those that a run stored, and `data.root`, which alone means a folder.

    `arguments` are from `as_typed`.
    """
    keys: set[str] = set()
    for config in _typed_configs(arguments):
        keys |= flatten(fill_missing_keys(config)).keys() - {"run_dir", "init_from"}
    completed_arguments = []
    for argument in arguments:
        key = argument.partition("=")[0]
        if key == "data.root" and not (keys or has_own_defaults or _names_data(arguments)):
            completed_arguments.append("data=folder")
        completed_arguments.append(f"++{argument}" if key in keys else argument)
    return completed_arguments


@contextmanager
def plain_errors(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Convert Hydra and OmegaConf exceptions to a one-line `InputError` that names the key."""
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
        raise InputError(
            f"cannot read {hide_credentials(error.override)}: quote unusual values, as in \"key='a, b'\""
        ) from None
    except HydraException as error:
        if re.match(r"In 'experiment/.*': Could not override '\w+@experiment\.", str(error)):
            raise InputError(_NO_PACKAGE_MESSAGE) from error
        if misspelt := re.match(r"Could not override '([\w.]+)'", str(error)):
            raise unknown_key(misspelt[1], _known_keys(overrides)) from error
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise InputError(" ".join(str(error).split()) + cause) from error


def to_request(config: DictConfig, hydra_node: Any) -> Request:
    """Apply the recipe to a composed `config`. `hydra_node` holds the overrides and the group choices."""
    if "experiment" in config:
        raise InputError(_NO_PACKAGE_MESSAGE)
    sources = Sources.of(hydra_node)
    apply_recipe(config, sources)
    plain = _normalize(_to_dict(config))
    drop_unasked_options(plain["data"], sources.asked_keys)
    return inherited(sources.request(plain))


def to_settings(config: DictConfig | dict[str, Any]) -> Settings:
    """Build the settings from a complete config. A stored one must have passed `check_stored_config`."""
    plain = _to_dict(config) if isinstance(config, DictConfig) else config
    return settings_for(Request.of_whole(_normalize(plain)))


def settings_for(request: Request) -> Settings:
    """Merge `request` with any stored run, and validate all that needs neither the data nor the model."""
    config = request.config
    is_resumed = config.get("run_dir") is not None and has_progress(Path(config["run_dir"]))
    if is_resumed:
        run_dir = Path(config["run_dir"])
        choices = stored_summary(run_dir).content.get("choices", {})
        config = resumed(stored_config(run_dir).content, choices, request)
    elif config.get("run_dir") is not None:
        config = restarted(Path(config["run_dir"]), request).config
    for key, value in flatten(config).items():
        if value == "???":
            raise InputError(f"{key} needs a value: add {key}=...")
    for group, key in _INPUT_KEYS:
        path = config[group].get(key)
        is_in_checkpoint = key == "weights" and (is_resumed or config.get("init_from"))
        if path is None or is_in_checkpoint or config[group].get("download"):
            continue
        if not (Path(path).exists() or is_url(path) or is_pattern(path)):
            raise InputError(f"{group}.{key}: {path} does not exist")
    settings = _build(config, request)
    if config is request.config:
        check_weights_to_keep(request)
    return settings


def with_config(settings: Settings, config: dict[str, Any]) -> Settings:
    """The settings that `config` gives, with those constructors of `settings` that no config can name."""
    constructors = {name: getattr(settings, name) for name in COMPONENTS}
    unnamed = {name: each for name, each in constructors.items() if not isinstance(each, Bound | None)}
    return replace(_build(config, settings.request), **unnamed)


def _build(config: dict[str, Any], request: Request) -> Settings:
    if config.get("run_dir") is not None:
        check_stored_config(config, Path(config["run_dir"]), asked=request.config)
    check_limits(config)
    built = {
        "data": bind_target(config["data"], "data"),
        "views": build_crops(config["views"]),
        "encoder": bind_encoder(config["encoder"]),
        "method": bind_target(config["method"], "method", supplied=("encoder", "setup")),
        "augment": bind_optional(config.get("augment", {}), "augment"),
        "logger": bind_optional(config.get("logger", {}), "logger"),
        "optim": nest_optimizer_arguments(config["optim"]),
        "config": config,
    }
    if "fit" in config:
        built["fit"] = FitSettings(**check_arguments(FitSettings, config["fit"], "fit."))
    arguments = check_arguments(Settings, config | built, "", supplied=("request",))
    settings = Settings(**arguments, request=request)
    if settings.optim._target_ is not None:
        bind_optimizer(settings.optim)
    return settings


def _compose(overrides: Sequence[str]) -> DictConfig:
    overrides = redirect_search_path(overrides)
    job_name = JobRuntime().get("name")  # Initialising sets it, so pass the host program's.
    with _preserve_host_hydra(), use_file_source():
        register_configs(overrides)
        with hydra.initialize_config_dir(str(CONFIG_DIR), job_name, version_base="1.3"):
            return with_any_encoder(lambda: hydra.compose("config", overrides, return_hydra_config=True))


@contextmanager
def _preserve_host_hydra() -> Iterator[None]:
    """Hydra's state is global, and the calling program may be a Hydra application itself. Restore it afterwards."""
    host = GlobalHydra.instance()
    host_hydra = host.hydra
    version_base = VersionBase.instance().version_base
    store = ConfigStore.instance()
    groups = {group: copy.deepcopy(store.repo.get(group)) for group in ("views", "encoder")}
    host.clear()
    try:
        yield
    finally:
        host.hydra = host_hydra
        GlobalHydra.set_instance(host)
        VersionBase.instance().version_base = version_base
        for group, options in groups.items():
            if options is None:
                store.repo.pop(group, None)
            else:
                store.repo[group] = options


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The valid keys, given the group choices in `overrides`."""
    try:
        overrides = complete_overrides(as_typed(overrides))
        config = _compose([choice for choice in overrides if choice.partition("=")[0] in GROUPS])
    except HydraException:  # A list of values to sweep, or an option from the user's --config-dir.
        config = _compose([])
    keys = flatten(_to_dict(config, resolve=False))
    settings = [key for key in keys if not key.startswith(("hydra.", "by_method."))]
    return [*settings, *GROUPS]


def _to_dict(config: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    """A missing value stays `???`, because a stored run may supply it."""
    plain = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def _normalize(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in each view's role, and take out passwords. Make paths absolute, so that they hold in any folder."""
    config = map_texts(without_credentials, config)
    for group in ("augment", "logger"):
        config.setdefault(group, {"_target_": None})
    for group in ("views", *COMPONENTS):
        if not isinstance(config.get(group), dict):
            raise InputError(f"{group} is a group of settings, and cannot be {config.get(group)!r}")
    state_roles(config["views"])
    values = flatten(config)
    for key in PATH_KEYS:
        path = values.get(key)
        if path in (None, "???") or (key == "data.cache" and isinstance(path, bool)):
            continue
        if path == "":
            raise InputError(f"{key} is empty: give a path")
        if not isinstance(path, str):  # YAML has read 1.10 as 1.1, and 010 as 8.
            raise InputError(f"{key} must be a path, and was read as {path!r}: quote it, as in '...'")
        if key != "eval.frozen_encoder" or Path(path).expanduser().exists():  # Otherwise it is a published one.
            put(config, key, absolute(path))
    return config
