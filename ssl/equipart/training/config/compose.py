"""From overrides to `Settings`: compose with Hydra, apply the recipe, merge with any stored run, and validate."""

import copy
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import hydra
import torch
import torchvision
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from equipart.common.console import warn
from equipart.common.nested import flatten, lookup, map_texts, put
from equipart.common.validation import unknown_key
from equipart.errors import InputError
from equipart.storage.records import has_progress
from equipart.training.checkpoints import stored_config
from equipart.training.config.fit_to_data import resolve_precision
from equipart.training.config.merge import (
    check_stored_names,
    fill_missing_keys,
    merge_with_init_from,
    merge_with_run,
    read_stored_run,
)
from equipart.training.config.overrides import PATH_KEYS, as_typed, names_data, typed_runs, without_typed_password
from equipart.training.config.recipe import apply_recipe, check_weights_to_keep
from equipart.training.config.request import CONFIG_DIR, GROUPS, Config, Request, Sources, read_yaml_and_package
from equipart.training.config.settings import Settings, check_sections, fill_view_roles
from equipart_data import Crop
from equipart_data.sources.credentials import hide_credentials, without_credentials
from equipart_data.sources.shards.storage import absolute, is_pattern, is_url

_NO_PACKAGE_MESSAGE = "an experiment's file must begin with the line `# @package _global_`"
# An override that sets or deletes a value, and chooses no file: `seed=1`, `~views.small` or `train={epochs:5}`.
_VALUE_OVERRIDE = re.compile(r"[+~]*(?!hydra\W)((run_dir|init_from|seed|clusters|\w+\.[^=@]+)(=|$)|\w+=\{)")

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
    return make_settings(compose_request(overrides))


def compose_request(overrides: Sequence[str]) -> Request:
    """What `overrides` ask for, without validation, and without the settings of a run in `run_dir`."""
    with plain_errors(overrides):
        overrides = complete_overrides(as_typed(overrides))
        config, hydra_node = _compose(overrides)
        return to_request(config, Sources.of(hydra_node, overrides))


def to_request(config: DictConfig, sources: Sources) -> Request:
    """Apply the recipe and `init_from` to a `config` that Hydra has composed."""
    if "experiment" in config:
        raise InputError(_NO_PACKAGE_MESSAGE)
    apply_recipe(config, sources)
    plain: Any = OmegaConf.to_container(config, resolve=True)  # `???` stays, since a stored run may supply the value.
    return merge_with_init_from(sources.request(_normalise(plain)))


def make_settings(request: Request) -> Settings:
    """Merge `request` with the run in its `run_dir`, if there is one, and validate the result."""
    run_dir = request.config.get("run_dir")
    merged = merge_with_run(request, Path(run_dir)) if run_dir else request
    config = merged.config
    for key, value in flatten(config).items():
        if value == "???":
            raise InputError(f"{key} needs a value: add {key}=...")
    check_inputs_exist(config)
    if not (config.get("init_from") or (run_dir and has_progress(Path(run_dir)))):  # A checkpoint has the weights.
        _check_exists(config, "encoder.weights")
    settings = Settings.from_request(merged)
    if merged is request:
        check_weights_to_keep(request)
    return settings


def to_settings(config: Config) -> Settings:
    """The settings of a complete config, such as a sweep's job has. Its names must be the user's, or checked."""
    return make_settings(Request.of_whole(_normalise(config)))


def stored_settings(run_dir: Path, device: torch.device, data_root: str | Path | None = None) -> Settings:
    """The settings of the run in `run_dir`, to evaluate it. `data_root` says where its data has moved to."""
    stored, damage = stored_config(run_dir)
    if damage:
        warn(f"{damage}; the settings are taken from the checkpoint")
    # Nothing is logged, so the run's logger need not be installed.
    config = fill_missing_keys(stored) | {"run_dir": str(run_dir), "logger": {"_target_": None}}
    check_stored_names(config, run_dir)
    if data_root is not None:
        put(config, "data.root", str(data_root))
    put(config, "train.precision", resolve_precision(lookup(config, "train.precision"), device, is_resumed=True))
    return Settings.from_request(Request(_normalise(config)))


def check_inputs_exist(config: Config) -> None:
    """Refuse a missing folder of images now, before any ranks are started or files are written."""
    if not lookup(config, "data.download"):
        _check_exists(config, "data.root")
        _check_exists(config, "data.image_root")


def _check_exists(config: Config, key: str) -> None:
    path = lookup(config, key)
    if path is not None and not (Path(path).exists() or is_url(path) or is_pattern(path)):
        raise InputError(f"{key}: {path} does not exist")


def _normalise(config: Config) -> Config:
    """A copy without passwords, with each view's role, and with absolute paths, so that they hold in any folder."""
    config = map_texts(without_credentials, config)
    for group in ("augment", "logger"):
        config.setdefault(group, {"_target_": None})
    check_sections(config)
    fill_view_roles(config.get("views", {}))
    for key in PATH_KEYS:
        path = lookup(config, key)
        if path in (None, "???") or (key == "data.cache" and isinstance(path, bool)):
            continue
        if path == "":
            raise InputError(f"{key} is empty: give a path")
        if not isinstance(path, str):  # YAML has read 1.10 as 1.1, and 010 as 8.
            raise InputError(f"{key} must be a path, and was read as {path!r}: quote it, as in '...'")
        if key != "eval.frozen_encoder" or Path(path).expanduser().exists():  # Otherwise it is a published one.
            put(config, key, absolute(path))
    return config


def complete_overrides(arguments: Sequence[str], *, has_own_defaults: bool = False) -> list[str]:
    """Allow the keys that the defaults lack: those that a run stored, and `data.root`, which alone means a folder.

    `arguments` are from `as_typed`.
    """
    stored_keys: set[str] = set()
    for stored in filter(None, map(read_stored_run, typed_runs(arguments))):
        stored_keys |= flatten(fill_missing_keys(stored.config)).keys() - {"run_dir", "init_from"}
    completed = []
    for argument in arguments:
        key = argument.partition("=")[0]
        if key == "data.root" and not (stored_keys or has_own_defaults or names_data(arguments)):
            completed.append("data=folder")
        completed.append(f"++{argument}" if key in stored_keys else argument)
    return completed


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


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The valid keys, given the group choices in `overrides`."""
    try:
        overrides = complete_overrides(as_typed(overrides))
        config, _ = _compose([choice for choice in overrides if choice.partition("=")[0] in GROUPS])
    except HydraException:  # A list of values to sweep, or an option from the user's --config-dir.
        config, _ = _compose([])
    plain: Any = OmegaConf.to_container(config)
    return [*(key for key in flatten(plain) if not key.startswith("by_method.")), *GROUPS]


def _compose(overrides: Sequence[str]) -> tuple[DictConfig, DictConfig]:
    """The config, and Hydra's own node. Composing is slow, so each choice of files in `conf/` is composed once."""
    choices = tuple(each for each in overrides if not _VALUE_OVERRIDE.match(each))
    files = [CONFIG_DIR / f"{choice.replace('=', '/')}.yaml" for choice in choices]
    edit_times = {path: path.stat().st_mtime_ns for path in CONFIG_DIR.rglob("*.yaml")}
    if edit_times.keys() >= set(files):
        config, hydra_node = _compose_shipped_files(choices, frozenset(edit_times.items()))
        config = copy.deepcopy(config)
    else:
        config, hydra_node = _compose_files(choices)
    values = OverridesParser.create().parse_overrides([each for each in overrides if each not in choices])
    ConfigLoaderImpl.validate_sweep_overrides_legal(values, RunMode.RUN, from_shell=False)
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return config, hydra_node


@lru_cache(maxsize=64)
def _compose_shipped_files(choices: tuple[str, ...], edit_times: Hashable) -> tuple[DictConfig, DictConfig]:
    return _compose_files(choices)


def _compose_files(choices: Sequence[str]) -> tuple[DictConfig, DictConfig]:
    """Hydra's state is global, and the calling program may be a Hydra application itself, so it is restored."""
    host = GlobalHydra.instance()
    host_hydra = host.hydra
    version_base = VersionBase.instance().version_base
    job_name = JobRuntime().get("name")

    def compose() -> DictConfig:
        with hydra.initialize_config_dir(str(CONFIG_DIR), job_name, version_base="1.3"):
            return hydra.compose("config", list(choices), return_hydra_config=True)

    host.clear()
    try:
        config = run_hydra(compose, choices)
    finally:
        host.hydra = host_hydra
        GlobalHydra.set_instance(host)
        VersionBase.instance().version_base = version_base
    with open_dict(config):
        hydra_node = config.pop("hydra")
    return config, hydra_node


def run_hydra(start: Callable[[], Result], overrides: Sequence[str]) -> Result:
    """Call `start`, which runs Hydra, with our reading of files and with the options that have no file."""
    store = ConfigStore.instance()
    readers = SourcesRegistry.instance().types
    host_options = store.repo
    host_reader = readers.get("file", file_config_source.FileConfigSource)
    store.repo = host_options | {group: copy.deepcopy(host_options.get(group, {})) for group in ("views", "encoder")}
    readers["file"] = FileConfigSource
    try:
        store.store("crop", Crop, group="views")
        for override in overrides:
            if override.startswith("encoder="):
                for name in re.findall(r"[^\s,'\"()]+", override.removeprefix("encoder=")):  # A sweep lists several.
                    _register_encoder(name)
        tried = set()
        while True:
            try:
                return start()
            except MissingConfigException as error:  # A YAML file may select an encoder that has no file, too.
                group, _, name = str(error.missing_cfg_file).partition("/")
                if group != "encoder" or name in tried or not _register_encoder(name):
                    raise
                tried.add(name)
    finally:
        readers["file"] = host_reader
        store.repo = host_options | {key: each for key, each in store.repo.items() if key not in ("views", "encoder")}


def _register_encoder(name: str) -> bool:
    """Register a torchvision, timm or Hugging Face encoder as an option. Return False for any other name."""
    is_from_hub = name.startswith(("timm:", "hf:"))
    if not is_from_hub and name not in torchvision.models.list_models(torchvision.models):
        return False
    if not (CONFIG_DIR / "encoder" / f"{name}.yaml").exists():
        group, _, option = f"encoder/{name}".rpartition("/")
        node = {"name": name, "pretrained": is_from_hub, "weights": None, "small_stem": None}
        ConfigStore.instance().store(option, node, group=group, package="encoder")
    return True


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own takes only UTF-8, and ignores `# @package` after a byte-order mark, a comment or `---`.

    It keeps the name of Hydra's class, which would otherwise refuse to register beside it.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        content, package = read_yaml_and_package(Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml"))
        # Hydra writes the config of a multirun to files of its own, so it must not see a password.
        prefix = "hydra/" if config_path.startswith("hydra/") else ""
        for key in content if isinstance(content, dict) else ():
            name = "hydra.*" if key == "hydra" else f"{prefix}{key}"
            content[key] = map_texts(partial(without_typed_password, name), content[key])
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})
